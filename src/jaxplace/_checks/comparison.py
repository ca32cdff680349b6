"""Compares numbers of any two types by value. JAX would first wrap or round both into one type."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxplace._types import DType, HostArray

Array: TypeAlias = jax.Array | HostArray  # A NumPy scalar behaves as one too.
Operand: TypeAlias = Array | float
Operator: TypeAlias = Callable[[Any, Any], Array]  # One of the six comparisons in `operator`.

_finfo: Callable[[DType], np.finfo[np.float64]] = jnp.finfo  # type: ignore[assignment]
_iinfo: Callable[[DType], np.iinfo[np.int64]] = jnp.iinfo  # type: ignore[assignment]


class _Order(NamedTuple):
    """Masks of where x < y, where x == y, and where x > y. A NaN is in none of them."""

    less: Array
    equal: Array
    greater: Array

    def swapped(self) -> "_Order":
        """Return the order of y and x."""
        return _Order(self.greater, self.equal, self.less)


_FROM_ORDER: dict[Operator, Callable[[_Order], Array]] = {
    operator.lt: lambda order: order.less,
    operator.le: lambda order: order.less | order.equal,
    operator.eq: lambda order: order.equal,
    operator.ne: lambda order: ~order.equal,
    operator.ge: lambda order: order.greater | order.equal,
    operator.gt: lambda order: order.greater,
}


def compare(op: Operator, x: Operand, y: Operand) -> Array:
    """Return `op(x, y)` as it would be if both kept their exact values."""
    dtypes = [value.dtype for value in (x, y) if hasattr(value, "dtype")]
    is_one_type = not dtypes or (len(dtypes) == 2 and dtypes[0] == dtypes[1])
    if is_one_type or not (_is_real(x) and _is_real(y)):
        return op(x, y)
    if _precedence(x) < _precedence(y):
        return _FROM_ORDER[op](_order(cast(Array, y), x).swapped())
    x = cast(Array, x)
    if isinstance(y, int | float) and _holds_exactly(x.dtype, y):  # The usual case, as one operation.
        return op(x, np.asarray(y, x.dtype))
    return _FROM_ORDER[op](_order(x, y))


def _is_real(value: Operand) -> bool:
    dtype = getattr(value, "dtype", type(value))
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _precedence(value: Operand) -> int:
    """Return 2 for a JAX array, 1 for NumPy's and 0 for a number. The higher decides where to compare."""
    if isinstance(value, jax.Array):
        return 2
    return 1 if hasattr(value, "dtype") else 0


def _is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _holds_exactly(dtype: DType, number: float) -> bool:
    return dtype != np.bool_ and bool(_nearest(number, dtype).item() == number)


def _nearest(number: float, dtype: DType) -> HostArray:
    """Return the value of `dtype` that is nearest to `number`. For an integer type, a NaN gives zero."""
    if _is_float(dtype):
        largest = float(_finfo(dtype).max)
        if abs(number) != np.inf:
            number = min(max(number, -largest), largest)
        return np.asarray(number, float).astype(dtype)
    if number != number:  # `math.isnan` would overflow on a huge integer.
        return np.zeros((), dtype)
    limits = _iinfo(dtype)
    return np.asarray(int(min(max(number, limits.min), limits.max)), dtype)


def _order(x: Array, y: Operand) -> _Order:
    """Return the exact order of `x` and `y`, where the `_precedence` of `y` is no higher."""
    if x.dtype == np.bool_:
        x = x.astype(np.uint8)
    if not hasattr(y, "dtype"):
        return _order_with_number(x, y)
    y = cast(Array, y)
    if not isinstance(x, jax.Array):
        return _order_of_arrays(np, x, y)
    if isinstance(y, jax.Array) or jax.dtypes.canonicalize_dtype(y.dtype) == y.dtype:
        return _order_of_arrays(jnp, x, y)
    return _order_with_64_bits(x, y)


def _order_with_number(x: Array, y: float) -> _Order:
    """Return the exact order of an array and a Python number."""
    nearest = _nearest(y, x.dtype)
    value = nearest.item()
    if isinstance(y, float) and _is_float(x.dtype) and 0 < abs(value) < float(_finfo(x.dtype).max):
        y = value  # As in `x = 0.1`, a decimal stands for the nearest number that the array can hold.
    return _order_by_nearest(x, nearest, _Order(value < y, value == y, value > y))


def _order_with_64_bits(x: Array, y: HostArray) -> _Order:
    """Compare with a NumPy array that JAX would narrow on its way to the device.

    The nearest value of x's type can go there, and with it which side of that value y lies on.
    """
    x = _widened(x)
    limits = _finfo(x.dtype) if _is_float(x.dtype) else _iinfo(x.dtype)
    inside = np.clip(np.asarray(y, float), float(limits.min), float(limits.max))
    if _is_float(x.dtype):
        nearest = np.where(np.isinf(y), y, inside).astype(x.dtype)
    else:
        nearest = np.nan_to_num(inside).astype(x.dtype)
    if _is_float(x.dtype) and _is_float(y.dtype):  # JAX narrows it so, wherever else it is used.
        y = np.where((nearest != 0) & (abs(nearest) < limits.max), nearest, y)
    return _order_by_nearest(x, nearest, _order_of_arrays(np, nearest, np.asarray(y)))


def _order_by_nearest(x: Array, nearest: HostArray, of_nearest: _Order) -> _Order:
    """Return the order of x and y, given y's nearest value in x's type, and the order of that and y."""
    below, same, above = map(np.asarray, of_nearest)
    tie = x == nearest
    is_number = below | same | above
    return _Order(
        less=((x < nearest) & is_number) | (tie & below),
        equal=tie & same,
        greater=((x > nearest) & is_number) | (tie & above),
    )


def _widened(x: Array) -> Array:
    """Return `x` in a type of at least 32 bits."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(np.float32) if _is_float(x.dtype) else x.astype(np.int32)


def _order_of_arrays(xp: ModuleType, x: Array, y: Array) -> _Order:
    """Return the exact order of two arrays, computed with `xp`, which is NumPy or `jax.numpy`."""
    x = _widened(x)
    y = _widened(y)
    if x.dtype.kind == y.dtype.kind:
        wider = np.promote_types(x.dtype, y.dtype)
        x = x.astype(wider)
        y = y.astype(wider)
        return _Order(x < y, x == y, x > y)
    if "iuf".index(x.dtype.kind) > "iuf".index(y.dtype.kind):
        return _order_of_arrays(xp, y, x).swapped()
    if y.dtype.kind == "u":  # And x is signed.
        unsigned = np.dtype(f"u{max(x.dtype.itemsize, y.dtype.itemsize)}")
        negative = x < 0
        x = x.astype(unsigned)
        y = y.astype(unsigned)
        return _Order(negative | (x < y), ~negative & (x == y), ~negative & (x > y))
    # An integer and a float. The integer type's ends are powers of two, which every float type holds.
    limits = np.iinfo(x.dtype)
    under = y < float(limits.min)
    over = y >= float(limits.max + 1)
    inside = (y >= float(limits.min)) & ~over
    floor = xp.floor(xp.where(inside, y, 0))
    whole = floor.astype(x.dtype)
    has_fraction = y > floor
    return _Order(
        less=over | (inside & ((x < whole) | ((x == whole) & has_fraction))),
        equal=inside & (x == whole) & ~has_fraction,
        greater=under | (inside & (x > whole)),
    )
