"""Describes and times convolutions and their gradients, as cuDNN runs them.

Each is a matrix product of the channels, for every position and tap of the filter. Its tiles are wider than
few channels are, and the cache must feed it the input again for each tap.
"""

import math
import re

from jaxplace._cost.kernels import limits, products
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

_CHUNK = 64  # Bytes of channels that a kernel takes at a time.
_TILE = 32  # The fewest channels that it makes at a time.
_WIDEST_TILE = 256
_GRADIENT_TILE = 64  # A filter's gradient is made in squares of this many channels.
_FEW_CHANNELS = 16
_ALIGNMENT = 4  # Channels.


def describe(instruction: Instruction, inputs: list[Array], target: str) -> Work:
    """Return the work of a `convolution`, or of a call of cuDNN with this `target`."""
    result = instruction.arrays[0]
    form, weights, output = kernels.FORWARD, inputs[1], result  # As the forward pass has them.
    if target.endswith("BackwardInput"):
        form, output = kernels.BACKWARD, inputs[0]
    elif target.endswith("BackwardFilter"):
        form, weights, output = kernels.FILTER_GRADIENT, result, inputs[1]
    labels = instruction.find(r"dim_labels=\w+_(\w+)->")
    sources, features = (max(weights.shape[labels.index(label)], 1) for label in "io")
    groups = int(instruction.find(r"feature_group_count=(\d+)") or 1)
    positions = output.size // features
    taps = weights.size // (sources * features)
    # The zeros that a transposed convolution puts between its inputs are never multiplied.
    positions //= _product_of(instruction, "lhs_dilate")
    stride = _product_of(instruction, "stride")
    shape = positions, taps, len(labels) - 2, stride, groups, sources, max(features // groups, 1)
    dtype, _ = products.precision(instruction, inputs)
    return Work(kernels.CONVOLUTION, form, shape, dtype, flops=2 * positions * weights.size)


def _product_of(instruction: Instruction, field: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", instruction.find(rf"\b{field}=([\dx]+)"))))


def seconds(work: Work, chip: Chip) -> tuple[float, float, float]:
    """Return a convolution's latency, and the seconds of its arithmetic and of its memory traffic."""
    fitted = rates.of("convolution")
    positions, taps, _, stride, groups, sources, features = work.shape
    moving = (work.read + work.written) / (chip.memory_bandwidth * fitted["memory"])
    latency = fitted["gradient latency" if work.form == kernels.FILTER_GRADIENT else "latency"]
    if groups > 1 and sources == 1:  # A depthwise convolution has no use for matrix units.
        return latency, work.flops / (chip.float32_flops * fitted["depthwise"]), moving
    if groups > 1 and sources % _ALIGNMENT:  # cuDNN copies each group to a layout of its own.
        moving *= fitted["unaligned groups"]
    if work.form == kernels.FILTER_GRADIENT:
        return latency, positions * taps * groups * _gradient_tap(work, chip), moving
    if work.form == kernels.BACKWARD:
        sources, features = features, sources
    width = limits.width(work.dtype)
    flops = 2 * _padded(sources, _CHUNK // width) * _padded(features, _TILE)
    rate = products.rate(chip, work.dtype) * fitted["products"]
    if rate < chip.float32_flops:  # Without matrix units, tiles are narrow and Winograd's method saves FLOPs.
        return latency, work.flops / rate, moving
    cycles = math.ceil(features / _WIDEST_TILE) * (fitted["tap"] + sources * width * fitted["feed"])
    tap = limits.overlapped(flops / rate, cycles / limits.cycles(chip), fitted["sharpness"])
    if work.form == kernels.BACKWARD and stride > 1:
        tap *= fitted["strided gradient"]
    return latency, positions * taps * groups * tap, moving


def _gradient_tap(work: Work, chip: Chip) -> float:
    """Return the seconds that a filter's gradient takes for one position and tap."""
    fitted = rates.of("convolution")
    _, _, axes, _, _, sources, features = work.shape
    rate = products.rate(chip, work.dtype) * fitted["gradient products"]
    if rate < chip.float32_flops:
        return 2 * sources * features / rate
    tile = _GRADIENT_TILE
    if (
        work.dtype == "tf32" and chip.capability == "9.0"
    ):  # Its kernels transpose both operands, in pairs of tiles.
        rate *= fitted["transposed"]
        tile *= 2
    computing = 2 * _padded(sources, tile) * _padded(features, _GRADIENT_TILE) / rate
    tap = limits.overlapped(computing, fitted["gradient tap"] / limits.cycles(chip), fitted["sharpness"])
    # There are kernels for few channels, but not for volumes.
    return tap * (fitted["few channels"] if sources <= _FEW_CHANNELS and axes < 3 else 1)


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
