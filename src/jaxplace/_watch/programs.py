"""Describes a compiled program and its arguments, the first time that a watch sees it run."""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax

from jaxplace._compile import hlo
from jaxplace._cost import schedule, timing, trips
from jaxplace._cost.sizes import collectives, largest_temporaries
from jaxplace._devices import shards
from jaxplace._jax import backends
from jaxplace._jax.arrays import physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger import footprint
from jaxplace._ledger.ledger import Entry, Producer
from jaxplace._model import events
from jaxplace._model.programs import Argument, Program
from jaxplace._model.sites import Site
from jaxplace._watch import naming, provenance

_WORTH_READING = 4 * 2**20  # Bytes of temporaries, from which a program's text is searched for the largest.

_described: weakref.WeakKeyDictionary[Executable, Program] = weakref.WeakKeyDictionary()
given_trips: list[trips.GivenTrips] = []  # From `fit --trips`.


class _Kind(NamedTuple):
    """What an output must have in common with an argument to take over its memory."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int  # On each device.


def outline(executable: Executable, site: Site, inputs: Sequence[object], devices: int) -> Program:
    """Return what is known of a program before it has been called."""
    if executable in _described:
        return _described[executable]
    sizes = executable.sizes
    names = executable.names
    arguments = tuple(
        _argument(physical(value))._replace(
            path=names[position] if position < len(names) else "",
            donated=position in executable.donated,
            reused=position in executable.reused,
        )
        for position, value in enumerate(inputs, executable.arity - len(inputs))
    )
    hardware = backends.choice.hardware
    has_temporaries = sizes.temporaries >= _WORTH_READING
    needs_text = hardware is not None or devices > 1 or has_temporaries
    module = hlo.read(executable.text() if needs_text else "")
    largest = largest_temporaries(module, sizes.temporaries) if has_temporaries else ()
    traffic = executable.contents.offloads
    if devices > 1:
        traffic = collectives(module) + traffic
    program = Program(executable.name, site, arguments, *sizes, devices, largest, traffic)
    if hardware is None or not module.entry:
        return program
    if backends.choice.dry:
        provenance.read_program(executable, module)
    try:
        tasks = schedule.of(module, _device_order(inputs, devices), given_trips)
        predicted = timing.predict(tasks, hardware)
    except (LookupError, ValueError):  # A form of HLO that is new must cost the time, and not the verdict.
        return program
    if backends.choice.dry:  # `--cheapest` predicts other hardware's time from the schedule.
        program = dataclasses.replace(program, kernels=tasks)
    return dataclasses.replace(program, timing=predicted)


def _device_order(inputs: Sequence[object], devices: int) -> list[int]:
    """Return the place in the job of each of a program's devices, which a mesh may have in any order."""
    for value in inputs:
        mesh = getattr(getattr(value, "sharding", None), "mesh", None)
        if isinstance(mesh, jax.sharding.Mesh) and mesh.size == devices:
            in_job = sorted(mesh.devices.flat[0].client.devices(), key=lambda d: (d.process_index, d.id))
            places = {device: place for place, device in enumerate(in_job)}
            return [places[device] for device in mesh.devices.flat]
    return list(range(devices))


def describe(
    executable: Executable, producer: Producer, dispatch: Dispatch, entries: Sequence[Entry | None]
) -> Program:
    """Return the description of a program that has just been called. It is worked out once."""
    if executable not in _described:
        devices = devices_of([*dispatch.outputs[:1], *dispatch.inputs])
        program = outline(executable, producer.site, dispatch.inputs, devices)
        program = dataclasses.replace(program, function=producer.name)
        if producer.jitted:
            program = _with_call(program, executable, dispatch, entries)
        _described[executable] = program
    return _described[executable]


def devices_of(values: Sequence[object]) -> int:
    """Return the most devices that any of these values lies on."""
    return max((value.sharding.num_devices for value in values if type(value) is ArrayImpl), default=1)


def _with_call(
    program: Program, executable: Executable, dispatch: Dispatch, entries: Sequence[Entry | None]
) -> Program:
    """Add what only a call shows: its arguments' names, and which of them a result could replace."""
    written = naming.as_written(dispatch)
    owners = naming.owners(written)
    owners = ([naming.Owner()] * len(entries) + owners)[len(owners) :]  # Closed-over arrays come first.
    owners = naming.in_users_terms(program.site, owners, dispatch.inputs)
    # Outputs take over donated arguments first. What is left could take over others.
    spare = collections.Counter(_kind(_argument(output)) for output in dispatch.outputs)
    spare.subtract(_kind(argument) for argument in program.arguments if argument.reused)
    by_shape = {kind.shape: kind for kind in +spare}
    arguments = []
    for argument, (parameter, position, path), entry in zip(program.arguments, owners, entries, strict=True):
        kind = _kind(argument)
        has_match = not argument.reused and spare[kind] > 0
        obstacle = ""
        if not argument.reused and not has_match and (other := by_shape.get(argument.shape)):
            obstacle = "is sharded differently"
            if other.dtype != kind.dtype:
                obstacle = f"is {other.dtype}, not {kind.dtype}"
        arguments.append(
            argument._replace(
                path=path,
                parameter=parameter or argument.root,
                position=position,
                made_at=entry.origin.site if entry and argument.replicas > 1 else None,
                matches=has_match,
                obstacle=obstacle,
            )
        )
    return dataclasses.replace(
        program,
        arguments=tuple(arguments),
        reusable_bytes=sum(kind.nbytes * count for kind, count in (+spare).items()),
        statics=tuple(naming.statics(written)),
        results=len(dispatch.outputs),
        identity=dispatch.function.number,
        definition=dispatch.function.definition,
        operations=executable.contents.operations,
        is_pmap=dispatch.function.is_pmap,
        inner_donors=executable.contents.donors,
        compiled_at=executable.compiled_at,
        compile_seconds=executable.compile_seconds,
    )


def _kind(argument: Argument) -> _Kind:
    return _Kind(argument.shape, argument.dtype, argument.nbytes)


def _argument(value: object) -> Argument:
    """Describe one input or output, but for its name and its donation."""
    kind = jax.typeof(value)
    if not hasattr(kind, "dtype"):  # A token.
        return Argument("", (), str(kind))
    if type(value) is not ArrayImpl:
        return Argument(
            "", kind.shape, str(kind.dtype), kind.weak_type, nbytes=kind.size * kind.dtype.itemsize
        )
    where = footprint.of_array(value)
    sharding = shards.describe(value.sharding)
    replicas = where.shard_bytes * value.sharding.num_devices // max(where.nbytes, 1) or 1
    argument = Argument(
        "",
        kind.shape,
        str(kind.dtype),
        kind.weak_type,
        sharding,
        value.committed,
        where.shard_bytes,
        replicas=replicas,
    )
    mesh = getattr(value.sharding, "mesh", None)
    if not mesh or value.sharding.num_devices == 1:
        return argument
    spec = cast(jax.NamedSharding, value.sharding).spec
    return argument._replace(
        mesh=tuple((str(name), size) for name, size in mesh.shape.items()),
        spec=tuple(tuple(map(str, jax.tree.leaves(axes))) for axes in spec),
    )


def step_on_cpu(call: events.Call, dispatch: Dispatch, entries: Sequence[Entry | None]) -> events.StepOnCpu:
    """Return the event for a jitted call that ran on the CPU, with the input that drew it there."""
    inputs = [
        (cast(jax.Array, physical(value)), entry)
        for value, entry in zip(dispatch.inputs, entries, strict=True)
        if entry
    ]
    committed = [
        (x, entry) for x, entry in inputs if x.committed and not entry.footprint.location.accelerator
    ]
    if not committed or not backends.is_accelerator(jax.devices()[0]):  # Then a setting is the cause.
        return events.StepOnCpu(call.site, call.function)
    array, entry = max(committed, key=lambda pair: pair[1].details().from_dlpack)
    fetched = max((e.footprint.nbytes for _, e in inputs if e.footprint.location.accelerator), default=0)
    paths = (
        name + jax.tree_util.keystr(path)
        for name, argument in naming.arguments(dispatch).items()
        for path, leaf in jax.tree.leaves_with_path(argument)
        if physical(leaf) is array
    )
    name = next(paths, "an input")
    from_dlpack = entry.details().from_dlpack
    return events.StepOnCpu(call.site, call.function, name, entry.origin.site, from_dlpack, fetched)
