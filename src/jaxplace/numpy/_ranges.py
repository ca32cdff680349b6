"""Arrays whose values follow from their indices."""

from typing import Any, Literal, cast, overload

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxplace._jax.types import DType, Leaf, OutSharding, PyTree, ShapeLike
from jaxplace._place.places import Place
from jaxplace.numpy import _rewriting
from jaxplace.numpy._building import build, left_to_jax, target_of
from jaxplace.numpy._overrides import original

__all__ = ["arange", "eye", "geomspace", "identity", "linspace", "logspace", "tri"]

_ZERO = np.uint32(0)


def eye(
    N: int,
    M: int | None = None,
    k: int | ArrayLike = 0,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
) -> jax.Array:
    """`jax.numpy.eye`: ones on the `k`th diagonal, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.eye(2, k=1, device="cpu").tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    return _with_diagonal("eye", N, M, k, dtype, device)


def identity(n: int, dtype: DTypeLike | None = None, *, device: Place | None = None) -> jax.Array:
    """`jax.numpy.identity`, built on and committed to the place `device`, which JAX's does not take.

    Examples:
        >>> jaxplace.numpy.identity(2, device="cpu").tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return _with_diagonal("eye", n, None, 0, dtype, device)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: Place | None = None
) -> jax.Array:
    """`jax.numpy.tri`, built on and committed to the place `device`, which JAX's does not take.

    Examples:
        >>> jaxplace.numpy.tri(2, device="cpu").tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    return _with_diagonal("tri", N, M, k, dtype, device)


def arange(
    start: ArrayLike,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jax.numpy.arange`: values a `step` apart, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.arange(0, 6, 2, device="cpu")
        Array([0, 2, 4], dtype=int32)
    """
    if left_to_jax(device, out_sharding):
        return original["arange"](start, stop, step, dtype, device=device, out_sharding=out_sharding)
    return build("arange", _arange, target_of(device), (start, stop, step, dtype), (_ZERO,))


@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: Literal[False] = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Place | None = None,
) -> jax.Array: ...
@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    *,
    retstep: Literal[True],
    dtype: DTypeLike | None = None,
    axis: int = 0,
    device: Place | None = None,
) -> tuple[jax.Array, jax.Array]: ...
@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Place | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Place | None = None,
) -> Any:
    """`jax.numpy.linspace`: `num` evenly spaced values, built on and committed to the place `device`.

    With `retstep`, the step is replicated on the same devices. Split over several devices, a few values may
    round differently in the last bit, as may those of `logspace` and `geomspace`.

    Examples:
        >>> jaxplace.numpy.linspace(0, 1, 3, device="cpu").tolist()
        [0.0, 0.5, 1.0]
    """
    return _spaced(_linspace, (num, endpoint, retstep, dtype, axis), (start, stop), device)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Place | None = None,
) -> jax.Array:
    """`jax.numpy.logspace`: evenly spaced powers of `base`, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.logspace(0, 2, 3, device="cpu").round().tolist()
        [1.0, 10.0, 100.0]
    """
    result: jax.Array = _spaced(_logspace, (num, endpoint, dtype, axis), (start, stop, base), device)
    return result


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Place | None = None,
) -> jax.Array:
    """`jax.numpy.geomspace`: a geometric progression, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.geomspace(1, 4, 3, device="cpu").round().tolist()
        [1.0, 2.0, 4.0]
    """
    result: jax.Array = _spaced(_geomspace, (num, endpoint, dtype, axis), (start, stop), device)
    return result


def fftfreq(
    n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Place | None = None
) -> jax.Array:
    """`jax.numpy.fft.fftfreq`: sample frequencies, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.fft.fftfreq(4, device="cpu").tolist()
        [0.0, 0.25, -0.5, -0.25]
    """
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(
    n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Place | None = None
) -> jax.Array:
    """`jax.numpy.fft.rfftfreq`: those of a real signal, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.fft.rfftfreq(4, device="cpu").tolist()
        [0.0, 0.25, 0.5]
    """
    return _frequencies("rfftfreq", n, d, dtype, device)


def _with_diagonal(
    name: str, rows: Any, columns: Any, k: ShapeLike, dtype: DType, device: Place | None
) -> jax.Array:
    function = original[name]
    if left_to_jax(device):
        return cast(jax.Array, _on_abstract_mesh(function(rows, columns, k, dtype), device))
    return build(name, _diagonal, target_of(device), *_last_traced(function, rows, columns, dtype, k))


def _diagonal(function: Any, rows: Any, columns: Any, dtype: DType, k: ShapeLike) -> Any:
    return function(rows, columns, k, dtype)


def _arange(start: Leaf, stop: Leaf, step: Leaf, dtype: DType, zero: jax.Array) -> Leaf:
    return _rewriting.rounding_each_step(lambda: original["arange"](start, stop, step, dtype), zero)


def _frequencies(name: str, n: ShapeLike, d: Any, dtype: DType, device: Place | None) -> jax.Array:
    function = original[name]
    if left_to_jax(device) or isinstance(n, list | tuple) or isinstance(d, list | tuple):
        return function(n, d, dtype=dtype, device=device)
    static, traced = _last_traced(function, n, dtype, d)
    return build(name, _frequency, target_of(device), static, (*traced, _ZERO))


def _frequency(function: Any, n: ShapeLike, dtype: DType, d: Any, zero: jax.Array) -> Any:
    return _rewriting.rounding_each_step(lambda: function(n, d, dtype=dtype), zero)


def _last_traced(*args: PyTree) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits off the last argument if it is an array. A Python number is static, so keeps its precision."""
    return (args[:-1], args[-1:]) if isinstance(args[-1], jax.Array) else (args, ())


def _spaced(recipe: Any, static: tuple[Any, ...], traced: tuple[Any, ...], device: Place | None) -> Any:
    if left_to_jax(device):
        return _on_abstract_mesh(recipe(*static, *traced), device)
    target, name = target_of(device), recipe.__name__.lstrip("_")
    if target.is_fully_replicated:
        return build(name, recipe, target, static, traced)
    return build(name, _in_parts, target, (recipe, *static), traced)


def _in_parts(recipe: Any, *args: PyTree) -> PyTree:
    return _rewriting.without_concatenation(lambda: recipe(*args))


def _linspace(
    num: int, endpoint: bool, retstep: bool, dtype: DType, axis: int, start: Leaf, stop: Leaf
) -> Leaf:
    return original["linspace"](start, stop, num, endpoint, retstep, dtype, axis)


def _logspace(num: int, endpoint: bool, dtype: DType, axis: int, start: Leaf, stop: Leaf, base: Leaf) -> Leaf:
    return original["logspace"](start, stop, num, endpoint, base, dtype, axis)


def _geomspace(num: int, endpoint: bool, dtype: DType, axis: int, start: Leaf, stop: Leaf) -> Leaf:
    return original["geomspace"](start, stop, num, endpoint, dtype, axis)


def _on_abstract_mesh(result: Any, sharding: Any) -> Any:
    if sharding is None:
        return result
    if isinstance(result, tuple):
        return jax.sharding.reshard(result[0], sharding), result[1]
    return jax.sharding.reshard(result, sharding)
