"""Checks one file, and fixes it."""

import stat
from dataclasses import dataclass
from pathlib import Path

from jaxplace._config import unknown
from jaxplace._findings import RULES
from jaxplace._lint.api import JAX_PACKAGES
from jaxplace._lint.outcomes import Match, Outcome
from jaxplace._lint.rules import CHECKS
from jaxplace._model.findings import Extent, Finding
from jaxplace._model.sites import is_notebook
from jaxplace._model.suppressions import EVERYTHING, Suppressions, silences
from jaxplace._source import patches
from jaxplace._source.module import Module
from jaxplace._source.notebook import MAX_NOTEBOOK_BYTES, Notebook
from jaxplace._source.source import MAX_CODE_BYTES, PythonFile, Source, SourceError
from jaxplace._source.tree import end, start

_MAX_ROUNDS = 10  # Fixes that overlap take a round each.


@dataclass(frozen=True)
class Job:
    """One file to check, and what to do about its findings."""

    path: Path
    shown: str  # The path as it is printed.
    rules: frozenset[str]
    fix: bool = False
    unsafe: bool = False
    diff: bool = False
    with_doubtful: bool = False


def check(job: Job) -> Outcome:
    """Check one file, and fix it if the job says so. Any error becomes part of the outcome."""
    outcome = Outcome(job.shown)
    try:
        original = _read(job.path)
        source, outcome.findings, outcome.warnings = _analyse(job, original)
    except Exception as error:  # Even a fault of the linter's own must not cost the other files their check.
        outcome.error = f"not checked: {_cause(error)}"
        return outcome
    if job.fix or job.diff:
        try:
            _fix(job, original, source, outcome)
        except Exception as error:
            outcome.error = f"not fixed: {_cause(error)}"
    return outcome


def _cause(error: Exception) -> str:
    """Return the text that tells the user why a file could not be checked or fixed."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    if isinstance(error, SourceError | OSError):
        return str(error)
    return f"jaxplace failed with {error!r}. Please report this, and add the file to `exclude` meanwhile."


def _read(path: Path) -> bytes:
    """Read a regular file, but no more of it than is needed to tell that it is too large."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise SourceError("it is not a regular file.")
    with path.open("rb") as file:
        limit = MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_CODE_BYTES
        return file.read(limit + 1)


def _analyse(job: Job, raw: bytes) -> tuple[Source, list[Finding], list[str]]:
    """Return a file's source, its findings, and warnings about suppressions that name no rule."""
    source = Notebook(raw) if is_notebook(job.path) else PythonFile(raw)
    root = source.parse()
    if not any(package in source.code for package in JAX_PACKAGES):
        return source, [], []
    module = Module(job.path, source, root)
    suppressions = Suppressions(source.code)
    matches = sorted(
        ((rule, match) for rule in sorted(job.rules) for match in CHECKS[rule](module)),
        key=lambda pair: start(pair[1].node),
    )
    findings = [
        _finding(job, source, rule, match)
        for rule, match in matches
        if (job.with_doubtful or not match.doubtful)
        and not silences(suppressions.at(start(match.node)[0], end(match.node)[0]), rule)
    ]
    mistakes = [
        f"{source.describe(line)}: {unknown('rule', name, RULES)}"
        for line, names in suppressions.by_line.items()
        for name in names
        if name not in RULES and name != EVERYTHING
    ]
    return source, findings, mistakes


def _finding(job: Job, source: Source, rule: str, match: Match) -> Finding:
    first = start(match.node)
    last = end(match.node)
    fix = match.fix
    if fix and not all(map(source.is_editable, fix.edits)):
        fix = None
    cell, line = source.locate(first[0])
    return Finding(
        rule=rule,
        file=job.shown,
        line=line,
        message=match.message,
        source=source.lines[first[0] - 1],
        remedy=RULES[rule].remedy,
        extent=Extent(cell, source.column(first) + 1, source.locate(last[0])[1], source.column(last) + 1),
        fix=fix,
    )


def _fix(job: Job, original: bytes, source: Source, outcome: Outcome) -> None:
    """Apply fixes until none is left, write the file or its diff, and update `outcome`."""
    raw = original
    findings = outcome.findings
    for _ in range(_MAX_ROUNDS):
        edits = patches.compatible([f.fix for f in findings if f.fix and (f.fix.safe or job.unsafe)])
        if not edits:
            break
        raw = source.rewrite(edits)
        try:
            source, findings, _ = _analyse(job, raw)
        except SourceError as error:
            raise SourceError(f"it was left as it is, because after the fixes {error}") from None
    if raw == original:
        return
    if job.diff:
        outcome.diff = patches.unified_diff(original, raw, job.shown, job.shown)
    else:
        patches.replace(job.path, original, raw)
    outcome.fixed = len(outcome.findings) - len(findings)
    outcome.findings = findings
