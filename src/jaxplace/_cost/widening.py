"""Sees through the CPU compiler's widening of 16-bit arrays to float32, which no accelerator does."""

from jaxplace._model.hlo import Computation, Module

_LAYOUT_ONLY = {"bitcast", "copy", "transpose", "reshape", "dynamic-slice", "slice", "pad", "all-gather"}
_PRECISIONS = {"bf16": "bfloat16", "f16": "float16"}


def true_precision(module: Module, computation: Computation, name: str) -> str:
    """Return the 16-bit type that the compiler widened an instruction's result from, or nothing."""
    instruction = computation.instructions[name]
    if not module.for_cpu:
        return ""
    if instruction.opcode == "fusion":
        body = module.computations[instruction.callees[0]]
        return true_precision(module, body, body.root)
    if instruction.opcode in _LAYOUT_ONLY:
        return true_precision(module, computation, instruction.operands[0])
    # The program's own conversions have JAX's name for them.
    if instruction.opcode == "convert" and "convert_element_type" not in instruction.attributes:
        return _PRECISIONS.get(computation.inputs(instruction)[0].dtype, "")
    return ""
