"""Splits a unified diff into the rows that the page colours."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# A removed line may start with "--" too, so a header is known by the hunk that follows it.
_FILE_HEADER = re.compile(r"^(?:diff --git .*\n)?--- .*\n\+\+\+ (?:b/)?(.*)\n(?=@@)", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d+)")
_STYLES = {"+": "added", "-": "removed"}


class Row(NamedTuple):
    style: str  # "place", "added", "removed" or "context".
    text: str


def rows(diff: str) -> Iterator[Row]:
    """Yield the lines of `diff`. Each hunk is headed by its file and line, in place of the diff's headers."""
    preamble, *parts = _FILE_HEADER.split(diff)
    for file, hunks in [("", preamble), *zip(parts[::2], parts[1::2], strict=True)]:
        for text in filter(None, hunks.split("\n")):
            if hunk := _HUNK_HEADER.match(text):
                yield Row("place", f"{file.strip()}:{hunk[1]}")
            elif not text.startswith("\\"):  # "\ No newline at end of file"
                yield Row(_STYLES.get(text[0], "context"), text[0] + text[1:].rstrip("\r").expandtabs(4))
