"""Tells a dry run about each call, and gives it a view of the accelerator's memory."""

import collections
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax

from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger.bookkeeper import Bookkeeper
from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, holders
from jaxplace._model.events import LARGE, Call
from jaxplace._model.labels import on_accelerator
from jaxplace._model.sites import Line
from jaxplace._watch.call_records import CallRecord
from jaxplace._watch.levels import Levels
from jaxplace._watch.sinks import Sinks

_KEPT_FOR = "_jaxplace_skipped"  # An attribute of an array.


class ObservedCall(NamedTuple):
    """One call on the accelerator."""

    event: Call
    runs: int  # How often this line has called this function.
    executable: int  # The number of the compiled program.
    is_large: bool
    has_static_arguments: bool
    carries_state: bool
    takes_large_arrays: bool
    large_inputs: list[int]  # As `MemoryView.large_arrays` numbers them.

    @classmethod
    def of(
        cls, launch: Launch, record: CallRecord, dispatch: Dispatch, entries: Sequence[Entry | None]
    ) -> "ObservedCall":
        """Describe a call that has just been made."""
        executable = launch.executable
        return cls(
            record.event,
            launch.producer.runs,
            executable=executable.number if executable else 0,
            is_large=executable is not None and executable.is_large,
            has_static_arguments=bool(dispatch.function.static_positions or dispatch.function.static_names),
            carries_state=launch.producer.carries_state,
            takes_large_arrays=bool(record.large_inputs),
            large_inputs=[id(entries[position]) for position in record.large_inputs],
        )


class Observer(Protocol):
    """Follows a dry run. It is called in the program's own thread, with the bookkeeper's lock held."""

    def called(self, call: ObservedCall, /) -> None: ...
    def made_up(self, array: jax.Array, /) -> None: ...


class _SkippedArrays:
    """Stands in the ledger for the arrays that skipped iterations would have made."""


class MemoryView:
    """Reads the ledger for a dry run, and adds to it what skipped iterations would have kept."""

    def __init__(self, books: Bookkeeper, sinks: Sinks, levels: Levels) -> None:
        self._books = books
        self._sinks = sinks
        self._levels = levels
        self._permanent: list[_SkippedArrays] = []

    def peak(self) -> int:
        """Return the most that any accelerator has held."""
        gauges = (item for recorder in self._sinks.recorders for item in list(recorder.gauges.items()))
        return max((gauge.peak for name, gauge in gauges if on_accelerator(name)), default=0)

    def held_by_line(self) -> dict[Line, int]:
        """Return what each line holds on the fullest accelerator."""
        ledger = self._books.ledger
        held: dict[Line, int] = collections.defaultdict(int)
        with self._books.lock:
            ledger.sweep()
            fullest = max(filter(on_accelerator, ledger.level), key=ledger.level.__getitem__, default="")
            for holder in holders(ledger.held, fullest):
                held[holder.site.location] += holder.nbytes
        return dict(held)

    def large_arrays(self) -> set[int]:
        """Return a number for each large array that is alive."""
        with self._books.lock:
            return {
                id(entry) for entry in self._books.ledger.entries.values() if entry.footprint.nbytes >= LARGE
            }

    def hold(self, line: Line, nbytes: int, permanently: bool) -> None:
        """Count more bytes for a line, until the older half of its live arrays are gone."""
        ledger = self._books.ledger
        with self._books.lock:
            ledger.sweep()
            made = [entry for entry in ledger.entries.values() if entry.origin.site.location == line]
            arrays = [
                entry
                for entry in made
                if entry.footprint.in_accelerator_memory and isinstance(entry(), jax.Array)
            ]
            if not arrays:
                return
            skipped = _SkippedArrays()
            if permanently:
                self._permanent.append(skipped)
            for entry in arrays[: max(1, len(arrays) // 2)]:
                array = entry()
                if array is not None:
                    array.__dict__.setdefault(_KEPT_FOR, []).append(skipped)
            like = max(arrays, key=lambda entry: entry.origin.shard_bytes).origin
            where = Footprint(like.footprint.location, like.footprint.sharding, (nbytes,), nbytes, nbytes)
            ledger.add_owned(skipped, like.site, where, "kept by skipped iterations")
            self._levels.measure(where.location.memories, time.time())
