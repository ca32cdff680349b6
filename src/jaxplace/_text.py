"""Users' text, made safe to show."""

import signal
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c == "\t" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. The one headed `bytes` is aligned to the right."""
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
    """Indented lines for an error message, cut short after `most`."""
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *rest])


def signal_name(number: int) -> str:
    """Real-time signals have no names."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
