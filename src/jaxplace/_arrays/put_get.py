"""Defines `put` and `get`."""

import collections
import zlib
from collections.abc import Container, Hashable
from typing import Any, cast

import jax
import numpy as np

from jaxplace._arrays import batch, planning, routes, shardings
from jaxplace._arrays.leaves import Leaves, is_array, is_key, is_numpy
from jaxplace._arrays.narrowing import require_fit
from jaxplace._arrays.planning import Step
from jaxplace._devices import shards
from jaxplace._errors import CopyRequiredError, PlaceError
from jaxplace._jax import internals
from jaxplace._jax.arrays import shard_pointers
from jaxplace._jax.hooks.reads import wait_for_room
from jaxplace._sizes import format_size
from jaxplace._text import listing, plural
from jaxplace._types import Device, HostArray, PyTree


def put(tree: PyTree, to: PyTree, *, copy: bool | None = None, donate: bool = False) -> Any:
    """Return `tree` with its arrays committed to `to`, copying no more and no less than `copy` says.

    Every leaf is checked before any moves. Leaves that are not arrays, such as Python numbers, strings and
    NumPy arrays of strings, pass through. NumPy's 64-bit types are narrowed as JAX always does.

    With several hosts, every process makes the same call. A NumPy or local array that goes to a sharding
    across hosts is the whole value, the same in each process; this is checked.

    Args:
        tree: A pytree of JAX arrays, PRNG keys and NumPy arrays.
        to: A place, a prefix of `tree` that holds places, or a function `(path, shape) -> place`, where
            `path` is a string such as `"['dense']['kernel']"`. `"pinned_host"` and `"device"` keep an
            array's sharding and change its kind of memory. `None` leaves a subtree untouched.
        copy: `None` shares each buffer that is in place already and copies the rest; do not write to a NumPy
            source afterwards. `False` shares every buffer, or raises. `True` shares none, and a NumPy source
            may be overwritten as soon as `put` returns.
        donate: Wait for each array to arrive and delete its source before moving the next, so that only one
            array exists twice. Do not use the sources afterwards. A buffer that is in place, such as the
            replica on the target's own device, is handed over and not copied. NumPy arrays, and sources that
            still share a buffer with the result, are not deleted. If a transfer fails part-way, as when
            memory runs out, the exception's `partial_result` is the whole tree, with each array either moved
            or as it was.

    Raises:
        CopyRequiredError: `copy=False`, and a leaf needs a copy. `plan` says so without raising.
        PlaceError: `to` does not match the tree, names no place in this process, or does not divide a leaf.
        TypeError: A leaf is a tracer or a `ShapeDtypeStruct`.
        ValueError: A leaf has been deleted, or holds a 64-bit integer that JAX would wrap round.

    Examples:
        >>> state = {"weights": np.ones(8), "moments": np.zeros(8)}
        >>> state = jaxplace.put(state, {"weights": "accelerator", "moments": "cpu"})
        >>> jaxplace.assert_on(state["moments"], "cpu")
    """
    return put_leaves(Leaves(tree), to, copy=copy, donate=donate)


def get(tree: PyTree) -> Any:
    """Return `tree` with each JAX array as a read-only NumPy array. Waits for the values.

    A PRNG key comes back as its `jax.random.key_data`. Other leaves pass through.

    Unlike `jax.device_get`, this also reads arrays that span hosts. Every process must then call it at the
    same point, and each gets the whole value. Such arrays are gathered one at a time, so each device needs
    room for the largest.

    Raises:
        PlaceError: A leaf is wholly on another process's devices.
        TypeError: A leaf is a tracer or a `ShapeDtypeStruct`.
        ValueError: A leaf has been deleted.

    Examples:
        >>> jaxplace.get({"counts": jnp.arange(3), "name": "run"})
        {'counts': array([0, 1, 2], dtype=int32), 'name': 'run'}
    """
    leaves = Leaves(tree)
    values = list(leaves.values)
    wanted = [index for index, leaf in enumerate(values) if is_array(leaf) and not is_numpy(leaf)]
    for index in wanted:
        leaves.require_data(index, "read")
        if not values[index].sharding.addressable_devices:
            raise PlaceError(f"{leaves.name(index)} is wholly on another process's devices. Read it there.")
    with internals.eagerly():
        for index in wanted:
            if is_key(values[index]):
                values[index] = jax.random.key_data(values[index])
            if values[index].is_fully_addressable:
                values[index].copy_to_host_async()
        for index in wanted:
            values[index] = routes.download(values[index])
    return leaves.rebuild(values)


def put_leaves(
    leaves: Leaves, to: PyTree, *, copy: bool | None, donate: bool = False, done: Container[int] = ()
) -> Any:
    """Do what `put` does, to a tree that has been flattened already. Leaves in `done` are left alone."""
    copy = checked_copy(copy)
    planned = planning.steps(leaves, to, shape_will_do=False, skip_placed=not copy)
    steps = [step for step in planned if step.leaf not in done]
    if copy is False:
        _require_no_copy(leaves, steps)
    for step in steps:
        if is_numpy(leaf := leaves.values[step.leaf]) and leaf.dtype.itemsize == 8:  # Names cost time.
            require_fit(leaf, leaves.name(step.leaf))
    _require_agreement(leaves, steps)
    values = list(leaves.values)
    if donate and copy is not False:
        _deliver_and_free(leaves, steps, values, copy)
    else:
        for step in batch.deliver(values, steps, fresh=bool(copy)):
            values[step.leaf] = _deliver(values[step.leaf], step, fresh=bool(copy))
    return leaves.rebuild(values)


def checked_copy(copy: object) -> bool | None:
    """Return the argument `copy` as True, False or None. Raise `TypeError` for anything else."""
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise TypeError(f"copy must be True (always), False (never) or None (if needed), not {copy!r}.")
    return None if copy is None else bool(copy)


def _deliver(leaf: object, step: Step, *, fresh: bool) -> jax.Array:
    """Move one leaf. With `fresh`, the result shares no buffer with it."""
    if is_numpy(leaf):
        return routes.upload(np.asarray(leaf), step.target, detach=fresh or routes.must_detach(step))
    array = cast(jax.Array, leaf)
    if not fresh and array.committed and array.sharding == step.target:
        return array
    return routes.move(array, step.target, share=not fresh)


def _deliver_and_free(leaves: Leaves, steps: list[Step], values: list[object], copy: bool | None) -> None:
    """Replace each of `values` with its moved array, and delete each source once that is safe.

    JAX's own donation often frees nothing, and on 0.10 it can crash the process.
    """
    sources = leaves.values
    freed = {
        step.leaf
        for step in steps
        if not is_numpy(sources[step.leaf]) and (copy or _leaves_buffer_unused(sources[step.leaf], step))
    }
    buffers = {
        index: _buffers(leaf)
        for index, leaf in enumerate(values)
        if freed and isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    }
    # Tied weights: a buffer may be freed only when every leaf that uses it has been copied.
    users = collections.Counter(buffer for held in buffers.values() for buffer in held)
    waiting: list[int] = []
    try:
        for step in steps:
            source = sources[step.leaf]
            # Deleting an array deletes all its buffers, and JAX 0.10 crashes on one that has lost only some.
            # So the result takes over those that it shares, or, in the host's memory, copies them.
            fresh = bool(copy) or (step.leaf in freed and shardings.is_offloaded(step.target))
            moved = values[step.leaf] = _deliver(source, step, fresh=fresh)
            if step.leaf not in freed:
                continue
            if not fresh and (sharing := _sharing_devices(source, step)):
                if any(users[buffer] > 1 for buffer in buffers[step.leaf]):
                    continue
                moved = routes.take_over(wait_for_room(moved), source, sharing)
            values[step.leaf] = wait_for_room(moved)
            users.subtract(buffers[step.leaf])
            waiting.append(step.leaf)
            for index in [i for i in waiting if not any(users[buffer] for buffer in buffers[i])]:
                waiting.remove(index)
                sources[index].delete()
    except BaseException as error:
        error.partial_result = leaves.rebuild(values)  # type: ignore[attr-defined]
        error.add_note(
            f"put(donate=True) stopped at {leaves.name(step.leaf)}, and has deleted the sources before it. "
            "Nothing is lost: this exception's `partial_result` is the whole tree, partly moved."
        )
        raise


def _leaves_buffer_unused(array: jax.Array, step: Step) -> bool:
    """Return whether sharing would leave a buffer of `array` that the result does not use."""
    source = array.sharding
    if source == step.target:
        return False
    if not array.size or (source.is_fully_addressable and not step.target.is_fully_addressable):
        return True
    return len(shards.overlap(source, step.target, array.shape).held) < source.num_devices


def _sharing_devices(array: jax.Array, step: Step) -> frozenset[Device]:
    """Return the devices on which the result has the very buffer of `array`."""
    if not array.size or (array.sharding.is_fully_addressable and not step.target.is_fully_addressable):
        return frozenset()
    return shards.overlap(array.sharding, step.target, array.shape).held


def _buffers(array: jax.Array) -> set[Hashable]:
    """Return keys for an array's local buffers, which are equal where two arrays share one."""
    if array.is_deleted() or not array.size:
        return {id(array)}
    with internals.eagerly():
        data = jax.random.key_data(array) if is_key(array) else array
    return {(device, *shard_pointers(shard)) for device, shard in routes.buffers_of(data).items()}


def _require_no_copy(leaves: Leaves, steps: list[Step]) -> None:
    """Raise `CopyRequiredError`, naming the leaves, if any step would copy."""
    copied = [(leaves.name(step.leaf), planning.describe(leaves, step)) for step in steps if step.nbytes]
    if copied:
        lines = [
            f"{name}: {m.source} -> {m.target}, {format_size(m.nbytes)}: {m.reason}" for name, m in copied
        ]
        raise CopyRequiredError(
            f"copy=False, but {plural(len(copied), 'array')} would be copied:{listing(lines)}\n"
            "Nothing has moved. Pass copy=None to copy only what needs it."
        )


def _require_agreement(leaves: Leaves, steps: list[Step]) -> None:
    """Raise `ValueError` if a local value that goes to all processes' devices differs between them.

    Each process uploads only its own shards, so differing values would be spliced together.
    """
    spread = [
        step.leaf
        for step in steps
        if not step.target.is_fully_addressable
        and getattr(leaves.values[step.leaf], "is_fully_addressable", True)
        and len({device.process_index for device in internals.device_order(step.target)})
        == jax.process_count()
    ]
    if not spread:
        return
    from jax.experimental import multihost_utils

    sums = np.array([checksum(get(leaves.values[index])) for index in spread], np.uint32)
    with internals.eagerly():
        everyones = multihost_utils.process_allgather(sums)
    for index, column in zip(spread, everyones.T, strict=True):
        if len(set(column)) > 1:
            raise ValueError(
                f"{leaves.name(index)} differs between processes, but must be the whole array in each. To "
                "join each process's own share, use jax.make_array_from_process_local_data or "
                "jaxplace.pipeline."
            )


def checksum(value: HostArray) -> int:
    """Return a CRC of an array's dtype, shape and data."""
    header = zlib.crc32(f"{value.dtype}{value.shape}".encode())
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, header)
