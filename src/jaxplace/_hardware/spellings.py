"""The ways in which people and clouds write the name of some hardware."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = r"([0-9]{1,9})"
_BRANDS = re.compile(r"nvidia|geforce|tesla|^tpu")

# The keys are as `key` leaves them.
OTHER_NAMES = {
    other: name
    for name, others in {
        "v100": "v10016gb v100sxm2",
        "t4": "t416gb",
        "rtx3060": "3060",
        "rtx3090": "3090",
        "rtx4060": "4060",
        "rtx4090": "4090",
        "rtx5090": "5090",
        "rtxpro6000": "pro6000 rtxpro6000blackwell",
        "a100-40": "a10040gb a10040gbsxm a10040gbsxm4 a100sxm40gb",
        "a100-80": "a10080gb a10080gbsxm a10080gbsxm4 a100sxm80gb",
        "a100-40-pcie": "a10040gbpcie",
        "a100-80-pcie": "a100pcie80gb",
        "h100": "h10080 h10080gb h100sxm h100sxm5 h10080gbsxm h10080gbsxm5 h100sxm580gb h100mega80gb",
        "h100-pcie": "h10080gbpcie h100pcie80gb",
        "h100-nvl": "h100nvl94gb",
        "gh200": "gh20096gb",
        "h200": "h200141gb h200sxm h200141gbhbm3e",
        "b200": "b200180gb b200sxm",
        "v5e": "v5litepod",
        "v6e": "trillium",
    }.items()
    for other in others.split()
}


def _instances(chip: str, pattern: str, counts: dict[str, int]) -> dict[str, str]:
    """Return the hardware's name for each size of a cloud's instance, whose own name is `pattern`."""
    return {pattern.format(size): f"{chip}x{count}" for size, count in counts.items()}


def _numbered(*counts: int) -> dict[str, int]:
    return {str(count): count for count in counts}


_ONE_GPU = dict.fromkeys(("", "2", "4", "8", "16"), 1)
INSTANCES = {
    # Amazon
    **_instances("v100", "p3.{}xlarge", {"2": 1, "8": 4, "16": 8}),
    **_instances("t4", "g4dn.{}xlarge", _ONE_GPU | {"12": 4}),
    "g4dn.metal": "t4x8",
    **_instances("a10g", "g5.{}xlarge", _ONE_GPU | {"12": 4, "24": 4, "48": 8}),
    **_instances("l4", "g6.{}xlarge", _ONE_GPU | {"12": 4, "24": 4, "48": 8}),
    **_instances("l40s", "g6e.{}xlarge", _ONE_GPU | {"12": 4, "24": 4, "48": 8}),
    "p4d.24xlarge": "a100-40x8",
    "p4de.24xlarge": "a100-80x8",
    **_instances("h100", "p5.{}xlarge", {"4": 1, "48": 8}),
    **_instances("h200", "{}.48xlarge", {"p5e": 8, "p5en": 8}),
    "p6-b200.48xlarge": "b200x8",
    "p6-b300.48xlarge": "b300x8",
    # Google
    **_instances("l4", "g2-standard-{}", dict.fromkeys(("4", "8", "12", "16", "32"), 1)),
    **_instances("l4", "g2-standard-{}", {"24": 2, "48": 4, "96": 8}),
    **_instances("rtxpro6000", "g4-standard-{}", {"48": 1, "96": 2, "192": 4, "384": 8}),
    **_instances("a100-40", "a2-highgpu-{}g", _numbered(1, 2, 4, 8)),
    **_instances("a100-80", "a2-ultragpu-{}g", _numbered(1, 2, 4, 8)),
    **_instances("h100", "a3-highgpu-{}g", _numbered(1, 2, 4, 8)),
    "a3-megagpu-8g": "h100x8",
    "a3-ultragpu-8g": "h200x8",
    "a4-highgpu-8g": "b200x8",
    "a4x-highgpu-4g": "gb200x4",
    # Microsoft, less the "Standard_" in front
    **_instances("t4", "nc{}as-t4-v3", {"4": 1, "8": 1, "16": 1, "64": 4}),
    **_instances("a100-80-pcie", "nc{}ads-a100-v4", {"24": 1, "48": 2, "96": 4}),
    "nd96asr-v4": "a100-40x8",
    "nd96amsr-a100-v4": "a100-80x8",
    "nd96isr-h100-v5": "h100x8",
    "nd96isr-h200-v5": "h200x8",
}
# The gigabits a second of network that an instance has for each GPU, at its largest size, by the start of its
# name. Those that are not here have what their GPU's preset says.
_GIGABITS = {"p3.": 3.125, "p4d": 50, "g6e.": 50, "a2-": 12.5, "a3-highgpu": 100, "a3-megagpu": 200}
_GIGABITS |= {"p5.4xlarge": 100, "g4-": 50, "nc": 20}


def network_of(instance: str) -> int:
    """Return an instance's bytes a second of network for each GPU, or 0 if it has its GPU's usual."""
    return next((round(rate * 1e9 / 8) for start, rate in _GIGABITS.items() if instance.startswith(start)), 0)


class Reading(NamedTuple):
    """One way to split a name into a chip and a count."""

    chip: str
    count_given: int | None = None
    is_slice: bool = False  # The count follows a hyphen, as in a TPU's name.
    instance: str = ""  # The cloud's name for the host, if that was given.
    per_instance: int = 0


def key(name: str) -> str:
    """Return a chip's name without its case, brand and punctuation, so that spellings of it are equal."""
    return _BRANDS.sub("", re.sub(r"[\s_-]", "", name.lower()))


def readings(text: str) -> Iterator[Reading]:
    """Yield each way to read `text`, with the likeliest first."""
    spelled = "".join(text.lower().split()).replace("_", "-").replace("\N{MULTIPLICATION SIGN}", "x")
    options = [Reading(spelled)]
    if match := re.fullmatch(rf"{_NUMBER}[x*](.+)", spelled):
        options.append(Reading(match[2], int(match[1])))
    if match := re.fullmatch(rf"(.+)([x*:-]){_NUMBER}", spelled):
        options.append(Reading(match[1], int(match[3]), match[2] == "-"))
    for option in options:
        instance = option.chip.removeprefix("standard-").removeprefix("ml.")
        if instance in INSTANCES and not option.is_slice:
            chip, _, each = INSTANCES[instance].rpartition("x")
            count = 1 if option.count_given is None else option.count_given
            yield Reading(chip, count * int(each), False, instance, int(each))
    yield from options
