"""Tells watches and budgets how full each memory is, and notes what holds it at a new peak."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Ledger
from jaxplace._runtime import stack
from jaxplace._watch import peaks
from jaxplace._watch.call_records import CallRecord
from jaxplace._watch.gauges import Gauge
from jaxplace._watch.provenance import Provenance
from jaxplace._watch.sinks import Sinks

_WORTH_NAMING = 4 * 2**20  # Bytes, at a peak.
_NOTABLE_RISE = 1.02


class RunningCall(NamedTuple):
    """The call whose results and temporaries are in the level that is being measured."""

    launch: Launch
    record: CallRecord
    inputs: Sequence[Entry | None]


class Levels:
    """Reads the ledger's levels into the recorders' gauges."""

    def __init__(self, sinks: Sinks, ledger: Ledger, provenance: Provenance) -> None:
        self._sinks = sinks
        self._ledger = ledger
        self._provenance = provenance
        # Until this time, no recorder needs to hear of a level up to these. That spares most warm calls.
        self.quiet_until = 0.0
        self.highs: dict[str, int] = {}

    def measure(self, memories: Sequence[str], now: float, running: RunningCall | None = None) -> None:
        """Report the present level of each of the memories."""
        sinks = self._sinks
        for recorder in sinks.recorders:
            if fullest := recorder.measure(memories, self._ledger, now):
                self._explain_peak(recorder.gauges[fullest], fullest, running)
        for allowance in sinks.own_allowances():
            allowance.measure(memories)
        if len(memories) == 1 and sinks.recorders and not sinks.allowances:
            gauges = [recorder.gauges[memories[0]] for recorder in sinks.recorders]
            self.highs = {memories[0]: min(gauge.high for gauge in gauges)}
            self.quiet_until = min(gauge.until for gauge in gauges)
        else:
            self.quiet_until = 0.0

    def _explain_peak(self, gauge: Gauge, memory: str, running: RunningCall | None) -> None:
        """Note the line of a new peak, and perhaps list its arrays.

        That takes time, so it is done only for each new jitted line at the peak, and each rise of 2%.
        """
        site = running.record.event.site if running else stack.here()
        is_new_step = running is not None and running.record.event.jitted and site != gauge.site
        if gauge.peak >= _WORTH_NAMING and (is_new_step or gauge.peak > _NOTABLE_RISE * gauge.named_at):
            if running and running.record.program and running.record.event.jitted:
                peaks.name_inputs(running.record.program, running.inputs)
                running.record.made_peak = True
                running.record.next_sample = 0
            launch = running.launch if running else None
            gauge.snapshot = peaks.take(self._ledger, memory, self._provenance, launch)
            gauge.named_at = gauge.peak
        gauge.site = site
        gauge.program = running.record.event.program if running else None
