"""Estimates what a jaxpr would cost to run on a laptop's CPU, from its shapes alone.

Nothing is timed, so a program gets the same answer however busy the machine is.
"""

import math
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend import core

from jaxplace._jax import jaxprs
from jaxplace._jax.jaxprs import Equation, Jaxpr

_ELEMENTS_PER_SECOND = 1e9
_FLOPS = 3e10
_SECONDS_PER_OPERATION = 2e-8
# How many times slower than an addition each of these is, for each element.
_SLOWER = {"sort": 100, "top_k": 20, "fft": 20, "random_bits": 10, "threefry2x32": 10, "erf_inv": 10}
_SLOWER |= dict.fromkeys(("gather", "scatter", "scatter-add", "cumsum"), 4)
# Those whose work grows with the cube of a matrix's side.
_CUBIC = {"cholesky", "lu", "qr", "geqrf", "svd", "eig", "eigh", "schur", "triangular_solve"}
_SLICES = {"slice", "dynamic_slice", "gather"}  # These touch only what they return.


class Cost(NamedTuple):
    seconds: float
    largest_bytes: int  # Of any one array.


def of(jaxpr: Jaxpr, while_trips: int) -> Cost:
    """Estimate the cost. A `while` loop does not say how often it runs, so it is taken as `while_trips`."""
    seen: dict[int, float] = {}

    def seconds(inner: core.Jaxpr) -> float:
        if id(inner) not in seen:
            seen[id(inner)] = sum(map(of_equation, inner.eqns))
        return seen[id(inner)]

    def of_equation(equation: Equation) -> float:
        inside = jaxprs.inside(equation)
        if not inside or equation.primitive.name.startswith("scatter"):
            return _SECONDS_PER_OPERATION + _of_primitive(equation)
        trips = while_trips if equation.primitive.name == "while" else 1
        if equation.primitive.name == "scan":
            trips = equation.params["length"]
        return trips * sum(map(seconds, inside))

    results = (
        jaxprs.type_of(variable) for equation in jaxprs.equations(jaxpr) for variable in equation.outvars
    )
    sizes = (_elements(aval) * aval.dtype.itemsize for aval in results if hasattr(aval, "dtype"))
    return Cost(seconds(jaxprs.opened(jaxpr)), max(sizes, default=0))


def _of_primitive(equation: Equation) -> float:
    """Return the seconds that one equation takes, given that it calls no jaxpr."""
    name = equation.primitive.name
    operands = list(map(jaxprs.type_of, equation.invars))
    results = sum(_elements(jaxprs.type_of(variable)) for variable in equation.outvars)
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return float(2 * results * math.prod(operands[0].shape[axis] for axis in summed) / _FLOPS)
    if name == "conv_general_dilated":
        features = operands[1].shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return float(2 * results * _elements(operands[1]) / features / _FLOPS)
    if name in _CUBIC:
        return float(10 * _elements(operands[0]) * operands[0].shape[-1] / _FLOPS)
    touched = results if name in _SLICES else max([results, *map(_elements, operands)])
    return touched * _SLOWER.get(name, 1) / _ELEMENTS_PER_SECOND


def _elements(aval: ShapedArray) -> int:
    return int(math.prod(getattr(aval, "shape", ())))
