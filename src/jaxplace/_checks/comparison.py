"""Compares numbers of any two types by value. JAX would first wrap or round both into one type."""

import operator
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxplace._jax.types import DType, Leaf

Operator = Callable[[Leaf, Leaf], Leaf]
_finfo: Callable[[DType], np.finfo[np.float64]] = jnp.finfo  # type: ignore[assignment]
_iinfo: Callable[[DType], np.iinfo[np.int64]] = jnp.iinfo  # type: ignore[assignment]
Order = tuple[Leaf, Leaf, Leaf]  # Where x < y, where x == y, and where x > y. A NaN is in none.

_FROM_ORDER: dict[Operator, Callable[[Leaf, Leaf, Leaf], Leaf]] = {
    operator.lt: lambda less, equal, greater: less,
    operator.le: lambda less, equal, greater: less | equal,
    operator.eq: lambda less, equal, greater: equal,
    operator.ne: lambda less, equal, greater: ~equal,
    operator.ge: lambda less, equal, greater: greater | equal,
    operator.gt: lambda less, equal, greater: greater,
}


def compare(op: Operator, x: Leaf, y: Leaf) -> Leaf:
    arrays = [value for value in (x, y) if hasattr(value, "dtype")]
    is_one_type = not arrays or (len(arrays) == 2 and x.dtype == y.dtype)
    if is_one_type or not (_is_real(x) and _is_real(y)):
        return op(x, y)
    if _strength(x) < _strength(y):
        return _FROM_ORDER[op](*reversed(_order(y, x)))
    if isinstance(y, int | float) and _is_exactly(y, x.dtype):  # The usual case, as one operation.
        return op(x, np.asarray(y, x.dtype))
    return _FROM_ORDER[op](*_order(x, y))


def _is_real(value: Leaf) -> bool:
    dtype = getattr(value, "dtype", type(value))
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _strength(value: Leaf) -> int:
    """The weaker operand is brought to where the stronger is."""
    return 2 if isinstance(value, jax.Array) else int(hasattr(value, "dtype"))


def _is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_exactly(number: float, dtype: DType) -> bool:
    return dtype != np.bool_ and bool(_nearest(number, dtype).item() == number)


def _nearest(number: float, dtype: DType) -> Leaf:
    if _is_float(dtype):
        largest = float(_finfo(dtype).max)
        return np.asarray(
            number if abs(number) == np.inf else min(max(number, -largest), largest), float
        ).astype(dtype)
    limits = _iinfo(dtype)
    return np.asarray(int(min(max(number, limits.min), limits.max)) if number == number else 0, dtype)


def _order(x: Leaf, y: Leaf) -> Order:
    """`y` is no stronger than `x`."""
    x = x.astype(np.uint8) if x.dtype == np.bool_ else x
    if not hasattr(y, "dtype"):
        nearest = _nearest(y, x.dtype)
        value = nearest.item()
        if isinstance(y, float) and _is_float(x.dtype) and 0 < abs(value) < float(_finfo(x.dtype).max):
            y = value  # As in `x = 0.1`, a decimal stands for the nearest number that the array can hold.
        return _refined(x, nearest, (value < y, value == y, value > y))
    narrow = jax.dtypes.canonicalize_dtype(y.dtype)
    if not isinstance(x, jax.Array) or isinstance(y, jax.Array) or narrow == y.dtype:
        return _order_of_arrays(jnp if isinstance(x, jax.Array) else np, x, y)
    # 64 bits cannot go to the device. The nearest value of x's type can, with which side of it y lies on.
    x = _widened(x)
    limits = _finfo(x.dtype) if _is_float(x.dtype) else _iinfo(x.dtype)
    inside = np.clip(np.asarray(y, float), float(limits.min), float(limits.max))
    nearest = (np.where(np.isinf(y), y, inside) if _is_float(x.dtype) else np.nan_to_num(inside)).astype(
        x.dtype
    )
    if _is_float(x.dtype) and _is_float(y.dtype):  # JAX narrows it so, wherever else it is used.
        y = np.where((nearest != 0) & (abs(nearest) < limits.max), nearest, y)
    return _refined(x, nearest, _order_of_arrays(np, nearest, np.asarray(y)))


def _refined(x: Leaf, nearest: Leaf, of_nearest: Order) -> Order:
    """The order of x and y, from that of y's nearest value in x's type and y."""
    below, same, above = map(np.asarray, of_nearest)
    tie, is_number = x == nearest, below | same | above
    return (
        ((x < nearest) & is_number) | (tie & below),
        tie & same,
        ((x > nearest) & is_number) | (tie & above),
    )


def _widened(x: Leaf) -> Leaf:
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(np.float32 if _is_float(x.dtype) else np.int32)


def _order_of_arrays(xp: ModuleType, x: Leaf, y: Leaf) -> Order:
    x, y = _widened(x), _widened(y)
    if x.dtype.kind == y.dtype.kind:
        wider = np.promote_types(x.dtype, y.dtype)
        x, y = x.astype(wider), y.astype(wider)
        return x < y, x == y, x > y
    if "iuf".index(x.dtype.kind) > "iuf".index(y.dtype.kind):
        return _order_of_arrays(xp, y, x)[::-1]
    if y.dtype.kind == "u":
        unsigned = np.dtype(f"u{max(x.dtype.itemsize, y.dtype.itemsize)}")
        negative, x, y = x < 0, x.astype(unsigned), y.astype(unsigned)
        return negative | (x < y), ~negative & (x == y), ~negative & (x > y)
    # An integer and a float. The integer type's ends are powers of two, which every float type holds.
    limits = np.iinfo(x.dtype)
    under, over = y < float(limits.min), y >= float(limits.max + 1)
    inside = (y >= float(limits.min)) & ~over
    floor = xp.floor(xp.where(inside, y, 0))
    whole, has_fraction = floor.astype(x.dtype), y > floor
    less = over | (inside & ((x < whole) | ((x == whole) & has_fraction)))
    return less, inside & (x == whole) & ~has_fraction, under | (inside & (x > whole))
