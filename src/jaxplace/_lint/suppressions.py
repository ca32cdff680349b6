"""`# jaxplace: ignore[name]` comments."""

import io
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress

from jaxplace._catalogue import RULES
from jaxplace._config import unknown
from jaxplace._lint.source import Source
from jaxplace._text import suppresses

_NAMES = re.compile(r"#\s*jaxplace:\s*ignore\s*\[([^\]]*)\]")


class Suppressions:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._comments: dict[int, str] = {}
        self._statements: dict[int, tuple[int, int]] = {}  # The first and last line, for each line.
        if "jaxplace:" in source.code:
            with suppress(tokenize.TokenError, SyntaxError):  # Stricter than the parser about line ends.
                self._read()

    def _read(self) -> None:
        first = None
        for token in tokenize.generate_tokens(io.StringIO(self._source.code, newline=None).readline):
            line = token.start[0]
            if token.type == tokenize.COMMENT:
                self._comments[line] = token.string
            elif token.type == tokenize.NEWLINE and first:
                self._statements.update(dict.fromkeys(range(first, line + 1), (first, line)))
                first = None
            elif first is None and token.string.strip():
                first = line

    def cover(self, rule: str, first: int, last: int) -> bool:
        """A comment counts on the finding's lines, and where a formatter puts it: at its statement's ends."""
        lines = (*range(first, last + 1), *self._statements.get(first, ()))
        return any(suppresses(self._comments.get(line, ""), rule) for line in lines)

    def mistakes(self) -> Iterator[str]:
        for line, comment in self._comments.items():
            for name in ",".join(_NAMES.findall(comment)).split(","):
                if name.strip() and name.strip() not in RULES:
                    yield f"{self._source.describe(line)}: {unknown('rule', name.strip(), RULES)}"
