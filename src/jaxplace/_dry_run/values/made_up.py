"""Makes up a value for a hollow array that would cost too much to compute.

Every made-up float is one half and every integer is one, so they are finite, positive and not out of range.
A boolean, or a count of booleans, is what the program's own comparisons give for such values. So
`isfinite(x).all()` is true, and `isnan(x).sum()` is zero. No flag is set in an error code, so
`code & OVERFLOW` is zero.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core

from jaxplace._dry_run import hollow
from jaxplace._dry_run.recipes import Recipe
from jaxplace._jax import jaxprs
from jaxplace._jax.jaxprs import Atom, Jaxpr
from jaxplace._types import DType, HostArray

_FILLED_BYTES = 16 * 2**20  # A larger array reads as zeros, which take no memory and no disk.
_DEEPEST = 24  # How many operations to follow backwards.

Number = bool | int | float
_Lazy = Callable[[], Number]

_RULES: dict[str, Callable[..., Number]] = {
    "is_finite": math.isfinite,
    "not": operator.not_,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "select_n": lambda which, *cases: cases[int(which)],
    "abs": abs,
    "neg": operator.neg,
    "max": max,
    "min": min,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# Given an array whose elements are all alike, these return that element.
_KEEPING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "gather", "copy"}
_KEEPING |= {"concatenate", "convert_element_type", "stop_gradient", "sharding_constraint", "device_put"}
_KEEPING |= {"reduce_and", "reduce_or", "reduce_max", "reduce_min", "reduce_sum", "stage"}


def believable(recipe: Recipe) -> HostArray:
    """Return a read-only array of the recipe's shape and type, whose elements are all alike."""
    size = math.prod(recipe.shape)
    if size * recipe.dtype.itemsize > _FILLED_BYTES:
        return hollow.zeros(recipe.shape, recipe.dtype)
    element = _default(recipe.dtype) if _is_float(recipe.dtype) else _of_recipe(recipe, _DEEPEST)
    if size <= 1:
        return np.full(recipe.shape, element, recipe.dtype)
    return _filled(recipe.dtype, element)[:size].reshape(recipe.shape)


@functools.lru_cache(maxsize=8)
def _filled(dtype: DType, element: Number) -> HostArray:
    """Return a block that all such values share, as a checkpoint may read thousands of them at once."""
    block = np.full(_FILLED_BYTES // dtype.itemsize, element, dtype)
    block.flags.writeable = False
    return block


def _is_float(dtype: DType) -> bool:
    return bool(jax.numpy.issubdtype(dtype, np.inexact))


def _default(dtype: DType) -> Number:
    """Return the element that is made up for a dtype when nothing better is known."""
    if _is_float(dtype):
        return 0.5
    return False if dtype == np.bool_ else 1


def _of_recipe(recipe: Recipe, depth: int) -> Number:
    """Return a believable element of a recipe's value, following at most `depth` operations backwards."""
    if recipe.value is not None and recipe.value.size:
        return _first(recipe.value)
    call = recipe.computation
    if call is None or depth <= 0 or _is_float(recipe.dtype) or (jaxpr := call.jaxpr()) is None:
        return _default(recipe.dtype)
    inputs: list[_Lazy] = []
    for source, aval in zip(call.inputs, jaxpr.in_avals, strict=True):
        if source is None:
            inputs.append(functools.partial(_default, aval.dtype))
        else:
            inputs.append(functools.partial(_of_recipe, source, depth - 1))
    return _of_output(jaxpr, recipe.position, inputs, depth)


def _first(value: object) -> Number:
    """Return the first element of an array, or its real part, as a Python number."""
    first: Number = np.real(np.asarray(value).flat[0]).item()
    return first


def _of_output(closed: Jaxpr, position: int, inputs: Sequence[_Lazy], depth: int) -> Number:
    """Work backwards from one output of a jaxpr, as far as the operations are ones that `_RULES` knows."""
    jaxpr = jaxprs.opened(closed)
    given = dict(zip(jaxpr.invars, inputs, strict=True))
    producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    @functools.cache
    def of_variable(variable: core.Var, depth: int) -> Number:
        if variable in given:
            return given[variable]()
        aval = jaxprs.type_of(variable)
        equation = producers.get(variable)
        if equation is None or depth <= 0:
            return _default(aval.dtype)
        name = equation.primitive.name
        operands = [functools.partial(of_atom, atom, depth - 1) for atom in equation.invars]
        if name == "jit":
            return _of_output(equation.params["jaxpr"], equation.outvars.index(variable), operands, depth - 1)
        if name == "and" and aval.dtype != np.bool_:  # A test for a flag in an error code.
            return 0
        if name in _RULES:
            return _RULES[name](*(operand() for operand in operands))
        if name in _KEEPING:
            return operands[0]()
        return _default(aval.dtype)

    def of_atom(atom: Atom, depth: int) -> Number:
        if not isinstance(atom, core.Literal):
            return of_variable(atom, depth)
        aval = jaxprs.type_of(atom)
        return _first(atom.val) if aval.shape == () else _default(aval.dtype)

    return of_atom(jaxpr.outvars[position], depth)
