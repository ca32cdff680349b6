"""The answer of `jaxplace fit`, for a terminal and as JSON."""

import dataclasses
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from jaxplace._model.events import LARGE
from jaxplace._model.findings import Finding
from jaxplace._model.sites import Site
from jaxplace._model.verdict import Remark, Search, ShortLoop, Verdict
from jaxplace._report import absent, bottlenecks, causes, choices, data, fixes, summary, text, times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural
from jaxplace._trace import answers
from jaxplace._trace.answers import Answer

_MOST_REMARKS = 12
_TRIAL_KEYS = ["fits", "near", "condition", "peak_bytes", "limit_bytes"]
_TRIAL_KEYS += ["step_seconds", "least_step_seconds", "examples_per_second", "tokens_per_second"]


def as_json(verdicts: Sequence[Verdict]) -> str:
    """Return what `fit --format json` prints."""
    return data.dumped({"version": 1, "results": [_result(verdict) for verdict in verdicts]})


def _result(verdict: Verdict) -> dict[str, object]:
    """Return one entry of the JSON's `results`."""
    site = verdict.failure_site or verdict.peak_site
    return {
        "hardware": verdict.hardware.name,
        "hardware_description": choices.in_words(verdict.hardware),
        "devices": verdict.hardware.devices,
        "several_hosts": verdict.hardware.devices > verdict.hardware.linked_devices,
        **({"variant": verdict.variant} if verdict.variant else {}),
        "compiler": verdict.compiler,
        "fits": verdict.fits,
        "near": verdict.near,
        "reason": _why_projected(verdict) if verdict.projected_from else verdict.reason or None,
        "suggested_data": verdict.declarations,
        "condition": verdict.condition or None,
        "peak_bytes": verdict.peak_bytes,
        "limit_bytes": verdict.limit_bytes,
        "least_bytes": verdict.least_bytes,
        "most_bytes": verdict.most_bytes,
        "needed_bytes": verdict.needed_bytes,
        "bottleneck": bottlenecks.as_json(verdict.bottleneck),
        "nvidia_smi_bytes": verdict.nvidia_smi_bytes,
        "file": site and site.file,
        "line": site and site.line,
        **_search_keys(verdict.search),
        **times.as_json(verdict.forecast),
        **choices.as_json(verdict),
        "projected_from": verdict.projected_from or None,
        "ruled_out": verdict.is_ruled_out,
        "programs": [data.describe_program(program) for program in verdict.programs],
        "holders": [data.describe_holder(holder) for holder in verdict.holders],
        "causes": [causes.as_json(cause) for cause in verdict.causes],
        "jax": verdict.jax or None,
        "steps": verdict.steps,
        "loops": [loop._asdict() for loop in verdict.loops],
        # It repeats `unsized`, since programs that were written before that key look for those here.
        "assumptions": [remark._asdict() for remark in (*_assumptions(verdict), *verdict.unsized)],
        "unsized": [remark._asdict() for remark in verdict.unsized],
        "skipped_changes": [{"action": action, "path": path} for action, path in verdict.changes],
        **fixes.as_json(verdict),
        "findings": [data.describe(finding) for finding in verdict.findings],
    }


def _search_keys(search: Search | None) -> dict[str, object]:
    """Return the keys that a result has only with `--largest`."""
    if search is None:
        return {}
    return {
        "number": search.shown,
        "largest": search.largest,
        "safe": search.safe,
        "fixed_bytes": search.fixed_bytes,
        "item_bytes": search.item_bytes,
        "trials": [_trial_keys(number, verdict) for number, verdict in search.trials.items()],
    }


def _trial_keys(number: int, verdict: Verdict) -> dict[str, object]:
    whole = _result(verdict if verdict.fits else dataclasses.replace(verdict, forecast=None))
    return {"number": number, **{key: whole[key] for key in _TRIAL_KEYS}, **choices.as_json(verdict)}


def _why_projected(verdict: Verdict) -> str:
    return (
        f"It had no whole dry run. Going by one on {verdict.projected_from}, it takes "
        f"{format_size(verdict.peak_bytes)} of {format_size(verdict.limit_bytes)}. To be sure, run fit --as "
        f"{verdict.hardware.name}."
    )


def blocks(verdicts: Sequence[Verdict], is_choice: bool = False) -> Iterator[RenderableType]:
    """Yield the text of `fit`: a table of the verdicts, if there is more than one, and the details of one."""
    found = answers.parse(as_json(verdicts), is_choice)
    if compared := choices.rows(found, is_choice):
        yield from choices.blocks(compared)
    shown = answers.detailed(found)
    assert shown
    yield from _details(shown, verdicts[found.index(shown)], is_choice)


def _details(answer: Answer, verdict: Verdict, is_choice: bool) -> Iterator[RenderableType]:
    """Yield all that the text says of one answer. Its `verdict` has the lines' source, and more on time."""
    yield from text.headline(answer)
    yield from absent.blocks(answer.suggested_data)
    yield from map(paragraph, summary.caveats(answer))
    failure, peak = verdict.failure_site, verdict.peak_site
    if answer.fits is not None and failure and failure.file:
        yield _noted_line("runs out at", failure)
    if answer.fits is not None and peak and peak.file and not (failure and failure.location == peak.location):
        yield _noted_line("peaks at", peak)
    urgent, others = wording.by_urgency(answer.findings)
    yield from _findings(urgent)
    if unsized := summary.unsized(answer):
        yield ""
        yield line(("Not sized", "bold"))
        yield from _remarks(unsized)
    if answer.causes and wording.is_worth_breaking_down(answer):
        yield ""
        yield line(("At the peak", "bold"))
        yield from (line("  ", row) for row in causes.rows(answer.causes, answer.peak_bytes))
    if answer.fits or (answer.fits is None and answer.seconds_so_far):
        yield from times.blocks(verdict.forecast)
    yield from fixes.blocks(answer, is_choice)
    yield from _findings(others)
    version = f", for JAX {verdict.jax}" if verdict.jax else ""
    yield ""
    yield line(
        ("Assumptions", "bold"), f" (simulated, and sized by {wording.compiler(answer.compiler)}{version})"
    )
    yield from _remarks(summary.assumptions(answer))


def _findings(findings: Sequence[Finding]) -> Iterator[RenderableType]:
    for finding in findings:
        yield ""
        yield from text.finding_blocks(finding)


def _assumptions(verdict: Verdict) -> list[Remark]:
    return [
        *(Remark(loop.file, loop.line, _describe_loop(loop)) for loop in verdict.loops),
        *verdict.assumptions,
    ]


def _describe_loop(loop: ShortLoop) -> str:
    if loop.length is None:
        return (
            f"This loop is endless, or of unknown length. It was left after {plural(loop.ran, 'iteration')}."
        )
    message = (
        f"Ran {loop.ran:,} of this loop's {loop.length:,} iterations, and took the rest to be like them."
    )
    if loop.growth_bytes >= LARGE:
        message += f" They would keep {format_size(loop.growth_bytes)}, which is counted."
    return message


def _remarks(remarks: Sequence[Remark]) -> Iterator[RenderableType]:
    merged = summary.merged(remarks)
    for places, message in merged[:_MOST_REMARKS]:
        yield paragraph((places and f"{places}  ", "dim"), message)
    if len(merged) > _MOST_REMARKS:
        yield paragraph(f"`--format json` has {len(merged) - _MOST_REMARKS} more.")


def _noted_line(note: str, site: Site) -> RenderableType:
    place = wording.location(*site.location)
    return line((f"  {note} ", "dim"), place, "  ", (text.clipped(site.source), "cyan"))
