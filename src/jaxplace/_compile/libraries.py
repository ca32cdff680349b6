"""Estimates the memory that NVIDIA's libraries take as a program runs.

With no device to ask, XLA plans none for them. docs/memory.md gives the source of each rule.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._compile import hlo
from jaxplace._cost import groups
from jaxplace._model.hlo import COLLECTIVES, Array, Computation, Instruction, Module
from jaxplace._model.recording import Scratch

_MAY_USE_ONE = re.compile(r' (?:fft|convolution)\(|custom_call_target="(?:__cudnn\$conv|cusolver_|lapack_)')
_LARGEST_RADIX = 127  # cuFFT pads a transform whose length has a larger prime factor.
# How many matrices of the operand's size a routine's workspace holds. LAPACK's names are the CPU compiler's.
_SOLVERS = {
    "syevd|syevj|heevd|geev": 4,
    "gesvd|gesdd": 3,
    "getrf|geqrf|geqp3|orgqr|ungqr|ormqr|unmqr|sytrd|hetrd": 1,
}
_SMALL_FILTER = 64  # Elements. With so few channels, cuDNN has no use for a copy.
_BATCHED_AT_ONCE = "syevd|syevj|heevd"
_ELEMENTS_A_MATRIX = 1024  # What the batched eigensolver takes besides, however small the matrix.


class Workspace(NamedTuple):
    """What one operation's library takes."""

    library: str
    scratch: Scratch


def largest_workspace(text: str) -> Workspace | None:
    """Return the largest workspace in an optimised program. Each is freed before the next is made."""
    if not _MAY_USE_ONE.search(text):
        return None
    found = (_workspace(each, computation) for each, computation in _instructions(hlo.read(text)))
    return max(filter(None, found), key=lambda workspace: workspace.scratch[1:], default=None)


def communicators(text: str, devices: int) -> frozenset[tuple[int, ...]]:
    """Return the groups of devices, each with the first device in it, that a program's collectives join."""
    if devices == 1:
        return frozenset()
    found = set()
    for instruction, _ in _instructions(hlo.read(text)):
        opcode = instruction.opcode.removesuffix("-start")
        if opcode == "collective-permute":
            found.add(tuple(range(devices)))
        elif opcode in COLLECTIVES:
            found.add(tuple(sorted(groups.members(instruction, devices))))
    return frozenset(group for group in found if len(group) > 1)


def _instructions(module: Module) -> Iterator[tuple[Instruction, Computation]]:
    """Yield each instruction once, but for those inside fusions, which call no library."""
    pending = [module.entry]
    seen = set(pending)
    while pending:
        computation = module.computations[pending.pop()]
        for instruction in computation.instructions.values():
            yield instruction, computation
            if instruction.opcode != "fusion":
                pending += set(instruction.callees) - seen
                seen.update(instruction.callees)


def _workspace(instruction: Instruction, computation: Computation) -> Workspace | None:
    """Return the workspace of an instruction, or None if it calls no library that takes one."""
    target = instruction.find(r'custom_call_target="([^"]*)') if instruction.opcode == "custom-call" else ""
    if instruction.opcode == "fft":
        return Workspace("cuFFT", _fft(instruction, computation.inputs(instruction)[0]))
    if instruction.opcode == "convolution" or target.startswith("__cudnn$conv"):
        return Workspace("cuDNN", _convolution([*computation.inputs(instruction)[:2], instruction.arrays[0]]))
    if target.startswith(("cusolver_", "lapack_")):
        for routines, matrices in _SOLVERS.items():
            if re.search(routines, target):
                return Workspace("cuSOLVER", _solver(target, matrices, computation.inputs(instruction)[0]))
    return None


def _fft(instruction: Instruction, operand: Array) -> Scratch:
    """Estimate cuFFT's workspace, which is far larger for a length that it has to pad."""
    data = max(operand.nbytes, instruction.nbytes)
    if all(map(_has_small_factors, instruction.numbers("fft_length"))):
        return Scratch(0, data, 2 * data)
    return Scratch(data, 4 * data, 8 * data)


def _has_small_factors(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length <= 1


def _convolution(arrays: list[Array]) -> Scratch:
    """Estimate cuDNN's workspace from a convolution's input, filter and output.

    Autotuning picks an algorithm. Some need nothing, and many a copy of their arrays in another layout.
    """
    sizes = [array.nbytes for array in arrays]
    is_direct = any(array.size <= _SMALL_FILTER for array in arrays)
    return Scratch(0, 0 if is_direct else max(sizes), 2 * sum(sizes))


def _solver(target: str, matrices: int, operand: Array) -> Scratch:
    """Estimate cuSOLVER's workspace, as so many matrices of the operand's size."""
    elements = matrices * math.prod(operand.shape[-2:])
    if re.search(_BATCHED_AT_ONCE, target):
        elements = math.prod(operand.shape[:-2]) * (elements + _ELEMENTS_A_MATRIX)
    estimate = elements * operand.bits // 8
    return Scratch(0, estimate, 2 * estimate)
