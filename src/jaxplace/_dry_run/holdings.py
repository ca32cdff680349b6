"""Reads the ledger for a dry run's loops, and adds to it what their skipped iterations would have kept."""

import collections
import time

import jax

from jaxplace._dry_run.recycling import Recycler
from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.ledger import holders
from jaxplace._model.events import Growth
from jaxplace._model.labels import on_accelerator
from jaxplace._model.sites import Line
from jaxplace._watch.watcher import Watcher

_KEPT_FOR = "_jaxplace_skipped"  # An attribute of an array.


class _SkippedArrays:
    """Stands in the ledger for the arrays that skipped iterations would have made."""


class Holdings:
    """What the program's lines hold on the accelerator."""

    def __init__(self, watcher: Watcher, recycler: Recycler) -> None:
        self._watcher = watcher
        self._recycler = recycler

    def peak(self) -> int:
        """Return the most that any accelerator has held."""
        gauges = (
            item for recorder in self._watcher.sinks.recorders for item in list(recorder.gauges.items())
        )
        return max((gauge.peak for name, gauge in gauges if on_accelerator(name)), default=0)

    def by_line(self) -> dict[Line, int]:
        """Return what each line holds on the fullest accelerator."""
        ledger = self._watcher.ledger
        held: dict[Line, int] = collections.defaultdict(int)
        with self._watcher.books.lock:
            ledger.sweep()
            fullest = max(filter(on_accelerator, ledger.level), key=ledger.level.__getitem__, default="")
            for holder in holders(ledger.held, fullest):
                held[holder.site.location] += holder.nbytes
        return dict(held)

    def add(self, line: Line, nbytes: int) -> int:
        """Count more bytes for a line, and return those that were added.

        They are freed with the older half of its live arrays, which the list that grew must be holding.
        """
        ledger = self._watcher.ledger
        with self._watcher.books.lock:
            self._recycler.stop_recycling_all()
            ledger.sweep()
            made = [entry for entry in ledger.entries.values() if entry.origin.site.location == line]
            # They are held from here on, since another thread may drop one at any moment.
            arrays = [
                (entry.origin, array)
                for entry in made
                if entry.footprint.in_accelerator_memory and isinstance(array := entry(), jax.Array)
            ]
            if not arrays:
                return 0
            like = max((origin for origin, _ in arrays), key=lambda origin: origin.shard_bytes)
            if most_items := self._most_items(line):
                nbytes = min(nbytes, max(0, most_items - len(arrays)) * like.shard_bytes)
            skipped = _SkippedArrays()
            for _, array in arrays[: max(1, len(arrays) // 2)]:
                vars(array).setdefault(_KEPT_FOR, []).append(skipped)
            where = Footprint(like.footprint.location, like.footprint.sharding, (nbytes,), nbytes, nbytes)
            ledger.add_owned(skipped, like.site, where, "kept by skipped iterations")
            self._watcher.calls.levels.measure(where.location.memories, time.time())
        return nbytes

    def _most_items(self, line: Line) -> int:
        """Return the limit of the deque that keeps a line's arrays, if the watch has found one, or else 0."""
        tallies = (
            tally for recorder in self._watcher.sinks.recorders for tally in recorder.process.of(Growth)
        )
        return max((tally.event.most_items for tally in tallies if tally.site.location == line), default=0)
