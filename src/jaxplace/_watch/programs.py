"""Describes a compiled program and its arguments, the first time that a watch sees it run."""

import contextlib
from collections.abc import Sequence

import jax

from jaxplace._jax import shards
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable
from jaxplace._jax.hooks.listener import Dispatch, physical
from jaxplace._jax.types import Leaf, PyTree
from jaxplace._ledger import footprint
from jaxplace._ledger.ledger import Entry, Producer
from jaxplace._model import events
from jaxplace._model.programs import Argument, Program


def describe(executable: Executable, producer: Producer, dispatch: Dispatch) -> Program:
    if executable.program is None:
        names, skipped = executable.names, executable.arity - len(dispatch.inputs)
        arguments = tuple(
            _argument(
                names[position] if position < len(names) else "",
                physical(value),
                position in executable.donated,
            )
            for position, value in enumerate(dispatch.inputs, skipped)
        )
        executable.program = Program(producer.name, producer.site, arguments, *executable.sizes)
    return executable.program


def _argument(path: str, value: Leaf, donated: bool) -> Argument:
    if type(value) is ArrayImpl:
        where, sharding, committed = (
            footprint.of_array(value),
            shards.describe(value.sharding),
            value.committed,
        )
        return Argument(
            path,
            value.shape,
            str(value.dtype),
            value.weak_type,
            sharding,
            committed,
            where.shard_bytes,
            donated,
        )
    kind = jax.typeof(value)
    if not hasattr(kind, "dtype"):  # A token.
        return Argument(path, (), str(kind))
    return Argument(path, kind.shape, str(kind.dtype), kind.weak_type, nbytes=kind.size * kind.dtype.itemsize)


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
