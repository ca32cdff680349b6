"""Finds the kernels that a real compile would time, each on copies of its operands.

The autotuner takes those from the pool, beside the program's live arrays, for one kernel at a time. It
remembers its choices for the life of the process.
"""

from collections.abc import Iterator

from jaxplace._cost import name_stacks
from jaxplace._model.hlo import Array, Computation, HloModule, Instruction
from jaxplace._model.memory import Tuning

_WORTH_COUNTING = 64 * 2**20  # Bytes, in a kernel's operands and result.
_LIBRARIES = ("__cublas$lt", "__cublas$gemm", "__cudnn$conv")
_PRODUCTS = {"dot", "convolution", "ragged-dot", "scaled-dot"}
# Any other fusion is timed if Triton could run it too, which XLA considers only for one that has any of the
# first and none of the second (`block_level_emitter.cc`). Of 927 that Triton won on an H200, all were such.
_OFFERED_TO_TRITON = {"reduce", "transpose", "concatenate"}
_BEYOND_TRITON = {"tuple", "gather", "scatter", "dynamic-slice", "dynamic-update-slice", "reduce-window"}
_BEYOND_TRITON |= {"reverse", "sort", "complex", "real", "imag"}
_CASTS = {"parameter", "convert", "bitcast", "copy", "transpose", "reshape"}

_timed: set[tuple[str, str, tuple[int, ...]]] = set()


def new_tunings(module: HloModule) -> list[Tuning]:
    """Return the largest certain and the largest uncertain kernel that this process has not timed before."""
    largest: dict[bool, Tuning] = {}
    for tuning in sorted(tunings(module), key=lambda each: -sum(each.sizes)):
        key = tuning.operation, tuning.shape, tuning.sizes
        if key not in _timed:
            _timed.add(key)
            largest.setdefault(tuning.is_certain, tuning)
    return list(largest.values())


def tunings(module: HloModule) -> Iterator[Tuning]:
    """Yield each large kernel of a program that would be timed."""
    for instruction, computation in module.instructions():
        if instruction.opcode not in ("fusion", "custom-call", *_PRODUCTS) or not instruction.arrays:
            continue
        arrays = [*computation.inputs(instruction), instruction.arrays[0]]
        if sum(array.nbytes for array in arrays) < _WORTH_COUNTING:
            continue
        opcodes = _opcodes(module, instruction)
        is_library = instruction.find(r'custom_call_target="([^"]*)').startswith(_LIBRARIES)
        is_custom = "kind=kCustom" in instruction.attributes
        if is_library or (opcodes & _PRODUCTS and (is_custom or module.for_cpu)):
            arrays[:-1] = (
                array for name in instruction.operands for array in _before_cast(module, computation, name)
            )
            is_certain = not module.for_cpu
        elif not is_custom and opcodes & _OFFERED_TO_TRITON and not opcodes & _BEYOND_TRITON:
            is_certain = False
            if module.for_cpu or any(array.dtype[0] == "c" for array in arrays):
                continue
        else:
            continue
        operation = name_stacks.primitive(instruction.operation)
        shape = str(max(arrays, key=lambda array: array.nbytes))
        yield Tuning(instruction.site, operation, shape, tuple(array.nbytes for array in arrays), is_certain)


def _opcodes(module: HloModule, instruction: Instruction) -> set[str]:
    """Return the kinds of operation in a kernel."""
    if instruction.opcode != "fusion":
        return {instruction.opcode}
    body = module.computations[instruction.callees[0]]
    return {opcode for each in body.instructions.values() for opcode in _opcodes(module, each)}


def _before_cast(module: HloModule, computation: Computation, name: str) -> tuple[Array, ...]:
    """Return a product's operand as it was before any cast, since XLA times the two as one fusion."""
    operand = computation.instructions[name]
    if len(operand.operands) == 1 and _opcodes(module, operand) <= _CASTS:
        return _before_cast(module, computation, operand.operands[0])
    return operand.arrays
