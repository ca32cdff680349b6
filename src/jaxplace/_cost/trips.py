"""Works out how many trips a `while_loop` makes, by running the scalars that its condition depends on.

A value is a number, or None if it is not known, as a program's arguments are not. An array whose elements are
all equal counts as that number, which covers a loop under `vmap`. A condition that is not known is taken to
hold. So `error > tolerance and i < 100` gives at most 100 trips, and a fixed-step solver gives its steps.
"""

import bisect
import contextlib
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxplace._model.hlo import HloModule, Instruction

_Value = float | None

_MOST_OPERATIONS = 1_000_000  # For one loop, which is a few seconds of Python.
_ENOUGH_COUNTING = 5_000  # Trips. A loop that has only counted for so many is not run further.
_LINEAR_TRIPS = 3  # After these, counters that have each risen by a fixed amount are taken to go on so.
_MOST_TRIPS = 2**31 - 2  # A bound that is higher only stands for "none".
_UNCHANGED = {"copy", "bitcast", "reshape", "broadcast", "slice", "transpose", "reduce-precision"}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": math.fmod,
    "negate": operator.neg,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "clamp": lambda low, value, high: min(max(low, value), high),
    "floor": math.floor,
    "ceil": math.ceil,
    "sign": lambda value: (value > 0) - (value < 0),
    "is-finite": math.isfinite,
    "convert": operator.pos,
    "not": lambda value: ~int(value),
    "and": lambda first, second: int(first) & int(second),
    "or": lambda first, second: int(first) | int(second),
    "shift-left": lambda value, bits: int(value) << min(int(bits), 64),
    "shift-right-logical": lambda value, bits: int(value) >> int(bits),
    "xor": lambda first, second: int(first) ^ int(second),
}


class GivenTrips(NamedTuple):
    """The trips that the user gave with `--trips`: for the loop on one line, or with no file for all."""

    trips: int
    file: str = ""
    line: int = 0

    def names(self, loop: Instruction) -> bool:
        """Return whether this is for the line of a loop, or for a line that led to it."""
        lines = (loop.site.location, *loop.callers)
        return bool(self.file) and any(
            line == self.line and f"/{file}".endswith(f"/{self.file.lstrip('/')}") for file, line in lines
        )


def of(loop: Instruction, scalars: "Scalars", given: Sequence[GivenTrips] = ()) -> tuple[int | None, bool]:
    """Return a loop's trips if they can be known, and whether that is only the most that it could make."""
    trips, is_bound = None, False
    with contextlib.suppress(RecursionError):
        trips, is_bound = scalars.count(loop)
    meant = [each for each in given if each.names(loop)] or [e for e in given if not e.file]
    if meant and (trips is None or is_bound):
        return min(meant[-1].trips, trips or meant[-1].trips), False
    return trips, is_bound


class Scalars:
    """The values of one run of a computation, each worked out when it is first asked for."""

    def __init__(
        self, module: HloModule, name: str, parameter: Callable[[int, int], _Value] | None = None
    ) -> None:
        self._module = module
        self._computation = module.computations[name]
        self._parameter = parameter
        self._values: dict[tuple[str, int], _Value] = {}
        self._inner: dict[str, Scalars] = {}

    def inside(self, instruction: Instruction, callee: str) -> "Scalars":
        """Return the values in a computation that an instruction calls, or in a usual trip of a loop."""
        operands = instruction.operands
        if instruction.opcode == "conditional":
            operands = (operands[1 + instruction.callees.index(callee)],)
        first = Scalars(self._module, callee, lambda number, element: self.value(operands[number], element))
        if instruction.opcode != "while":
            return first
        body = instruction.called_as("body")
        first = Scalars(self._module, body, first._parameter)
        known: dict[int, _Value] = {}

        def settled(_: int, element: int) -> _Value:
            """Return an element's value after one trip, if it and other settled ones give that again."""
            if element not in known:
                known[element] = None
                value = first.result(element)
                again = Scalars(self._module, body, lambda _, e: value if e == element else settled(0, e))
                known[element] = value if again.result(element) == value else None
            return known[element]

        return Scalars(self._module, callee, settled)

    def branches(self, conditional: Instruction) -> tuple[str, ...]:
        """Return the branches that a conditional may take."""
        choice = None
        with contextlib.suppress(RecursionError):
            choice = self.value(conditional.operands[0])
        if choice is None:
            return conditional.callees
        if "true_computation" in conditional.attributes:
            choice = not choice
        return conditional.callees[int(choice) :][:1] or conditional.callees[-1:]

    def count(self, loop: Instruction) -> tuple[int | None, bool]:
        """Run a loop of this computation. Return its trips, and whether any condition was not known."""
        condition, body = loop.called_as("condition"), loop.called_as("body")
        followed = self._followed(loop, condition, body)
        state = {element: self.value(loop.operands[0], element) for element in followed}
        history = [state]
        is_bound = False
        work = 0
        while work < _MOST_OPERATIONS:
            holds = self._run(condition, state).result()
            is_bound |= holds is None
            if holds is not None and not holds:
                return len(history) - 1, is_bound
            trip = self._run(body, state)
            state = {element: trip.result(element) for element in followed}
            work += 1 + trip.size()
            if state == history[-1]:
                return None, False
            history.append(state)
            if len(history) == _ENOUGH_COUNTING and _state_after(history, len(history) - 1) == state:
                break
        return self._extrapolated(condition, history, is_bound)

    def _followed(self, loop: Instruction, condition: str, body: str) -> set[int]:
        """Return the elements of a loop's state that its condition depends on."""
        followed: set[int] = set()
        pending: list[int] = []

        def note(_: int, element: int) -> None:
            if element not in followed:
                followed.add(element)
                pending.append(element)

        Scalars(self._module, condition, note).result()
        trip = Scalars(self._module, body, note)
        while pending:
            trip.result(pending.pop())
        return followed

    def _extrapolated(
        self, condition: str, history: list[dict[int, _Value]], is_bound: bool
    ) -> tuple[int | None, bool]:
        """Return the trips of a loop that is too long to run, if all that it does is count."""

        def has_ended(trips: int) -> bool:
            return self._run(condition, _state_after(history, trips)).result() == 0

        ran = len(history) - 1
        if ran < _LINEAR_TRIPS or _state_after(history, ran) != history[ran] or not has_ended(_MOST_TRIPS):
            return None, False
        return bisect.bisect_left(range(_MOST_TRIPS), True, ran, key=has_ended), is_bound

    def _run(self, name: str, state: dict[int, _Value]) -> "Scalars":
        return Scalars(self._module, name, lambda _, element: state.get(element))

    def size(self) -> int:
        """Return how many values have been worked out."""
        return len(self._values) + sum(inner.size() for inner in self._inner.values())

    def result(self, element: int = 0) -> _Value:
        return self.value(self._computation.root, element)

    def value(self, name: str, element: int = 0) -> _Value:
        """Return an instruction's value, or that of one element if it is a tuple."""
        if (name, element) not in self._values:
            try:
                self._values[name, element] = self._compute(self._computation.instructions[name], element)
            except (ArithmeticError, ValueError):
                self._values[name, element] = None
        return self._values[name, element]

    def _compute(self, instruction: Instruction, element: int) -> _Value:
        opcode = instruction.opcode
        operands = instruction.operands
        if opcode == "parameter":
            return self._parameter(instruction.parameter_number, element) if self._parameter else None
        if opcode == "get-tuple-element":
            return self.value(operands[0], int(instruction.find(r"\bindex=(\d+)")))
        if opcode == "tuple":
            return self.value(operands[element])
        if opcode in _UNCHANGED or opcode == "opt-barrier":
            return self.value(operands[0], element)
        if opcode in ("fusion", "call"):
            if instruction.name not in self._inner:
                self._inner[instruction.name] = self.inside(instruction, instruction.callees[0])
            return self._inner[instruction.name].result(element)
        if opcode == "constant":
            literal = instruction.attributes.partition(")")[0].strip("{ }")
            return _rounded(float({"true": 1, "false": 0}.get(literal, literal)), instruction)
        if opcode == "reduce":  # Of equal elements, "any" and "all" are that element.
            return self.value(operands[0]) if instruction.arrays[0].dtype == "pred" else None
        if opcode in _FUNCTIONS or opcode in ("compare", "select"):
            return _apply(instruction, [self.value(operand) for operand in operands])
        return None


def _state_after(history: list[dict[int, _Value]], trips: int) -> dict[int, _Value]:
    """Return a loop's state if each value goes on rising as it did in the second trip."""
    pairs = {key: (history[1][key], history[2][key]) for key in history[0]}
    return {k: None if a is None or b is None else a + (trips - 1) * (b - a) for k, (a, b) in pairs.items()}


def _apply(instruction: Instruction, values: list[_Value]) -> _Value:
    """Return the result of an elementwise operation, which may be known though an operand is not."""
    opcode = instruction.opcode
    if opcode == "select":
        choice, first, second = values
        if choice is None:  # Under `vmap`, JAX keeps the old state of each lane whose loop has ended.
            return first if first == second or instruction.operation.endswith("/while") else None
        return first if choice else second
    if opcode == "and" and 0 in values:
        return 0
    if opcode == "or" and 1 in values and instruction.arrays[0].dtype == "pred":
        return 1
    if None in values:
        return None
    if opcode == "compare":
        return int(getattr(operator, instruction.find(r"direction=(\w+)").lower())(*values))
    return _rounded(_FUNCTIONS[opcode](*values), instruction)


def _rounded(value: float, instruction: Instruction) -> float:
    """Return a value in an instruction's type."""
    dtype = instruction.arrays[0].dtype
    if dtype == "pred":
        return int(value) & 1 if instruction.opcode == "not" else int(value != 0)
    if dtype[0] in "su":
        bits = instruction.arrays[0].bits
        least = -(1 << (bits - 1)) if dtype[0] == "s" else 0
        return (int(value) - least) % (1 << bits) + least
    return value if dtype == "f64" else float(struct.unpack("f", struct.pack("f", value))[0])
