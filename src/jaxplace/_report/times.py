"""Predicted times and costs, for a terminal and as JSON."""

import collections
import math
from collections.abc import Iterator

from rich.console import RenderableType

from jaxplace._cost import timing
from jaxplace._model import times
from jaxplace._model.sites import Site
from jaxplace._model.times import CompiledLoop, Forecast, TimedCalls, TimeGap, TimeShare
from jaxplace._report import wording
from jaxplace._report.data import place_keys
from jaxplace._report.text import clipped, line, paragraph
from jaxplace._text import plural

_KINDS = {
    times.ARITHMETIC: "arithmetic",
    times.MEMORY: "memory traffic",
    times.LAUNCHES: "kernel launches",
    times.HOST: "the host",
}
_GAPS = {
    times.UNKNOWN_WORK: "Only the memory traffic of {} is timed, as its work is not known.",
    times.UNKNOWN_TRIPS: "This loop is timed for one trip, as its length is not known. Give it with --trips.",
    times.BOUNDED_TRIPS: "This loop is timed for its bound of {} trips. If it stops sooner, give --trips.",
    times.UNEVEN_BRANCHES: "This is timed by its slowest branch.",
    times.DEPENDS_ON_INDICES: "This scatter's time depends on its indices. Many alike make it slower.",
    times.UNREAD_PROGRAM: "{} is not timed, as its program could not be read.",
}
# Each unit, its seconds, and the smallest number of it that is shown.
_UNITS = (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 2), ("s", 1, 0.1), ("ms", 1e-3, 0.1))
_NOTABLE = 0.01  # Of a step or a run.
_CONSIDERABLE = 0.1  # From this share on, the host and compiling get a sentence each.
_MOST_LINES = 4


def rounded(number: float) -> str:
    """Return two significant figures, which is all that a prediction has."""
    digits = 1 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{round(number, digits):,.{max(digits, 0)}f}"


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and the length of the unit that suits a time."""
    suitable = ((unit, length) for unit, length, least in _UNITS if seconds >= least * length)
    return next(suitable, ("us", 1e-6))


def duration(seconds: float) -> str:
    """Format a predicted time, to two figures in a suitable unit."""
    unit, length = time_unit(seconds)
    return f"{rounded(seconds / length)} {unit}"


def dollars(amount: float, is_floor: bool = False) -> str:
    """Format a predicted cost. With `is_floor`, it is only the least that the cost could be."""
    if is_floor:
        return "over $0" if amount < 0.01 else f"over {dollars(amount)}"
    if amount < 0.01:
        return "under $0.01" if amount else "$0"
    return f"${amount:.2f}" if amount < 10 else f"${rounded(amount)}"


def cell(seconds: float | None, is_floor: bool) -> str:
    """Format a predicted time for a table. With `is_floor`, it is only the least that the time could be."""
    if not seconds:
        return ""
    return f"over {duration(seconds)}" if is_floor else duration(seconds)


def as_json(forecast: Forecast | None) -> dict[str, object]:
    """Return the keys that a result of `fit` has for time. Their values are null where not known."""
    forecast = forecast or Forecast(None, None, None, (1, 1), rough=False)
    step = forecast.known_step
    run = forecast.known_run
    price = forecast.price
    return {
        "step_seconds": step,
        "step_cost": forecast.cost(step),
        "run_seconds": run,
        "run_cost": forecast.cost(run),
        "seconds_so_far": forecast.so_far,
        "cost_so_far": forecast.cost(forecast.so_far),
        "least_step_seconds": None if step else forecast.step,
        "least_run_seconds": None if run else forecast.run,
        "run_scale": forecast.scale,
        "time_range": list(forecast.spread) if forecast.parts else None,
        "run_range": list(forecast.run_spread) if run else None,
        "run_steps": forecast.steps,
        "run_steps_from": _source_of_length(forecast),
        "step_flops": forecast.flops if step else None,
        "peak_share": forecast.peak_share,
        "examples_per_second": forecast.examples / step if forecast.examples and step else None,
        "tokens_per_second": forecast.tokens / step if forecast.tokens and step else None,
        "host_seconds": forecast.host_seconds,
        "python_seconds": forecast.python_seconds if step else None,
        "compile_seconds": forecast.compile_seconds,
        "price": price and price.dollars,
        "price_source": (price and price.source) or None,
        "time": [
            {"kind": part.kind, **place_keys(part.site), "seconds": part.seconds, "link": part.link or None}
            for part in _by_line(forecast)
        ],
        "calls": [_stage_keys(stage) for stage in forecast.stages],
        "untimed": [{**place_keys(gap.site), "message": _describe_gap(gap)} for gap in forecast.gaps],
    }


def _source_of_length(forecast: Forecast) -> str | None:
    if forecast.steps is None:
        return None
    if forecast.is_given:
        return "total-steps"
    return "data" if forecast.data_loop else "program"


def _by_line(forecast: Forecast) -> tuple[TimeShare, ...]:
    """Return the parts of the time, with all the kinds of work on a line together."""
    return timing.merged(part._replace(work="") for part in forecast.parts)


def _describe_gap(gap: TimeGap) -> str:
    name = "a host callback" if "callback" in gap.detail else gap.detail
    return _GAPS[gap.reason].format("a Pallas kernel" if name == "pallas" else name)


def _stage_keys(stage: TimedCalls) -> dict[str, object]:
    loops = [{**place_keys(loop.site), "trips": loop.trips, "seconds": loop.seconds} for loop in stage.loops]
    return {
        "name": stage.function,
        **place_keys(stage.site),
        "count": stage.calls,
        "seconds": stage.seconds,
        "loops": loops,
    }


def blocks(forecast: Forecast | None) -> Iterator[RenderableType]:
    """Yield the section of `fit`'s text on time: the step, the run and its cost, and where the time goes."""
    if forecast is None or not forecast.parts:
        return
    how = "roughly, from FLOPs and bytes" if forecast.rough else "not measured"
    yield ""
    yield line(("Time", "bold"), f" (predicted, {how}; start-up, compiling and checkpoints are left out)")
    yield from map(paragraph, _headlines(forecast))
    total = sum(part.seconds for part in forecast.parts)
    by_kind: dict[str, float] = collections.defaultdict(float)
    for part in forecast.parts:
        by_kind[activity(part.kind, part.link)] += part.seconds / total
    ranked = sorted(by_kind.items(), key=lambda pair: -pair[1])
    yield paragraph(", ".join(f"{share:.0%} {kind}" for kind, share in ranked if share >= _NOTABLE) + ".")
    for part in [part for part in _by_line(forecast) if part.site.file][:_MOST_LINES]:
        if part.seconds >= 3 * _NOTABLE * total:
            share = f"    {part.seconds / total:4.0%}  {activity(part.kind, part.link)}  "
            yield line(share, _location(part.site), "  ", (clipped(part.site.source), "cyan"))
    yield from map(paragraph, _stages(forecast))
    if by_kind[_KINDS[times.HOST]] >= _CONSIDERABLE:
        python = f" {duration(forecast.python_seconds)} of it is Python, as this machine ran it."
        yield paragraph(
            "The host's part is for a cloud's virtual machine.", python * bool(forecast.python_seconds)
        )
    if forecast.compile_seconds and forecast.compile_seconds >= _CONSIDERABLE * (forecast.run or math.inf):
        yield paragraph(f"Compiling adds roughly {duration(forecast.compile_seconds)}.")
    if forecast.slow_host and forecast.step and forecast.host_seconds:
        effect = "Each step waits for that" if forecast.waits else "The input pipeline could not keep up"
        yield paragraph(
            f"On this machine the program took {duration(forecast.host_seconds)} between steps, outside JAX. "
            f"{effect}: a step would take {duration(forecast.step + forecast.slow_host)}."
        )
    for gap in forecast.gaps[:_MOST_LINES]:
        place = f"{_location(gap.site)}  " if gap.site.file else ""
        yield paragraph((place, "dim"), _describe_gap(gap))
    if len(forecast.gaps) > _MOST_LINES:
        yield paragraph(f"`--format json` has {len(forecast.gaps) - _MOST_LINES} more under `untimed`.")


def _location(site: Site) -> str:
    return wording.location(*site.location)


def activity(kind: str, link: str | None) -> str:
    """Name what a part of the time is spent on. `link` is what a collective waits on."""
    return _KINDS.get(kind) or f"waiting on {link}"


def _with_range(seconds: float, is_floor: bool, spread: tuple[float, float]) -> str:
    low, high = (duration(seconds * factor) for factor in spread)
    if is_floor:
        return f"at least {low}"
    return f"about {duration(seconds)} ({low} to {high})"


def _headlines(forecast: Forecast) -> Iterator[str]:
    """Yield a sentence each on the step's time, and on the run's time and cost."""
    figures = []
    if forecast.examples and forecast.known_step:
        rate = rounded(forecast.examples / forecast.known_step)
        figures.append(f"{rate} examples (rows of {forecast.examples_from}) a second")
    if forecast.peak_share and forecast.peak_share >= _NOTABLE:
        figures.append(f"{forecast.peak_share:.0%} of the peak FLOP/s")
    detail = f": {', '.join(figures)}" if figures else ""
    if forecast.step:
        yield f"A step takes {_with_range(forecast.step, forecast.step_is_floor, forecast.spread)}{detail}."
    cost = forecast.cost(forecast.run)
    if forecast.run:
        length = f" of {plural(forecast.steps, 'step')}" if forecast.steps else ""
        length += " (from --total-steps)" * forecast.is_given
        length = length if forecast.scale == 1 else ", scaled to equal work,"
        taken = f"The run{length} takes {_with_range(forecast.run, forecast.is_floor, forecast.run_spread)}"
        if not forecast.step:
            taken += detail
        if cost is not None:
            taken += f", and costs {dollars(cost, forecast.is_floor)}{_at_price(forecast)}"
        yield f"{taken}."
        if forecast.data_loop:
            yield (
                f"That length follows the size of the data at {_location(forecast.data_loop)}. If the real "
                "run has more, give --total-steps."
            )
    else:
        if forecast.so_far:
            taken = _with_range(forecast.so_far, forecast.is_floor, forecast.run_spread)
            cost = forecast.cost(forecast.so_far)
            paid = "" if cost is None else f", and costs {dollars(cost, forecast.is_floor)}"
            yield f"The part that ran takes {taken}{paid}."
        cost = forecast.cost(forecast.known_step and 1000 * forecast.known_step)
        each = "" if cost is None else f" 1,000 steps cost {dollars(cost)}{_at_price(forecast)}."
        hint = " Give it with --total-steps." if forecast.step and not forecast.so_far else ""
        yield f"The run's length is not known.{each}{hint}"
    if forecast.price is None:
        yield "This chip has no list price. Give yours with --price."


def _at_price(forecast: Forecast) -> str:
    assert forecast.price
    source = forecast.price.source and f" (indicative: {forecast.price.source})"
    return f" at ${forecast.price.dollars:.2f} a device-hour{source}"


def _stages(forecast: Forecast) -> Iterator[str]:
    """Describe each jitted function, unless the step is all there is to tell."""
    total = sum(stage.calls * stage.seconds for stage in forecast.stages)
    longest = max((stage.seconds for stage in forecast.stages if stage.in_step), default=math.inf)
    # A prefill is worth its own figure even where thousands of decoding steps dwarf it.
    shown = [s for s in forecast.stages if s.calls * s.seconds >= _NOTABLE * total or s.seconds >= longest]
    if len(shown) <= 1 and forecast.step:
        return
    for stage in shown[:_MOST_LINES]:
        loops = "".join(map(_describe_loop, stage.loops[:2]))
        calls = f"{plural(stage.calls, 'call')} of {duration(stage.seconds)}"
        yield f"{stage.function} at {_location(stage.site)}: {calls}{loops}."


def _describe_loop(loop: CompiledLoop) -> str:
    trips = "trips" if loop.trips is None else plural(loop.trips, "trip")
    place = f" at {_location(loop.site)}" if loop.site.file else ""
    return f"; its loop{place} has {trips} of {duration(loop.seconds)}"
