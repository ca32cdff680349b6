"""Works out what a transfer sends, what it shares with its source, and what room it needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import Call
from jaxplace._observe import footprint
from jaxplace._observe.footprint import Footprint, Location
from jaxplace._observe.ledger import Buffer, Ledger
from jaxplace._observe.sites import UNKNOWN
from jaxplace._observe.suspects import LARGE, Suspects
from jaxplace._place import places
from jaxplace._place.scope import requested
from jaxplace._trace.model import HOST, Kind


class Moves:
    def __init__(self, emit: Callable[..., None], ledger: Ledger, suspects: Suspects) -> None:
        self.emit, self.ledger, self.suspects = emit, ledger, suspects

    def bring_inputs(self, call: Call, location: Location, site: int) -> int:
        """Count the inputs that had to travel. Returns the bytes that their copies take on each device."""
        moves = [(source, footprint.of_array(result)) for source, result in call.arrivals]
        if len(location.devices) == 1:
            moved_by_python = {id(source) for source, _ in moves}
            for position, value in enumerate(call.inputs):
                if id(value) in moved_by_python or (
                    call.program and position not in call.program.used_inputs
                ):
                    continue
                if type(value) is ArrayImpl:
                    if (
                        value.is_deleted()
                        or self.ledger.find(value).footprint.location.devices == location.devices
                    ):
                        continue
                elif not isinstance(value, np.ndarray | np.generic | int | float | complex):
                    continue
                moves.append((value, footprint.of_value(value, location.devices[0])))
        passing = 0
        for source, target in moves:
            if self.count(source, target, site, staging=location.accelerator)[1]:
                passing += target.shard_bytes
        return passing

    def count(
        self, source: Any, target: Footprint, site: int, *, staging: bool = True, copies: bool = False
    ) -> tuple[Sequence[Buffer], Sequence[str]]:
        """Count one transfer. Returns the buffers that the result shares, and the memories that it needs."""
        there, memories = target.location.memory_label, target.location.memories
        # A committed array may be sent to another host on purpose. A default_device block is blamed itself.
        if not memories and not (type(source) is ArrayImpl and source.committed) and not requested.get():
            self.emit((Kind.REMOTE, site, "", remote_label(target.target), "", UNKNOWN))
        if type(source) is not ArrayImpl:
            if target.in_accelerator_memory:
                nbytes = target.shard_bytes * len(memories)
                self.emit((Kind.UPLOAD, site, HOST, there, "", UNKNOWN), nbytes)
                if target.nbytes >= LARGE:
                    self.suspects.large_upload(site, source, there, nbytes)
            return (), memories
        entry = self.ledger.entries.get(id(source))
        origin = entry.footprint if entry else footprint.of_array(source)
        needed, travelling = _difference(origin, target)
        if travelling and (origin.in_accelerator_memory or target.in_accelerator_memory):
            nbytes, key = (
                travelling * target.shard_bytes,
                (Kind.MOVE, site, origin.location.memory_label, there),
            )
            # Between backends JAX reads the array and uploads it, which makes the host wait.
            waits = entry is not None and origin.in_accelerator_memory and not target.location.accelerator
            self.emit((*key, "", UNKNOWN), nbytes, syncs=waits)
            if entry and waits:
                self.suspects.stalls.synced(site, entry.buffers, 0.0)
            if entry and nbytes >= LARGE and not origin.location.accelerator:
                self.suspects.large_upload(site, entry.buffers[0], there, nbytes)
        if entry and len(needed) < len(memories) and not copies:
            return entry.buffers, needed
        if entry and staging and needed and origin.nbytes >= LARGE and origin.in_accelerator_memory:
            self.suspects.left_behind(entry, target, site)
        return (), memories


def room_needed(sources: Sequence[Any], targets: Sequence[Any]) -> dict[str, int]:
    """The bytes that each memory must have free for `sources` to go to `targets`."""
    wanted: dict[str, int] = {}
    for source, target in zip(sources, targets, strict=True):
        if isinstance(target, jax.Device | jax.sharding.Sharding) and hasattr(source, "nbytes"):
            try:
                where = footprint.of_value(source, target)
            except ValueError:
                continue  # It does not divide, which JAX is about to say better.
            on_device = type(source) is ArrayImpl
            needed = (
                _difference(footprint.of_array(source), where)[0] if on_device else where.location.memories
            )
            for memory in needed:
                wanted[memory] = wanted.get(memory, 0) + where.shard_bytes
    return wanted


def remote_label(target: Any) -> str:
    return places.label(target if isinstance(target, jax.Device) else next(iter(target.device_set)))


@functools.lru_cache(maxsize=4096)
def _difference(source: Footprint, target: Footprint) -> tuple[tuple[str, ...], int]:
    """The memories in which `target` needs a new buffer, and how many of those must be sent their data."""
    same_kind = source.in_accelerator_memory == target.in_accelerator_memory
    held, wanted = source.slices() if same_kind else {}, target.slices()
    needed, travelling = [], 0
    for device, memory in zip(target.location.devices, target.location.memories, strict=True):
        if held.get(device) != wanted[device]:
            needed.append(memory)
            bounds = zip(held.get(device, ()), wanted[device], strict=False)
            travelling += device not in held or any(a > c or d > b for (a, b), (c, d) in bounds)
    return tuple(needed), travelling
