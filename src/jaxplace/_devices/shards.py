"""Works out which part of an array each device holds, and what two shardings have in common."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax.sharding import Sharding

from jaxplace._devices.labels import is_local, local_index, platform_of
from jaxplace._jax import internals
from jaxplace._text import printable
from jaxplace._types import Device, Shape

Region: TypeAlias = tuple[tuple[int, int], ...]  # The start and stop of a shard along each axis.


@functools.lru_cache(maxsize=1024)
def single(device: Device, memory_kind: str | None = None) -> Sharding:
    """Return the sharding of an array that is whole on `device`."""
    sharding: Sharding = jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)
    return sharding


@functools.lru_cache(maxsize=4096)
def regions(sharding: Sharding, shape: Shape) -> dict[Device, Region]:
    """Return the part of the array that each device holds, in every process."""
    return {
        device: region_of(index or (), shape) for device, index in sharding.devices_indices_map(shape).items()
    }


def region_of(index: tuple[slice, ...], shape: Shape) -> Region:
    """Return the bounds of the part of an array that `index` selects."""
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


class Overlap(NamedTuple):
    """The part of a target sharding that a source has. Every process gets the same, so all act alike."""

    held: frozenset[Device]  # The target's devices that have their shard already, in the right memory.
    covered: frozenset[Device]  # Those, and the ones that can cut theirs from a larger shard.
    missing: int  # How many are not in `held`.
    shards_at_hand: bool  # Whether each shard of the target is a shard of the source, in the same process.


@functools.lru_cache(maxsize=4096)
def overlap(source: Sharding, target: Sharding, shape: Shape) -> Overlap:
    """Compare where an array's shards are with where they are wanted."""
    have = regions(source, shape)
    want = regions(target, shape)
    common: set[Device] = set()
    if source.memory_kind == target.memory_kind:
        common = want.keys() & have.keys()
    held = frozenset(device for device in common if have[device] == want[device])
    covered = frozenset(device for device in common if _contains(have[device], want[device]))
    at_hand = {(device.process_index, region) for device, region in have.items()}
    all_at_hand = all((device.process_index, region) in at_hand for device, region in want.items())
    return Overlap(held, covered, len(want) - len(held), all_at_hand)


def _contains(outer: Region, inner: Region) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


@functools.lru_cache(maxsize=1024)
def describe(sharding: Sharding) -> str:
    """Return a sharding as text, such as `gpu:0`, `gpu:0-3 P('x',)` or `gpu:0 pinned_host`."""
    if sharding.memory_kind in (None, "device"):
        return describe_devices(sharding)
    return f"{describe_devices(sharding)} {sharding.memory_kind}"


def describe_devices(sharding: Sharding) -> str:
    """Return what `describe` does, without the kind of memory."""
    devices = internals.device_order(sharding)
    local = [device for device in devices if is_local(device)]
    text = _ranges(local)
    if len(local) < len(devices):
        text = f"{text} + {len(devices) - len(local)} remote".removeprefix(" + ")
    if len(devices) == 1:
        return text
    if sharding.is_fully_replicated:
        return f"{text} replicated"
    return f"{text} {printable(str(getattr(sharding, 'spec', 'sharded')))}"


def _ranges(devices: Sequence[Device]) -> str:
    """Return local devices as text such as `gpu:0-2,5`, in the order given."""
    if not devices:
        return ""
    ranges = []
    # Consecutive numbers are all at the same distance from their positions.
    for _, group in itertools.groupby(enumerate(map(local_index, devices)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        text = f"{first}-{rest[-1]}" if rest else str(first)
        ranges.append(text)
    return f"{platform_of(devices[0])}:{','.join(ranges)}"
