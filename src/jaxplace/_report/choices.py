"""The table in which `fit` compares hardware, variants or the numbers that it tried."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType

from jaxplace._model.verdict import Verdict
from jaxplace._report import times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural, table


def as_json(verdict: Verdict) -> dict[str, object]:
    """Return the keys by which a result is compared with the others."""
    work = verdict.work if _is_timed(verdict) else None
    is_known = work and verdict.forecast and not verdict.forecast.is_floor
    return {
        "work_amount": work and work.amount,
        "work_unit": work and work.unit,
        "work_seconds": work.seconds if work and is_known else None,
        "work_cost": work.cost if work and is_known else None,
        "best": verdict.is_best,
        "fastest": verdict.is_fastest,
    }


def of_results(verdicts: Sequence[Verdict]) -> Iterator[RenderableType]:
    """Yield the table of a command's results, and its notes."""
    labels = [[("hardware", verdict.hardware.name), *verdict.variant.items()] for verdict in verdicts]
    if any(verdict.search for verdict in verdicts):
        for label, verdict in zip(labels, verdicts, strict=True):
            largest = verdict.search.largest if verdict.search else None
            label.append(("largest", "none" if largest is None else str(largest)))
    return _blocks(labels, verdicts)


def of_numbers(trials: Mapping[int, Verdict]) -> Iterator[RenderableType]:
    """Yield the table of the numbers that `--largest` tried, and its notes."""
    numbers = sorted(trials)
    return _blocks([[("number", str(number))] for number in numbers], [trials[number] for number in numbers])


def _blocks(labels: list[list[tuple[str, str]]], verdicts: Sequence[Verdict]) -> Iterator[RenderableType]:
    has_one_compiler = len({verdict.compiler for verdict in verdicts}) == 1
    rows = [
        [
            *label,
            *_cells(verdict),
            ("compiler", "" if has_one_compiler else verdict.compiler),
            _marks(verdict),
        ]
        for label, verdict in zip(labels, verdicts, strict=True)
    ]
    columns = [column for column in zip(*rows, strict=True) if any(cell for _, cell in column)]
    headings = [max(heading for heading, _ in column) for column in columns]
    cells = [[cell for _, cell in row] for row in zip(*columns, strict=True)]
    yield from map(line, table(headings, cells).splitlines())
    if notes := " ".join(_notes(verdicts)):
        yield ""
        yield paragraph(notes, indent=0)


def _is_timed(verdict: Verdict) -> bool:
    return verdict.may_fit and verdict.work is not None


def _cells(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Yield each figure's heading and its text, which is empty for the times of what does not fit."""
    yield "verdict", _answer(verdict)
    yield "peak", format_size(verdict.peak_bytes)
    yield "limit", format_size(verdict.limit_bytes)
    forecast, work = verdict.forecast, verdict.work
    if not (verdict.may_fit and forecast and work):
        yield from [("", "")] * 4
        return
    count = {"token": forecast.tokens, "example": forecast.examples}.get(work.unit)
    yield "step", times.cell(forecast.step, forecast.step_is_floor)
    yield (
        f"{work.unit}s/s",
        times.rounded(count / forecast.known_step) if count and forecast.known_step else "",
    )
    yield "time", times.cell(work.seconds, forecast.is_floor)
    yield "cost", "" if work.cost is None else times.dollars(work.cost, forecast.is_floor)


def _marks(verdict: Verdict) -> tuple[str, str]:
    is_priced = verdict.work is not None and verdict.work.cost is not None
    marks = {"cheapest" if is_priced else "best": verdict.is_best, "fastest": verdict.is_fastest}
    return "", ", ".join(mark for mark, applies in marks.items() if applies)


def _answer(verdict: Verdict) -> str:
    """Word a verdict. One that had no dry run of its own says only "should" or "might"."""
    if not verdict.projected_from:
        return wording.answer(verdict.fits, verdict.near) + "*" * bool(verdict.condition)
    return "should fit" if verdict.may_fit else "should not fit" if verdict.is_ruled_out else "might fit"


def _notes(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Yield a sentence for each thing that a reader must know to compare the rows."""
    timed = list(filter(_is_timed, verdicts))
    prices = [verdict.forecast.price for verdict in timed if verdict.forecast]
    if timed and (work := timed[0].work):
        amount = "the whole run" if work.unit == "run" else f"equal work: {plural(work.amount, work.unit)}"
        yield f"Times and costs are predictions, for {amount}."
    if any(price and price.source for price in prices):
        yield "List prices are indicative: give yours with --price."
    if None in prices:
        yield "A chip with no cost has no price."
    if any(verdict.hardware.devices > verdict.hardware.linked_devices for verdict in timed):
        yield "A row of several hosts assumes its preset's network, which a list price may not buy."
    if any(verdict.projected_from for verdict in verdicts):
        yield 'A row that says "should" or "might" is projected from a dry run on another chip.'
    if idle := [v.hardware.name for v in verdicts if any(f.rule == "idle-devices" for f in v.findings)]:
        yield f"On {', '.join(dict.fromkeys(idle))} the program leaves devices idle, which cost as much."
    if any(verdict.condition for verdict in verdicts):
        yield "A verdict with * holds if the iterations that were skipped are like those that ran."
