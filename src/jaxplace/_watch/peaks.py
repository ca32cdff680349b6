"""Lists what holds a device's memory, by the names that the arrays have as arguments of a step."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxplace._jax import backends
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, History, Ledger
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.memory import Named
from jaxplace._model.programs import Program
from jaxplace._model.sites import Site
from jaxplace._watch.provenance import HeldArray, Provenance

_MOST_NAMED = 2_000  # A 7B model with Adam has about 800.


class Snapshot(NamedTuple):
    """The contents of a memory at one moment.

    An array may get its name only later, so this keeps each one's history, where that will be written.
    """

    arrays: list[tuple[History, Site, int]]
    temporaries: list[Named]
    causes: Callable[[], list[Cause]] = list

    def named(self) -> list[Named]:
        """Return the holders by name and line, largest first."""
        sums = collections.Counter[tuple[str, Site]]()
        for history, site, nbytes in self.arrays:
            sums[history.name, site] += nbytes
        found = [Named(name, site, nbytes) for (name, site), nbytes in sums.items()] + self.temporaries
        found.sort(key=lambda holder: -holder.nbytes)
        if rest := sum(holder.nbytes for holder in found[_MOST_NAMED:]):
            return [*found[:_MOST_NAMED], Named("", Site(), rest)]
        return found[:_MOST_NAMED]


def name_inputs(program: Program, entries: Sequence[Entry | None]) -> None:
    """Give a call's arrays the paths of its arguments, unless an earlier call has named them."""
    for argument, entry in zip(reversed(program.arguments), reversed(entries), strict=False):
        if entry and argument.path:
            history = entry.details()
            history.name = history.name or argument.path


def take(ledger: Ledger, memory: str, provenance: Provenance, running: Launch | None) -> Snapshot:
    """Return what is in a memory now, during the call `running`. Only a dry run has causes."""
    entries = list(_entries_in(ledger, memory))
    arrays = [(entry.details(), entry.origin.site, entry.origin.shard_bytes) for entry in entries]
    temporaries = [
        Named("", account.site, nbytes, True)
        for account, nbytes in ledger.held.items()
        if account.temporaries and memory in account.memories
    ]
    if not backends.choice.dry:
        return Snapshot(arrays, temporaries)
    inside = provenance.temporaries(running) if running and temporaries else []
    # The ledger counts among a call's temporaries the inputs that it had to bring to the device.
    brought = sum(holder.nbytes for holder in temporaries) - sum(cause.nbytes for cause in inside)
    if running and brought:
        inside.append(Cause(causes.BATCH, running.site, brought, "inputs copied for the call", arrays=0))
    held = [provenance.hold(entry, running) for entry in entries]
    return Snapshot(arrays, temporaries, functools.partial(_causes, provenance, held, inside))


def _causes(provenance: Provenance, held: list[HeldArray], inside: list[Cause]) -> list[Cause]:
    return provenance.explain(held) + inside


def _entries_in(ledger: Ledger, memory: str) -> Iterator[Entry]:
    """Yield the arrays in a memory, but only the first of those that share a buffer."""
    counted: set[int] = set()
    for entry in ledger.entries.values():
        if memory in entry.origin.account.memories:
            buffers = entry.details().buffers or {}
            shared = {id(buffer) for buffer in buffers.values() if memory in buffer.account.memories}
            if not shared & counted:
                yield entry
                counted |= shared
