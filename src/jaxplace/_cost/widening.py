"""Sees through the CPU compiler's widening of 16-bit arrays to float32, which no accelerator does."""

from collections.abc import Sequence

from jaxplace._model import kernels
from jaxplace._model.hlo import Computation, HloModule, Instruction
from jaxplace._model.kernels import Work

_LAYOUT_ONLY = {"bitcast", "copy", "transpose", "reshape", "dynamic-slice", "slice", "pad", "all-gather"}
_PRECISIONS = {"bf16": "bfloat16", "f16": "float16"}


def undone(work: Work, instruction: Instruction, computation: Computation, module: HloModule) -> Work | None:
    """Return an instruction's work as an accelerator would do it, or None if all that it does is widen."""
    # A product's precision is that of its operands, and any other kernel's that of its result.
    narrow = widened_from(module, computation, instruction.operands if work.flops else [instruction.name])
    if not narrow:
        return work
    if not work.flops and {name for name, _ in work.operations} <= {"load", "convert", "index"}:
        return None
    dtype = narrow if work.flops and work.kind != kernels.SOLVER else work.dtype
    return work._replace(dtype=dtype, read=work.read // 2, written=work.written // 2)


def widened_from(module: HloModule, computation: Computation, names: Sequence[str]) -> str:
    """Return the 16-bit type that the compiler widened any of these results from, or nothing."""
    found = (_true_precision(module, computation, name) for name in names if module.for_cpu)
    return next(filter(None, found), "")


def _true_precision(module: HloModule, computation: Computation, name: str) -> str:
    instruction = computation.instructions[name]
    if instruction.opcode == "fusion":
        body = module.computations[instruction.callees[0]]
        return _true_precision(module, body, body.root)
    if instruction.opcode in _LAYOUT_ONLY:
        return _true_precision(module, computation, instruction.operands[0])
    # The program's own conversions have JAX's name for them.
    if instruction.opcode == "convert" and "convert_element_type" not in instruction.attributes:
        return _PRECISIONS.get(computation.inputs(instruction)[0].dtype, "")
    return ""
