"""Works out what a transfer sends, what it shares with its source, and what room it needs."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import Sharding

from jaxplace._devices import shards
from jaxplace._jax.backends import ArrayImpl
from jaxplace._ledger import footprint
from jaxplace._ledger.footprint import Footprint
from jaxplace._types import Device


class Transfer(NamedTuple):
    """One value on its way to some devices."""

    value: object
    source: Footprint | None  # None for a NumPy array or a Python number.
    target: Footprint
    kept: frozenset[Device]  # The target's devices that have their shard already.
    nbytes: int  # Sent, over all devices.

    @property
    def new_memories(self) -> list[str]:
        """The memories in which the result needs a new buffer."""
        places = zip(self.target.location.devices, self.target.location.memories, strict=True)
        return [memory for device, memory in places if device not in self.kept]


def plan(value: object, target: Footprint) -> Transfer:
    """Return the transfer that would give `value` the footprint `target`."""
    if type(value) is not ArrayImpl:
        return Transfer(value, None, target, frozenset(), target.shard_bytes * len(target.location.devices))
    source = footprint.of_array(value)
    return Transfer(value, source, target, *_difference(source, target))


@functools.lru_cache(maxsize=4096)
def _difference(source: Footprint, target: Footprint) -> tuple[frozenset[Device], int]:
    """Return the target's devices that have their shard already, and the bytes that must be sent."""
    overlap = shards.overlap(source.sharding, target.sharding, target.shape)
    local = target.location.devices
    return overlap.held.intersection(local), target.shard_bytes * len(set(local) - overlap.covered)


def room_needed(values: Sequence[object], targets: Sequence[Sharding | Device]) -> dict[str, int]:
    """Return the bytes that each memory must have free for `values` to go to `targets`."""
    wanted: dict[str, int] = collections.defaultdict(int)
    for value, target in zip(values, targets, strict=True):
        if isinstance(target, jax.Device | Sharding) and hasattr(value, "nbytes"):
            try:
                where = footprint.of_value(value, target)
            except ValueError:
                continue  # It does not divide, which JAX is about to say better.
            for memory in plan(value, where).new_memories:
                wanted[memory] += where.shard_bytes
    return wanted
