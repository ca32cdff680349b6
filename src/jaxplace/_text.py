"""Formats text for messages, and makes users' text safe to show."""

import signal
from collections.abc import Sequence


def printable(text: str) -> str:
    """Return `text` on one line, with whatever a terminal would act on spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.replace("\t", " "))


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    """Return a count with its noun, such as `1 array` or `2,048 arrays`."""
    if count != 1:
        noun = nouns or noun + "s"
    return f"{count:,} {noun}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return rows in aligned columns. The one headed `bytes` is aligned to the right."""
    cells = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if heading == "bytes" else cell.ljust(width)
            for cell, width, heading in zip(row, widths, headings, strict=True)
        ).rstrip()
        for row in cells
    )


def listing(lines: Sequence[str], most: int = 10) -> str:
    """Return indented lines for an error message, cut short after `most`."""
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *rest])


def signal_name(number: int) -> str:
    """Return a name such as `SIGKILL`, or the number of a real-time signal, which has none."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
