"""The data that the linter passes from its rules to its output formats."""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.findings import Finding, Fix


class Match(NamedTuple):
    """What a rule found, in terms of the syntax tree."""

    node: ast.expr | ast.stmt
    message: str
    fix: Fix | None = None
    doubtful: bool = False  # Too often wrong in others' code, so reported only if its rule is selected.


@dataclass
class Outcome:
    """The result for one file."""

    file: str
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    fixed: int = 0
    diff: bytes = b""
