"""What the linter hands from one stage to the next."""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._errors import JaxplaceError

Position = tuple[int, int]  # As `ast` counts: a line from 1, and a column in UTF-8 bytes from 0.


class SourceError(JaxplaceError):
    """A file cannot be checked or fixed."""


class Edit(NamedTuple):
    start: Position
    end: Position
    text: str


class Fix(NamedTuple):
    title: str
    edits: tuple[Edit, ...]
    safe: bool = False


class Match(NamedTuple):
    """What a rule found, in terms of the syntax tree."""

    node: ast.expr | ast.stmt
    message: str
    fix: Fix | None = None


@dataclass(frozen=True)
class Finding:
    """A match in terms of the file. Columns count characters from 1, and a notebook's lines, in the cell."""

    rule: str
    file: str
    cell: int | None
    line: int
    column: int
    end_line: int
    end_column: int
    message: str
    source_line: str
    fix: Fix | None


@dataclass
class Outcome:
    """The result for one file."""

    file: str
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    fixed: int = 0
    diff: bytes = b""
