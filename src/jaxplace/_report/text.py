"""The report for a terminal: findings, worst first, then totals, on about one screen."""

import io
from collections.abc import Iterable, Iterator
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from jaxplace._cost.doubts import doubts
from jaxplace._findings import RULES, find
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._report import causes, holdings, wording
from jaxplace._sizes import format_size
from jaxplace._text import plural, printable
from jaxplace._trace.answers import Answer

_STYLES = {"good": "bold green", "warn": "bold yellow", "bad": "bold red"}
_SHOWN_IN_FULL = 5
_SHOWN_BY_NAME = 8


def render(recording: Recording, result: Answer | None = None) -> str:
    output = io.StringIO()
    show(recording, output, result=result)
    return output.getvalue()


def show(
    recording: Recording, file: IO[str], *, folder: str | None = None, result: Answer | None = None
) -> None:
    """Write the report to `file`.

    With `folder`, a long list of findings is cut short, and the reader is told where the rest are. With the
    `result` of `fit`, the report leads with its verdict.
    """
    print_blocks(_blocks(recording, folder, result), file)


def print_blocks(blocks: Iterable[RenderableType], file: IO[str]) -> None:
    """Write `blocks` to `file`, in colour if it is a terminal, and in whatever encoding it has."""
    console = Console(
        file=file,
        highlight=False,
        force_jupyter=False,
        force_terminal=False if isinstance(file, io.StringIO) else None,  # Jupyter sets FORCE_COLOR.
        width=None if file.isatty() else 100,
    )
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text))  # A path must stay whole to be clickable.
    text = "".join(row.rstrip(" ") + "\n" for row in captured.get().splitlines())
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))


def line(*parts: str | tuple[str, str]) -> Text:
    """Join `parts`, each a text or a text and its style, into one line that is never wrapped."""
    joined = Text()
    for part in parts:
        text, style = (part, None) if isinstance(part, str) else part
        joined.append(printable(text), style)
    return joined


def paragraph(*parts: str | tuple[str, str], indent: int = 2) -> Padding:
    """Join `parts` as `line` does, into an indented paragraph that wraps."""
    return Padding(line(*parts), (0, 0, 0, indent))


def styled_answer(result: Answer) -> tuple[str, str]:
    """Return a verdict's words, such as "probably fits", and their style."""
    return wording.answer(result.fits, result.near), _STYLES[wording.tone(result.fits, result.near)]


def headline(result: Answer) -> Iterator[RenderableType]:
    """Yield the verdict of `fit`, with its peak and its limit."""
    answer = ("jaxplace: ", "bold"), styled_answer(result)
    subject = result.hardware + wording.scope(result)
    if result.fits is None:
        yield line(*answer, f" for {subject}")
        yield paragraph(wording.doubt(result))
    else:
        yield line(*answer, f" {subject}: {wording.standing(result)}")


def _blocks(recording: Recording, folder: str | None, result: Answer | None) -> Iterator[RenderableType]:
    if result:
        yield from headline(result)
        urgent, others = wording.by_urgency(result.findings)
    findings = urgent + others if result else find(recording)
    reasons = doubts(recording)
    for reason in reasons:
        yield line(("jaxplace: ", "bold"), (reason, "yellow"))
    where = f" on {wording.hardware(recording)}"
    if findings:
        yield line(("jaxplace: ", "bold"), (plural(len(findings), "finding"), "bold red"), where)
    elif not reasons and not result:
        yield line(("jaxplace: ", "bold"), ("no findings", "bold green"), where)
    for note in recording.notes:
        yield line(("jaxplace: ", "bold"), note)
    in_full = _SHOWN_IN_FULL if folder else len(findings)
    for finding in findings[:in_full]:
        yield ""
        yield from finding_blocks(finding, recording)
    if rest := findings[in_full:]:
        yield ""
        yield from map(_heading, rest[:_SHOWN_BY_NAME])
        yield line((f"`jaxplace report {folder}` shows all {len(findings)} in full.", "dim"))
    if recording.saw_accelerator:
        yield ""
        yield from _totals(recording, result)
    if assumed := wording.assumptions(recording):
        yield ""
        yield line(("Assumptions", "bold"))
        if folder:
            assumed = assumed[:_SHOWN_BY_NAME]
        yield from map(paragraph, assumed)


def _heading(finding: Finding) -> Text:
    return line((wording.location(finding.file, finding.line), "bold"), "  ", (finding.rule, "bold red"))


def clipped(source: str) -> str:
    """Return a line of source, cut short if it is long."""
    return source if len(source) <= 160 else source[:157] + "..."


def finding_blocks(finding: Finding, recording: Recording | None = None) -> Iterator[RenderableType]:
    """Yield a finding in full: its line, what was seen, what that took in `recording`, and the remedy."""
    yield _heading(finding)
    if finding.source:
        yield line("    ", (clipped(finding.source), "cyan"))
    waited = ""
    if recording and wording.is_timed(recording) and RULES[finding.rule].is_timed:
        where = " on the stand-in" if recording.simulated else ""
        waited = f" That took {wording.duration(finding.seconds)}{where}."
    yield paragraph(finding.message, waited)
    if finding.library:
        yield line(("  inside ", "dim"), finding.library)
    for other in finding.related:
        place = wording.location(other.file, other.line)
        yield line((f"  {other.note} ", "dim"), place, "  ", (clipped(other.source), "cyan"))
    yield paragraph(("Fix: ", "bold green"), finding.remedy)


def _totals(recording: Recording, result: Answer | None) -> Iterator[RenderableType]:
    caveat = " (simulated: times are not an accelerator's)" if recording.simulated else ""
    if not wording.is_timed(recording):
        caveat = " (of the steps that the dry run took)"
    yield line(("Totals", "bold"), caveat)
    for name, (first, *others) in wording.figures(recording).items():
        yield line((f"  {name:<14}", "dim"), first)
        yield from (line(f"{'':16}", row) for row in others)
    yield from (line((f"{'':14}{row}", "dim")) for row in _peak_rows(recording, result))


def _peak_rows(recording: Recording, result: Answer | None) -> Iterator[str]:
    """Yield what held the peak: by cause after `fit`, or else by name, or else by line."""
    fullest = wording.fullest(recording)
    if result and result.causes:
        yield from causes.rows(result.causes, result.peak_bytes)
    elif fullest and any(holder.name for holder in fullest.memory.named):
        program = fullest.process.programs.get(fullest.memory.peak_program or 0)
        yield from holdings.rows(fullest.memory.named, program)
    elif fullest:
        for site, nbytes, temporaries in fullest.memory.holders[:3]:
            if nbytes >= max(1, fullest.memory.peak / 10):
                note = " (temporaries)" if temporaries else ""
                yield f"  {format_size(nbytes)} from {wording.location(*site.location)}{note}"
