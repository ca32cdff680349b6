"""Shows a verdict's fixes, and the patch that they make, in the terminal and as JSON."""

from collections.abc import Iterator

from rich.console import RenderableType

from jaxplace._model.fixes import Fix, Patch
from jaxplace._model.verdict import Verdict
from jaxplace._report import times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural

_STYLES = {"good": "bold green", "warn": "bold yellow", "bad": "bold red"}


def as_json(verdict: Verdict) -> dict[str, object]:
    return {
        "fixes": [fix._asdict() for fix in verdict.fixes],
        "patch": verdict.patch and verdict.patch._asdict(),
        # It repeats the fixes' messages, for scripts that were written against version 0.2.
        "advice": [*(fix.message for fix in verdict.fixes if verdict.fits is False), *verdict.advice],
    }


def blocks(verdict: Verdict) -> Iterator[RenderableType]:
    """Yield the chosen fixes and what they give together, and then whatever else would help."""
    chosen = [fix for fix in verdict.fixes if fix.chosen]
    others = [fix for fix in verdict.fixes if not fix.chosen]
    if chosen:
        yield ""
        heading = "Fixes written" if chosen[0].applied else "Fixes"
        yield line((heading, "bold"), " (each with the figures of the dry run that added it)")
        for fix in chosen:
            yield from _fix(fix)
    if verdict.patch:
        yield ""
        yield from _patch(verdict, verdict.patch, chosen)
    advice = [] if verdict.patch and verdict.patch.fits else verdict.advice
    if others or advice:
        yield ""
        has_untried_edits = not verdict.patch and any(fix.diff for fix in others)
        hint = " (not tried: `--diff` tries the edits, and `--fix` writes them)" if has_untried_edits else ""
        yield line(("What else would help" if chosen else "What would help", "bold"), hint)
        for fix in others:
            yield from _fix(fix)
        yield from map(paragraph, advice)


def _figures(peak_bytes: int, step_seconds: float | None) -> str:
    return format_size(peak_bytes) + (f", {times.duration(step_seconds)} a step" if step_seconds else "")


def _fix(fix: Fix) -> Iterator[RenderableType]:
    notes = []
    if fix.tried and fix.peak_bytes is not None:
        notes.append(_figures(fix.peak_bytes, fix.step_seconds))
    if fix.diff and not fix.safe:
        notes.append("unsafe" if fix.chosen else "needs --unsafe-fixes")
    elif not fix.diff and not fix.tried:
        notes.append("advice")
    place = f"  {wording.location(fix.file, fix.line)}" if fix.file else ""
    yield line("  ", (fix.fix, "bold green"), place, (f"  ({'; '.join(notes)})" if notes else "", "dim"))
    yield paragraph(fix.message, indent=4)
    yield from (line((f"      {row}", "cyan")) for row in fix.code.splitlines())


def _patch(verdict: Verdict, patch: Patch, chosen: list[Fix]) -> Iterator[RenderableType]:
    trials = plural(patch.trials, "more dry run")
    if not chosen:
        yield line(
            ("Nothing to change", "bold") if patch.fits else ("No edit was chosen", "bold"),
            f", after {trials}.",
        )
    elif chosen[0].applied:  # The verdict above is then the patched program's.
        before = _figures(patch.original_peak_bytes, patch.original_step_seconds)
        yield line(f"Before these fixes: {before}. Finding them took {trials}.")
    else:
        answer = wording.answer(patch.fits, patch.near), _STYLES[wording.tone(patch.fits, patch.near)]
        limit = patch.limit_bytes or verdict.limit_bytes
        standing = f"{format_size(patch.peak_bytes)} of {format_size(limit)} a device"
        margin = "" if patch.fits is None else f", {wording.margin(patch.peak_bytes, limit)}"
        yield line(("With the patch: ", "bold"), answer, f": {standing}{margin}")
        yield paragraph(_forecast(patch), f"Finding it took {trials}. `--fix` writes it.")
    if patch.cheapest:
        fits = "then fits" if chosen else "fits"
        yield paragraph(f"The cheapest hardware that it {fits} is {patch.cheapest}.")


def _forecast(patch: Patch) -> str:
    parts = []
    if patch.step_seconds:
        parts.append(f"{times.duration(patch.step_seconds)} a step")
    if patch.run_seconds:
        parts.append(f"{times.duration(patch.run_seconds)} for the run")
    if patch.run_cost:
        parts.append(times.dollars(patch.run_cost))
    return f"Predicted: about {', '.join(parts)}. " if parts and patch.fits else ""
