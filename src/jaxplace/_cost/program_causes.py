"""Says why a compiled program holds each buffer that is alive at its peak, and what its results are."""

import bisect
from collections.abc import Sequence, Set
from typing import NamedTuple

from jaxplace._cost import buffers, grouping, name_stacks, softmaxes
from jaxplace._cost.buffers import Buffer, Kernel, Lifetimes
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.hlo import COLLECTIVES, HloModule, Instruction
from jaxplace._model.sites import UNKNOWN

GAPS = "gaps between buffers"

# These only carry values elsewhere, or change their type or layout.
_CARRIERS = {"parameter", "copy", "convert", "bitcast", "transpose", "reshape", "slice", "concatenate"}
_CARRIERS |= {"tuple", *COLLECTIVES}
_LONGEST_SEARCH = 4  # Kernels, in following a value that XLA has left without a source line.


class Result(NamedTuple):
    """One array that a program returns."""

    size: int  # Elements on each device.
    cause: Cause


class Breakdown(NamedTuple):
    """What is in one program's memory, an array at a time."""

    temporaries: Sequence[Cause] = ()
    results: Sequence[Result] = ()


def of(module: HloModule, temporary_bytes: int, expert_copies: Set[int] = frozenset()) -> Breakdown:
    """Return the causes of a program's arrays. Those of its temporaries add up to `temporary_bytes`.

    `expert_copies` has the sizes of the dense arrays that its `ragged_dot`s may have become.
    """
    program = buffers.lifetimes(module)
    known = softmaxes.find(program)
    results = set(program.results)

    weights = set() if module.for_cpu else _sizes_of_weights(module)  # The CPU's own casts are no guide.

    def describe(buffer: Buffer) -> Cause:
        is_result = buffer in results
        if (
            len(buffer.array.shape) > 1
            and {buffer.array.size, buffer.array.size * module.devices} & expert_copies
        ):
            return _describe(buffer, causes.EXPERT_COPIES, is_result)
        cause = _describe(buffer, known.get(buffer), is_result)
        if cause.cause == causes.TEMPORARIES and not is_result and _copies_weights(buffer, weights):
            return cause._replace(cause=causes.WEIGHTS_COPY)
        return cause

    alive = _outside_results(program, temporary_bytes)
    return Breakdown(
        _fitted([describe(buffer) for buffer in alive], temporary_bytes),
        [Result(buffer.array.size, describe(buffer)) for buffer in program.results],
    )


def _sizes_of_weights(module: HloModule) -> set[int]:
    """Return the elements of each argument whose pytree path names a parameter."""
    return {
        array.size
        for each in module.computations[module.entry].instructions.values()
        if each.opcode == "parameter" and causes.of_path(each.operation) == causes.PARAMETERS
        for array in each.arrays
    }


def _copies_weights(buffer: Buffer, weights: Set[int]) -> bool:
    """Return whether a buffer only has weights in another type or layout, or stacked."""
    if len(buffer.writes) != 1:
        return False
    kernel = buffer.writes[0].kernel
    return (
        all(part.instruction.opcode in _CARRIERS - {"slice", *COLLECTIVES} for part in kernel.parts)
        and bool(kernel.inputs)
        and all(not each.writes and each.array.size in weights for each in kernel.inputs)
    )


def _outside_results(program: Lifetimes, temporary_bytes: int) -> list[Buffer]:
    """Return the temporaries at the peak, less those that XLA must have put where a result will go."""
    alive = sorted(program.at_peak(), key=lambda buffer: -buffer.array.nbytes)
    excess = sum(buffer.array.nbytes for buffer in alive) - temporary_bytes
    now = max((buffer.start for buffer in alive), default=0)
    vacant = sorted(result.array.nbytes for result in program.results if result.start >= now)
    outside = []
    for buffer in alive:
        nbytes = buffer.array.nbytes
        place = bisect.bisect_left(vacant, nbytes)
        if nbytes < 2 * excess and place < len(vacant):
            del vacant[place]
            excess -= nbytes
        else:
            outside.append(buffer)
    return outside


def _fitted(found: list[Cause], total: int) -> list[Cause]:
    """Return causes that add up to the compiler's total, which also counts the gaps that it leaves."""
    found = grouping.at_most(found, total)  # XLA may have shared more buffers than its text shows.
    rest = total - sum(cause.nbytes for cause in found)
    return [*found, Cause(causes.TEMPORARIES, UNKNOWN, rest, GAPS if found else "", arrays=0)]


def _describe(buffer: Buffer, known: str | None, is_result: bool) -> Cause:
    """Return a buffer's cause, line and name. `known` is its cause if a softmax has decided that."""
    array = buffer.array
    if not buffer.writes:  # A result that is an argument or a constant.
        return Cause(causes.TEMPORARIES, UNKNOWN, array.nbytes, shape=str(array))
    source = _source(buffer)
    cause = known or _classify(buffer, source.operation, is_result)
    if buffer.slice_size and cause != causes.SCAN_OUTPUTS:
        source = _source_of_rows(buffer) or source
    name = name_stacks.layer(source.operation) or source.library_function
    return Cause(cause, source.site, array.nbytes, name, str(array), 1, source.callers, source.operation)


def _classify(buffer: Buffer, operation: str, is_result: bool) -> str:
    """Return why a buffer is held, going by the name stack that made it and the kernels that read it."""
    if _is_workspace(buffer):
        return causes.WORKSPACE
    if name_stacks.is_mapped(operation) and not buffer.slice_size:
        return causes.MAPPED_AXIS
    if name_stacks.is_backward(operation):
        if is_result or _leaves_derivative(buffer):
            return causes.GRADIENTS
        return causes.TEMPORARIES
    if name_stacks.is_differentiated(operation):
        if any(map(_has_backward_part, _final_readers(buffer))):
            return causes.SAVED_FOR_GRADIENT
    elif _accumulates_gradients(buffer):
        return causes.GRADIENTS
    return causes.SCAN_OUTPUTS if buffer.slice_size else causes.TEMPORARIES


def _is_workspace(buffer: Buffer) -> bool:
    """Return whether a buffer is the scratch space that a library's call returns after its results."""
    kernel = buffer.writes[0].kernel
    is_last = len(kernel.outputs) > 1 and buffer is kernel.outputs[-1]
    is_bytes = buffer.array.dtype in ("s8", "u8") and len(buffer.array.shape) == 1
    return kernel.instruction.opcode == "custom-call" and is_last and is_bytes


def _has_backward_part(kernel: Kernel) -> bool:
    instructions = (kernel.instruction, *(part.instruction for part in kernel.parts))
    return any("transpose(" in instruction.operation for instruction in instructions)


def _final_readers(buffer: Buffer, depth: int = _LONGEST_SEARCH) -> list[Kernel]:
    """Return the kernels that read a buffer, and those that read plain copies of it."""
    readers = list(buffer.readers)
    if not depth:
        return list(dict.fromkeys(readers))
    for kernel in buffer.readers:
        if all(part.instruction.opcode.removesuffix("-start") in _CARRIERS for part in kernel.parts):
            for output in kernel.outputs:
                readers += _final_readers(output, depth - 1)
    return list(dict.fromkeys(readers))


def _leaves_derivative(buffer: Buffer) -> bool:
    """Return whether code outside the derivative, such as an optimiser, reads a cotangent."""
    operations = (kernel.instruction.operation for kernel in _final_readers(buffer))
    return any("/" in operation and not name_stacks.is_differentiated(operation) for operation in operations)


def _accumulates_gradients(buffer: Buffer) -> bool:
    """Return whether a buffer is the state of a loop that adds a gradient to it."""
    for kernel, part in buffer.writes[1:]:
        if name_stacks.primitive(part.instruction.operation) == "add":
            makers = (operand.writes[0].kernel for operand in kernel.inputs if operand.writes)
            if any(map(_has_backward_part, (kernel, *makers))):
                return True
    return False


def _source(buffer: Buffer, depth: int = _LONGEST_SEARCH) -> Instruction:
    """Return the instruction whose line and name stack describe a buffer.

    That is the last to write it, since a loop's state starts as zeros. The copies that XLA adds have no
    line, so they take that of what they copy.
    """
    for kernel, part in reversed(buffer.writes):
        fused = (each.instruction for each in reversed(kernel.parts))
        for instruction in (part.instruction, kernel.instruction, *fused):
            if _has_source(instruction):
                return instruction
    kernel = buffer.writes[0].kernel
    operands = [operand for operand in kernel.inputs if operand.writes]
    if operands and depth:
        return _source(max(operands, key=lambda operand: operand.array.size), depth - 1)
    readers = (reader.instruction for reader in buffer.readers)
    return next(filter(_has_source, readers), kernel.instruction)


def _has_source(instruction: Instruction) -> bool:
    # An argument's `op_name` is only its pytree path, and constants are shared by all their users.
    return "/" in instruction.operation and instruction.opcode not in ("parameter", "constant")


def _source_of_rows(stack: Buffer) -> Instruction | None:
    """Return the instruction in a scan's body that computed what the scan stacks."""
    kernel, (update, computation) = stack.writes[-1]
    if update.opcode != "dynamic-update-slice":
        return None
    row = computation.instructions[update.operands[1]]
    while row.opcode in ("bitcast", "broadcast", "reshape", "copy", "transpose"):
        row = computation.instructions[row.operands[0]]
    if _has_source(row) and row.opcode != "get-tuple-element":
        return row
    rows = (each for each in kernel.inputs if each.writes and each.array.size == stack.slice_size)
    return next(map(_source, rows), None)
