"""The figures, sentences and remarks that go with a verdict."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._model.events import LARGE
from jaxplace._model.verdict import Remark
from jaxplace._report import bottlenecks, times, wording
from jaxplace._sizes import format_size
from jaxplace._text import plural
from jaxplace._trace.answers import Answer

_MOST_PLACES = 4  # That are named for one remark.
_LENGTHS = {
    "total-steps": " The length is from --total-steps.",
    "data": " The length follows the size of the data, so a run with more is longer.",
}


class KeyFigure(NamedTuple):
    """One of the figures that the page leads with."""

    name: str
    value: str
    detail: str = ""


def figures(answer: Answer) -> Iterator[KeyFigure]:
    """Yield the time, the cost and the steps of the run, or of as much of it as is known."""
    step = answer.step_seconds or answer.least_step_seconds
    spread = answer.run_range or answer.time_range
    if answer.fits and (seconds := answer.run_seconds or answer.least_run_seconds):
        what, is_floor = "", not answer.run_seconds
    elif answer.fits is not False and (seconds := answer.seconds_so_far):
        what, is_floor = " of the part that ran", False
    elif answer.fits and step:
        what, is_floor, seconds = " of 1,000 steps", not answer.step_seconds, 1000 * step
    else:
        return
    ends = [seconds * factor for factor in spread] if spread and not is_floor else []
    time = times.cell(seconds, is_floor)
    yield KeyFigure(f"Predicted time{what}", time, " to ".join(map(times.duration, ends)))
    if (cost := answer.cost(seconds)) is not None:
        low, high = (times.dollars(cost * factor) for factor in spread or (1, 1))
        costs = f"{low} to {high}" if ends and low != high else ""
        source = f" (indicative: {answer.price_source})" if answer.price_source else ""
        price = f"at ${answer.price:.2f} a device-hour{source}"
        detail = ", ".join(filter(None, [costs, price]))
        yield KeyFigure(f"Predicted cost{what}", times.dollars(cost, is_floor), detail)
    elif answer.price is None:
        yield KeyFigure("Cost", "not known", "This chip has no list price. Give yours with --price.")
    if step:
        count = "not known"
        if answer.run_steps and not what:
            count = plural(round(answer.run_steps * answer.run_scale), "step")
        detail = f"{times.cell(step, not answer.step_seconds)} a step."
        detail += _LENGTHS.get(answer.run_steps_from or "", "")
        if answer.run_scale != 1:
            detail += " Scaled to equal work."
        yield KeyFigure("Length of the run", count, detail)


def caveats(answer: Answer) -> Iterator[str]:
    """Yield the paragraphs that follow a headline: how sure it is, and what `--largest` found."""
    if answer.bottleneck and bottlenecks.is_worth_saying(answer):
        yield answer.bottleneck.message
    if answer.fits is not None and answer.near and answer.least_bytes <= answer.limit_bytes:
        yield (
            f"That is too near the limit to call: a real run may take {format_size(answer.least_bytes)} to "
            f"{format_size(answer.most_bytes)}."
        )
    if answer.fits is not None and answer.trials:
        yield " ".join(_search_sentences(answer))


def _search_sentences(answer: Answer) -> Iterator[str]:
    if answer.largest is None:
        yield "None of the numbers fits."
    else:
        yield f"The largest that fits is {answer.largest}."
    if answer.safe is not None and answer.safe != answer.largest:
        yield f"{answer.safe} is safe."
    if answer.largest == answer.trials[-1].number:
        yield "That is the top of the range, so a larger one may fit too."
    if answer.fixed_bytes is not None and answer.item_bytes is not None:
        yield (
            f"It takes about {format_size(answer.fixed_bytes)}, and {format_size(answer.item_bytes)} "
            "more each time the number goes up by one."
        )


def unsized(answer: Answer) -> list[Remark]:
    """Return what was not sized, but for what the reason says already."""
    return [remark for remark in answer.unsized if remark.message not in (answer.reason or "")]


def assumptions(answer: Answer) -> list[Remark]:
    """Return the assumptions that are not told elsewhere."""
    remarks = answer.assumptions  # Those on loops come first.
    if len(answer.loops) == 1 and answer.loops[0].growth_bytes < LARGE:
        # The headline's condition tells of that loop, and an overflow does not rest on it.
        remarks = remarks[1:] if answer.condition or answer.fits is False else remarks
    return [remark for remark in remarks if remark not in answer.unsized]


def merged(remarks: Sequence[Remark]) -> list[tuple[str, str]]:
    """Return each message once, after the places that it is about."""
    places: dict[str, list[str]] = {remark.message: [] for remark in remarks}
    for remark in remarks:
        if remark.file:
            places[remark.message].append(wording.location(remark.file, remark.line))
    return [
        (", ".join(found[:_MOST_PLACES]) + ", ..." * (len(found) > _MOST_PLACES), wording.shorten(message))
        for message, found in places.items()
    ]
