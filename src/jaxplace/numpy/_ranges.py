"""Makes arrays whose values follow from their indices."""

from collections.abc import Callable
from typing import Literal, overload

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxplace._place.places import Place
from jaxplace.numpy import _rewriting
from jaxplace.numpy._building import OutSharding, build, left_to_jax, target_of
from jaxplace.numpy._overrides import original

__all__ = ["arange", "eye", "geomspace", "identity", "linspace", "logspace", "tri"]

_Function = Callable[..., jax.Array]

_ZERO = np.uint32(0)  # An operand, so that XLA cannot know its value. See `rounding_each_step`.


def eye(
    N: int,
    M: int | None = None,
    k: int | ArrayLike = 0,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
) -> jax.Array:
    """Return a matrix with ones on the `k`th diagonal, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.eye(2, k=1, device="cpu").tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    return _with_diagonal("eye", N, M, k, dtype, device)


def identity(n: int, dtype: DTypeLike | None = None, *, device: Place | None = None) -> jax.Array:
    """Return the identity matrix, built on and committed to the place `device`.

    `jax.numpy.identity` takes no `device`.

    Examples:
        >>> jaxplace.numpy.identity(2, device="cpu").tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return _with_diagonal("eye", n, None, 0, dtype, device)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: Place | None = None
) -> jax.Array:
    """Return ones on and below the `k`th diagonal, built on and committed to the place `device`.

    `jax.numpy.tri` takes no `device`.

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
    """Return values a `step` apart, built on and committed to the place `device`.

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
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Return `num` evenly spaced values, built on and committed to the place `device`.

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
    """Return evenly spaced powers of `base`, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.logspace(0, 2, 3, device="cpu").round().tolist()
        [1.0, 10.0, 100.0]
    """
    return _spaced(_logspace, (num, endpoint, dtype, axis), (start, stop, base), device)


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
    """Return a geometric progression, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.geomspace(1, 4, 3, device="cpu").round().tolist()
        [1.0, 2.0, 4.0]
    """
    return _spaced(_geomspace, (num, endpoint, dtype, axis), (start, stop), device)


def fftfreq(
    n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Place | None = None
) -> jax.Array:
    """Return the sample frequencies of an FFT, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.fft.fftfreq(4, device="cpu").tolist()
        [0.0, 0.25, -0.5, -0.25]
    """
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(
    n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Place | None = None
) -> jax.Array:
    """Return the sample frequencies of a real FFT, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.fft.rfftfreq(4, device="cpu").tolist()
        [0.0, 0.25, 0.5]
    """
    return _frequencies("rfftfreq", n, d, dtype, device)


def _with_diagonal(
    name: str, rows: int, columns: int | None, k: ArrayLike, dtype: DTypeLike | None, device: Place | None
) -> jax.Array:
    """Do `eye` or `tri`."""
    function = original[name]
    if left_to_jax(device):
        return _on_abstract_mesh(function(rows, columns, k, dtype), device)
    return build(name, _diagonal, target_of(device), *_last_traced(function, rows, columns, dtype, k))


def _diagonal(
    function: _Function, rows: int, columns: int | None, dtype: DTypeLike | None, k: ArrayLike
) -> jax.Array:
    return function(rows, columns, k, dtype)


def _arange(
    start: ArrayLike, stop: ArrayLike | None, step: ArrayLike | None, dtype: DTypeLike | None, zero: jax.Array
) -> jax.Array:
    return _rewriting.rounding_each_step(lambda: original["arange"](start, stop, step, dtype), zero)


def _frequencies(name: str, n: int, d: ArrayLike, dtype: DTypeLike | None, device: Place | None) -> jax.Array:
    """Do `fftfreq` or `rfftfreq`."""
    function = original[name]
    if left_to_jax(device) or isinstance(n, list | tuple) or isinstance(d, list | tuple):
        return function(n, d, dtype=dtype, device=device)
    static, traced = _last_traced(function, n, dtype, d)
    return build(name, _frequency, target_of(device), static, (*traced, _ZERO))


def _frequency(
    function: _Function, n: int, dtype: DTypeLike | None, d: ArrayLike, zero: jax.Array
) -> jax.Array:
    return _rewriting.rounding_each_step(lambda: function(n, d, dtype=dtype), zero)


def _last_traced(*args: object) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Return the static arguments, and the last as an operand if it is a JAX array.

    A Python number stays static, and so keeps its precision.
    """
    return (args[:-1], args[-1:]) if isinstance(args[-1], jax.Array) else (args, ())


def _spaced(
    recipe: _Function, static: tuple[object, ...], traced: tuple[ArrayLike, ...], device: Place | None
) -> jax.Array:
    """Do `linspace`, `logspace` or `geomspace`."""
    if left_to_jax(device):
        return _on_abstract_mesh(recipe(*static, *traced), device)
    target = target_of(device)
    name = recipe.__name__.lstrip("_")
    if target.is_fully_replicated:
        return build(name, recipe, target, static, traced)
    return build(name, _in_parts, target, (recipe, *static), traced)


def _in_parts(recipe: _Function, *args: object) -> jax.Array:
    return _rewriting.without_concatenation(lambda: recipe(*args))


# These three take their static arguments first, as `build` passes them.
def _linspace(
    num: int,
    endpoint: bool,
    retstep: bool,
    dtype: DTypeLike | None,
    axis: int,
    start: ArrayLike,
    stop: ArrayLike,
) -> jax.Array:
    return original["linspace"](start, stop, num, endpoint, retstep, dtype, axis)


def _logspace(
    num: int,
    endpoint: bool,
    dtype: DTypeLike | None,
    axis: int,
    start: ArrayLike,
    stop: ArrayLike,
    base: ArrayLike,
) -> jax.Array:
    return original["logspace"](start, stop, num, endpoint, base, dtype, axis)


def _geomspace(
    num: int, endpoint: bool, dtype: DTypeLike | None, axis: int, start: ArrayLike, stop: ArrayLike
) -> jax.Array:
    return original["geomspace"](start, stop, num, endpoint, dtype, axis)


def _on_abstract_mesh(result: jax.Array, sharding: Place | None) -> jax.Array:
    """Reshard a result whose `device=` is on an abstract mesh. Of a pair, only the first is resharded."""
    if sharding is None:
        return result
    if isinstance(result, tuple):
        return jax.sharding.reshard(result[0], sharding), result[1]
    resharded: jax.Array = jax.sharding.reshard(result, sharding)
    return resharded
