"""The answer of `jaxplace fit`, for a terminal and as JSON."""

import dataclasses
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from jaxplace._model.events import LARGE
from jaxplace._model.findings import Finding
from jaxplace._model.sites import Site
from jaxplace._model.times import Forecast
from jaxplace._model.verdict import Remark, Search, ShortLoop, Verdict
from jaxplace._report import absent, bottlenecks, causes, choices, data, fixes, text, times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural

_MOST_REMARKS = 12


def as_json(verdicts: Sequence[Verdict]) -> str:
    """Return what `fit --format json` prints."""
    return data.dumped({"version": 1, "results": [_result(verdict) for verdict in verdicts]})


def _result(verdict: Verdict) -> dict[str, object]:
    """Return one entry of the JSON's `results`."""
    site = verdict.failure_site or verdict.peak_site
    return {
        "hardware": verdict.hardware.name,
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
        "causes": [dataclasses.asdict(causes.stored(cause)) for cause in verdict.causes],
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
        "largest": search.largest,
        "safe": search.safe,
        "fixed_bytes": search.fixed_bytes,
        "item_bytes": search.item_bytes,
        "trials": [_trial_keys(number, verdict) for number, verdict in search.trials.items()],
    }


def _trial_keys(number: int, verdict: Verdict) -> dict[str, object]:
    timed = times.as_json(_forecast(verdict))
    return {
        "number": number,
        "fits": verdict.fits,
        "peak_bytes": verdict.peak_bytes,
        **{key: timed[key] for key in ("step_seconds", "examples_per_second", "tokens_per_second")},
        **choices.as_json(verdict),
    }


def _why_projected(verdict: Verdict) -> str:
    return (
        f"It had no dry run of its own. Going by {verdict.projected_from}, it takes "
        f"{format_size(verdict.peak_bytes)} of {format_size(verdict.limit_bytes)}. To be sure, run fit --as "
        f"{verdict.hardware.name}."
    )


def blocks(verdicts: Sequence[Verdict], is_choice: bool = False) -> Iterator[RenderableType]:
    """Yield the text of `fit`: a table of the verdicts, if there is more than one, and the details of one.

    That is the one with a patch. Otherwise it is the best if the user has a choice, and if not, the first
    that does not fit.
    """
    tried = [verdict for verdict in verdicts if not verdict.projected_from]
    shown = min(tried, key=lambda v: (not v.patch, not v.is_best if is_choice else bool(v.fits)))
    if len(verdicts) > 1 or is_choice:
        yield from choices.of_results(verdicts)
        yield ""
    elif shown.search and len(shown.search.trials) > 1:
        yield from choices.of_numbers(shown.search.trials)
        yield ""
    yield from _details(shown)


def _forecast(verdict: Verdict) -> Forecast | None:
    """Return the forecast to show. A program that does not fit has no time."""
    return verdict.forecast if verdict.fits else None


def _details(verdict: Verdict) -> Iterator[RenderableType]:
    """Yield all that the text says of one verdict."""
    yield from _summary(verdict)
    urgent = [finding for finding in verdict.findings if finding.rule in wording.UNDER_HEADLINE]
    yield from _findings(urgent)
    if unsized := [remark for remark in verdict.unsized if not verdict.reason.endswith(remark.message)]:
        yield ""
        yield line(("Not sized", "bold"))
        yield from _remarks(unsized)
    if verdict.causes and wording.is_worth_breaking_down(
        verdict.fits, verdict.peak_bytes, verdict.limit_bytes
    ):
        yield ""
        yield line(("At the peak", "bold"))
        rows = causes.rows([causes.stored(cause) for cause in verdict.causes], verdict.peak_bytes)
        yield from (line("  ", row) for row in rows)
    is_under_way = verdict.fits is None and verdict.forecast and verdict.forecast.so_far
    yield from times.blocks(verdict.forecast if is_under_way else _forecast(verdict))
    yield from fixes.blocks(verdict)
    yield from _findings([each for each in wording.besides_verdict(verdict.findings) if each not in urgent])
    version = f", for JAX {verdict.jax}" if verdict.jax else ""
    yield ""
    yield line(
        ("Assumptions", "bold"), f" (simulated, and sized by {wording.compiler(verdict.compiler)}{version})"
    )
    yield from _remarks(_assumptions(verdict))


def _findings(findings: Sequence[Finding]) -> Iterator[RenderableType]:
    for finding in findings:
        yield ""
        yield from text.finding_blocks(finding, simulated=True)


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
    yield from map(_remark, remarks[:_MOST_REMARKS])
    if len(remarks) > _MOST_REMARKS:
        yield paragraph(f"`--format json` has {len(remarks) - _MOST_REMARKS} more.")


def _summary(verdict: Verdict) -> Iterator[RenderableType]:
    """Yield the headline, how sure it is, what a search found, and the lines of the failure and the peak."""
    search = verdict.search
    number = search.shown if search else None
    scope = wording.scope(verdict.fits, number, verdict.steps)
    variant = " ".join(f"{name}={value}" for name, value in verdict.variant.items())
    yield from text.headline(verdict, verdict.hardware.name + (variant and f" with {variant}") + scope)
    if verdict.fits is None:
        yield from absent.blocks(verdict.declarations)
        return
    if verdict.bottleneck and bottlenecks.is_worth_saying(verdict):
        yield paragraph(bottlenecks.describe(verdict.bottleneck))
    if verdict.near and verdict.least_bytes <= verdict.limit_bytes:
        yield paragraph(
            f"That is too near the limit to call: a real run may take {format_size(verdict.least_bytes)} to "
            f"{format_size(verdict.most_bytes)}."
        )
    if search:
        yield paragraph(" ".join(_search_sentences(search)))
    failure = verdict.failure_site
    peak = verdict.peak_site
    if failure and failure.file:
        yield _noted_line("runs out at", failure)
    if peak and peak.file and not (failure and failure.location == peak.location):
        yield _noted_line("peaks at", peak)


def _search_sentences(search: Search) -> Iterator[str]:
    """Yield the sentences that say what `--largest` found."""
    if search.largest is None:
        yield "None of the numbers fits."
    else:
        yield f"The largest that fits is {search.largest}."
    if search.safe is not None and search.safe != search.largest:
        yield f"{search.safe} is safe."
    if search.largest is not None and search.largest == max(search.trials):
        yield "That is the top of the range, so a larger one may fit too."
    if search.fixed_bytes is not None and search.item_bytes is not None:
        yield (
            f"It takes about {format_size(search.fixed_bytes)}, and {format_size(search.item_bytes)} "
            "more each time the number goes up by one."
        )


def _noted_line(note: str, site: Site) -> RenderableType:
    place = wording.location(*site.location)
    return line((f"  {note} ", "dim"), place, "  ", (text.clipped(site.source), "cyan"))


def _remark(remark: Remark) -> RenderableType:
    place = f"{wording.location(remark.file, remark.line)}  " if remark.file else ""
    return paragraph((place, "dim"), wording.shorten(remark.message))
