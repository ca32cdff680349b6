"""Works out when each buffer of a compiled program is alive, from the order in which XLA scheduled it.

It follows XLA's own rules: a loop's state stays in one set of buffers, an update is made in place, and an
elementwise kernel may overwrite an operand that nothing else needs.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from jaxplace._model.hlo import Array, Computation, HloModule, Instruction

_VIEWS = ("bitcast", "opt-barrier", "add-dependency")
_UPDATES = ("dynamic-update-slice", "scatter")
_MOVES_ELEMENTS = {"copy", "transpose", "dot", "convolution", "custom-call", "fft", "gather", "reverse"}
_MOVES_ELEMENTS |= {"all-to-all", "collective-permute", "concatenate", "pad", "reduce-window"}


class KernelInstruction(NamedTuple):
    """One instruction of a kernel, and the computation that has its operands."""

    instruction: Instruction
    computation: Computation


@dataclass(eq=False, slots=True)
class Kernel:
    """One step of the schedule. A fusion has many parts, and any other instruction is its own only part."""

    instruction: Instruction
    parts: list[KernelInstruction]
    inputs: list["Buffer"]
    outputs: list["Buffer"] = field(default_factory=list)


class Write(NamedTuple):
    """A kernel that wrote to a buffer, and the part of it that computed the values."""

    kernel: Kernel
    part: KernelInstruction


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one array. `start` and `end` are the first and last steps at which it is alive."""

    array: Array
    start: int
    end: int
    writes: list[Write] = field(default_factory=list)  # The first made it. An argument starts with none.
    readers: list[Kernel] = field(default_factory=list)
    is_temporary: bool = True  # False for an argument, a result, and what lies in another buffer.
    slice_size: int = 0  # If a loop fills it one row at a time, as a scan does, the elements of a row.


class Lifetimes(NamedTuple):
    """All the buffers and kernels of one program."""

    buffers: list[Buffer]
    kernels: list[Kernel]
    results: list[Buffer]

    def temporaries(self) -> list[Buffer]:
        """Return the buffers on the device that are neither arguments nor results."""
        return [buffer for buffer in self.buffers if buffer.is_temporary and not buffer.array.on_host]

    def levels(self) -> list[int]:
        """Return the bytes of the temporaries that are alive at each step. The first kernel is step 1."""
        changes = [0] * (len(self.kernels) + 2)
        for buffer in self.temporaries():
            changes[buffer.start] += buffer.array.nbytes
            changes[buffer.end + 1] -= buffer.array.nbytes
        return list(itertools.accumulate(changes))

    def at_peak(self) -> list[Buffer]:
        """Return the temporaries that are alive at the step where they take the most memory."""
        levels = self.levels()
        peak = levels.index(max(levels))
        return [buffer for buffer in self.temporaries() if buffer.start <= peak <= buffer.end]


_Value: TypeAlias = "Buffer | tuple[_Value, ...]"  # Nested as the instruction's shape is.


def lifetimes(module: HloModule) -> Lifetimes:
    """Return the buffers of a program. Each loop's body is counted once."""
    walk = _Walk(module)
    results = list(_leaves(walk.run(module.entry, None)))
    walk.keep_alive(results)
    for result in results:
        result.is_temporary = False
    for kernel in walk.kernels:
        _overwrite_operands(kernel)
    return Lifetimes(walk.buffers, walk.kernels, results)


def _leaves(value: _Value) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    else:
        for element in value:
            yield from _leaves(element)


class _Walk:
    """Steps through the schedule, and into the computations that it calls."""

    def __init__(self, module: HloModule) -> None:
        self._module = module
        self._trips: list[int | None] = []  # Of the loops that the walk is inside.
        self.buffers: list[Buffer] = []
        self.kernels: list[Kernel] = []

    def keep_alive(self, buffers: Sequence[Buffer]) -> None:
        """Extend the buffers' lives to the latest step."""
        for buffer in buffers:
            buffer.end = len(self.kernels)

    def run(self, name: str, arguments: Sequence[_Value] | None) -> _Value:
        """Return the result of a computation. The entry computation has None for its arguments."""
        computation = self._module.computations[name]
        instructions = computation.instructions
        ends = {each.operands[0]: each for each in instructions.values() if each.opcode.endswith("-done")}
        values: dict[str, _Value] = {}
        for instruction in instructions.values():
            opcode = instruction.opcode
            operands = [values[operand] for operand in instruction.operands]
            if opcode == "parameter" and arguments is not None:
                value = arguments[instruction.parameter_number]
            elif opcode in ("parameter", "constant"):
                value = _nested([Buffer(array, 0, 0, is_temporary=False) for array in instruction.arrays])
            elif opcode == "tuple":
                value = tuple(operands)
            elif opcode == "get-tuple-element":
                value = _element(operands[0], instruction)
            elif opcode in _VIEWS:
                value = operands[0]
            elif opcode.endswith("-done"):  # An asynchronous operation reads its operands until it is done.
                sent = instructions[instruction.operands[0]].operands
                self.keep_alive(list(_leaves(tuple(values[operand] for operand in sent))))
                value = operands[0]
            elif opcode == "while":
                value = self._loop(instruction, operands[0])
            elif opcode == "conditional":
                value = self._branches(instruction, operands[1:])
            elif opcode == "call":
                value = self.run(instruction.callees[0], operands)
            else:  # The shape of an asynchronous start repeats its operands, so take that of its end.
                arrays = ends.get(instruction.name, instruction).arrays
                value = self._kernel(KernelInstruction(instruction, computation), operands, arrays)
            values[instruction.name] = value
        return values.get(computation.root, ())

    def _loop(self, loop: Instruction, state: _Value) -> _Value:
        """Walk a loop's body once. Its state stays alive throughout."""
        self._trips.append(loop.trips)
        new_state = self.run(loop.find(r"body=%?([\w.-]+)"), [state])
        self._trips.pop()
        _write_into(state, new_state)
        self.keep_alive(list(_leaves(state)))
        return state

    def _branches(self, conditional: Instruction, operands: Sequence[_Value]) -> _Value:
        """Walk every branch. They all write their results to the same buffers."""
        pairs = zip(conditional.callees, operands, strict=False)
        *others, last = (self.run(branch, [operand]) for branch, operand in pairs)
        for other in others:
            _write_into(last, other)
        return last

    def _kernel(
        self, whole: KernelInstruction, operands: Sequence[_Value], arrays: Sequence[Array]
    ) -> _Value:
        """Add a kernel to the schedule, with a new buffer for each output that is not updated in place."""
        kernel = Kernel(whole.instruction, list(self._parts(whole)), list(_leaves(tuple(operands))))
        self.kernels.append(kernel)
        self.keep_alive(kernel.inputs)
        for buffer in kernel.inputs:
            buffer.readers.append(kernel)
        now = len(self.kernels)
        roots = self._roots(whole)
        for index, array in enumerate(arrays):
            root = roots[index] if len(roots) == len(arrays) else whole
            if (output := _updated_operand(root, whole, operands)) is None:
                output = Buffer(array, now, now)
                self.buffers.append(output)
            elif self._trips and root.instruction.opcode == "dynamic-update-slice":
                row = root.computation.inputs(root.instruction)[1]
                if row.size * (self._trips[-1] or 0) == array.size:
                    output.slice_size = row.size
            output.writes.append(Write(kernel, root))
            kernel.outputs.append(output)
        return _nested(kernel.outputs)

    def _parts(self, whole: KernelInstruction) -> Iterator[KernelInstruction]:
        """Yield the instructions inside a kernel, through any nested fusions."""
        if not whole.instruction.callees:
            yield whole
            return
        body = self._module.computations[whole.instruction.callees[0]]
        for instruction in body.instructions.values():
            yield from self._parts(KernelInstruction(instruction, body))

    def _roots(self, whole: KernelInstruction) -> list[KernelInstruction]:
        """Return the part that computes each of a kernel's outputs."""
        if whole.instruction.opcode not in ("fusion", "fusion-start"):
            return [whole]
        body = self._module.computations[whole.instruction.callees[0]]
        root = body.instructions[body.root]
        names = root.operands if root.opcode == "tuple" else [root.name]
        return [KernelInstruction(_behind_bitcasts(body, name), body) for name in names]


def _nested(buffers: Sequence[Buffer]) -> _Value:
    return buffers[0] if len(buffers) == 1 else tuple(buffers)


def _element(value: _Value, instruction: Instruction) -> _Value:
    """Return what a `get-tuple-element` selects. Tokens have no buffer, so a tuple may be short of some."""
    if not instruction.arrays:
        return ()
    if isinstance(value, Buffer):
        return value
    return value[min(int(instruction.find(r"index=(\d+)")), len(value) - 1)]


def _behind_bitcasts(computation: Computation, name: str) -> Instruction:
    instruction = computation.instructions[name]
    while instruction.opcode == "bitcast":
        instruction = computation.instructions[instruction.operands[0]]
    return instruction


def _updated_operand(
    root: KernelInstruction, whole: KernelInstruction, operands: Sequence[_Value]
) -> Buffer | None:
    """Return the operand that an update overwrites. XLA has copied it beforehand if it is still needed."""
    if root.instruction.opcode not in _UPDATES:
        return None
    position = 0
    if root is not whole:
        target = root.instruction
        while target.opcode in _UPDATES:
            target = _behind_bitcasts(root.computation, target.operands[0])
        if target.opcode != "parameter":
            return None
        position = target.parameter_number
    operand = operands[position]
    return operand if isinstance(operand, Buffer) else None


def _write_into(destination: _Value, source: _Value) -> None:
    """Note that a loop's body, or a branch, writes its results straight into these buffers."""
    for kept, written in zip(_leaves(destination), _leaves(source), strict=False):
        if written is not kept and written.is_temporary:
            written.is_temporary = False
            kept.writes += written.writes
            kept.readers += written.readers
            kept.slice_size = kept.slice_size or written.slice_size


def _overwrite_operands(kernel: Kernel) -> None:
    """End the life of each operand whose buffer one of the kernel's outputs takes over."""
    instruction = kernel.instruction
    is_aliased = "output_to_operand_aliasing" in instruction.attributes
    if not is_aliased and any(
        part.instruction.opcode.removesuffix("-start") in _MOVES_ELEMENTS for part in kernel.parts
    ):
        return
    for output in kernel.outputs:
        if output.writes[0].kernel is not kernel:
            continue
        for operand in kernel.inputs:
            is_alike = (operand.array.size, operand.array.bits) == (output.array.size, output.array.bits)
            if is_alike and operand.start < operand.end == output.start:
                operand.end -= 1
                break
