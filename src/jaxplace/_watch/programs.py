"""Describes a compiled program and its arguments, the first time that a watch sees it run."""

import contextlib
from collections.abc import Sequence

import jax

from jaxplace._jax import hlo, shards
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable
from jaxplace._jax.hooks.listener import Dispatch, physical
from jaxplace._jax.types import Leaf, PyTree
from jaxplace._ledger import footprint
from jaxplace._ledger.ledger import Entry
from jaxplace._model import events
from jaxplace._model.programs import Argument, Program
from jaxplace._model.sites import Site

_WORTH_READING = 4 * 2**20  # Bytes of temporaries, from which a program's text is searched for the largest.


def describe(executable: Executable, name: str, site: Site, inputs: Sequence[Leaf], devices: int) -> Program:
    if executable.program is None:
        sizes, names = executable.sizes, executable.names
        arguments = tuple(
            _argument(
                names[position] if position < len(names) else "",
                physical(value),
                position in executable.donated,
            )
            for position, value in enumerate(inputs, executable.arity - len(inputs))
        )
        module = hlo.Module(executable.text() if devices > 1 or sizes.temporaries >= _WORTH_READING else "")
        largest = module.largest_temporaries(sizes.temporaries) if sizes.temporaries >= _WORTH_READING else ()
        executable.program = Program(name, site, arguments, *sizes, devices, largest, module.collectives())
    return executable.program


def _argument(path: str, value: Leaf, donated: bool) -> Argument:
    kind = jax.typeof(value)
    if not hasattr(kind, "dtype"):  # A token.
        return Argument(path, (), str(kind))
    argument = Argument(
        path, kind.shape, str(kind.dtype), kind.weak_type, nbytes=kind.size * kind.dtype.itemsize
    )
    if type(value) is not ArrayImpl:
        return argument
    where, devices = footprint.of_array(value), value.sharding.num_devices
    return argument._replace(
        sharding=shards.describe(value.sharding),
        committed=value.committed,
        nbytes=where.shard_bytes,
        donated=donated,
        replicas=where.shard_bytes * devices // max(where.nbytes, 1),
    )


def step_on_cpu(call: events.Call, dispatch: Dispatch, entries: Sequence[Entry | None]) -> events.StepOnCpu:
    inputs = [
        (physical(value), entry) for value, entry in zip(dispatch.inputs, entries, strict=True) if entry
    ]
    committed = [
        (x, entry) for x, entry in inputs if x.committed and not entry.footprint.location.accelerator
    ]
    if not committed:
        return events.StepOnCpu(call.site, call.function)
    array, entry = max(committed, key=lambda pair: pair[1].details().from_dlpack)
    fetched = max((e.footprint.nbytes for _, e in inputs if e.footprint.location.accelerator), default=0)
    name = _argument_name(dispatch, array)
    return events.StepOnCpu(
        call.site, call.function, name, entry.origin.site, entry.details().from_dlpack, fetched
    )


def _argument_name(dispatch: Dispatch, array: jax.Array) -> str:
    arguments: dict[str, PyTree] = {f"argument {i}": arg for i, arg in enumerate(dispatch.args)}
    arguments |= dispatch.kwargs
    if signature := dispatch.function.signature:
        with contextlib.suppress(TypeError):
            arguments = signature.bind(*dispatch.args, **dispatch.kwargs).arguments
    for name, argument in arguments.items():
        for path, leaf in jax.tree.leaves_with_path(argument):
            if physical(leaf) is array:
                return name + jax.tree_util.keystr(path)
    return "an input"
