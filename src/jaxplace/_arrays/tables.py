"""Plain-text tables."""

from collections.abc import Sequence

from jaxplace._text import printable


def render(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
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
