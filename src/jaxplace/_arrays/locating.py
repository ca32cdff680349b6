"""Defines `where` and `assert_on`."""

import collections

import jax
from jax.sharding import Sharding

from jaxplace._arrays import planning, shardings
from jaxplace._arrays.leaves import Leaves, is_array, is_numpy, size_of
from jaxplace._devices import shards
from jaxplace._devices.labels import device_label, platform_of
from jaxplace._errors import CheckError, PlaceError
from jaxplace._jax import backends
from jaxplace._place import places, spelling
from jaxplace._place.places import Place
from jaxplace._sizes import format_size
from jaxplace._text import listing, plural, table
from jaxplace._types import PyTree, Shaped


def where(tree: PyTree) -> None:
    """Print where each array in `tree` is, and how much of it each of this process's devices holds.

    Each row gives the path, dtype and shape, bytes, devices, commitment and kind of memory. An uncommitted
    array goes wherever its next operation runs. An array that appears twice counts once in the totals. No
    data is read, and a deleted array is listed as such. In a notebook the table scrolls and does not wrap.

    Raises:
        TypeError: A leaf is a tracer.

    Examples:
        >>> jaxplace.where({"w": jnp.ones(256)})
        path   shape           bytes  devices  committed  memory
        ['w']  float32[256]  1.0 KiB  gpu:0    no         device
        ...
    """
    from rich.console import Console

    leaves = Leaves(tree)
    rows = []
    present = {}  # By identity, so that an array counts once. Each use of a mere shape counts.
    for index, leaf in enumerate(leaves.values):
        if not is_array(leaf):
            continue
        if isinstance(leaf, jax.core.Tracer):
            leaves.require_data(index, "locate")
        deleted = isinstance(leaf, jax.Array) and leaf.is_deleted()
        kind = f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
        size = format_size(size_of(leaf.shape, leaf.dtype))
        rows.append((leaves.path(index) or "(root)", kind, size, *_location(leaf, deleted)))
        if not deleted:
            identity = index if isinstance(leaf, jax.ShapeDtypeStruct) else id(leaf)
            present[identity] = leaf
    shown = table(("path", "shape", "bytes", "devices", "committed", "memory"), rows)
    text = f"{shown}\n\n{_totals(list(present.values()))}" if rows else "No arrays."
    Console().print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)


def assert_on(tree: PyTree, place: PyTree) -> None:
    """Raise unless every array in `tree` is at `place`. Reads no data and waits for nothing.

    Args:
        tree: A pytree. NumPy arrays are on `"cpu"`. Leaves that are not arrays are ignored.
        place: A place, or a prefix or function that gives places, as `put` takes. A platform such as `"gpu"`
            accepts any sharding over its devices. `"gpu:1"` or a `jax.Device` accepts that device alone. A
            sharding accepts those that put the same shards on the same devices. `"pinned_host"` and
            `"device"` look only at the kind of memory; an offloaded array is not on `"gpu"`.

    Raises:
        CheckError: An `AssertionError` that names the arrays that are elsewhere.
        PlaceError: `place` does not match the tree, or names no place in this process.
        TypeError: A leaf is a tracer, or `tree` is an object that is neither an array nor a pytree.
        ValueError: A leaf has been deleted.

    Examples:
        >>> jaxplace.assert_on({"w": jnp.ones(8), "batch": np.ones(8)}, {"w": "accelerator", "batch": "cpu"})
    """
    leaves = Leaves(tree)
    if leaves.structure.num_nodes == len(leaves.values) == 1 and not is_array(tree):
        raise TypeError(
            f"A {type(tree).__name__} is neither an array nor a pytree, so there is nothing to check. "
            "Pass the arrays that it holds."
        )
    elsewhere = []
    for index, (leaf, wanted) in enumerate(zip(leaves.values, leaves.places(place), strict=True)):
        if wanted is None or not is_array(leaf):
            continue
        leaves.require_data(index, "locate", shape_will_do=True)
        try:
            if not _is_at(leaf, wanted):
                elsewhere.append(
                    f"{leaves.name(index)} is on {planning.whereabouts(leaf)}, not {_name(wanted)}"
                )
        except PlaceError as error:
            raise PlaceError(f"Cannot check {leaves.name(index)}: {error}") from None
    if elsewhere:
        raise CheckError(
            f"{plural(len(elsewhere), 'array is', 'arrays are')} elsewhere:{listing(elsewhere, most=20)}\n"
            "jaxplace.put moves arrays, and jaxplace.create makes them in place."
        )


def _location(leaf: Shaped, deleted: bool) -> tuple[str, str, str]:
    """Return a leaf's cells in the columns "devices", "committed" and "memory"."""
    if deleted:
        return "deleted", "-", "-"
    sharding = shardings.sharding_of(leaf)
    if sharding is None:
        return planning.whereabouts(leaf), "-", "-"
    committed = "-"
    if isinstance(leaf, jax.Array):
        committed = "yes" if leaf.committed else "no"
    return shards.describe_devices(sharding), committed, sharding.memory_kind or "device"


def _totals(present: list[Shaped]) -> str:
    """Return a table of the bytes that these arrays take in each memory."""
    totals: collections.Counter[tuple[str, int, str]] = collections.Counter()
    for leaf in present:
        sharding = shardings.sharding_of(leaf)
        if sharding is None:
            name = planning.whereabouts(leaf)
            totals[name, 0, name] += size_of(leaf.shape, leaf.dtype)
            continue
        nbytes = size_of(sharding.shard_shape(leaf.shape), leaf.dtype)
        for device in places.devices(sharding):
            name = shards.describe(shards.single(device, sharding.memory_kind))
            totals[platform_of(device), device.id, name] += nbytes
    return table(("total on", "bytes"), [(key[2], format_size(totals[key])) for key in sorted(totals)])


def _is_at(leaf: Shaped, place: Place) -> bool:
    """Return whether `leaf` is at `place`, by the rules that `assert_on` gives."""
    sharding = shardings.sharding_of(leaf)
    if kind := spelling.memory_kind(place):
        return sharding is not None and sharding.memory_kind == kind
    target = shardings.sharding_at(place)
    if isinstance(place, str) and spelling.parse(place).number is None:
        if sharding is None:
            return is_numpy(leaf) and not backends.is_accelerator(shardings.first_device(target))
        return shardings.same_backend(sharding, target) and not shardings.is_offloaded(sharding)
    if sharding is None or sharding.memory_kind != target.memory_kind or shardings.misfit(target, leaf.shape):
        return False
    return sharding == target or shards.regions(sharding, leaf.shape) == shards.regions(target, leaf.shape)


def _name(place: Place) -> str:
    if isinstance(place, str):
        return place.strip().lower()
    return shards.describe(place) if isinstance(place, Sharding) else device_label(place)
