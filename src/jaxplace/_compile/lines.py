"""Lets a program whose lines have only moved use the plan that was compiled for it before.

A module names the source line of each operation, and so does its plan. The cache's key has each line's
rank in place of its number, and a stored plan's lines are renumbered as it is loaded.
"""

import re

from jaxplace._jax import xla
from jaxplace._model.sites import Line

_LOCATION = re.compile(r'loc\("([^"]*)":(\d+):[^)]*\)')  # As `loc("train.py":12:4 to :20)`.
_ESCAPE = re.compile(rb"\\(?:([0-9A-F]{2})|\\)")  # MLIR's, of a byte or a backslash.
_MOST_BYTES = 16 * 2**20  # A larger module is mostly constants, which are slow to print.


def without_numbers(module: bytes) -> tuple[bytes, list[Line]]:
    """Return what identifies a module wherever its lines are, and those lines in the order of their ranks."""
    if len(module) > _MOST_BYTES:
        return module, []
    ranks: dict[Line, int] = {}

    def ranked(match: re.Match[str]) -> str:
        rank = ranks.setdefault((match[1], int(match[2])), len(ranks))
        return f'loc("{match[1]}":{rank})'

    text = _LOCATION.sub(ranked, xla.stablehlo_of(module, in_full=True))
    return text.encode(), [(_unescaped(file), number) for file, number in ranks]


def _unescaped(file: str) -> str:
    raw = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]) if match[1] else b"\\", file.encode())
    return raw.decode(errors="replace")
