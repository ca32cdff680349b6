"""Describes and times matrix products, as cuBLAS runs them.

The result is cut into tiles, which the multiprocessors take in waves. A tile goes at the pace of the matrix
units or of the cache that feeds them, and a product with too few tiles is also split along its depth. The
library picks the quickest tiling. The memory's traffic goes on beside all that.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from jaxplace._cost.kernels import limits
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

_PRECISIONS = {"f64": "float64", "c128": "float64", "f16": "float16", "bf16": "bfloat16", "tf32": "tf32"}
_PRECISIONS |= dict.fromkeys(("s8", "u8", "s4", "u4"), "int8")
_WIDEST_FIRST = ("float64", "float32", "tf32", "bfloat16", "float16", "fp8", "int8")
_TILES = ((128, 256), (256, 128), (128, 128), (64, 128), (128, 64), (64, 64), (16, 64), (64, 16), (32, 32))
_ALIGNMENT = 16  # Bytes. The quick kernels need each row of an operand to start at a multiple of this.
_FEED_SHARPNESS = 5
_MOST_MEMORY = 0.95  # Of the bandwidth. No kernel on the H200 reached more.
# A measured chip has a grid of corrections, over these powers of two of the rows, the columns and the depth.
GRID = 4
_GRID_SPANS = ((0, 15), (5, 16), (5, 16))


def describe(instruction: Instruction, inputs: list[Array]) -> Work:
    """Return the work of a `dot`, or of a call of cuBLAS."""
    suffix = "dimensions" if instruction.opcode == "custom-call" else "dims"
    sides = []
    form = ""
    for side, array, letter in zip(("lhs", "rhs"), inputs, "mn", strict=False):
        summed = instruction.numbers(f"{side}_contracting_{suffix}")
        batch = math.prod(array.shape[axis] for axis in instruction.numbers(f"{side}_batch_{suffix}"))
        depth = math.prod(array.shape[axis] for axis in summed)
        sides.append(array.size // max(batch * depth, 1))
        form += "k" if array.minor + len(array.shape) in summed else letter
    dtype, passes = precision(instruction, inputs)
    flops = 2 * batch * sides[0] * sides[1] * depth
    if inputs[0].dtype.startswith("c"):  # A complex product is a real one of twice the columns and depth.
        flops *= 4
        sides[1] *= 2
        depth *= 2
        passes *= 2 if dtype == "tf32" else 1  # Its kernels for TF32 reach half the rate.
    return Work(kernels.PRODUCT, form, (batch, *sides, depth, passes), dtype, flops=flops)


def precision(instruction: Instruction, inputs: list[Array]) -> tuple[str, int]:
    """Return the precision that operands and attributes ask for, and how many products in it make one."""
    if algorithm := instruction.find(r'algorithm(?:=|":"ALG_)(?i:dot_)(\w+)').lower():
        passes = int(algorithm[-1]) if algorithm[-2] == "x" else 1  # As in `bf16_bf16_f32_x3`.
        return of_type(algorithm.removeprefix("any_").partition("_")[0]), passes
    is_exact = instruction.find(r'(?i)operand_precision"?[=:][{\[][^}\]]*(highest)')
    # TF32 is JAX's default for float32.
    types = (
        "tf32" if array.dtype in ("f32", "c64") and not is_exact else array.dtype for array in inputs[:2]
    )
    return min(map(of_type, types), key=_WIDEST_FIRST.index), 1


def of_type(dtype: str) -> str:
    """Return the precision of exact arithmetic on one of XLA's types."""
    return "fp8" if dtype.startswith(("f8", "f6e", "f4")) else _PRECISIONS.get(dtype, "float32")


def rate(chip: Chip, dtype: str) -> float:
    """Return the FLOP/s of a large product in a short burst, before the chip meets its limit of power."""
    peak = limits.peak(chip, dtype)
    if peak == chip.float32_flops and dtype not in ("tf32", "float64"):  # No matrix units are at work.
        return peak * rates.of_chip("float32", chip)["burst"]
    burst = max(rates.of_chip("product", chip)["burst"], chip.sustained)
    return peak * min(burst * rates.of("product types").get(dtype, 1), 1)


def matrix_seconds(work: Work, chip: Chip) -> float:
    """Return the seconds for which some work keeps the matrix units at their peak, if it draws much power."""
    peak = limits.peak(chip, work.dtype)
    return work.flops / peak if peak > chip.float32_flops else 0.0


def throttled(seconds: float, at_peak: float, chip: Chip) -> float:
    """Return how long some work takes within the chip's limit of power, from how long it takes in a burst.

    For long, the matrix units keep up only a share of their peak. `at_peak` is the work's `matrix_seconds`.
    """
    fitted = rates.of_chip("product", chip)
    at_the_limit = at_peak / (chip.sustained or fitted["sustained"])
    return seconds + max(at_the_limit - seconds, 0) * seconds / (seconds + fitted["warming"])


def seconds(work: Work, chip: Chip, footprint: int) -> tuple[float, float, float, float]:
    """Return a product's latency, the seconds of its arithmetic and its traffic, and how well they overlap.

    `footprint` is all that is touched between two runs of it, which decides whether its operands are cached.
    """
    fitted = rates.of_chip("product", chip)
    if footprint > work.read + work.written:  # The tables have lone products, which no autotuner chose.
        fitted = _scaled(fitted, rates.of("product tuned"))
    if limits.width(work.dtype) > 2:
        fitted = _scaled(fitted, rates.of("product wide"))
    missed = 1 - limits.cached(footprint, chip, fitted["cache"])
    traffic = work.read + fitted["write"] * work.written
    moving = missed * traffic / (chip.memory_bandwidth * min(fitted["memory"], _MOST_MEMORY))
    factor = 1.0
    if (corrections := rates.corrections(chip)) and work.shape[0] == 1 and limits.width(work.dtype) == 2:
        factor += sum(corrections[point] * weight for point, weight in grid_weights(work)) / 100
    computing = _arithmetic(work, chip, fitted)
    if any(
        name in ("simple", "logic") for name, _ in work.operations
    ):  # Triton's kernel, with more fused in.
        computing *= rates.of("product types")["fused"]
    # Its pipeline takes time to fill and to drain, unless there is too little work to fill it.
    latency = fitted["latency"] + min(max(computing, moving) / 2, fitted["filling"])
    return factor * latency, factor * computing, factor * moving, fitted["sharpness"]


def _scaled(constants: Mapping[str, float], factors: Mapping[str, float]) -> Mapping[str, float]:
    return {name: value * factors.get(name, 1) for name, value in constants.items()}


def grid_weights(work: Work) -> Iterator[tuple[int, float]]:
    """Yield the points of the grid of corrections around a product's shape, with their weights."""
    axes = []
    for side, (least, most) in zip(work.shape[1:], _GRID_SPANS, strict=False):
        place = (GRID - 1) * min(max(math.log2(max(side, 1)) - least, 0) / (most - least), 1)
        below = min(int(place), GRID - 2)
        axes.append([(below, below + 1 - place), (below + 1, place - below)])
    for (i, first), (j, second), (k, third) in itertools.product(*axes):
        yield (i * GRID + j) * GRID + k, first * second * third


def _arithmetic(work: Work, chip: Chip, fitted: Mapping[str, float]) -> float:
    """Return the seconds of the quickest tiling."""
    batch, rows, columns, depth, passes = work.shape
    depth *= passes
    flops_a_second = rate(chip, work.dtype)
    if chip.platform == "tpu":  # Its matrix units take squares of 128.
        return (
            2 * batch * rows * math.prod(128 * -(-side // 128) for side in (columns, depth)) / flops_a_second
        )
    types = rates.of("product types")
    width = limits.width(work.dtype)
    contiguous = {"m": rows, "n": columns, "k": depth}
    if any(contiguous[axis] * width % _ALIGNMENT for axis in work.form):
        flops_a_second = min(flops_a_second, types[f"unaligned {min(width, 4)}"] * limits.cycles(chip))
    elif work.dtype == "tf32" and chip.capability == "9.0" and "k" not in work.form:
        flops_a_second *= types["transposed"]  # Hopper's units take TF32 only with the depth contiguous.
    feed = fitted["feed"] * limits.clock(chip) / width
    step = fitted["step"] * width
    processors = chip.multiprocessors
    best = math.inf
    for height, breadth in _TILES:
        tiles = batch * -(-rows // height) * -(-columns // breadth)
        computing = 2 * height * breadth * processors / flops_a_second
        feeding = (height + breadth) / feed
        each = depth * max(limits.overlapped(computing, feeding, _FEED_SHARPNESS), step)
        finishing = fitted["finish"] * height * breadth
        waves = tiles / processors
        waves = max(1, waves + fitted["last wave"] * (math.ceil(waves) - waves))
        splits = max(1, processors // max(tiles, 1))
        best = min(best, waves * (each + finishing), waves * (each / splits + finishing) + fitted["split"])
    return max(best, batch * types["matrix"] / limits.clock(chip))
