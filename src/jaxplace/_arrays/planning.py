"""Works out what a `put` would copy, from shapes and shardings alone."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import shardings
from jaxplace._arrays.leaves import Leaves, device_dtype, is_array, is_numpy, size_of
from jaxplace._devices import shards
from jaxplace._errors import PlaceError
from jaxplace._jax import backends
from jaxplace._place import spelling
from jaxplace._place.places import Place
from jaxplace._sizes import format_size
from jaxplace._text import plural, table
from jaxplace._types import HostArray, PyTree, Shape

ALIGNMENT = 64  # XLA's CPU client adopts memory that starts on this boundary, and copies any other.


@dataclasses.dataclass(frozen=True)
class Move:
    """What `put` would do with one array.

    Attributes:
        path: Its path in the tree, as `jax.tree_util.keystr` spells it.
        source: Where it is, such as `"gpu:0"` or `"NumPy"`.
        target: Where it would be.
        nbytes: The size of the buffers that would have to be filled, over all devices.
        reason: Why it would be copied, or why not.
    """

    path: str
    source: str
    target: str
    nbytes: int
    reason: str

    @property
    def copies(self) -> bool:
        """Whether this array would be copied."""
        return self.nbytes > 0


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `put` would do with a tree. `plan` makes one, and it prints as a table.

    Attributes:
        moves: One entry for each array, in the tree's order, whether or not it would be copied. Each has
            `path`, `source`, `target`, `copies`, `nbytes` and `reason`.
    """

    moves: tuple[Move, ...]

    @property
    def copies(self) -> bool:
        """Whether anything would be copied, which is when `put(..., copy=False)` raises."""
        return any(move.copies for move in self.moves)

    @property
    def nbytes(self) -> int:
        """The size of every shard that is not yet on its device. Each replica counts."""
        return sum(move.nbytes for move in self.moves)

    def __repr__(self) -> str:
        copied = [move for move in self.moves if move.copies]
        total = plural(len(self.moves), "array")
        if not copied:
            return f"No copy is needed for {total}."
        rows = [(m.path or "(root)", m.source, m.target, format_size(m.nbytes), m.reason) for m in copied]
        shown = table(("path", "from", "to", "bytes", "why"), rows)
        return f"{shown}\n{len(copied):,} of {total} would be copied: {format_size(self.nbytes)}."


class Step(NamedTuple):
    """One leaf's part in a `put`. Its fields are as in `Move`."""

    leaf: int  # Its position among the tree's leaves.
    target: Sharding
    nbytes: int
    reason: str


def plan(tree: PyTree, to: PyTree) -> Plan:
    """Say what `put(tree, to)` would copy, without reading, moving or waiting for any data.

    No copy is needed when each device of the target already holds its shard, in the right kind of memory.
    So equivalent shardings, a replica's own device and an empty array need none. A NumPy array needs none
    only if it goes to the CPU with its dtype unchanged, and each shard is contiguous and aligned to 64
    bytes, which NumPy does not promise. The simulated accelerator counts as separate memory.

    Args:
        tree: A pytree. A `jax.ShapeDtypeStruct` stands for an array with its sharding, or for one yet to be
            uploaded if it has none. Leaves that are not arrays are left out.
        to: As for `put`.

    Returns:
        A `Plan`, with `copies`, `nbytes` and `moves`. For arrays that span hosts it counts every host's.

    Raises:
        PlaceError: `to` does not match the tree, names no place in this process, or does not divide a leaf.
        TypeError: A leaf is a tracer.
        ValueError: A leaf has been deleted.

    Examples:
        >>> weights = jnp.ones(256)
        >>> jaxplace.plan(weights, "cpu").nbytes, jaxplace.plan(weights, "accelerator").copies
        (1024, False)
    """
    leaves = Leaves(tree)
    found = steps(leaves, to, shape_will_do=True, skip_placed=False)
    return Plan(tuple(describe(leaves, step) for step in found))


def describe(leaves: Leaves, step: Step) -> Move:
    """Return a step in the words that `plan` shows."""
    source = whereabouts(leaves.values[step.leaf])
    return Move(leaves.path(step.leaf), source, shards.describe(step.target), step.nbytes, step.reason)


def whereabouts(leaf: object) -> str:
    """Return where a leaf is, as text."""
    if (sharding := shardings.sharding_of(leaf)) is not None:
        return shards.describe(sharding)
    return "NumPy" if is_numpy(leaf) else "no device"


def steps(leaves: Leaves, to: PyTree, *, shape_will_do: bool, skip_placed: bool) -> Iterator[Step]:
    """Yield a step for each array that has a place. Raise for whatever is wrong with a leaf or its place.

    With `shape_will_do`, a `ShapeDtypeStruct` counts as an array. With `skip_placed`, an array that is
    already committed to its place gets no step.
    """
    last_place = None
    last_source = None
    target = None
    follows_source = False  # Whether the place is a kind of memory, which keeps each leaf's sharding.
    by_kind: dict[Hashable, tuple[int, str]] = {}  # Most trees have few kinds of leaf.
    for index, (leaf, place) in enumerate(zip(leaves.values, leaves.places(to), strict=True)):
        concrete = type(leaf) is backends.ArrayImpl and not leaf.is_deleted()
        if place is None or not (concrete or is_array(leaf)):
            continue
        plain_numpy = type(leaf) is np.ndarray
        if not concrete and not plain_numpy:
            leaves.require_data(index, "move", shape_will_do=shape_will_do)
        if target is None or place is not last_place:
            target = target_for(leaves, index, place)
            last_place = place
            last_source = shardings.sharding_of(leaf)
            follows_source = bool(spelling.memory_kind(place))
        elif follows_source and (source := shardings.sharding_of(leaf)) != last_source:
            target = target_for(leaves, index, place)
            last_source = source
        kind: Hashable = index  # Leaves of one kind need the same bytes copied, for the same reason.
        if concrete:
            sharding = leaf.sharding
            committed = leaf.committed
            if skip_placed and committed and sharding == target:
                continue
            kind = sharding, committed, leaf.aval, target
        elif plain_numpy:
            kind = leaf.ctypes.data % ALIGNMENT, leaf.strides, leaf.shape, leaf.dtype, target
        if (needed := by_kind.get(kind)) is None:
            require_divisible(leaves, index, target)
            needed = by_kind[kind] = _copy_needed(leaves, index, target)
        yield Step(index, target, *needed)


def target_for(leaves: Leaves, index: int, place: Place) -> Sharding:
    """Return the sharding that `place` means for a leaf. An error names the leaf."""
    try:
        return shardings.sharding_at(place, shardings.sharding_of(leaves.values[index]))
    except ValueError as error:
        raise PlaceError(f"Cannot place {leaves.name(index)}: {error}") from None


def require_divisible(leaves: Leaves, index: int, target: Sharding) -> None:
    """Raise `PlaceError` unless a leaf's shape divides into the shards of `target`."""
    if problem := shardings.misfit(target, leaves.values[index].shape):
        raise PlaceError(f"Cannot place {leaves.name(index)}: {problem}.")


def _copy_needed(leaves: Leaves, index: int, target: Sharding) -> tuple[int, str]:
    """Return the bytes that must be copied to bring a leaf to `target`, and why."""
    leaf = leaves.values[index]
    source = shardings.sharding_of(leaf)
    if source == target:
        if getattr(leaf, "committed", True):
            return 0, "already there"
        return 0, "already there, but uncommitted"
    if any(getattr(getattr(s, "spec", None), "unreduced", None) for s in (source, target)):
        raise PlaceError(
            f"Cannot place {leaves.name(index)}: an unreduced sharding holds partial sums, not parts of the "
            "array. Use jax.sharding.reshard."
        )
    if isinstance(leaf, jax.Array) and not leaf.sharding.addressable_devices:
        raise PlaceError(
            f"Cannot place {leaves.name(index)}: it is wholly on another process's devices. "
            "Move it in that process."
        )
    shard_bytes = size_of(target.shard_shape(leaf.shape), device_dtype(leaf))
    everything = shard_bytes * target.num_devices
    if not everything:
        return 0, "empty"
    if is_numpy(leaf):
        if obstacle := _obstacle_to_sharing(leaf, target):
            return everything, obstacle
        return 0, "the CPU can use NumPy's memory"
    if source is None:
        return everything, "not on a device yet"
    if source.is_fully_addressable and not target.is_fully_addressable:
        return everything, "from one process to several"
    common = shards.overlap(source, target, leaf.shape)
    if not common.missing:
        return 0, "each device already holds its shard"
    return shard_bytes * common.missing, _difference(source, target, leaf.shape)


def _difference(source: Sharding, target: Sharding, shape: Shape) -> str:
    """Return why the shards of `source` are not those of `target`."""
    have = shards.regions(source, shape)
    want = shards.regions(target, shape)
    if not shardings.same_backend(source, target):
        return "the host and the accelerator have separate memory"
    if source.memory_kind != target.memory_kind:
        return f"from {source.memory_kind} to {target.memory_kind} memory"
    if source.shard_shape(shape) != target.shard_shape(shape):
        return f"shards of {source.shard_shape(shape)} become shards of {target.shard_shape(shape)}"
    if absent := len(want.keys() - have.keys()):
        return "another device" if len(want) == 1 else f"{absent} of {len(want)} devices hold none of it"
    return "the shards are on the devices in another order"


def _obstacle_to_sharing(leaf: HostArray | np.generic, target: Sharding) -> str | None:
    """Return why `target` cannot adopt a NumPy array's memory, or None if it can."""
    if backends.is_accelerator(shardings.first_device(target)):
        return "NumPy's memory is not the accelerator's"
    if not target.is_fully_addressable:
        return "from one process to several"
    if leaf.dtype != device_dtype(leaf):
        return f"JAX turns {leaf.dtype} into {device_dtype(leaf)}"
    if not isinstance(leaf, np.ndarray):
        return "a NumPy scalar has no memory to share"
    if jax.dtypes.itemsize_bits(leaf.dtype) < 8:
        return f"JAX packs {leaf.dtype} and NumPy does not"
    for region in shards.regions(target, leaf.shape).values():
        shard = shardings.cut(np.asarray(leaf), region)
        if not shard.flags.c_contiguous:
            return "its shards are not contiguous in NumPy's memory"
        if shard.ctypes.data % ALIGNMENT:
            return f"NumPy's memory is not aligned to {ALIGNMENT} bytes"
    return None
