"""Samples what becomes of a step's arguments between one call and the next."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._ledger.ledger import Entry, Producer
from jaxplace._model.events import ArgumentFate, Call
from jaxplace._model.programs import Program
from jaxplace._watch.sinks import Emit

_FIRST_CALLS = 6  # All of these are sampled, and then every power of two.
_WORTH_FOLLOWING = 2**20  # Bytes on each device, in one parameter.
_MOST_OPEN = 8
_NEVER = 2**62  # In place of the number of a run.


class _Sample(NamedTuple):
    """The large arguments of one call, until the same line calls the function again."""

    call: Call
    program: Program
    entries: dict[str, list[tuple[int, Entry]]]  # By parameter, with each one's place among the arguments.
    carried: set[str]
    used_again: set[int]  # Ids of entries.


class Arguments:
    """Reports whether each large argument is the step's own state, the same as before, or new."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.open: dict[Producer, _Sample] = {}

    def used(self, entries: Sequence[Entry | None]) -> None:
        """Note that these arrays were used, in case any is in an open sample."""
        ids = set(map(id, entries))
        for sample in self.open.values():
            sample.used_again.update(
                ids.intersection(id(entry) for pairs in sample.entries.values() for _, entry in pairs)
            )

    def called(
        self, producer: Producer, call: Call, program: Program, entries: Sequence[Entry | None]
    ) -> int:
        """Close the last sample and perhaps open one. Returns the next run of `producer` to be told of."""
        if sample := self.open.pop(producer, None):
            self._conclude(sample, entries)
        runs = producer.runs
        if program.argument_bytes < _WORTH_FOLLOWING:
            return _NEVER
        if runs > _FIRST_CALLS and runs.bit_count() > 1:
            return 1 << runs.bit_length()  # The next power of two.
        by_parameter = collections.defaultdict(list)
        for position, entry in enumerate(entries, len(program.arguments) - len(entries)):
            if entry and position >= 0:
                by_parameter[program.arguments[position].parameter].append((position, entry))
        large = {
            name: pairs
            for name, pairs in by_parameter.items()
            if sum(e.origin.shard_bytes for _, e in pairs) >= _WORTH_FOLLOWING
        }
        carried = {name for name, pairs in large.items() if any(e.is_carried_by(producer) for _, e in pairs)}
        if len(self.open) >= _MOST_OPEN:
            del self.open[next(iter(self.open))]
        self.open[producer] = _Sample(call, program, large, carried, set())
        return runs + 1

    def _conclude(self, sample: _Sample, now: Sequence[Entry | None]) -> None:
        """Report the fate of each sampled parameter, given the arrays of the next call."""
        present = set(map(id, now))
        for name, pairs in sample.entries.items():
            same = all(id(entry) in present for _, entry in pairs)
            # Donating the parameter would delete every leaf, so one that is still needed rules it out.
            dropped = all(entry() is None and id(entry) not in sample.used_again for _, entry in pairs)
            source = "new"
            if same:
                source = "same"
            elif name in sample.carried:
                source = "carried"
            call = sample.call
            self._emit(ArgumentFate(call.site, call.function, call.program or 0, name, source, dropped))
