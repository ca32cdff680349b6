"""Describes and times sorts and `top_k`.

CUB sorts one long row by radix with the whole GPU, and several with a multiprocessor for each, as the kernel
for `top_k` also does. XLA's own bitonic sort takes short rows, and what CUB cannot compare.
"""

import math

from jaxplace._cost.kernels import limits
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

# By the bits of a key, the rows and the length above which XLA gives a batch of sorts to CUB. Its thresholds,
# in `sort_rewriter.cc`, trade one against the other and differ a little by chip. These are the least of each.
_CUB_BATCHES = {8: (5, 1000), 16: (9, 2**11), 32: (24, 2**12), 64: (46, 2**14)}
_TILE = 2**11  # Elements that the bitonic sort keeps in shared memory.


def suits_cub(rows: int, length: int, key_bits: int) -> bool:
    """Return whether a real compile gives CUB a sort of this shape, if it has at most one array of values."""
    fewest, shortest = _CUB_BATCHES.get(key_bits, (rows, length))
    return length > shortest and not 1 < rows <= fewest


def describe(instruction: Instruction, inputs: list[Array], target: str) -> Work:
    """Return the work of a `sort`, or of a call of CUB or of the kernel for `top_k`."""
    keys = inputs[0]
    length = max(keys.shape[instruction.numbers("dimensions")[0] if instruction.opcode == "sort" else -1], 1)
    values = sum(array.bits for array in inputs[1:]) // 8
    form = "top" if "TopK" in target else "radix"
    # A compile with no device may keep a sort that a real one gives to CUB, perhaps with a third operand
    # that only makes it stable.
    if instruction.opcode == "sort" and (
        len(inputs) > 3 or not suits_cub(keys.size // length, length, keys.bits)
    ):
        form = "bitonic"
    elif instruction.opcode == "sort":
        values = inputs[-1].bits // 8 if inputs[1:] else 0
    return Work(kernels.SORT, form, (keys.size // length, length, keys.bits // 8, values), keys.dtype)


def seconds(work: Work, chip: Chip) -> tuple[float, float, float]:
    """Return a sort's latency, and the seconds of its comparisons and of its memory traffic."""
    fitted = rates.of("sort")
    rows, length, key, value = work.shape
    one_pass = 2 * rows * length * (key + value) / chip.memory_bandwidth
    waves = math.ceil(rows / chip.multiprocessors) / limits.clock(chip)
    if work.form == "bitonic" or chip.platform == "tpu":
        levels = math.ceil(math.log2(length))
        stages = levels * (levels + 1) / 2
        beyond = max(levels - math.log2(_TILE), 0)
        passes = 1 + beyond * (beyond + 3) / 2
        cycles = rows * max(2**levels * stages * fitted["exchange"], fitted["row"])
        return passes * fitted["pass"], cycles / limits.cycles(chip), passes * one_pass
    if work.form == "top":
        return 0, waves * (fitted["top row"] + length * fitted["top element"]), one_pass / 2
    if rows > 1:
        return fitted["pass"], waves * key * (length + _TILE) * fitted["row digit"], key * one_pass
    return key * fitted["digit pass"], key * length * fitted["digit"] / limits.cycles(chip), key * one_pass
