"""Byte sizes, as people type and read them."""

import re
from decimal import Decimal
from numbers import Integral

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `size`: `16GB` is decimal, while `16GiB` and a bare `16g` are binary."""
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match is None:
        raise ValueError(
            f"{size!r} is not a size. Give a whole number of bytes, or text like '16GiB', '16 GB' or '1.5g'."
        )
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number.replace("_", "")) * base**power)


def format_size(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        nbytes /= 1024
        if nbytes < 1024:
            break
    return f"{nbytes:.1f} {unit}"
