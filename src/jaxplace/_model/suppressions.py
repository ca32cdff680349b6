"""Reads `# jaxplace: ignore[name]` comments, which mean the same to a run and to the linter."""

import io
import re
import tokenize
from contextlib import suppress

EVERYTHING = "*"
_COMMENT = re.compile(r"#\s*jaxplace:\s*ignore\b(?:\s*\[([^\]]*)\])?")


class Suppressions:
    """The findings that one file's comments silence, by line."""

    def __init__(self, code: str) -> None:
        self.by_line: dict[int, list[str]] = {}
        self._statements: dict[int, tuple[int, int]] = {}  # The first and last line, for each line.
        if "jaxplace:" in code:
            with suppress(tokenize.TokenError, SyntaxError):  # Stricter than the parser about line ends.
                self._read(code)

    def _read(self, code: str) -> None:
        first = None
        for token in tokenize.generate_tokens(io.StringIO(code, newline=None).readline):
            line = token.start[0]
            if token.type == tokenize.COMMENT:
                self.by_line[line] = names_in(token.string)
            elif token.type == tokenize.NEWLINE and first:
                self._statements.update(dict.fromkeys(range(first, line + 1), (first, line)))
                first = None
            elif first is None and token.string.strip():
                first = line

    def at(self, first: int, last: int) -> tuple[str, ...]:
        """Return the findings that are silenced on a range of lines.

        A comment also counts on the first or last line of their statement, where a formatter puts it.
        """
        lines = (*range(first, last + 1), *self._statements.get(first, ()))
        return tuple(sorted({name for line in lines for name in self.by_line.get(line, ())}))


def names_in(comment: str) -> list[str]:
    """Return the findings that a comment names. A bare `ignore` gives `EVERYTHING`."""
    lists = (EVERYTHING if match[1] is None else match[1] for match in _COMMENT.finditer(comment))
    return [name.strip() for names in lists for name in names.split(",") if name.strip()]


def silences(ignores: tuple[str, ...], rule: str) -> bool:
    """Return whether the names from a line's comments silence a rule."""
    return rule in ignores or EVERYTHING in ignores
