"""Prints the linter's outcomes as text, JSON, GitHub annotations or SARIF."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

import jaxplace
from jaxplace._findings import RULES
from jaxplace._lint.outcomes import Outcome
from jaxplace._model.findings import Finding
from jaxplace._text import plural, printable

_CONTEXT = 80  # Characters of a very long line to show before a finding. Twice as many follow.


def show_text(outcomes: list[Outcome]) -> None:
    console = Console(soft_wrap=True)
    for finding in _findings(outcomes):
        pieces = list(_text(finding))
        if console.color_system:
            console.print(Text.assemble(*pieces))
        else:
            print("".join(text for text, _ in pieces))
    print(_summary(outcomes))


def _text(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield the pieces of a finding's text, each with its Rich style."""
    cell = "" if finding.extent.cell is None else f"cell {finding.extent.cell}:"
    line = finding.source
    first = finding.extent.column - 1
    last = finding.extent.end_column - 1 if finding.extent.end_line == finding.line else len(line)
    before = line[max(first - _CONTEXT, 0) : first].lstrip()
    after = line[first : first + 2 * _CONTEXT].rstrip()
    width = cell_len(printable(after[: last - first]))
    if len(before) == _CONTEXT:
        before = f"...{before}"
    if len(after) == 2 * _CONTEXT:
        after = f"{after}..."
    before = printable(before)
    after = printable(after)
    gutter = " " * len(str(finding.line))
    yield f"{printable(finding.file)}:{cell}{finding.line}:{finding.extent.column}: ", "bold"
    yield finding.rule, "bold red"
    yield f" {finding.message}\n", ""
    yield f"  {finding.line} | ", "blue"
    yield f"{before}{after}\n", ""
    yield f"  {gutter} | ", "blue"
    yield f"{' ' * cell_len(before)}{'^' * max(width, 1)}\n", "bold red"
    yield f"  {gutter} = {finding.remedy}\n", ""
    if finding.fix:
        label = "Fix" if finding.fix.safe else "Unsafe fix"
        yield f"  {gutter} = {label}: {finding.fix.title}.\n", "green"


def _summary(outcomes: list[Outcome]) -> str:
    findings = _findings(outcomes)
    fixed = sum(outcome.fixed for outcome in outcomes)
    failed = sum(outcome.error is not None for outcome in outcomes)
    safe = sum(finding.fix.safe for finding in findings if finding.fix)
    unsafe = sum(not finding.fix.safe for finding in findings if finding.fix)
    count = plural(len(findings), "finding") if findings else "No findings"
    checked = plural(len(outcomes) - failed, "file")
    sentences = [f"Fixed {fixed:,}. {count} left in {checked}."] if fixed else [f"{count} in {checked}."]
    if safe:
        sentences.append(f"{safe:,} fixable with --fix.")
    if unsafe:
        more = " more" if safe else ""
        sentences.append(f"{unsafe:,}{more} fixable with --fix --unsafe-fixes.")
    if failed:
        sentences.append(f"{plural(failed, 'file')} had an error.")
    return " ".join(sentences)


def show_json(outcomes: list[Outcome]) -> None:
    findings = [
        {
            "rule": f.rule,
            "file": f.file,
            "line": f.line,
            **f.extent._asdict(),
            "message": f.message,
            "remedy": f.remedy,
            "fix": f.fix and {"title": f.fix.title, "safe": f.fix.safe},
        }
        for f in _findings(outcomes)
    ]
    errors = [{"file": o.file, "message": o.error} for o in outcomes if o.error]
    fixed = sum(outcome.fixed for outcome in outcomes)
    print(json.dumps({"version": 1, "findings": findings, "errors": errors, "fixed": fixed}, indent=2))


def show_github(outcomes: list[Outcome]) -> None:
    for f in _findings(outcomes):
        place: dict[str, object] = {"line": f.line, "endLine": f.extent.end_line}
        if f.line == f.extent.end_line:  # GitHub rejects columns on an annotation of several lines.
            place |= {"col": f.extent.column, "endColumn": f.extent.end_column}
        if f.extent.cell is not None:  # A cell's lines are not the file's.
            place = {}
        _annotate(_message(f), title=f"jaxplace ({f.rule})", file=f.file, **place)
    for outcome in outcomes:
        if outcome.error:
            _annotate(outcome.error, title="jaxplace", file=outcome.file)


def _annotate(message: str, **properties: object) -> None:
    """Print one error as a workflow command of GitHub Actions."""

    def escape(text: object, special: str) -> str:
        return printable(str(text).translate({ord(c): f"%{ord(c):02X}" for c in special}))

    listed = ",".join(key + "=" + escape(value, "%\r\n:,") for key, value in properties.items())
    print(f"::error {listed}::" + escape(message, "%\r\n"))


def show_sarif(outcomes: list[Outcome]) -> None:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": rule.why},
            "help": {"text": rule.remedy},
        }
        for rule in RULES.values()
        if rule.lint
    ]
    results = [
        {
            "ruleId": f.rule,
            "level": "error",
            "message": {"text": _message(f)},
            "locations": _locations(f.file, f),
        }
        for f in _findings(outcomes)
    ]
    errors = [
        {"level": "error", "message": {"text": o.error}, "locations": _locations(o.file)}
        for o in outcomes
        if o.error
    ]
    run = {
        "tool": {"driver": {"name": "jaxplace", "version": jaxplace.__version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not errors, "toolExecutionNotifications": errors}],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    print(json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2))


def _locations(file: str, finding: Finding | None = None) -> list[dict[str, object]]:
    """Return SARIF's `locations` for a file, or for a finding in it."""
    uri = Path(file).as_uri() if os.path.isabs(file) else quote(os.fsencode(file))
    location: dict[str, object] = {"artifactLocation": {"uri": uri}}
    if finding and finding.extent.cell is None:
        location["region"] = {
            "startLine": finding.line,
            "startColumn": finding.extent.column,
            "endLine": finding.extent.end_line,
            "endColumn": finding.extent.end_column,
        }
    elif finding:  # Code scanning needs a line, and a cell's lines are not the file's.
        location["region"] = {"startLine": 1}
    return [{"physicalLocation": location}]


def _message(finding: Finding) -> str:
    cell = "" if finding.extent.cell is None else f"Cell {finding.extent.cell}, line {finding.line}: "
    return f"{cell}{finding.message} {finding.remedy}"


def _findings(outcomes: list[Outcome]) -> list[Finding]:
    return [finding for outcome in outcomes for finding in outcome.findings]


FORMATS: dict[str, Callable[[list[Outcome]], None]] = {
    "text": show_text,
    "json": show_json,
    "github": show_github,
    "sarif": show_sarif,
}
