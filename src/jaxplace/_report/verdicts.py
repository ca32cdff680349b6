"""The answer of `jaxplace fit`, for a terminal and as JSON."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from jaxplace._model.events import LARGE
from jaxplace._model.verdict import Loop, Remark, Verdict
from jaxplace._report import causes, cheapest, data, holdings, text, times, wording
from jaxplace._report.text import line, paragraph
from jaxplace._sizes import format_size
from jaxplace._text import plural, table

_MOST_REMARKS = 12


def as_json(verdicts: Sequence[Verdict]) -> str:
    return json.dumps({"version": 1, "results": [_result(verdict) for verdict in verdicts]}, indent=2) + "\n"


def _result(verdict: Verdict) -> dict[str, object]:
    search, site = verdict.search, verdict.failure_site or verdict.peak_site
    searched = search and {
        "largest": search.largest,
        "safe": search.safe,
        "fixed_bytes": search.fixed_bytes,
        "item_bytes": search.item_bytes,
        "trials": [{"number": number, "peak_bytes": peak} for number, peak in search.trials.items()],
    }
    return {
        "hardware": verdict.hardware.name,
        "compiler": verdict.compiler,
        "fits": verdict.fits,
        "near": verdict.near,
        "reason": verdict.reason or None,
        "peak_bytes": verdict.peak_bytes,
        "limit_bytes": verdict.limit_bytes,
        "least_bytes": verdict.least_bytes,
        "most_bytes": verdict.most_bytes,
        "nvidia_smi_bytes": verdict.nvidia_smi_bytes,
        "file": site and site.file,
        "line": site and site.line,
        **(searched or {}),
        **times.as_json(verdict.forecast),
        "projected_from": verdict.projected_from or None,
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
        "advice": verdict.advice,
        "findings": [data.describe(finding) for finding in verdict.findings],
    }


def blocks(verdicts: Sequence[Verdict]) -> Iterator[RenderableType]:
    """Several verdicts give a table, and the details of the first that does not fit."""
    shown = next((verdict for verdict in verdicts if not verdict.fits), verdicts[0])
    if len(verdicts) > 1:
        yield from map(line, _table(verdicts).splitlines())
        yield ""
    yield from _details(shown)


def cheapest_blocks(verdicts: Sequence[Verdict]) -> Iterator[RenderableType]:
    """Yield the table of `--cheapest`, and the details of its first row that had a dry run."""
    yield from cheapest.blocks(verdicts, lambda verdict: wording.answer(verdict.fits, verdict.near))
    for verdict in [verdict for verdict in verdicts if not verdict.projected_from][:1]:
        yield ""
        yield from _details(verdict)


def _table(verdicts: Sequence[Verdict]) -> str:
    headings = [
        "hardware",
        "verdict",
        "peak",
        "limit",
        *times.HEADINGS,
        "compiler",
        *["largest"] * bool(verdicts[0].search),
    ]
    rows = [
        [
            verdict.hardware.name,
            wording.answer(verdict.fits, verdict.near),
            format_size(verdict.peak_bytes),
            format_size(verdict.limit_bytes),
            *times.cells(verdict.forecast if verdict.fits else None),
            verdict.compiler,
            *([str(verdict.search.largest or "none")] if verdict.search else []),
        ]
        for verdict in verdicts
    ]
    return table(headings, rows)


def _details(verdict: Verdict) -> Iterator[RenderableType]:
    yield from _summary(verdict)
    if unsized := [remark for remark in verdict.unsized if not verdict.reason.endswith(remark.message)]:
        yield ""
        yield line(("Not sized", "bold"))
        yield from _remarks(unsized)
    if (verdict.causes or verdict.holders) and verdict.peak_bytes:
        yield ""
        yield line(("At the peak", "bold"))
        if verdict.causes:
            rows = causes.rows([causes.stored(cause) for cause in verdict.causes], verdict.peak_bytes)
        else:
            rows = holdings.rows(verdict.holders, verdict.peak_program)
        yield from (line("  ", row) for row in rows)
    yield from times.blocks(verdict.forecast if verdict.fits else None)
    if verdict.advice:
        yield ""
        yield line(("What would help", "bold"))
        yield from map(paragraph, verdict.advice)
    for finding in wording.besides_verdict(verdict.findings):
        yield ""
        yield from text.finding_blocks(finding, simulated=True)
    version = f", for JAX {verdict.jax}" if verdict.jax else ""
    yield ""
    yield line(
        ("Assumptions", "bold"), f" (simulated, and sized by {wording.compiler(verdict.compiler)}{version})"
    )
    yield from _remarks(_assumptions(verdict))


def _assumptions(verdict: Verdict) -> list[Remark]:
    return [
        *(Remark(loop.file, loop.line, _describe_loop(loop)) for loop in verdict.loops),
        *verdict.assumptions,
    ]


def _describe_loop(loop: Loop) -> str:
    if loop.length is None:
        return (
            f"This loop is endless, or of unknown length. It was left after {plural(loop.ran, 'iteration')}."
        )
    kept = f" They would keep {format_size(loop.growth_bytes)}, which is counted." * (
        loop.growth_bytes >= LARGE
    )
    ran = f"Ran {loop.ran:,} of this loop's {loop.length:,} iterations"
    return f"{ran}, and took the rest to be like them.{kept}"


def _remarks(remarks: Sequence[Remark]) -> Iterator[RenderableType]:
    yield from map(_remark, remarks[:_MOST_REMARKS])
    if len(remarks) > _MOST_REMARKS:
        yield paragraph(f"`--format json` has {len(remarks) - _MOST_REMARKS} more.")


def _summary(verdict: Verdict) -> Iterator[RenderableType]:
    search = verdict.search
    scope = wording.scope(verdict.fits, search.shown if search else None, verdict.steps)
    yield from text.headline(verdict, verdict.hardware.name + scope)
    if verdict.fits is None:
        return
    if verdict.near:
        yield paragraph(
            f"That is too near the limit to call: a real run may take {format_size(verdict.least_bytes)} to "
            f"{format_size(verdict.most_bytes)}."
        )
    if search:
        found = (
            "None of the numbers fits."
            if search.largest is None
            else f"The largest that fits is {search.largest}."
        )
        if search.safe is not None and search.safe != search.largest:
            found += f" {search.safe} is safe."
        if search.largest is not None and search.largest == max(search.trials):
            found += " That is the top of the range, so a larger one may fit too."
        if search.fixed_bytes is not None and search.item_bytes is not None:
            found += (
                f" It takes about {format_size(search.fixed_bytes)}, and {format_size(search.item_bytes)} "
                "more each time the number goes up by one."
            )
        yield paragraph(found)
    failure = verdict.failure_site
    places = [("runs out at", failure), ("peaks at", verdict.peak_site)]
    for note, site in (
        places[:1]
        if failure and verdict.peak_site and failure.location == verdict.peak_site.location
        else places
    ):
        if site and site.file:
            yield line(
                (f"  {note} ", "dim"),
                wording.location(*site.location),
                "  ",
                (text.clipped(site.source), "cyan"),
            )


def _remark(remark: Remark) -> RenderableType:
    place = f"{wording.location(remark.file, remark.line)}  " if remark.file else ""
    return paragraph((place, "dim"), wording.shorten(remark.message))
