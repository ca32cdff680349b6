"""Keeps one memory's peak, and a bounded series of its levels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxplace._model.memory import Memory
from jaxplace._model.sites import Site

if TYPE_CHECKING:  # These import JAX, which a watch of a whole process must leave to the program.
    from jaxplace._ledger.ledger import Account
    from jaxplace._watch.peaks import Snapshot

_MOST_POINTS = 512
_MOST_HOLDERS = 20


@dataclass(slots=True)
class Gauge:
    """One device's peak, and its highest level in each of a bounded number of intervals."""

    live: int = 0
    peak: int = -1
    peak_time: float = 0.0
    held: "dict[Account, int]" = field(default_factory=dict)  # At the peak, as are the next two.
    site: Site | None = None
    program: int | None = None
    snapshot: "Snapshot | None" = None
    named_at: int = 0  # The level at the snapshot.
    series: list[tuple[float, int]] = field(default_factory=list)
    reported: dict[str, int] = field(default_factory=dict)  # By the device's own `memory_stats()`.
    interval: float = 0.0002  # Seconds.
    until: float = 0.0  # When the present interval ends.
    high: int = 0  # The highest level in it so far.

    def next_interval(self, now: float, level: int) -> None:
        """Start a new point of the series. If that is full, merge its points in pairs first."""
        if len(self.series) >= _MOST_POINTS:
            pairs = zip(self.series[::2], self.series[1::2], strict=True)
            self.series = [(first[0], max(first[1], second[1])) for first, second in pairs]
            self.interval = max(2 * self.interval, (now - self.series[0][0]) / _MOST_POINTS)
        self.series.append((now, level))
        self.until = now + self.interval
        self.high = level

    def memory(self, name: str) -> Memory:
        """Return what a trace stores of the memory with this label."""
        from jaxplace._ledger.ledger import holders  # There is a gauge only once JAX is imported.

        memory = Memory(
            live=self.live,
            peak=self.peak,
            peak_time=self.peak_time,
            holders=holders(self.held, name)[:_MOST_HOLDERS],
            series=list(self.series),
            reported=self.reported,
            peak_site=self.site,
            peak_program=self.program,
        )
        if self.snapshot:
            memory.named = self.snapshot.named()
            memory.causes = self.snapshot.causes()
        return memory
