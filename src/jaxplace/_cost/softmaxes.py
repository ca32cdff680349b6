"""Finds the buffers that hold attention scores or logits.

Both are a matrix product that goes through a softmax. Scores then go into a second product, and logits do
not. Shapes alone would not tell: XLA flattens them, and many other arrays are square.
"""

import collections
import re
from collections.abc import Iterator, Sequence

from jaxplace._cost import name_stacks
from jaxplace._cost.buffers import Buffer, Kernel, Lifetimes
from jaxplace._model import causes
from jaxplace._model.hlo import Array, Instruction

# What a kernel may do to the elements of an array.
_MADE_BY_PRODUCT = "made by a product"
_FEEDS_PRODUCT = "feeds a product of the forward pass"
_OPERAND = "operand of any product"
_MAXIMUM = "maximum"
_EXPONENTIAL = "exponential"

_Roles = dict[Kernel, dict[int, set[str]]]

_SHORTEST_SEQUENCE = 16
_NAMES_LOGITS = re.compile(r"logit|lm_head|unembed|cross_entropy|log_softmax", re.IGNORECASE)
_NAMES_ATTENTION = re.compile(r"att(?:entio)?n", re.IGNORECASE)


def find(program: Lifetimes) -> dict[Buffer, str]:
    """Return the cause of each buffer that holds attention scores or logits, or their cotangents."""
    roles = {kernel: _roles(kernel) for kernel in program.kernels}
    recomputations = _recomputations(program, roles)
    found: dict[Buffer, str] = {}
    seen: set[Buffer] = set()
    for buffer in program.buffers:
        if buffer not in seen:
            family, kernels = _family(buffer, roles, recomputations)
            seen.update(family)
            size = _size(buffer)
            if cause := _cause(family, {role for kernel in kernels for role in roles[kernel].get(size, ())}):
                found |= dict.fromkeys(family, cause)
    return found


def _size(buffer: Buffer) -> int:
    """Return the elements in a buffer or, if a scan stacks arrays in it, in one of those."""
    return buffer.slice_size or buffer.array.size


def _is_product(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return name_stacks.primitive(instruction.operation) == "dot_general"
    return instruction.opcode == "dot"


def _roles(kernel: Kernel) -> dict[int, set[str]]:
    """Return what a kernel does to arrays, by their number of elements."""
    roles = collections.defaultdict(set)
    for instruction, computation in kernel.parts:
        if _is_product(instruction):
            roles[instruction.arrays[0].size].add(_MADE_BY_PRODUCT)
            is_forward = not name_stacks.is_backward(instruction.operation or kernel.instruction.operation)
            for operand in computation.inputs(instruction)[:2]:
                roles[operand.size].add(_OPERAND)
                if is_forward:
                    roles[operand.size].add(_FEEDS_PRODUCT)
        elif instruction.opcode == "exponential":
            roles[instruction.arrays[0].size].add(_EXPONENTIAL)
        elif instruction.opcode in ("reduce", "reduce-window"):
            operation = instruction.operation or kernel.instruction.operation
            if name_stacks.primitive(operation) == "reduce_max" or not operation:
                for buffer in (*kernel.inputs, *kernel.outputs):  # XLA may pad what it reduces.
                    roles[buffer.array.size].add(_MAXIMUM)
    return roles


def _recomputations(program: Lifetimes, roles: _Roles) -> dict[Buffer, list[Buffer]]:
    """Return, for the result of each product, all those that the same code made in the same shape.

    When memory is short, XLA computes a product again for each kernel that reads it.
    """
    alike = collections.defaultdict[object, list[Buffer]](list)
    for kernel in program.kernels:
        source = kernel.instruction
        code = source.site.location, source.callers, source.library_function, source.operation
        for buffer in kernel.outputs:
            if source.operation and _MADE_BY_PRODUCT in roles[kernel].get(buffer.array.size, ()):
                alike[code, buffer.array].append(buffer)
    return {buffer: group for group in alike.values() for buffer in group}


def _family(
    first: Buffer, roles: _Roles, recomputations: dict[Buffer, list[Buffer]]
) -> tuple[list[Buffer], set[Kernel]]:
    """Return the buffers of one size that are joined by anything but products, and the kernels on them."""
    size = _size(first)
    family = {first: None}
    kernels: set[Kernel] = set()
    pending = [first]
    while pending:
        buffer = pending.pop()
        related = list(recomputations.get(buffer, ()))
        for kernel in _kernels_on(buffer):
            if kernel not in kernels and _OPERAND not in roles[kernel].get(size, ()):
                related += (*kernel.inputs, *kernel.outputs)
            kernels.add(kernel)
        for other in related:
            if other.writes and other not in family and _size(other) == size:
                family[other] = None
                pending.append(other)
    return list(family), kernels


def _kernels_on(buffer: Buffer) -> Iterator[Kernel]:
    yield from (write.kernel for write in buffer.writes)
    yield from buffer.readers


def _cause(family: Sequence[Buffer], roles: set[str]) -> str | None:
    """Return whether a family of buffers holds scores or logits, from what its kernels do, or None."""
    if _MADE_BY_PRODUCT not in roles:
        return None
    if not {_MAXIMUM, _EXPONENTIAL} <= roles:  # A model that only predicts may leave the softmax out.
        is_last = _FEEDS_PRODUCT not in roles
        if is_last and _mentions(family, _NAMES_LOGITS, in_derivatives=False):
            return causes.LOGITS
        return None
    is_square = any(_is_square(buffer.array) for buffer in family)
    rank = max(len(buffer.array.shape) for buffer in family)
    if _FEEDS_PRODUCT in roles and (is_square or rank >= 3):
        return causes.ATTENTION_SCORES
    # XLA leaves the second product out if only the gradient is wanted.
    if is_square and (rank >= 4 or _mentions(family, _NAMES_ATTENTION)):
        return causes.ATTENTION_SCORES
    if _mentions(family, _NAMES_LOGITS) or not (is_square or _FEEDS_PRODUCT in roles):
        return causes.LOGITS
    return None


def _is_square(array: Array) -> bool:
    """Return whether two of an array's axes are as long as each other, and could be a sequence."""
    lengths = [length for length in array.shape if length >= _SHORTEST_SEQUENCE]
    return len(set(lengths)) < len(lengths)


def _mentions(family: Sequence[Buffer], words: re.Pattern[str], in_derivatives: bool = True) -> bool:
    """Return whether the name stack or the source line of any kernel that wrote them has one of the words."""
    instructions = (write.kernel.instruction for buffer in family for write in buffer.writes)
    return any(
        words.search(f"{each.operation} {each.site.source}")
        for each in instructions
        if in_derivatives or not name_stacks.is_differentiated(each.operation)
    )
