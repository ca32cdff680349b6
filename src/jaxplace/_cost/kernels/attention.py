"""Describes and times cuDNN's fused attention.

Each pair of a query and a key costs its matrix products and its part of the softmax, which do not overlap. A
block of queries also has a cost of its own, and under a mask it computes some pairs that it then drops.
"""

import re

from jaxplace._cost.kernels import limits, products
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Instruction
from jaxplace._model.kernels import Work

SCOPE = "jaxplace_attention"  # Of each operation of jaxplace's stub, which stands in for the kernel.
_MARK = re.compile(r"jaxplace_(forward|backward)_(\d+)_(\d+)_(\d+)")
_PRODUCTS = {kernels.FORWARD: 2, kernels.BACKWARD: 5}
_ARRAYS = {kernels.FORWARD: (3, 1), kernels.BACKWARD: (5, 3)}  # Of the query's size, read and written.
_WIDEST_HEAD = 128  # That the gradient's quick kernel takes.


def describe_stub(instruction: Instruction) -> Work | None:
    """Return the work that an instruction stands for, if it is the marked one of a stub."""
    match = instruction.opcode in ("add", "multiply") and _MARK.search(instruction.operation)
    if not match:
        return None
    length, seen, head = map(int, match.groups()[1:])
    return _work(match[1], instruction.arrays[0].size // head, length, seen, head)


def describe(instruction: Instruction, inputs: list[Array], target: str) -> Work:
    """Return the work of a call of cuDNN's own kernel."""
    length = int(instruction.find(r'intermediate_tensor_shape.*?"dimensions": ?\[[^]]*?(\d+)"\]'))
    seen = length // 2 if "CAUSAL" in instruction.find(r'mask_type": ?"(\w+)') else length
    window = int(instruction.find(r'sliding_window_length": ?(\d+)') or 0)
    head = inputs[0].shape[-1]
    form = kernels.BACKWARD if "Backward" in target else kernels.FORWARD
    return _work(form, inputs[0].size // head, length, min(seen, window or length), head)


def _work(form: str, queries: int, length: int, seen: int, head: int) -> Work:
    read, written = (count * queries * head * 2 for count in _ARRAYS[form])
    flops = 2 * _PRODUCTS[form] * queries * seen * head
    return Work(kernels.ATTENTION, form, (queries, length, seen, head), "bfloat16", read, written, flops)


def seconds(work: Work, chip: Chip) -> tuple[float, float, float]:
    """Return the kernel's latency, and the seconds of its arithmetic and of its memory traffic."""
    fitted = rates.of(f"attention {work.form}")
    queries, length, seen, head = work.shape
    keys = seen + fitted["block"] + (fitted["mask"] if seen < length else 0)
    computing = 2 * _PRODUCTS[work.form] * head / (products.rate(chip, work.dtype) * fitted["products"])
    if head > _WIDEST_HEAD:
        computing *= fitted["wide"]
    pair = computing + fitted["softmax"] / limits.cycles(chip)
    moving = (work.read + work.written) / chip.memory_bandwidth
    # Buffers are cleared before the kernel, and the gradient has other kernels around it.
    return 0, queries * keys * pair + fitted["around"] * moving, moving
