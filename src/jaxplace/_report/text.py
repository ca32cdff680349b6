"""The report for a terminal: findings, worst first, then totals, on about one screen."""

import io
from collections.abc import Iterator
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from jaxplace._findings import RULES, find
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._report import wording
from jaxplace._sizes import format_size
from jaxplace._text import plural, printable
from jaxplace._trace.doubts import doubts
from jaxplace._trace.totals import totals

_SHOWN_IN_FULL = 5
_SHOWN_BY_NAME = 8


def render(recording: Recording) -> str:
    output = io.StringIO()
    show(recording, output)
    return output.getvalue()


def show(recording: Recording, file: IO[str], *, folder: str | None = None) -> None:
    """With `folder`, a long list of findings is cut short, and the reader is told where the rest are."""
    console = Console(file=file, highlight=False, force_jupyter=False, width=None if file.isatty() else 100)
    with console.capture() as captured:
        for block in _blocks(recording, folder):
            console.print(block, soft_wrap=isinstance(block, Text))  # A path must stay whole to be clickable.
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))


def _text(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def _paragraph(*parts: str | tuple[str, str], indent: int = 2) -> Padding:
    return Padding(_text(*parts), (0, 0, 0, indent))


def _blocks(recording: Recording, folder: str | None) -> Iterator[RenderableType]:
    findings = find(recording)
    reasons = doubts(recording)
    for reason in reasons:
        yield _text(("jaxplace: ", "bold"), (reason, "yellow"))
    if findings or not reasons:
        verdict = (
            (plural(len(findings), "finding"), "bold red") if findings else ("no findings", "bold green")
        )
        yield _text(("jaxplace: ", "bold"), verdict, f" on {wording.hardware(recording)}")
    for note in recording.notes:
        yield _text(("jaxplace: ", "bold"), note)
    in_full = _SHOWN_IN_FULL if folder else len(findings)
    for finding in findings[:in_full]:
        yield ""
        yield from _finding(finding, recording.simulated)
    if rest := findings[in_full:]:
        yield ""
        yield from map(_heading, rest[:_SHOWN_BY_NAME])
        yield _text((f"`jaxplace report {folder}` shows all {len(findings)} in full.", "dim"))
    if recording.saw_accelerator:
        yield ""
        yield from _totals(recording)


def _heading(finding: Finding) -> Text:
    return _text((wording.location(finding.file, finding.line), "bold"), "  ", (finding.rule, "bold red"))


def _clipped(source: str) -> str:
    return source if len(source) <= 160 else source[:157] + "..."


def _finding(finding: Finding, simulated: bool) -> Iterator[RenderableType]:
    yield _heading(finding)
    if finding.source:
        yield _text("    ", (_clipped(finding.source), "cyan"))
    waited = ""
    if RULES[finding.rule].is_timed:
        waited = f" That took {wording.duration(finding.seconds)}{' on the stand-in' if simulated else ''}."
    yield _paragraph(finding.message, waited)
    if finding.library:
        yield _text(("  inside ", "dim"), finding.library)
    for other in finding.related:
        place = wording.location(other.file, other.line)
        yield _text((f"  {other.note} ", "dim"), place, "  ", (_clipped(other.source), "cyan"))
    yield _paragraph(("Fix: ", "bold green"), finding.remedy)


def _totals(recording: Recording) -> Iterator[RenderableType]:
    sums = totals(recording)
    yield _text(
        ("Totals", "bold"), " (simulated: times are not an accelerator's)" if recording.simulated else ""
    )
    moved = f"{format_size(sums.to_device_bytes)} to the accelerator"
    moved += f", {format_size(sums.to_host_bytes)} to the host"
    if sums.between_devices_bytes:
        moved += f", {format_size(sums.between_devices_bytes)} between devices"
    rows = {
        "syncs": f"{sums.syncs:,}, waiting {wording.duration(sums.sync_seconds)}",
        "transfers": moved,
        "computations": f"{sums.accelerator_computations:,} on the accelerator, "
        f"{sums.host_computations:,} on the CPU",
    }
    if sums.compiles:
        rows["compiles"] = f"{sums.compiles:,}, taking {wording.duration(sums.compile_seconds)}"
    if sums.steps:
        rows["steps"] = f"{sums.steps:,}"
    fullest = wording.fullest(recording)
    if fullest:
        rows["peak memory"] = (
            f"{format_size(fullest[1].peak)} on {fullest[0]}{wording.own_figure(fullest[1])}"
        )
    for name, value in rows.items():
        yield _text((f"  {name:<14}", "dim"), value)
    for site, nbytes, temporaries in fullest[1].holders[:3] if fullest else ():
        if fullest and nbytes >= max(1, fullest[1].peak / 10):
            note = " (temporaries)" if temporaries else ""
            yield _text(
                (f"{'':16}{format_size(nbytes)} from {wording.location(site.file, site.line)}{note}", "dim")
            )
