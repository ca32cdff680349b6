"""Keeps the step counters of a program that is not run real, however many steps it takes.

A counter is an integer scalar among the results that comes of integer scalars among the arguments, by plain
arithmetic. That is done here in Python, at each call. A recipe would have to remember every call instead.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core

from jaxplace._dry_run import hollow
from jaxplace._jax import jaxprs
from jaxplace._jax.jaxprs import Atom, Jaxpr

_Formula = Callable[[Sequence[object]], int]  # Given a call's inputs. Raises LookupError for an unknown one.

_MOST_OPERATIONS = 40
_UNCHANGED = ("convert_element_type", "copy", "sharding_constraint", "stop_gradient", "reshard", "pvary")
_RULES: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(_UNCHANGED, int),
    "and": operator.and_,
    "or": operator.or_,
    "max": max,
    "min": min,
    "rem": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),  # XLA's has the sign of the dividend.
    "select_n": lambda which, *cases: cases[which],
}


class Counter(NamedTuple):
    """One result that is a counter."""

    position: int
    formula: _Formula
    limits: range  # Of its type. XLA would wrap round where Python does not.

    def after(self, inputs: Sequence[object]) -> int | None:
        """Return its value after a call with these inputs, or None if that is not known."""
        try:
            value = int(self.formula(inputs))
        except (LookupError, ZeroDivisionError):
            return None
        return value if value in self.limits else None


def find(closed: Jaxpr) -> list[Counter]:
    """Return the counters among a jaxpr's results."""
    jaxpr = jaxprs.opened(closed)
    wanted = {
        position: np.iinfo(aval.dtype)
        for position, aval in enumerate(closed.out_avals)
        if _is_whole_number(aval) and aval.dtype.kind in "iu"  # Not a boolean, nor four bits.
    }
    if not wanted:
        return []
    inputs = [_input(position) for position in range(len(jaxpr.invars))]
    results = _formulas(jaxpr, [_Sized(formula, 0) for formula in inputs])
    return [
        Counter(position, result.formula, range(limits.min, limits.max + 1))
        for position, limits in wanted.items()
        if (result := results[position])
    ]


class _Sized(NamedTuple):
    """A formula, and how many operations it takes."""

    formula: _Formula
    operations: int


def _is_whole_number(aval: ShapedArray) -> bool:
    return getattr(aval, "shape", None) == () and (
        aval.dtype == np.bool_ or jax.numpy.issubdtype(aval.dtype, np.integer)
    )


def _input(position: int) -> _Formula:
    def read(inputs: Sequence[object]) -> int:
        value = inputs[position]
        if recipe := hollow.recipe_of(value):
            value = recipe.value
        elif isinstance(value, jax.Array):
            value = hollow.unwatched_value(value)
        if type(value) is not int and not (type(value) is np.ndarray or type(value) in np.ScalarType):
            raise LookupError
        return int(value)  # type: ignore[call-overload,no-any-return]

    return read


def _formulas(jaxpr: core.Jaxpr, inputs: Sequence[_Sized | None]) -> list[_Sized | None]:
    """Return a formula for each of a jaxpr's results that has one."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atom: Atom) -> _Sized | None:
        if not _is_whole_number(jaxprs.type_of(atom)):
            return None
        if isinstance(atom, core.Literal):
            constant = int(atom.val)
            return _Sized(lambda inputs: constant, 0)
        return known.get(atom)

    for equation in jaxpr.eqns:
        if not any(_is_whole_number(jaxprs.type_of(variable)) for variable in equation.outvars):
            continue
        operands = list(map(of, equation.invars))
        name = equation.primitive.name
        if name in ("jit", "shard_map"):  # A scalar is the same on every device, as under `pmap`.
            results = _formulas(jaxprs.opened(equation.params["jaxpr"]), operands)
            known.update(zip(equation.outvars, results, strict=True))
        elif name in _RULES and all(operands):
            rule = bool if equation.params.get("new_dtype") == np.bool_ else _RULES[name]
            known[equation.outvars[0]] = _applied(rule, list(filter(None, operands)))
    return list(map(of, jaxpr.outvars))


def _applied(rule: Callable[..., int], operands: list[_Sized]) -> _Sized | None:
    operations = 1 + sum(operand.operations for operand in operands)
    formulas = [operand.formula for operand in operands]
    if operations > _MOST_OPERATIONS:
        return None
    return _Sized(lambda inputs: rule(*[formula(inputs) for formula in formulas]), operations)
