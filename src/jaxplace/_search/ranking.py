"""Compares verdicts by what the same work would cost on each."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from jaxplace._model.times import EqualWork, Forecast
from jaxplace._model.verdict import Verdict

_STEPS = 1000  # Those that are compared, where a run's length is not known.


def compared(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Return the verdicts with their time and cost for the first one's work, and the best marked."""
    rows = list(verdicts)
    timed = {
        index: forecast
        for index, row in enumerate(rows)
        if (row.fits is not None or row.projected_from) and (forecast := row.forecast) and forecast.parts
    }
    works = dict(zip(timed, _equal_work(list(timed.values())), strict=True))
    rows = [dataclasses.replace(row, work=works.get(index)) for index, row in enumerate(rows)]
    sure = [row for row in rows if row.fits]
    best = min(sure, key=cost, default=None)
    fastest = min((row for row in sure if row.work), key=seconds, default=None)
    return [dataclasses.replace(row, is_best=row is best, is_fastest=row is fastest) for row in rows]


def for_equal_work(verdict: Verdict) -> Verdict:
    """Return a compared verdict with its run scaled to that work, as `--cheapest` reports it."""
    forecast, work = verdict.forecast, verdict.work
    if not (forecast and forecast.run and forecast.steps and work and work.is_of_runs):
        return verdict
    scale = work.seconds / forecast.run
    return dataclasses.replace(verdict, forecast=dataclasses.replace(forecast, run=work.seconds, scale=scale))


def seconds(verdict: Verdict) -> float:
    return verdict.work.seconds if verdict.work else math.inf


def cost(verdict: Verdict) -> tuple[float, float]:
    """Return the key that sorts compared verdicts by cost. Those with no price follow, by device-hours."""
    dollars = verdict.work and verdict.work.cost
    return math.inf if dollars is None else dollars, seconds(verdict) * verdict.hardware.devices


def _equal_work(forecasts: list[Forecast]) -> Iterator[EqualWork | None]:
    """Scale each one's time to the work of the first, counted in the finest unit that all of them have."""
    by_runs = all(each.run for each in forecasts)
    steps = [(each.steps or 1) if by_runs else _STEPS for each in forecasts]
    counts = {
        "token": [count * (each.tokens or 0) for count, each in zip(steps, forecasts, strict=True)],
        "example": [count * (each.examples or 0) for count, each in zip(steps, forecasts, strict=True)],
        "run": [int(by_runs)] * len(forecasts),
        "step": steps,
    }
    unit, amounts = next((unit, amounts) for unit, amounts in counts.items() if all(amounts))
    for forecast, amount in zip(forecasts, amounts, strict=True):
        own = forecast.run if by_runs else _STEPS * (forecast.step or 0)
        scaled = (own or 0) * (amounts[0] / amount)
        yield EqualWork(amounts[0], unit, scaled, forecast.cost(scaled), by_runs) if scaled else None
