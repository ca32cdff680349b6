"""Shows a verdict's fixes, and the patch that they make, in the terminal and as JSON."""

import dataclasses
from collections.abc import Iterator

from rich.console import RenderableType

from jaxplace._model.fixes import Drawback, Fix, Patch
from jaxplace._model.verdict import Verdict
from jaxplace._report import times, wording
from jaxplace._report.text import line, paragraph, styled_answer
from jaxplace._sizes import format_size
from jaxplace._text import plural
from jaxplace._trace.answers import Answer

_DRAWBACKS = {
    Drawback.CLASH: "another fix edits the same code",
    Drawback.CRASH: "the program {failure}",
    Drawback.ONE_HOST: "the program then works only on one host",
    Drawback.UNSIZED: "the program could then not be sized. {reason}",
    Drawback.CONSTANTS: "it made large arrays into constants of a compiled program",
    Drawback.MORE_ARRAYS: "it gave a step more arrays than it had",
    Drawback.RECOMPILES: "the program then compiles a function again and again",
    Drawback.OTHER_BATCH: "it changed the size of the batch",
    Drawback.NO_SAVING: "it saved no memory ({figures})",
    Drawback.OVERFLOWS: "the program would not fit with room to spare ({figures})",
    Drawback.SLOWER: "it made the program slower ({figures})",
    Drawback.NO_GAIN: "it saved no time ({figures})",
    Drawback.WITHIN_ERROR: "its gain is within the error of the prediction ({figures})",
    Drawback.NEEDLESS: "the program fits without it, and is no slower",
}


def why_dropped(drawback: Drawback, verdict: Verdict | None) -> str:
    """Return the clause that says why a fix is not in the patch. `verdict` is that of its dry run."""
    if verdict is None:
        return _DRAWBACKS[drawback]
    failure = verdict.process and verdict.process.failure
    return _DRAWBACKS[drawback].format(
        failure=f"raised {failure.exception} at `{failure.site.source}`" if failure else "failed",
        reason=verdict.reason.removesuffix("."),
        figures=figures(verdict.peak_bytes, verdict.forecast.known_step if verdict.forecast else None),
    )


def as_json(verdict: Verdict) -> dict[str, object]:
    patch = verdict.patch
    return {
        "fixes": [fix._asdict() for fix in verdict.fixes],
        "patch": patch and patch._asdict() | {"dropped": [each._asdict() for each in patch.dropped]},
        # It repeats the fixes' messages, for scripts that were written against version 0.2.
        "advice": [*(fix.message for fix in verdict.fixes if verdict.fits is False), *verdict.advice],
    }


def decisive(answer: Answer) -> Fix | None:
    """Return the fix with which a program that did not fit first fitted, in the patch or not."""
    overflowed = answer.patch and answer.patch.original_fits is False
    return next((fix for fix in answer.fixes if fix.fits), None) if overflowed else None


def with_patch(answer: Answer, patch: Patch) -> Answer:
    """Return the answer with the verdict and the figures of the patched program."""
    return dataclasses.replace(
        answer,
        fits=patch.fits,
        near=patch.near,
        condition=patch.condition,
        peak_bytes=patch.peak_bytes,
        limit_bytes=patch.limit_bytes or answer.limit_bytes,
        needed_bytes=0,
        step_seconds=patch.step_seconds,
        run_seconds=patch.run_seconds,
        run_cost=patch.run_cost,
        run_steps=patch.run_steps or answer.run_steps,
        run_scale=1.0,
        least_step_seconds=None,
        least_run_seconds=None,
        seconds_so_far=None,
    )


def other_advice(answer: Answer) -> list[str]:
    """Return the advice that no fix repeats. There is none once the patch makes the program fit."""
    if answer.patch and answer.patch.fits:
        return []
    return [advice for advice in answer.advice if all(advice != fix.message for fix in answer.fixes)]


def hardware_advice(patch: Patch) -> Iterator[str]:
    """Yield a sentence on other hardware for the patched program, if the search found any."""
    if patch.cheapest:
        fits = "then fits" if patch.diff else "fits with as many devices"
        yield f"The cheapest hardware that it {fits} is {patch.cheapest}."
    if patch.cheaper:
        yield f"It then also fits {patch.cheaper}, at about {patch.cheaper_share:.0%} of the cost."


def blocks(answer: Answer, is_choice: bool) -> Iterator[RenderableType]:
    """Yield the chosen fixes and what they give together, and then whatever else would help."""
    patch = answer.patch
    chosen = [fix for fix in answer.fixes if fix.chosen]
    others = [fix for fix in answer.fixes if not fix.chosen]
    if chosen:
        yield ""
        heading = "Fixes written" if chosen[0].applied else "Fixes"
        yield line((heading, "bold"), " (each with the figures of the dry run that added it)")
        for fix in chosen:
            yield from _fix(fix, patch)
    if patch:
        yield ""
        yield from _patch(answer, patch)
        yield from map(paragraph, hardware_advice(patch))
        if patch.fits is False and not (chosen or patch.cheapest or is_choice):
            yield paragraph("`--cheapest` also tries other numbers of devices.")
    advice = other_advice(answer)
    if others or advice:
        yield ""
        has_untried_edits = not patch and any(fix.diff for fix in others)
        hint = " (not tried: `--diff` tries the edits, and `--fix` writes them)" if has_untried_edits else ""
        yield line(("What else would help" if chosen else "What would help", "bold"), hint)
        for fix in others:
            yield from _fix(fix, patch)
        yield from map(paragraph, advice)
    if patch and patch.dropped:
        yield ""
        yield line(("Tried and dropped", "bold"))
        for each in patch.dropped:
            yield paragraph((each.fix, "bold"), f"  {wording.location(each.file, each.line)}  {each.reason}.")
            yield paragraph((each.message, "dim"), indent=4)


def figures(peak_bytes: int, step_seconds: float | None) -> str:
    return format_size(peak_bytes) + (f", {times.duration(step_seconds)} a step" if step_seconds else "")


def _fix(fix: Fix, patch: Patch | None) -> Iterator[RenderableType]:
    notes = []
    if fix.tried and fix.peak_bytes is not None:
        notes.append(figures(fix.peak_bytes, fix.step_seconds))
    if fix.cause_seconds:
        notes.append(f"its cause takes {times.duration(fix.cause_seconds)}")
    if fix.diff and not fix.safe:
        notes.append("unsafe" if fix.chosen or (patch and patch.unsafe_allowed) else "needs --unsafe-fixes")
    elif not fix.diff and not fix.tried:
        notes.append("advice")
    place = f"  {wording.location(fix.file, fix.line)}" if fix.file else ""
    yield line("  ", (fix.fix, "bold green"), place, (f"  ({'; '.join(notes)})" if notes else "", "dim"))
    yield paragraph(fix.message, indent=4)
    yield from (line((f"      {row}", "cyan")) for row in fix.code.splitlines())


def _patch(answer: Answer, patch: Patch) -> Iterator[RenderableType]:
    trials = plural(patch.trials, "more dry run")
    if patch.stopped_by:
        yield line((f"The search was stopped by {patch.stopped_by}", "bold"), ", so other fixes may help.")
    if not patch.diff:
        yield line(
            ("Nothing to change" if patch.fits and not patch.stopped_by else "No edit was chosen", "bold"),
            f", after {trials}.",
        )
    elif answer.is_patched:  # The verdict above is then the patched program's.
        before = figures(patch.original_peak_bytes, patch.original_step_seconds)
        yield line(f"Before these fixes: {before}. Finding them took {trials}.")
    else:
        patched = with_patch(answer, patch)
        yield line(("With the patch: ", "bold"), styled_answer(patched), f": {wording.standing(patched)}")
        yield paragraph(_forecast(patch), f"Finding it took {trials}. `--fix` writes it.")


def _forecast(patch: Patch) -> str:
    parts = []
    if patch.step_seconds:
        parts.append(f"{times.duration(patch.step_seconds)} a step")
    if patch.run_seconds:
        parts.append(f"{times.duration(patch.run_seconds)} for the run")
    if patch.run_cost:
        parts.append(times.dollars(patch.run_cost))
    before, after = patch.original_run_seconds, patch.run_seconds
    if not (before and after):
        before, after = patch.original_step_seconds, patch.step_seconds
    gain = f"That is {after / before:.0%} of its time now. " if before and after and after < before else ""
    return f"Predicted: about {', '.join(parts)}. {gain}" if parts and patch.fits else ""
