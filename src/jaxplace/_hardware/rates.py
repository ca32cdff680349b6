"""Reads the time model's constants from rates.toml, which benchmarks/calibration fits to measurements."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from jaxplace._hardware.chips import PRESETS, Chip

_FILE = tomllib.loads(Path(__file__).with_name("rates.toml").read_text("utf-8"))
# The script that fits these two changes them in place, to try other values.
CORRECTIONS: dict[str, list[float]] = _FILE.pop("corrections", {})  # By the chip's name.
TABLES: dict[str, dict[str, float]] = _FILE

# For each compute capability, the chips whose table serves for a chip with none, nearest first.
_RELATIVES = {
    "7.0": ("v100",),
    "7.5": ("t4",),
    "8.6": ("l40s",),
    "8.9": ("l40s",),
    "9.0": ("h100",),
    "10.0": ("b200", "h100"),
    "10.3": ("gb300", "b200", "h100"),
    "12.0": ("rtxpro6000",),
    "12.1": ("rtxpro6000",),
}
_FALLBACK = "a100-80"  # Every kind of table has one for it.
_NAMES = {chip.kind: name for name, chip in PRESETS.items()}


def of(name: str) -> Mapping[str, float]:
    """Return a table that serves all chips."""
    return TABLES[name]


def own(name: str, chip: Chip) -> Mapping[str, float] | None:
    """Return the table that was fitted to this very chip, if there is one."""
    return TABLES.get(f"{name} {_NAMES.get(chip.kind)}")


def of_chip(name: str, chip: Chip) -> Mapping[str, float]:
    """Return the table that was fitted to this chip, or else to its nearest relative."""
    candidates = (_NAMES.get(chip.kind), *_RELATIVES.get(chip.capability, ()), _FALLBACK)
    return next(TABLES[key] for each in candidates if (key := f"{name} {each}") in TABLES)


def corrections(chip: Chip) -> list[float] | None:
    """Return the percentages by which this very chip's products differ from their model, if that is known."""
    return CORRECTIONS.get(_NAMES.get(chip.kind, ""))
