"""Counts the bytes that one kernel reads from and writes to the device's memory."""

import collections
import math

from jaxplace._model.hlo import Computation, Instruction

_SLICES = ("dynamic-slice", "slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # Which operand is the update.
_RESHAPES = ("bitcast", "reshape", "transpose", "convert", "copy")
_SORTED_AT_ONCE = 2**12  # Elements, in one block's shared memory.


def of_instruction(instruction: Instruction, computation: Computation) -> int:
    """Return the bytes of a kernel that is one instruction."""
    inputs = computation.inputs(instruction)
    if instruction.opcode in _SLICES:
        return 2 * instruction.nbytes
    if instruction.opcode in _UPDATES:
        return 2 * inputs[_UPDATES[instruction.opcode]].nbytes
    if "AllocateBuffer" in instruction.attributes:
        return 0
    return passes(instruction) * (instruction.nbytes + sum(array.nbytes for array in inputs))


def of_fusion(fused: Computation) -> int:
    """Return the bytes of a fusion, which touches only the parts of an array that it slices or updates."""
    users = collections.defaultdict(list)
    for instruction in fused.instructions.values():
        for operand in dict.fromkeys(instruction.operands):
            users[operand].append(instruction)

    def share_read(instruction: Instruction) -> float:
        """Return the share of an instruction's result that the fusion reads."""
        share = 0.0
        for user in users[instruction.name]:
            is_first = user.operands[0] == instruction.name
            if user.opcode in _RESHAPES and user.name != fused.root:
                share += share_read(user)
            elif user.opcode in _SLICES and is_first:
                share += user.arrays[0].size / max(instruction.arrays[0].size, 1)
            elif not (user.opcode in _UPDATES and is_first):
                return 1
        return min(share, 1)

    def written(name: str) -> int:
        instruction = fused.instructions[name]
        if instruction.opcode in ("tuple", "bitcast"):
            return sum(map(written, instruction.operands))
        if instruction.opcode in _UPDATES:
            return fused.instructions[instruction.operands[_UPDATES[instruction.opcode]]].nbytes
        return instruction.nbytes

    parameters = (each for each in fused.instructions.values() if each.opcode == "parameter")
    nbytes = sum(each.nbytes * share_read(each) for each in parameters) + written(fused.root)
    return int(nbytes * max(map(passes, fused.instructions.values())))


def passes(instruction: Instruction) -> int:
    """Return how often an operation goes over its data."""
    if instruction.opcode == "fft":
        # One pass for each axis, and two for an axis that is too long for shared memory.
        return sum(1 + (length > _SORTED_AT_ONCE) for length in instruction.numbers("fft_length"))
    if instruction.opcode == "sort":
        length = instruction.arrays[0].shape[instruction.numbers("dimensions")[0]]
        # A real GPU sorts long rows by radix, a byte of the key at a time. Without one, XLA plans otherwise.
        if length > _SORTED_AT_ONCE:
            return math.ceil(instruction.arrays[0].bits / 8) + 1
    return 1
