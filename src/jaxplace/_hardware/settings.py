"""Checks the TOML table that describes a chip, and turns it into the fields of a `Chip`."""

import difflib
import math
from collections.abc import Callable, Mapping

from jaxplace._hardware.architectures import ARCHITECTURES
from jaxplace._sizes import parse_size

PRECISIONS = ("float64", "float32", "tf32", "float16", "fp8", "int8")
LINKS = ("NVLink", "PCIe", "ICI")
_SMALLEST = 2**20  # Bytes. A smaller number with no unit was surely meant as GiB or MiB.


def fields(table: Mapping[str, object]) -> dict[str, object]:
    """Return the fields that `table` sets. A `ValueError` names the setting that is wrong, and why."""
    found: dict[str, object] = {}
    for key, value in table.items():
        if key not in _READERS:
            nearest = difflib.get_close_matches(key.replace("_", "-"), [*_READERS, "like"], n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(_READERS)}."
            raise ValueError(f"unknown setting {key!r}. {advice}")
        try:
            read = _READERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if isinstance(read, dict):  # One setting that is several fields.
            found |= read
        else:
            found[key.replace("-", "_")] = read
    return found


def positive(value: object) -> float:
    """Return `value` as a float, or raise `ValueError` if it is not a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a number above zero.")
    return float(value)


def _share(value: object) -> float:
    if positive(value) > 1:
        raise ValueError(f"{value!r} is not a share from 0 to 1.")
    return positive(value)


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{value!r} is not a whole number, 1 or more.")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError(f"{value!r} is not one line of text.")
    return value


def _size(value: object, unit: str = "GiB") -> int:
    """Read a size. `unit` is the one to suggest if a small number has none."""
    nbytes = parse_size(value)  # type: ignore[arg-type]
    if nbytes < _SMALLEST and not str(value).strip()[-1].isalpha():
        raise ValueError(f'{value!r} needs a unit, as in "{value}{unit}".')
    if not nbytes:
        raise ValueError(f"{value!r} is zero.")
    return nbytes


def _bandwidth(value: object) -> int:
    if isinstance(value, str) and value.endswith(("b/s", "bps")):
        raise ValueError(f'{value!r} is in bits. Give bytes, as in "50GB/s" for 400 Gb/s.')
    if isinstance(value, str):
        value = value.removesuffix("/s")
    return _size(value, "GB/s")


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    """Return a reader that accepts any of `choices`, in any letter case."""

    def read(value: object) -> str:
        for choice in choices:
            if str(value).lower() == choice.lower():
                return choice
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}.")

    return read


def _rates(value: object) -> dict[str, float]:
    """Read the table `tflops` as the fields of a `Chip`, which are in FLOP/s."""
    if not isinstance(value, dict):
        raise ValueError(f"{value!r} is not a table, such as {{ float32 = 67, float16 = 989 }}.")
    return {f"{_one_of(PRECISIONS)(name)}_flops": positive(rate) * 1e12 for name, rate in value.items()}


_READERS: dict[str, Callable[[object], object]] = {
    "kind": _text,
    "memory": _size,
    "source": _text,
    "capability": _one_of(tuple(ARCHITECTURES)),
    "family": _one_of(("v4", "v5e", "v5p", "v6e")),
    "multiprocessors": _count,
    "clock-ghz": positive,
    "l2-cache": lambda value: _size(value, "MiB"),
    "memory-bandwidth": _bandwidth,
    "tflops": _rates,
    "sustained": _share,
    "link": _one_of(LINKS),
    "link-bandwidth": _bandwidth,
    "host-bandwidth": _bandwidth,
    "network-bandwidth": _bandwidth,
    "per-host": _count,
    "linked": _count,
}
