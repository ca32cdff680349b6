"""Makes arrays that are filled with one value."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jaxplace._arrays import routes, shardings
from jaxplace._jax import internals
from jaxplace._place import places, spelling
from jaxplace._place.places import Place
from jaxplace._types import DType, Shaped
from jaxplace.numpy._building import OutSharding, ShapeLike, build, left_to_jax, target_of
from jaxplace.numpy._overrides import original

__all__ = ["empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return an array of zeros, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.zeros(2, device="cpu")
        Array([0., 0.], dtype=float32)
    """
    return _constant("zeros", shape, dtype, device, out_sharding)


def ones(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return an array of ones, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.ones(2, device="cpu")
        Array([1., 1.], dtype=float32)
    """
    return _constant("ones", shape, dtype, device, out_sharding)


def empty(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return an array of unspecified values, built on and committed to the place `device`.

    Examples:
        >>> jaxplace.numpy.empty((2, 3), device="cpu").shape
        (2, 3)
    """
    return _constant("empty", shape, dtype, device, out_sharding)


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return an array of `fill_value`, built on and committed to the place `device`.

    `fill_value` may be an array that broadcasts to `shape`, on any device. A new value compiles nothing.

    Examples:
        >>> jaxplace.numpy.full(2, 7, "uint8", device="cpu")
        Array([7, 7], dtype=uint8)
    """
    if left_to_jax(device, out_sharding):
        return original["full"](shape, fill_value, dtype, device=device, **_given(out_sharding))
    target = target_of(device)
    fill = _converted(fill_value, dtype, target)
    return build("full", _full, target, (shape, dtype), (fill,))


def zeros_like(
    a: object,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return zeros like `a`, built at the place `device`, or else where `a` is.

    See `full_like` for what "where `a` is" means.

    Examples:
        >>> jaxplace.numpy.zeros_like(jnp.arange(2), device="cpu")
        Array([0, 0], dtype=int32)
    """
    return _like("zeros_like", a, (), dtype, shape, device, out_sharding)


def ones_like(
    a: object,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return ones like `a`, built at the place `device`, or else where `a` is.

    See `full_like` for what "where `a` is" means.

    Examples:
        >>> jaxplace.numpy.ones_like(jnp.arange(2), device="cpu")
        Array([1, 1], dtype=int32)
    """
    return _like("ones_like", a, (), dtype, shape, device, out_sharding)


def empty_like(
    prototype: object,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: Place | None = None,
) -> jax.Array:
    """Return unspecified values, built at the place `device`, or else where `prototype` is.

    See `full_like` for what "where it is" means.

    Examples:
        >>> jaxplace.numpy.empty_like(jnp.arange(2), device="cpu").shape
        (2,)
    """
    return _like("empty_like", prototype, (), dtype, shape, device, None)


def full_like(
    a: object,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return an array of `fill_value`, built at the place `device`, or else where `a` is.

    Without `device`, the result has the sharding and kind of memory of `a`, and is committed if `a` is. If a
    new `shape` does not fit that sharding, it is replicated over the same devices. `device="pinned_host"`
    takes the sharding of `a` and changes the kind of memory.

    Examples:
        >>> jaxplace.numpy.full_like(jnp.arange(2), 7, device="cpu")
        Array([7, 7], dtype=int32)
    """
    return _like("full_like", a, (fill_value,), dtype, shape, device, out_sharding)


def _constant(
    name: str, shape: ShapeLike, dtype: DTypeLike | None, device: Place | None, out_sharding: OutSharding
) -> jax.Array:
    """Do `zeros`, `ones` or `empty`."""
    function = original[name]
    if left_to_jax(device, out_sharding):
        return function(shape, dtype, device=device, out_sharding=out_sharding)
    return build(name, function, target_of(device), (shape, dtype))


def _full(shape: ShapeLike, dtype: DTypeLike | None, fill_value: ArrayLike) -> jax.Array:
    return original["full"](shape, fill_value, dtype)


def _like(
    name: str,
    a: object,
    fill: tuple[ArrayLike, ...],
    dtype: DTypeLike | None,
    shape: ShapeLike | None,
    device: Place | None,
    out_sharding: OutSharding,
) -> jax.Array:
    """Do the `*_like` function of this name. `fill` holds its fill value, if it takes one."""
    function = original[name]
    if not hasattr(a, "shape") and hasattr(a, "__jax_array__"):
        a = a.__jax_array__()
    home = None if isinstance(a, jax.core.Tracer) else shardings.sharding_of(a)  # Where `a` is.
    stays = device is None and out_sharding is None and home is not None and not internals.staging()
    if (left_to_jax(device, out_sharding) and not stays) or not (hasattr(a, "shape") or np.isscalar(a)):
        return function(a, *fill, dtype, shape, device=device, **_given(out_sharding))

    if shape is None:
        shape = np.shape(cast(ArrayLike, a))
    if home is not None and (device is None or spelling.memory_kind(device)):
        target = _fitted(home, shape)
        if device is not None:
            target = shardings.sharding_at(device, target)
    else:
        target = target_of(device)
    kind = cast(Shaped, a) if hasattr(a, "dtype") else jax.typeof(a)
    weak_type = not isinstance(a, jax.ShapeDtypeStruct) and bool(getattr(kind, "weak_type", False))
    own_dtype = jax.dtypes.canonicalize_dtype(kind.dtype, allow_extended_dtype=True)
    final_dtype = cast(DType, own_dtype) if dtype is None else dtype
    fill = tuple(_converted(value, final_dtype, target) for value in fill)
    result = build(name, _from_prototype, target, (function, shape, dtype, own_dtype, weak_type), fill)
    if stays and not getattr(a, "committed", True) and not isinstance(result, jax.core.Tracer):
        return routes.relabel(result, weak_type=jax.typeof(result).weak_type, committed=False)
    return result


def _from_prototype(
    function: Callable[..., jax.Array],
    shape: ShapeLike,
    dtype: DTypeLike | None,
    own_dtype: DType,
    weak_type: bool,
    *fill: ArrayLike,
) -> jax.Array:
    """Call JAX's `*_like` function on a scalar with the prototype's type."""
    return function(internals.zeros((), own_dtype, weak_type), *fill, dtype, shape)


def _fitted(home: Sharding, shape: ShapeLike) -> Sharding:
    """Return `home` if an array of `shape` can have it, and otherwise its replicated form."""
    if shardings.misfit(home, tuple(np.array(shape, ndmin=1).tolist())):
        return home.update(spec=jax.sharding.PartitionSpec())  # type: ignore[attr-defined, no-any-return]
    return home


def _converted(fill_value: ArrayLike, dtype: DTypeLike | None, target: Sharding) -> ArrayLike:
    """Return a host value in its final dtype. As an argument of `jit` it would be narrowed first."""
    if dtype is None or jnp.issubdtype(dtype, jax.dtypes.extended):
        return fill_value
    if isinstance(fill_value, np.ndarray) and fill_value.ndim:
        return fill_value.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    if not isinstance(fill_value, int | float | complex | np.generic | np.ndarray):
        return fill_value
    with internals.without_mesh(), jax.default_device(places.device(target)):
        return original["full"]((), fill_value, dtype)


def _given(out_sharding: OutSharding) -> dict[str, OutSharding]:
    """Return `out_sharding` as a keyword only if it is set, since some of JAX's functions do not take it."""
    return {} if out_sharding is None else {"out_sharding": out_sharding}
