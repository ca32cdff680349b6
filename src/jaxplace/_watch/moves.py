"""Makes events of an array on its way to a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import jax

from jaxplace._devices.labels import device_label
from jaxplace._ledger.ledger import Entry, Ledger
from jaxplace._ledger.transfers import Transfer
from jaxplace._model import events
from jaxplace._model.events import LARGE
from jaxplace._model.labels import HOST
from jaxplace._model.sites import Site
from jaxplace._runtime.context import current
from jaxplace._types import HostArray
from jaxplace._watch.new_arrays import NewArrays
from jaxplace._watch.reshards import Reshards
from jaxplace._watch.sinks import Emit
from jaxplace._watch.uploads import Uploads
from jaxplace._watch.waits import Waits


@dataclass
class Moves:
    """Tells uploads, moves between accelerators and moves to the CPU apart, and reports each."""

    _emit: Emit
    _ledger: Ledger
    _waits: Waits
    _uploads: Uploads
    _new_arrays: NewArrays
    _used: Callable[[Sequence[Entry | None]], None]

    def __post_init__(self) -> None:
        self._reshards = Reshards(self._emit, self._waits)

    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool) -> None:
        """Report a transfer. `whole` is false if a copy of the same array stays where it is."""
        value, source, target, kept, nbytes = transfer
        # A committed array may be sent to another host on purpose. A default_device block is blamed itself.
        is_intended = getattr(value, "committed", False) or current.get().request
        if not target.location.devices and not is_intended:
            self._emit(events.RemoteDeviceUse(site, device_label(next(iter(target.sharding.device_set)))))
        if source is None:
            if target.in_accelerator_memory:
                self._emit(events.Upload(site, HOST, target.location.memory_label), nbytes)
                if target.nbytes >= LARGE:
                    self._uploaded(transfer, site)
            return
        entry = self._ledger.entries.get(id(value))
        if not by_jit:
            self._used([entry])
        if entry and nbytes and source.in_accelerator_memory and target.in_accelerator_memory:
            self._reshards.moved(site, transfer, entry, by_jit)
        if nbytes and (source.in_accelerator_memory or target.in_accelerator_memory):
            move = events.Move(site, source.location.memory_label, target.location.memory_label)
            if entry and source.in_accelerator_memory and not target.location.accelerator:
                self._to_cpu(move, entry, nbytes, by_jit)
            else:
                self._emit(move, nbytes)
                if nbytes >= LARGE and not source.location.accelerator:
                    self._uploaded(transfer, site)
        if entry and whole and not kept and target.location.devices and source.in_accelerator_memory:
            self._new_arrays.moved(entry, target, site)

    def _uploaded(self, transfer: Transfer, site: Site) -> None:
        value = cast("HostArray | jax.Array", transfer.value)
        self._uploads.uploaded(site, value, transfer.target.location.memory_label, transfer.nbytes)

    def _to_cpu(self, move: events.Move, entry: Entry, nbytes: int, by_jit: bool) -> None:
        """Report a move to the CPU backend. JAX reads the array and uploads it, so the host waits."""
        history = entry.details()
        if history.fetched:  # A GPU's array keeps the value that it has sent.
            return
        history.fetched = True
        self._emit(move, nbytes, syncs=1)
        self._waits.waited(move.site, [entry], 0.0)
        if by_jit and not current.get().request and (route := route_of(entry)):
            self._emit(events.Detour(move.site, route), nbytes)


def route_of(entry: Entry) -> tuple[Site, ...]:
    """Return the lines of the eager operations that made an array.

    There are none if a jitted function had a part in it, or if it was there before the watch.
    """
    origin = entry.origin
    if origin.producer:
        return origin.producer.route
    return (origin.site,) if origin.site.file else ()
