"""The table in which `fit` compares hardware, variants or the numbers that it tried."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType

from jaxplace._hardware.chips import PRESETS, Hardware
from jaxplace._model.verdict import Verdict
from jaxplace._report import times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural, table
from jaxplace._trace.answers import Answer

# From a preset's name in capitals to the maker's spelling, as in "A100 40 GB PCIe" and "RTX PRO 6000".
_SPELLINGS = {r"-(\d+)": r" \1 GB", "-PCIE": " PCIe", "-": " ", "RTXPRO": "RTX PRO ", r"RTX(?=\d)": "RTX "}


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_label: bool  # It says which choice a row is. The other columns say how that choice fares.


def as_json(verdict: Verdict) -> dict[str, object]:
    """Return the keys by which a result is compared with the others."""
    work = verdict.work if verdict.may_fit else None
    is_known = verdict.forecast and not verdict.forecast.is_floor
    return {
        "work_amount": work and work.amount,
        "work_unit": work and work.unit,
        "work_seconds": work.seconds if work and is_known else None,
        "work_cost": work.cost if work and is_known else None,
        "least_work_seconds": work.seconds if work and not is_known else None,
        "best": verdict.is_best,
        "fastest": verdict.is_fastest,
    }


def in_words(hardware: Hardware) -> str:
    """Describe hardware for someone who does not know jaxplace's names, as in "8 H100 GPUs"."""
    name = hardware.chip.name
    if hardware.chip.platform == "tpu":
        return plural(hardware.devices, f"TPU {name} chip")
    if name in PRESETS:
        name = name.upper()
        for pattern, spelling in _SPELLINGS.items():
            name = re.sub(pattern, spelling, name)
    return plural(hardware.devices, f"{name} GPU")


def rows(answers: Sequence[Answer], is_choice: bool = False) -> Sequence[Answer]:
    """Return what there is to compare: the answers, or else the trials of `--largest`, or else nothing."""
    if len(answers) > 1 or is_choice:
        return answers
    return answers[0].trials if len(answers[0].trials) > 1 else []


def ranked(compared: Sequence[Answer], chosen: Answer) -> Sequence[Answer]:
    """Put the chosen row first, and then the others that may fit. Trials keep their order."""
    if chosen not in compared:
        return compared
    return sorted(compared, key=lambda row: (row is not chosen, not row.may_fit))


def columns(compared: Sequence[Answer]) -> list[Column]:
    """Return the table's columns, but for those that would be empty."""
    has_largest = any(row.trials for row in compared)
    labels = [list(_labels(row, has_largest)) for row in compared]
    has_one_compiler = len({row.compiler for row in compared}) == 1
    figures = [list(_figures(row, has_one_compiler)) for row in compared]
    found = [
        Column(max(heading for heading, _ in pairs), [cell for _, cell in pairs], part is labels)
        for part in (labels, figures)
        for pairs in zip(*part, strict=True)
    ]
    return [column for column in found if any(column.cells)]


def blocks(compared: Sequence[Answer]) -> Iterator[RenderableType]:
    """Yield the table as text, and its notes."""
    headings, cells, _ = zip(*columns(compared), strict=True)
    yield from map(line, table(headings, list(zip(*cells, strict=True))).splitlines())
    yield ""
    if text := " ".join(notes(compared)):
        yield paragraph(text, indent=0)
        yield ""


def _labels(row: Answer, has_largest: bool) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each cell that says which choice a row is."""
    if row.number is not None and not has_largest:
        yield "number", str(row.number)
        return
    yield "hardware", row.hardware
    yield from row.variant.items()
    if has_largest:
        yield "largest", "none" if row.largest is None else str(row.largest)


def _figures(row: Answer, has_one_compiler: bool) -> Iterator[tuple[str, str]]:
    """Yield each figure's heading and its text, which is empty for the times of what does not fit."""
    yield "verdict", _answer(row)
    yield "peak", "" if row.fits is None and not row.projected_from else format_size(row.peak_bytes)
    yield "limit", format_size(row.limit_bytes)
    step = (row.step_seconds or row.least_step_seconds) if row.may_fit else None
    yield "step", times.cell(step, not row.step_seconds)
    rate = {"token": row.tokens_per_second, "example": row.examples_per_second}.get(row.work_unit or "")
    yield (f"{row.work_unit}s/s", times.rounded(rate)) if rate else ("", "")
    is_floor = bool(row.least_work_seconds)
    cost = row.cost(row.compared_seconds)
    yield "time", times.cell(row.compared_seconds, is_floor)
    yield "cost", "" if cost is None else times.dollars(cost, is_floor)
    yield "compiler", "" if has_one_compiler else row.compiler
    marks = {"best" if cost is None else "cheapest": row.best, "fastest": row.fastest}
    yield "", ", ".join(mark for mark, applies in marks.items() if applies)


def _answer(row: Answer) -> str:
    """Word a verdict. A projected one says "should" or "might", and * marks a condition."""
    if not row.projected_from:
        return wording.answer(row.fits, row.near) + "*" * bool(row.condition)
    return "should fit" if row.may_fit else "should not fit" if row.ruled_out else "might fit"


def notes(compared: Sequence[Answer]) -> Iterator[str]:
    """Yield a sentence for each thing that a reader must know to compare the rows."""
    timed = [row for row in compared if row.compared_seconds]
    if timed:
        unit = timed[0].work_unit or "run"
        amount = (
            "the whole run" if unit == "run" else f"equal work: {plural(timed[0].work_amount or 0, unit)}"
        )
        yield f"Times and costs are predictions, for {amount}."
    if any(row.price_source for row in timed):
        has_own = any(row.price is not None and not row.price_source for row in timed)
        yield "List prices are indicative" + ("." if has_own else ": give yours with --price.")
    if any(row.price is None for row in timed):
        yield "A chip with no cost has no price."
    if any(row.several_hosts for row in timed):
        yield "A row of several hosts assumes its preset's network, which a list price may not buy."
    if any(row.projected_from for row in compared):
        yield 'A row that says "should" or "might" is projected from a brief dry run, or one on another chip.'
    if idle := [row.hardware for row in compared if any(f.rule == "idle-devices" for f in row.findings)]:
        yield f"On {', '.join(dict.fromkeys(idle))} the program leaves devices idle, which cost as much."
    if any(row.condition for row in compared):
        yield "A verdict with * has a condition, such as that skipped iterations are like those that ran."


def why_chosen(chosen: Answer, answers: Sequence[Answer]) -> str:
    """Return the sentence that says why the page leads with this one of several answers."""
    others = [each for each in answers if each is not chosen]
    fits = "is known to fit" if any(each.fits is None for each in others) else "fits"
    choices = f"the {len(answers)} choices below"
    rivals = [each for each in others if each.fits]
    if not chosen.fits:
        nearest = " This one comes nearest." if chosen.fits is False and not chosen.patch else ""
        return f"None of {choices} {fits if chosen.fits is False else 'is known to fit'}.{nearest}"
    if not rivals:
        return f"Of {choices}, only this one {fits}."
    if not chosen.compared_seconds:
        return f"Of {choices}, {len(rivals) + 1} fit. Their times are not known."
    if chosen.price is None:
        return f"Of {choices}, this {fits} in the fewest device-hours."
    has_price = " and has a price" * any(each.price is None for each in rivals)
    sentence = f"Of {choices}, this is the cheapest that {fits}{has_price}"
    if chosen.run_seconds and not math.isclose(share := chosen.compared_seconds / chosen.run_seconds, 1):
        return f"{sentence}, for equal work. The table's work is {share:.0%} of this run's."
    return f"{sentence}."
