"""Traces an out-of-memory error to its allocation.

A GPU reports it late: the call returns arrays that hold the error, as does all work on them, and a later read
raises it. XLA calls those arrays poisoned.
"""

import collections
import math
import re

import jax

from jaxplace._devices.labels import device_label
from jaxplace._jax import backends
from jaxplace._jax.arrays import is_poisoned
from jaxplace._ledger import bookkeeper
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Ledger, holders
from jaxplace._model.events import LARGE, AllocationFailure
from jaxplace._model.labels import on_accelerator
from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._watch import programs
from jaxplace._watch.sinks import Emit

_OF_A_KERNEL = re.compile(r"shared memory|\b[vs]mem\b", re.IGNORECASE)  # No array of the program's is there.
_WANTED = re.compile(r"allocat\w* (?:request for )?([\d.]+) ?(?:([KMGT])i?B?|bytes|B)\b")
_MOST_REMEMBERED = 4096
_MOST_HOLDERS = 5


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a device's memory is full. The stand-in's limit does not count."""
    text = str(error) if isinstance(error, jax.errors.JaxRuntimeError | ValueError) else ""
    if bookkeeper.SIMULATED in text or _OF_A_KERNEL.search(text.partition("\n")[0]):
        return False
    # The stand-in's own client has other words for it.
    return "RESOURCE_EXHAUSTED" in text or (backends.simulated() and "Out of memory allocating" in text)


class Failures:
    """Reports allocations that fail, on a real device or on the stand-in."""

    def __init__(self, emit: Emit, ledger: Ledger) -> None:
        self._emit = emit
        self._ledger = ledger
        self._requests: collections.deque[tuple[int, Site]] = collections.deque(maxlen=_MOST_REMEMBERED)

    def note(self, launch: Launch) -> None:
        """Remember the large allocations of a call, so that an error's size can lead back to it."""
        if launch.producer.location.accelerator:
            sizes = {launch.temporary_bytes, *(origin.shard_bytes for origin in launch.origins)}
            self._requests.extend((nbytes, launch.producer.site) for nbytes in sizes if nbytes >= LARGE)

    def report_simulated(self, memory: str, nbytes: int, call: bookkeeper.Pending | None) -> None:
        """Report that the stand-in had no room for `nbytes` more."""
        site = stack.here()
        largest = tuple(holders(self._ledger.held, memory)[:_MOST_HOLDERS])
        program = None
        if call is not None:
            executable, inputs = call
            program = programs.outline(executable, site, inputs, programs.devices_of(inputs))
        self._emit(AllocationFailure(site, memory, "", largest, program, self._ledger.level[memory]), nbytes)

    def report_real(self, error: BaseException, raised_at: Site | None) -> None:
        """Report a device's own error, at the line that made the allocation if that can be found."""
        self._ledger.sweep()
        levels = self._ledger.level
        first_device = device_label(jax.local_devices()[0])
        memory = max(filter(on_accelerator, levels), key=levels.__getitem__, default=first_device)
        raised_at = raised_at or stack.here()
        poisoned = [entry for entry in list(self._ledger.entries.values()) if _is_poisoned(entry)]
        accounts = collections.Counter(self._ledger.held)
        for entry in poisoned:  # These never got their memory.
            accounts[entry.origin.account] -= entry.origin.shard_bytes
        held = holders(+accounts, memory)
        self._emit(
            AllocationFailure(
                self._allocation_site(error, poisoned) if poisoned else raised_at,
                memory,
                message=str(error).splitlines()[0][:200],
                holders=tuple(held[:_MOST_HOLDERS]),
                held=sum(holder.nbytes for holder in held),
                raised_at=raised_at if poisoned else None,
            )
        )

    def _allocation_site(self, error: BaseException, poisoned: list[Entry]) -> Site:
        """Return the line that failed. Its own array may be gone, so go by the size in the message too."""
        wanted = 0.0
        if match := _WANTED.search(str(error)):
            wanted = float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")
        asked = [site for nbytes, site in self._requests if math.isclose(nbytes, wanted, rel_tol=0.01)]
        sites = [entry.origin.site for entry in poisoned]  # Oldest first.
        for site in sites:
            if site in asked:
                return site
        return asked[-1] if asked else sites[0]


def _is_poisoned(entry: Entry) -> bool:
    array = entry()
    return (
        isinstance(array, jax.Array) and on_accelerator(entry.footprint.location.label) and is_poisoned(array)
    )
