"""Defines a finding, whether a run or the linter made it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.sites import UNKNOWN, Site

Position = tuple[int, int]  # As `ast` counts: a line from 1, and a column in UTF-8 bytes from 0.


class Related(NamedTuple):
    """Another line that has a part in a finding."""

    note: str
    file: str
    line: int
    source: str

    @classmethod
    def at(cls, site: Site, note: str) -> "Related":
        """Return the related line at a site."""
        return cls(note, site.file, site.line, site.source)


class Extent(NamedTuple):
    """The code that the linter means. Columns count characters from 1; a notebook's lines, in the cell."""

    cell: int | None = None
    column: int = 1
    end_line: int = 0
    end_column: int = 1


class Edit(NamedTuple):
    """Text to put in place of a range of a file."""

    start: Position
    end: Position
    text: str


class Fix(NamedTuple):
    """The linter's edits for one finding."""

    title: str
    edits: tuple[Edit, ...]
    safe: bool = False


@dataclass(frozen=True)
class Finding:
    """A fault, on the user's line. `library` names the frame below it if the cause is in a library."""

    rule: str
    file: str
    line: int
    message: str
    source: str
    remedy: str
    count: int = 1
    nbytes: int = 0
    seconds: float = 0.0
    library: str = ""
    related: tuple[Related, ...] = ()
    site: Site = field(default=UNKNOWN, repr=False)  # Only from a run.
    extent: Extent = field(default=Extent(), repr=False)  # Only from the linter, as is the fix.
    fix: Fix | None = field(default=None, repr=False)
