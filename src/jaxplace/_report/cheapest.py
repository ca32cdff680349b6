"""The table that `fit --cheapest` prints."""

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from jaxplace._model.times import REMATERIALISED
from jaxplace._model.verdict import Verdict
from jaxplace._report import times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import table

_STEPS = 1000  # Those that are compared, where a run's length is not known.


def blocks(verdicts: Sequence[Verdict]) -> Iterator[RenderableType]:
    """Yield the table of `verdicts`, which are cheapest first, and its notes."""
    timed = [verdict for verdict in verdicts if _is_timed(verdict)]
    fastest = min(timed, key=lambda verdict: verdict.work_seconds, default=None)
    rows = []
    for verdict in verdicts:
        step, run, cost = _time_cells(verdict)
        marks = []
        if verdict is verdicts[0] and cost:
            marks.append("cheapest")
        if verdict is fastest:
            marks.append("fastest")
        sizes = map(format_size, (verdict.peak_bytes, verdict.limit_bytes))
        rows.append([verdict.hardware.name, _answer(verdict), *sizes, step, run, cost, ", ".join(marks)])
    by_steps = any(verdict.forecast and verdict.forecast.run is None for verdict in timed)
    length = f"{_STEPS:,} steps" if by_steps else "run"
    headings = ["hardware", "verdict", "peak", "limit", "step", length, "cost", ""]
    yield from map(line, table(headings, rows).splitlines())
    yield ""
    yield paragraph(" ".join(_notes(verdicts, timed)), indent=0)


def _is_timed(verdict: Verdict) -> bool:
    return verdict.may_fit() and verdict.work_seconds < math.inf


def _time_cells(verdict: Verdict) -> list[str]:
    if verdict.forecast is None or not _is_timed(verdict):
        return times.cells(None)
    if verdict.forecast.run is None:
        return times.cells(verdict.forecast, _STEPS * verdict.work_seconds)
    return times.cells(verdict.forecast)


def _notes(verdicts: Sequence[Verdict], timed: Sequence[Verdict]) -> Iterator[str]:
    """Yield a sentence for each thing that a reader must know to compare the rows."""
    forecasts = [verdict.forecast for verdict in timed if verdict.forecast]
    yield "Times and costs are predictions."
    if any(forecast.price and forecast.price.source for forecast in forecasts):
        yield "List prices are indicative: give yours with --price."
    if any(forecast.price is None for forecast in forecasts):
        yield "A chip with no cost has no price."
    if len({forecast.examples for forecast in forecasts} - {None}) > 1:
        yield "The batch grows with the devices, so runs and costs are for equal numbers of examples."
    if any(verdict.hardware.devices > verdict.hardware.linked_devices for verdict in timed):
        yield "A row of several hosts assumes its preset's network, which a list price may not buy."
    if any(verdict.projected_from for verdict in verdicts):
        yield 'A row that says "should" or "might" is projected from a dry run on another chip.'


def _answer(verdict: Verdict) -> str:
    """Word a verdict. One that had no dry run of its own says only "should" or "might"."""
    if not verdict.projected_from:
        return wording.answer(verdict.fits, verdict.near)
    if verdict.may_fit():
        return "should fit"
    return "might fit" if verdict.may_fit(REMATERIALISED) else "should not fit"
