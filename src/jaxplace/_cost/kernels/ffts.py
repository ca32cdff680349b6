"""Describes and times Fourier transforms, as cuFFT runs them: in one or more passes for each axis."""

import math

from jaxplace._cost.kernels import limits
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

_LONGEST_ROW = 2**13  # That one pass takes, if its elements are contiguous.
_LONGEST_COLUMN = 2**12
_FACTOR = 2**9  # The most that each pass of a longer transform takes.
_LARGEST_RADIX = 127  # For a length with a larger prime factor, cuFFT uses Bluestein's algorithm.


def describe(instruction: Instruction, inputs: list[Array]) -> Work:
    """Return the work of an `fft`."""
    lengths = instruction.numbers("fft_length")
    batch = math.prod(inputs[0].shape[: -len(lengths)])
    dtype = "f64" if inputs[0].dtype in ("f64", "c128") else "f32"
    return Work(kernels.FFT, instruction.find(r"fft_type=(\w+)"), (batch, *lengths), dtype)


def has_small_factors(length: int, largest: int = _LARGEST_RADIX) -> bool:
    """Return whether no prime factor is above `largest`. By default, whether cuFFT need not pad it."""
    for factor in range(2, largest + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length <= 1


def seconds(work: Work, chip: Chip) -> tuple[float, float, float]:
    """Return a transform's latency, and the seconds of its arithmetic and of its memory traffic."""
    fitted = rates.of("fft")
    lengths = work.shape[1:]
    # XLA scales the result of an inverse, and first copies the operand of a real one, which cuFFT destroys.
    passes = {"IFFT": 1.0, "IRFFT": 2.0}.get(work.form, 0.0)
    for axis, length in enumerate(reversed(lengths)):
        count = 1.0
        if not has_small_factors(length):
            count = fitted["padded"]
        elif length > (_LONGEST_COLUMN if axis else _LONGEST_ROW):
            count = math.ceil(math.log(length, _FACTOR) - 1e-9) + ("R" in work.form and not axis)
        elif axis and length > _FACTOR:
            count = fitted["long column"]
        elif length & (length - 1):
            count = fitted["mixed radices"]
        passes += count * (fitted["column"] if axis else 1)
    # The textbook's count, 5 n log2(n), is halved for real data.
    flops = math.prod(work.shape) * math.log2(max(math.prod(lengths), 2)) * (2.5 if "R" in work.form else 5)
    rate = min(limits.peak(chip, "float64" if work.dtype == "f64" else "float32"), chip.float32_flops)
    moving = passes * (work.read + work.written) / (chip.memory_bandwidth * fitted["memory"])
    return passes * fitted["latency"], flops / rate, moving
