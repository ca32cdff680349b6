"""Outcomes as text, JSON, GitHub annotations or SARIF."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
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
    cell = "" if finding.extent.cell is None else f"cell {finding.extent.cell}:"
    line, first = finding.source, finding.extent.column - 1
    last = finding.extent.end_column - 1 if finding.extent.end_line == finding.line else len(line)
    before, after = (
        line[max(first - _CONTEXT, 0) : first].lstrip(),
        line[first : first + 2 * _CONTEXT].rstrip(),
    )
    before = printable(f"...{before}" if len(before) == _CONTEXT else before)
    width = cell_len(printable(after[: last - first]))
    after = printable(f"{after}..." if len(after) == 2 * _CONTEXT else after)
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
        yield f"  {gutter} = {'Fix' if finding.fix.safe else 'Unsafe fix'}: {finding.fix.title}.\n", "green"


def _summary(outcomes: list[Outcome]) -> str:
    findings = _findings(outcomes)
    fixed, failed = sum(o.fixed for o in outcomes), sum(o.error is not None for o in outcomes)
    safe = sum(finding.fix.safe for finding in findings if finding.fix)
    unsafe = sum(not finding.fix.safe for finding in findings if finding.fix)
    count = plural(len(findings), "finding") if findings else "No findings"
    sentences = [
        fixed and f"Fixed {fixed:,}.",
        f"{count}{' left' if fixed else ''} in {plural(len(outcomes) - failed, 'file')}.",
        safe and f"{safe:,} fixable with --fix.",
        unsafe and f"{unsafe:,}{' more' if safe else ''} fixable with --fix --unsafe-fixes.",
        failed and f"{plural(failed, 'file')} had an error.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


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
        _annotate(
            _message(f), title=f"jaxplace ({f.rule})", file=f.file, **(place if f.extent.cell is None else {})
        )
    for outcome in outcomes:
        if outcome.error:
            _annotate(outcome.error, title="jaxplace", file=outcome.file)


def _annotate(message: str, **properties: object) -> None:
    def escape(text: object, special: str) -> str:
        return printable("".join(f"%{ord(c):02X}" if c in special else c for c in str(text)))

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


def _locations(file: str, finding: Finding | None = None) -> list[dict[str, Any]]:
    uri = Path(file).as_uri() if os.path.isabs(file) else quote(os.fsencode(file))
    location: dict[str, Any] = {"artifactLocation": {"uri": uri}}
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
