"""Identifies lines of the user's program."""

import contextlib
import functools
import io
import itertools
import os
import tokenize
from typing import NamedTuple

Line = tuple[str, int]  # A file, and a line of it.
_CELL = ":cell "


class Frame(NamedTuple):
    """A line of a library. `file` is relative to the folder of installed packages."""

    file: str
    line: int
    function: str

    @property
    def module(self) -> str:
        return self.file.removesuffix(".py").replace("\\", "/").replace("/", ".")

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Site(NamedTuple):
    """A line of the user's, and the library frame below it, if any, that did the work."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    library: Frame | None = None
    is_users: bool = False  # False if the line is a library's, or only started the thread that did the work.
    path: str = ""  # `file`, relative to its project.
    occurrence: int = 0  # How many lines of the function, above this one, have the same text.
    ignores: tuple[str, ...] = ()  # The findings that a comment silences here.

    @property
    def location(self) -> Line:
        return self.file, self.line

    @property
    def key(self) -> str:
        """A name for this line that survives a moved checkout, a new line above it, and a new comment."""
        repeat = f" #{self.occurrence + 1}" if self.occurrence else ""
        return f"{self.path or self.file}::{self.function}::{' '.join(self.tokens)}{repeat}"

    @property
    def tokens(self) -> tuple[str, ...]:
        return tokens_of(self.source)

    @property
    def is_assert(self) -> bool:
        return self.tokens[:1] == ("assert",)

    def names_before(self, token: str) -> set[str]:
        """Return the names before a token: for `"("` the functions called, for `"="` keywords and targets."""
        return {name for name, following in itertools.pairwise(self.tokens) if following == token}


UNKNOWN = Site()


@functools.lru_cache(maxsize=4096)
def tokens_of(source: str) -> tuple[str, ...]:
    """Return the tokens of a line of Python, without its comment."""
    found = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):  # The line may be unfinished.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.string.strip() and token.type != tokenize.COMMENT:
                found.append(token.string)
    return tuple(found)


def is_notebook(file: str | os.PathLike[str]) -> bool:
    return os.fspath(file).lower().endswith(".ipynb")


def cell_name(file: str, cell: int | None) -> str:
    """Return the `file` of a site in a notebook's cell. Such a site counts lines from the cell's top."""
    return file if cell is None else f"{file}{_CELL}{cell}"


def file_and_cell(name: str) -> tuple[str, int | None]:
    """Undo `cell_name`."""
    file, _, cell = name.rpartition(_CELL)
    return (file, int(cell)) if is_notebook(file) and cell.isdecimal() else (name, None)


def installed_path(filename: str) -> str | None:
    """Return the part of `filename` below the folder of installed packages, if it is in one."""
    for folder in ("site-packages", "dist-packages"):
        _, found, rest = filename.rpartition(os.sep + folder + os.sep)
        if found:
            return rest
    return None
