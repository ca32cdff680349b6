"""A file's bytes as lines of code, and back again with edits."""

import ast
import functools
import io
import re
import sys
import tokenize
import warnings
from collections.abc import Iterable
from itertools import accumulate

from jaxplace._errors import JaxplaceError
from jaxplace._model.findings import Edit, Position
from jaxplace._model.sites import Line, cell_name
from jaxplace._sizes import format_size

MAX_CODE_BYTES = 2 * 2**20

# Not str.splitlines, which also breaks at form feeds and other characters that Python reads as text.
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class SourceError(JaxplaceError):
    """A file cannot be checked or fixed."""


def split_lines(text: str) -> list[str]:
    return _LINE.findall(text)


def check_size(size: int, limit: int, remedy: str = "Split it, or add it to `exclude`") -> None:
    if size > limit:
        raise SourceError(f"it is over the limit of {format_size(limit)}. {remedy}.")


def splice(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Return `text` with each of the disjoint (start, end) ranges replaced."""
    pieces: list[str] = []
    done = 0
    # The sort is stable, so insertions at one place keep their order.
    for start, end, replacement in sorted(changes, key=lambda change: change[:2]):
        pieces += text[done:start], replacement
        done = end
    return "".join(pieces) + text[done:]


class Source:
    """Code to check: `lines` as the user wrote them, and `code`, as Python parses them."""

    code: str

    @functools.cached_property
    def lines(self) -> list[str]:
        return split_lines(self.code)

    def rewrite(self, edits: Iterable[Edit]) -> bytes:
        """The file's bytes after `edits`, which must not overlap."""
        raise NotImplementedError

    def locate(self, line: int) -> tuple[int | None, int]:
        """The notebook cell that holds `line`, if any, and the line's number there."""
        return None, line

    def shown(self, file: str, line: int) -> Line:
        """The place that a report gives for `line`, which in a notebook is a line of a cell."""
        cell, line = self.locate(line)
        return cell_name(file, cell), line

    def is_editable(self, edit: Edit) -> bool:
        return True

    def describe(self, line: int) -> str:
        cell, line = self.locate(line)
        return f"line {line}" if cell is None else f"cell {cell}, line {line}"

    def column(self, position: Position) -> int:
        """How many characters of its line come before `position`."""
        line, column = position
        text = self.lines[line - 1]
        if text.isascii():
            return min(column, len(text))
        return len(text[:column].encode(errors="replace")[:column].decode(errors="ignore"))

    def between(self, start: Position, end: Position) -> str:
        lines = self.lines[start[0] - 1 : end[0]]
        if len(lines) == 1:
            return lines[0][self.column(start) : self.column(end)]
        lines[-1] = lines[-1][: self.column(end)]
        return "".join(lines)[self.column(start) :]

    def parse(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.code)
        except SyntaxError as error:
            where = f" at {self.describe(error.lineno)}" if error.lineno else ""
            version = "{}.{}".format(*sys.version_info)
            raise SourceError(f"Python {version} cannot parse it: {error.msg}{where}.") from None
        except ValueError as error:
            raise SourceError(f"it is not Python source: {error}.") from None
        except (RecursionError, MemoryError):
            raise SourceError("it is nested too deeply for Python's parser. Add it to `exclude`.") from None


class PythonFile(Source):
    def __init__(self, raw: bytes) -> None:
        check_size(len(raw), MAX_CODE_BYTES)
        try:
            self._encoding, _ = tokenize.detect_encoding(
                io.BytesIO(raw[:4096].decode(errors="replace").encode()).readline
            )
            self.code = raw.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise SourceError(
                f"line {line} is not valid {error.encoding}. Save it as UTF-8 (not UTF-16), "
                "or add a coding line."
            ) from None
        except (SyntaxError, LookupError, UnicodeError) as error:
            raise SourceError(
                f"its coding line cannot be used: {error}. Save it as UTF-8 (not UTF-16)."
            ) from None
        self._raw = raw

    def rewrite(self, edits: Iterable[Edit]) -> bytes:
        if self.code.encode(self._encoding) != self._raw:
            raise SourceError(f"writing it as {self._encoding} would change other bytes. Save it as UTF-8.")
        starts = [0, 0, *accumulate(map(len, self.lines))]
        ending = re.search(r"\r\n?|\n", self.code)
        newline = ending[0] if ending else "\n"
        changes = (
            (
                starts[edit.start[0]] + self.column(edit.start),
                starts[edit.end[0]] + self.column(edit.end),
                edit.text.replace("\n", newline),
            )
            for edit in edits
        )
        return splice(self.code, changes).encode(self._encoding)
