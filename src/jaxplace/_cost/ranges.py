"""Gives a prediction its range, from the measured errors of the kinds of work in it."""

import math
from collections.abc import Sequence

from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels, times
from jaxplace._model.times import TimeShare

# These factors are estimates. Those of kernels on an H200 are measured, and are in rates.toml.
_OTHER_HOST = 1.6
_CONTENDED = 3.0  # Skewed or sorted indices made scatters this much slower than even ones.
_NETWORK = 1.5
_OTHER_PCIE_HOST = 2.5  # The two that were measured differ by its square, at eight GPUs.
_OTHER_CHIP = 1.1  # Whose products were measured, but no other kernel.
_UNMEASURED_CHIP = 1.25
_ROUGH = 1.8  # The CPU compiler's fusions, or a TPU.
_FITTED_ON = "NVIDIA H200"


def of(parts: Sequence[TimeShare], chip: Chip, rough: bool) -> tuple[float, float]:
    """Return the factors of the time between which nine runs in ten lie.

    The kernels of one program tend to be off in the same direction, so their errors are added in full.
    """
    total = sum(part.seconds for part in parts)
    if not total:
        return 1.0, 1.0
    low = high = 0.0
    for part in parts:
        factor = error(part, chip, rough)
        low += 0 if part.work == times.POSSIBLE_TRIPS else part.seconds / factor
        high += part.seconds * (_CONTENDED if part.work == kernels.SCATTER else factor)
    return low / total, high / total


def error(part: TimeShare, chip: Chip | None = None, rough: bool = False) -> float:
    """Return the factor by which one part may be off, either way. Without a chip, it is the model's alone."""
    measured = rates.of("error")
    if part.work == times.SLEEP:
        return 1.0
    if part.kind == times.HOST and part.work != kernels.OFFLOAD:
        return _OTHER_HOST
    factors = [measured.get(part.work or part.kind, measured["other"])]
    if rough:
        factors.append(_ROUGH)
    elif part.kind == times.COLLECTIVES and part.link != "NVLink":
        factors.append(_OTHER_PCIE_HOST if part.link == "PCIe" else _NETWORK)
    elif chip and chip.kind != _FITTED_ON:
        factors.append(_OTHER_CHIP if rates.own("product", chip) else _UNMEASURED_CHIP)
    return math.exp(math.hypot(*map(math.log, factors)))  # They are independent.
