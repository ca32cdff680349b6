"""Counts the memory that NVIDIA's libraries take, which a compile with no device leaves out.

The rules are from single operations on an H200, with cuDNN 9.19: about ten FFTs, seven sorts, four
sizes of each solver (up to 1,865, or 7,401 for Cholesky and LU), and about fifteen convolutions.
"""

import math
import re
from typing import NamedTuple

from jaxplace._compile import hlo
from jaxplace._cost import buffers, groups, name_stacks
from jaxplace._cost.buffers import Kernel, KernelInstruction, Lifetimes
from jaxplace._cost.kernels import ffts, sorts
from jaxplace._model.hlo import COLLECTIVES, Array, Instruction
from jaxplace._model.recording import Scratch

_MAY_USE_ONE = re.compile(
    r' (?:fft|convolution|sort)\(|custom_call_target="(?:__cudnn\$conv|cusolver_|lapack_)'
)
# A real compile plans for these, and may find them room among the temporaries. Others allocate as they run.
_PLANNED = ("cuDNN", "CUB")
_ONE_PASS = 4096  # The longest transform that needed no work area. One of 8,192 did.
# How many matrices of the operand's size a routine's workspace holds. LAPACK's names are the CPU compiler's.
_SOLVERS = {"syevd|syevj|heevd|geev": 4.1, "gesvdj": 2.2, "gesvd|gesdd": 3.2, "geqp3|sytrd|hetrd": 1.0}
_BATCHED_AT_ONCE = "syevd|syevj|heevd"
_ELEMENTS_A_MATRIX = 1024  # What the batched eigensolver takes besides, however small the matrix.
_PANEL = 1024  # Columns. QR's workspace was this many, at two sizes.


class Workspace(NamedTuple):
    """What a library adds to a program's temporaries."""

    library: str = ""
    scratch: Scratch = Scratch()


def workspace(text: str, temporary_bytes: int) -> Workspace:
    """Return the largest workspace of an optimised program's library calls. They never overlap in time."""
    if not _MAY_USE_ONE.search(text):
        return Workspace()
    program = buffers.lifetimes(hlo.read(text))
    levels = program.levels()
    found = [Workspace()]
    for step, kernel in enumerate(program.kernels, 1):
        for library, scratch in filter(None, (_workspace(part, kernel, program) for part in kernel.parts)):
            room = max(0, temporary_bytes - levels[step]) if library in _PLANNED else 0
            found.append(Workspace(library, Scratch(*(max(0, nbytes - room) for nbytes in scratch))))
    largest = max(found, key=lambda each: each.scratch[1:])
    return largest._replace(scratch=Scratch(*map(max, zip(*(each.scratch for each in found), strict=True))))


def communicators(text: str, devices: int) -> frozenset[tuple[int, ...]]:
    """Return the groups of devices that a program's collectives join, of those that include the first."""
    if devices == 1:
        return frozenset()
    found = set()
    for instruction, _ in hlo.read(text).instructions():
        opcode = instruction.opcode.removesuffix("-start")
        if opcode == "collective-permute":
            found.add(tuple(range(devices)))
        elif opcode in COLLECTIVES:
            found.add(tuple(sorted(groups.members(instruction, devices))))
    return frozenset(group for group in found if len(group) > 1)


def _workspace(part: KernelInstruction, kernel: Kernel, program: Lifetimes) -> Workspace | None:
    """Return the workspace of an instruction, or None if it calls no library that takes one."""
    instruction, computation = part
    target = instruction.find(r'custom_call_target="([^"]*)') if instruction.opcode == "custom-call" else ""
    if instruction.opcode == "fft":
        return Workspace("cuFFT", _fft(instruction, computation.inputs(instruction)[0]))
    if instruction.opcode == "sort":
        return Workspace("CUB", _sort(instruction, kernel, program))
    if instruction.opcode == "convolution" or target.startswith("__cudnn$conv"):
        return Workspace("cuDNN", _convolution(instruction, computation.inputs(instruction)[:2]))
    if target.startswith(("cusolver_", "lapack_")):
        return Workspace("cuSOLVER", _solver(target, computation.inputs(instruction)[0]))
    return None


def _around(estimate: int) -> Scratch:
    """Give a range to a rule that matched its measurements, of which there were only a few."""
    return Scratch(estimate * 9 // 10, estimate, estimate * 11 // 10)


def _fft(instruction: Instruction, operand: Array) -> Scratch:
    """Return cuFFT's work area, with the copy that XLA makes of an input that cuFFT would overwrite."""
    data = max(operand.nbytes, instruction.nbytes)
    lengths = instruction.numbers("fft_length")
    if not all(ffts.has_small_factors(length) for length in lengths):
        copies = (1, 4, 8)  # It took 4.05 at a length of 10,007. Padding to a power of two could double that.
    elif max(lengths) > _ONE_PASS or max(operand.size, instruction.arrays[0].size) >= 2**31:
        copies = (0, 1, 1)
    elif all(ffts.has_small_factors(length, 7) for length in lengths):
        copies = (0, 0, 0)
    else:  # Not measured.
        copies = (0, 0, 1)
    overwritten = operand.nbytes if instruction.find(r"fft_type=(IRFFT)") else 0
    return Scratch(*(count * data + overwritten for count in copies))


def _sort(sort: Instruction, kernel: Kernel, program: Lifetimes) -> Scratch:
    """Return what CUB's radix sort takes beyond XLA's own, which works in place.

    XLA plans for CUB with no device only from JAX 0.12 on, and only up to some size, so it is counted here.
    """
    keys = sort.arrays[0]
    (axis,) = sort.numbers("dimensions")
    length = keys.shape[axis]
    rows = keys.size // max(length, 1)
    # To keep its own sort stable, XLA adds an index that nothing reads.
    values = [each.array for each in kernel.outputs[1:] if each.readers or each in program.results]
    if len(values) > 1 or not sorts.suits_cub(rows, length, keys.bits):
        return Scratch()
    pairs = keys.nbytes + sum(array.nbytes for array in values)
    as_given = keys.nbytes  # CUB reads the caller's array, of which XLA's own sort needs a copy.
    if keys.dtype[0] in "fb" and name_stacks.primitive(sort.operation) != "top_k":
        pairs += keys.nbytes  # For NumPy's order of NaNs, floats go among the values and get an integer key.
        as_given = 0 if values else as_given
    # It has an input, an output, and as much again to alternate with.
    scratch = _around(max(0, 3 * pairs - as_given - sort.nbytes))
    return scratch._replace(most=scratch.most + as_given)


def _convolution(instruction: Instruction, operands: list[Array]) -> Scratch:
    """Estimate cuDNN's workspace. It is nearly nothing, unless the arrays need another layout."""
    arrays = [*operands, instruction.arrays[0]]
    copies = sum(array.nbytes for array in arrays)
    labels = instruction.find(r"dim_labels=(\w+?)_")
    count = int(instruction.find(r"(?:feature|batch)_group_count=(\d+)") or 1)
    channels = operands[0].shape[labels.find("f")] // count
    if count > 1 and channels > 8 and channels % 8:  # It pads each group. Up to 3.3 times this was seen.
        return Scratch(0, 3 * copies // 2, 7 * copies // 2)
    if labels == "bf012":  # XLA lays volumes out with their channels first, and cuDNN wants them last.
        return Scratch(0, copies, copies)
    return Scratch(0, 0, copies)


def _solver(target: str, operand: Array) -> Scratch:
    """Return cuSOLVER's workspace. That of Cholesky and LU was a thousandth of the matrix."""
    rows, columns = (1, 1, *operand.shape)[-2:]
    matrices = next((count for routines, count in _SOLVERS.items() if re.search(routines, target)), 0)
    elements = int(matrices * rows * columns)
    if re.search(_BATCHED_AT_ONCE, target):
        elements = math.prod(operand.shape[:-2]) * (elements + _ELEMENTS_A_MATRIX)
    elif "geqrf" in target:
        elements = rows * min(columns, _PANEL)
    return _around(elements * operand.bits // 8)
