"""Parses and formats byte sizes, as people type and read them."""

import re
from decimal import Decimal
from numbers import Real

_SIZE = re.compile(
    r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?", re.IGNORECASE
)
_SMALLEST_ROUNDED = 1024  # Bytes. A smaller number with a fraction is a share, or lacks its unit.


def parse_size(size: float | str) -> int:
    """Return the bytes in `size`. `16GB` is decimal, while `16GiB` and a bare `16g` are binary."""
    is_number = isinstance(size, Real) and not isinstance(size, bool)
    if (is_number or isinstance(size, str)) and (match := _SIZE.fullmatch(str(size).strip())):
        number, prefix, binary, suffix = match.groups()
        base = 1000 if suffix and not binary else 1024
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        nbytes = Decimal(number.replace("_", "")) * base**power
        if prefix or nbytes >= _SMALLEST_ROUNDED or nbytes == int(nbytes):
            return int(nbytes)
    raise ValueError(
        f"{size!r} is not a size. Give a whole number of bytes, or text like '16GiB', '16 GB' or '1.5g'."
    )


def format_size(nbytes: float) -> str:
    """Return a size in binary units, such as `1.5 GiB`."""
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        nbytes /= 1024
        if nbytes < 1024:
            break
    return f"{nbytes:.1f} {unit}"
