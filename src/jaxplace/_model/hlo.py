"""Holds a compiled program's optimised HLO as plain data."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxplace._model.sites import Line, Site

COLLECTIVES = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "ragged-all-to-all"}
COLLECTIVES |= {"collective-permute", "collective-broadcast"}
_TYPE_NAMES = {"float": "f", "uint": "u", "int": "s", "complex": "c", "bool": "pred", "_": ""}

_OPERATION = re.compile(r'op_name="([^";]*)')  # XLA joins those of merged instructions with semicolons.


def spell_shape(dtype: str, shape: tuple[int, ...]) -> str:
    """Return a shape as XLA spells it, such as `bf16[8,2048]`. The type's name may be NumPy's."""
    for numpy_name, xla_name in _TYPE_NAMES.items():
        dtype = dtype.replace(numpy_name, xla_name)
    return f"{dtype}[{','.join(map(str, shape))}]"


class Array(NamedTuple):
    """The type and shape of one array, on one device."""

    dtype: str  # As XLA spells it: `bf16`.
    shape: tuple[int, ...]
    bits: int  # That each element takes in memory.
    on_host: bool = False
    minor: int = -1  # The axis that is contiguous in memory, counted from the end.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.bits // 8)

    def __str__(self) -> str:
        return spell_shape(self.dtype, self.shape)


class Instruction(NamedTuple):
    """One operation of a computation."""

    name: str
    opcode: str
    arrays: tuple[Array, ...]  # Its result, with tuples flattened.
    operands: tuple[str, ...]
    callees: tuple[str, ...]  # Computations: a loop's body and condition, branches, or a fusion's.
    site: Site  # The innermost line of the user's that it came from.
    attributes: str  # All that follows the operands. A parameter's number or a constant comes first.
    callers: tuple[Line, ...] = ()  # The user's lines that led to `site`, outermost first.
    library_function: str = ""  # The innermost function of a library's that `site` led to.

    @property
    def operation(self) -> str:
        """JAX's name stack, such as `jit(step)/jvp(Model)/Dense_0/dot_general`."""
        match = _OPERATION.search(self.attributes)
        return match[1] if match else ""

    @property
    def parameter_number(self) -> int:
        return int(self.attributes.partition(")")[0])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def trips(self) -> int | None:
        """How often a loop runs, if XLA knows."""
        found = self.find(r'known_trip_count"?:\s*\{"?n"?:\s*"?(\d+)')
        return int(found) if found else None

    def find(self, pattern: str) -> str:
        """Return the first group of `pattern` in the attributes, or nothing."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def called_as(self, role: str) -> str:
        """Return the name of the computation in a role, such as a loop's `body` or `condition`."""
        return self.find(rf"{role}=%([\w.-]+)")

    def numbers(self, attribute: str) -> list[int]:
        """Return the list in an attribute such as `dimensions={0,2}`."""
        listed = self.find(rf'\b{attribute}"?[=:][{{\[]([^}}\]]*)')
        return [int(number) for number in re.findall(r"\d+", listed)]


class Computation(NamedTuple):
    """A function in HLO: the entry, a loop's body or condition, a branch, or a fusion's body."""

    instructions: Mapping[str, Instruction]  # In the order in which they run.
    root: str

    def inputs(self, instruction: Instruction) -> list[Array]:
        """Return the arrays of an instruction's operands, with tuples flattened."""
        return [array for name in instruction.operands for array in self.instructions[name].arrays]

    def payloads(self) -> dict[str, int]:
        """Return the bytes of each collective on one device: the larger of its operands and its result."""
        # The shape of an asynchronous one's start may repeat its operands, so take the result from its end.
        ends = {
            each.operands[0]: each for each in self.instructions.values() if each.opcode.endswith("-done")
        }
        payloads = {}
        for name, instruction in self.instructions.items():
            opcode = instruction.opcode.removesuffix("-start")
            if opcode == "ragged-all-to-all":  # Its second operand is only the buffer for its result.
                payloads[name] = self.inputs(instruction)[0].nbytes
            elif opcode in COLLECTIVES:
                sent = sum(array.nbytes for array in self.inputs(instruction))
                payloads[name] = max(sent, ends.get(name, instruction).nbytes)
        return payloads


class HloModule(NamedTuple):
    """A whole program. `entry` names the computation that a call runs."""

    computations: Mapping[str, Computation]
    entry: str
    devices: int
    for_cpu: bool  # The CPU compiler widens 16-bit arithmetic to float32, and overlaps nothing.

    def instructions(self) -> Iterator[tuple[Instruction, Computation]]:
        """Yield each instruction once, with its computation, but for those inside fusions."""
        pending = [self.entry]
        seen = set(pending)
        while pending:
            computation = self.computations[pending.pop()]
            for instruction in computation.instructions.values():
                yield instruction, computation
                if instruction.opcode != "fusion":
                    pending += sorted(set(instruction.callees) - seen)
                    seen.update(instruction.callees)
