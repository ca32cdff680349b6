"""Follows through a jaxpr the squares that arise where a column is broadcast against a vector.

`prediction - target` gives a square if their shapes are (N, 1) and (N,). So does `x[:, None] - x`, on
purpose. To tell the two apart, each value gets a mark. That of a vector or a column says where it was made,
and whether by adding an axis. That of a square says which broadcasts it was computed from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import NamedTuple

from jaxplace._jax import jaxprs
from jaxplace._jax.jaxprs import Atom, Equation
from jaxplace._jax.private import Internal
from jaxplace._model.sites import Line
from jaxplace._runtime import stack

_SHORTEST = 16  # Shorter axes are often equal by chance.
_LINEAR = {"convert_element_type", "copy", "div", "mul", "neg", "sharding_constraint"}
_ELEMENTWISE = _LINEAR | set(
    "abs add add_any and atan2 clamp cos digamma eq erf erfc exp exp2 expm1 ge gt integer_pow is_finite le "  # noqa: SIM905
    "lgamma log log1p logistic lt max min name ne not or pow rsqrt select_n sign sin sqrt square "
    "stop_gradient sub tanh xor".split()
)
_RESHAPES = {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}
_CALLS = {"jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"}

Stack = tuple[Line, ...]  # The user's lines, innermost first.


class Call(NamedTuple):
    """A call into JAX, by the user or a library."""

    code: CodeType
    instruction: int

    @property
    def owner(self) -> stack.Owner:
        return stack.owner(self.code.co_filename)


@dataclass(frozen=True)
class Vector:
    """The mark of an array of shape (N,) or (N, 1). Those that are computed from it share its `source`."""

    lines: Stack = ()
    source: object = field(default_factory=object)
    is_expanded: bool = False  # It is a column that was made by adding an axis.
    promoted_by: Call | None = None  # The call in which it got leading axes, if it did.


class Meeting(NamedTuple):
    """An operation that broadcast a column of shape (N, 1) against a vector of shape (N,)."""

    line: Line
    column: Line | None  # Where the column was made.
    length: int


class Square(NamedTuple):
    """The mark of an array of shape (N, N). It has no `meetings` if `broadcast_to` or the like made it."""

    meetings: frozenset[Meeting]
    is_half_summed: bool = False  # Then one of its axes is gone.


Mark = Vector | Square | None


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def is_vector(shape: tuple[int, ...]) -> bool:
    """Return whether an array of this shape could be either side of a meeting."""
    axes = shape[-2:] if shape[-1:] == (1,) else shape
    return axes[1:] in ((), (1,)) and bool(axes) and axes[0] >= _SHORTEST


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[-1] == shape[-2] >= _SHORTEST


def column_side(equation: Equation) -> int | None:
    """Return the position of the column, if an equation broadcasts one against a row of its length."""
    if len(equation.invars) != 2 or equation.primitive.name not in _ELEMENTWISE:
        return None
    first, second = (_shape(atom)[-2:] for atom in equation.invars)
    if len(first) == 2 and first == second[::-1] and min(first) == 1 and max(first) >= _SHORTEST:
        return int(first[0] == 1)
    return None


def _traced_call(equation: Equation) -> Call | None:
    traceback: Internal = equation.source_info.traceback
    calls = map(Call, *traceback.raw_frames()) if traceback else ()
    return next((call for call in calls if call.owner is not stack.Owner.PLUMBING), None)


def _traced_lines(equation: Equation) -> Stack:
    traceback: Internal = equation.source_info.traceback
    frames = traceback.frames if traceback else ()
    return tuple((f.file_name, f.line_num) for f in frames if stack.owner(f.file_name) is stack.Owner.USER)


class Walk:
    """One pass over a program. `uses` gets each meeting with whether its square was summed, at each use."""

    def __init__(self, jaxpr: Internal) -> None:
        self.uses: set[tuple[Meeting, bool]] = set()
        self._enclosing: list[Equation] = []  # The calls and loops around the current equation.
        # JAX traces an eager operation once, with the stack of whichever line used it first.
        self._is_one_operation = len(set(map(_traced_call, jaxprs.equations(jaxpr)))) <= 1
        frames = list(stack.frames(stack.Owner.USER, stack.Owner.LIBRARY))
        self._current_call = Call(frames[0].f_code, frames[0].f_lasti) if frames else None
        self._current_lines = [(stack.file_of(f), f.f_lineno or 0) for f in stack.frames(stack.Owner.USER)]

    def _traced(self, equation: Equation) -> list[Equation]:
        """Return the equations whose tracebacks lead to this one. Its own may end at the nearest `jit`."""
        return [] if self._is_one_operation else [equation, *reversed(self._enclosing)]

    def _call(self, equation: Equation) -> Call | None:
        return next(filter(None, map(_traced_call, self._traced(equation))), self._current_call)

    def _lines(self, equation: Equation) -> Stack:
        lines = [line for each in self._traced(equation) for line in _traced_lines(each)]
        return tuple(dict.fromkeys([*lines, *self._current_lines]))

    def through(self, jaxpr: Internal, inputs: Sequence[Mark]) -> list[Mark]:
        """Return the marks of a jaxpr's outputs, given those of its last inputs."""
        jaxpr = jaxprs.opened(jaxpr)
        marks = dict(zip(map(id, reversed(jaxpr.invars)), reversed(inputs), strict=False))
        for equation in jaxpr.eqns:
            if "transpose(" not in str(equation.source_info.name_stack):  # Not the backward pass.
                found = self._apply(equation, [marks.get(id(atom)) for atom in equation.invars])
                marks.update(zip(map(id, equation.outvars), found, strict=False))
        return [marks.get(id(atom)) for atom in jaxpr.outvars]

    def _apply(self, equation: Equation, marks: list[Mark]) -> list[Mark]:
        is_call = equation.primitive.name in _CALLS
        self._enclosing.append(equation)
        results = [self.through(inner, marks if is_call else []) for inner in jaxprs.inside(equation)]
        self._enclosing.pop()
        if is_call and results:
            return results[0]
        square = self._square(equation, marks)
        return [square or self._vector(equation, _shape(output), marks) for output in equation.outvars]

    def _square(self, equation: Equation, marks: list[Mark]) -> Square | None:
        """Return the mark of an equation's result if that is a square, and note how it uses any other."""
        name = equation.primitive.name
        squares = [mark for mark in marks if isinstance(mark, Square)]
        meetings = frozenset(meeting for square in squares for meeting in square.meetings)
        is_half_summed = any(square.is_half_summed for square in squares)
        if (side := column_side(equation)) is not None and not squares:
            return self._meet(equation, marks[side], marks[1 - side])
        if not squares:
            repeats = name == "broadcast_in_dim" and _is_square(_shape(equation.outvars[0]))
            return Square(frozenset()) if repeats else None
        if name == "reduce_sum":
            last = len(_shape(equation.invars[0])) - 1
            summed = is_half_summed + len({last - 1, last} & set(equation.params["axes"]))
            if summed < 2:
                return Square(meetings, bool(summed))
            self.uses.update((meeting, True) for meeting in meetings)
            return None
        meets_a_matrix = any(
            _is_square(_shape(atom)) and not isinstance(mark, Square)
            for atom, mark in zip(equation.invars, marks, strict=True)
        )
        if name in (_LINEAR if is_half_summed else _ELEMENTWISE) and not meets_a_matrix:
            return Square(meetings, is_half_summed)
        self.uses.update((meeting, False) for meeting in meetings)
        return None

    def _meet(self, equation: Equation, column: Mark, row: Mark) -> Square | None:
        """Return the square's mark, unless the program has shown that it means one."""
        column = column if isinstance(column, Vector) else Vector()
        call = self._call(equation)
        if not (call and isinstance(row, Vector) and row.promoted_by == call):  # Unlike `row[None, :]`.
            return None
        lines = self._lines(equation)
        if column.is_expanded or column.source is row.source or not lines:
            return None
        # A library such as NumPyro calls the user's model, and then compares what that has made.
        in_model = (side.lines[0] for side in (column, row) if lines[0] in side.lines[1:])
        line = next(in_model, lines[0]) if call.owner is stack.Owner.LIBRARY else lines[0]
        length = _shape(equation.outvars[0])[-1]
        return Square(frozenset([Meeting(line, next(iter(column.lines), None), length)]))

    def _vector(self, equation: Equation, shape: tuple[int, ...], marks: list[Mark]) -> Vector | None:
        """Return the mark of one of an equation's results, if that is a vector, a column or a new row."""
        name = equation.primitive.name
        vectors = [mark for mark in marks if isinstance(mark, Vector)]
        first = vectors[0] if vectors and (name in _ELEMENTWISE or name in _RESHAPES) else Vector()
        before = _shape(equation.invars[0]) if equation.invars else ()
        if name == "broadcast_in_dim" and shape[-2:-1] == (1,) and before[-1:] == shape[-1:]:
            return replace(first, promoted_by=self._call(equation))
        if not is_vector(shape):
            return None
        if name in _RESHAPES and before[-1:] != (1,) and (name != "slice" or len(before) == 1):
            is_expanded = shape[-1] == 1 and bool(before)
        else:
            is_expanded = name != "gather" and any(vector.is_expanded for vector in vectors)
        lines = self._lines(equation)
        if lines and lines[0] in first.lines[1:]:
            lines = first.lines
        return Vector(lines, first.source, is_expanded)
