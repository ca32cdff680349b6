"""Describes one kernel from its HLO, and times it on a chip. Each kind of kernel has a module.

A description has the operation, its shape and its type, and never a name or tiles that a compiler chose.
A model gives three times: a latency, then arithmetic and memory traffic, which overlap. Its constants are
efficiencies against the chip's own limits, and `_hardware/rates.toml` has them.
"""

import re
from typing import NamedTuple

from jaxplace._cost.kernels import (
    attention,
    convolutions,
    ffts,
    fused,
    fusions,
    limits,
    products,
    solvers,
    sorts,
)
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.hlo import Computation, HloModule, Instruction
from jaxplace._model.kernels import Work

_ONLY_TRAFFIC = ("lu_pivots", "threefry")  # Parts of the names of custom calls that compute little.
_NOT_KNOWN = ("ragged-dot", "infeed", "outfeed", "send", "recv")
_STUBS = re.compile(r'jaxplace_(pallas)|jaxplace_ffi_([^/")]+)')
_MODELS = {
    kernels.CONVOLUTION: convolutions.seconds,
    kernels.ATTENTION: attention.seconds,
    kernels.SORT: sorts.seconds,
    kernels.FFT: ffts.seconds,
    kernels.SOLVER: solvers.seconds,
}


class KernelTime(NamedTuple):
    """The seconds of one kernel."""

    latency: float
    busy: float
    waits_for_memory: bool


def describe(
    instruction: Instruction, computation: Computation, module: HloModule
) -> tuple[Work, Instruction] | None:
    """Return what an instruction's kernel does, and the part of it to blame. None if it has no kernel."""
    if instruction.opcode.endswith("-start"):  # Its shape has its operands, its result and some context.
        opcode = instruction.opcode.removesuffix("-start")
        result = 0 if opcode == "copy" else len(computation.inputs(instruction))
        arrays = instruction.arrays[result : result + 1]
        instruction = instruction._replace(opcode=opcode, arrays=arrays or instruction.arrays)
    if instruction.opcode == "fusion":
        body = module.computations[instruction.callees[0]]
    elif "AllocateBuffer" in instruction.attributes:
        return None
    else:
        body = fusions.alone(instruction, computation)
    work = fusions.describe(body, instruction.find(r"kind=(\w+)"))
    to_host = any(array.on_host for array in instruction.arrays)
    if to_host or any(array.on_host for array in computation.inputs(instruction)):
        return Work(kernels.OFFLOAD, "to host" if to_host else "to device", read=work.written), instruction
    parts = _parts(body, module)
    for part, owner in parts:
        if main := _main_work(part, owner):
            if (
                part.opcode == "custom-call"
                and len(part.arrays) > 1
                and part.arrays[-1].dtype in ("u8", "s8")
            ):
                work = work._replace(written=work.written - part.arrays[-1].nbytes)  # That is a workspace.
            if main.kind != kernels.ATTENTION:
                main = main._replace(read=work.read, written=work.written, operations=work.operations)
            # A fusion has the line of its last operation, but a product inside it is what takes the time.
            return main, part if part.site.file else instruction
    if attention.SCOPE in instruction.operation:
        return None
    located = (each for each in (instruction, *(part for part, _ in reversed(parts))) if each.site.file)
    return work, next(located, instruction)


def _parts(body: Computation, module: HloModule) -> list[tuple[Instruction, Computation]]:
    """Return the instructions of a fusion, and of those inside it, each with its computation."""
    found = []
    for instruction in body.instructions.values():
        if instruction.opcode == "fusion":
            found += _parts(module.computations[instruction.callees[0]], module)
        elif instruction.opcode != "parameter":
            found.append((instruction, body))
    return found


def _main_work(instruction: Instruction, computation: Computation) -> Work | None:
    """Return the work of an instruction that has a model of its own, whatever is fused with it."""
    opcode = instruction.opcode
    if "jaxplace_" in instruction.attributes:
        if stub := _STUBS.search(instruction.attributes):
            return Work(kernels.OPAQUE, stub[1] or stub[2])
        if work := attention.describe_stub(instruction):
            return work
    target = instruction.find(r'custom_call_target="(.*?)"') if opcode == "custom-call" else ""
    inputs = computation.inputs(instruction)
    if opcode in ("dot", "scaled-dot") or target.startswith(("__cublas$gemm", "__cublas$lt")):
        return products.describe(instruction, inputs)
    if opcode == "convolution" or target.startswith("__cudnn$conv"):
        return convolutions.describe(instruction, inputs, target)
    if target.startswith("__cudnn$fmha"):
        return attention.describe(instruction, inputs, target)
    if opcode == "sort" or re.search("TopK|RadixSort|cub_sort", target):
        return sorts.describe(instruction, inputs, target)
    if opcode == "fft":
        return ffts.describe(instruction, inputs)
    if opcode in _NOT_KNOWN:
        return Work(kernels.OPAQUE, opcode)
    if opcode in ("cholesky", "triangular-solve") or (target and not any(n in target for n in _ONLY_TRAFFIC)):
        return solvers.describe(instruction, inputs, target) or Work(kernels.OPAQUE, target)
    return None


def time(work: Work, chip: Chip, footprint: int = 0) -> KernelTime:
    """Return a kernel's time. `footprint` is the bytes that are touched between two runs of it, if more."""
    footprint = max(footprint, work.read + work.written)
    sharpness = rates.of("fusion")["sharpness"]
    if work.kind == kernels.PRODUCT:
        latency, computing, moving, sharpness = products.seconds(work, chip, footprint)
    elif work.kind in _MODELS:
        latency, computing, moving = _MODELS[work.kind](work, chip)
    else:
        latency, computing, moving = fused.seconds(work, chip, footprint)
    return KernelTime(latency, limits.overlapped(computing, moving, sharpness), moving > computing)
