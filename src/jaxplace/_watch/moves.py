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
from jaxplace._watch.uploads import Uploads
from jaxplace._watch.waits import Emit, Waits


@dataclass
class Moves:
    _emit: Emit
    _ledger: Ledger
    _waits: Waits
    _uploads: Uploads
    _new_arrays: NewArrays
    _used: Callable[[Sequence[Entry | None]], None]

    def __post_init__(self) -> None:
        self._reshards = Reshards(self._emit, self._waits)

    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool) -> None:
        """`whole` is false if a copy of the same array stays where it is."""
        value, source, target, kept, nbytes = transfer
        there = target.location.memory_label
        # A committed array may be sent to another host on purpose. A default_device block is blamed itself.
        if (
            not target.location.devices
            and not getattr(value, "committed", False)
            and not current.get().request
        ):
            self._emit(events.RemoteDeviceUse(site, device_label(next(iter(target.sharding.device_set)))))
        if source is None:
            if target.in_accelerator_memory:
                self._emit(events.Upload(site, HOST, there), nbytes)
                if target.nbytes >= LARGE:
                    self._uploads.uploaded(site, cast("HostArray | jax.Array", value), there, nbytes)
            return
        entry = self._ledger.entries.get(id(value))
        if not by_jit:
            self._used([entry])
        if entry and nbytes and source.in_accelerator_memory and target.in_accelerator_memory:
            self._reshards.moved(site, transfer, entry, by_jit)
        if nbytes and (source.in_accelerator_memory or target.in_accelerator_memory):
            # Between backends JAX reads the array and uploads it, which makes the host wait.
            waits = entry is not None and source.in_accelerator_memory and not target.location.accelerator
            if entry and waits:  # A GPU's array then keeps the value, so it is sent only once.
                waits, entry.details().fetched = not entry.details().fetched, True
                nbytes *= waits
            if nbytes:
                self._emit(events.Move(site, source.location.memory_label, there), nbytes, syncs=waits)
            if entry and waits:
                self._waits.waited(site, [entry], 0.0)
                if by_jit and not current.get().request and (route := route_of(entry)):
                    self._emit(events.Detour(site, route), nbytes)
            if nbytes >= LARGE and not source.location.accelerator:
                self._uploads.uploaded(site, cast("HostArray | jax.Array", value), there, nbytes)
        if entry and whole and not kept and target.location.devices and source.in_accelerator_memory:
            self._new_arrays.moved(entry, target, site)


def route_of(entry: Entry) -> tuple[Site, ...]:
    """Nothing for what a jitted function had a part in, or what was there before the watch."""
    origin = entry.origin
    return origin.producer.route if origin.producer else (origin.site,) * bool(origin.site.file)
