"""Brings existing data to a dtype and a place, by the Array API's rules for `copy`."""

import functools
from typing import TYPE_CHECKING, Protocol, cast

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jaxplace._arrays import offloading, planning, routes, shardings
from jaxplace._arrays.leaves import Leaves, device_dtype, is_array, is_numpy
from jaxplace._arrays.narrowing import require_fit
from jaxplace._arrays.put_get import checked_copy, put_leaves
from jaxplace._devices import shards
from jaxplace._errors import CopyRequiredError
from jaxplace._jax import backends, internals
from jaxplace._place import spelling
from jaxplace._place.places import Place
from jaxplace._types import DType, HostArray, Shaped, TreeDef
from jaxplace.numpy._building import OutSharding, build, left_to_jax, target_of
from jaxplace.numpy._overrides import original

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

__all__ = ["array", "asarray", "astype", "from_dlpack"]

_NAME = "the array"
_DLPACK_CPU = 1


class _DLPack(Protocol):
    def __dlpack__(self, /, *, stream: None = None) -> "CapsuleType": ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def asarray(
    a: object,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Return `a` as a JAX array of `dtype`, committed to the place `device`.

    Any array can go to any place with any dtype. The cast happens before the move if that sends fewer bytes,
    and otherwise after it; for the host, nothing is ever allocated on an accelerator. `device="pinned_host"`
    and `device="device"` keep the sharding and change the kind of memory.

    `copy=None` copies only what it must, and `copy=True` shares no buffer with `a`. `copy=False` shares them
    all or raises `CopyRequiredError`, a `ValueError`; a change of dtype is a copy. See `jaxplace.plan`.

    Examples:
        >>> jaxplace.numpy.asarray(jnp.ones(2), "bfloat16", device="cpu")
        Array([1, 1], dtype=bfloat16)
    """
    return array(a, dtype, copy=copy, order=order, device=device, out_sharding=out_sharding)


def array(
    object: object,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: Place | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Do what `asarray` does, but copy by default, and pad the shape to `ndmin` axes.

    As in NumPy 2, `copy=False` raises where a copy is needed. For "only if needed", pass `copy=None`.

    Examples:
        >>> jaxplace.numpy.array([1, 2], ndmin=2, device="cpu")
        Array([[1, 2]], dtype=int32)
    """
    copy = checked_copy(copy)
    source = _unwrapped(object)
    options = {"order": order, "ndmin": ndmin}
    if order not in (None, "K") or _jax_will_do(source, copy, device, out_sharding):
        return _by_jax("array", source, dtype, copy, device, out_sharding=out_sharding, **options)
    if _is_traced(source):
        return _traced(original["array"](source, dtype, copy=bool(copy), **options), device)

    if not isinstance(source, jax.Array) and not is_numpy(source):
        source = _unpacked(source, dtype, copy)
    if isinstance(source, list | tuple):  # Of JAX arrays.
        parts, structure = jax.tree.flatten(source)
        return build("array", _stacked, _target(None, device), (structure, dtype, ndmin), parts)
    target = _target(source, device)
    weak_type = dtype is None and (type(object) in (int, float, complex) or _is_weak(source))
    if is_numpy(source):
        host = np.asanyarray(source)
        result = _from_numpy(host.reshape((1,) * (ndmin - host.ndim) + host.shape), dtype, target, copy)
    else:
        source = cast(jax.Array, source)
        wanted = source.dtype if dtype is None else internals.requested_dtype(dtype)
        result = _from_jax(source, wanted, ndmin, target, copy)
    return _finished(result, source, device, weak_type)


def astype(
    x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool | None = None, device: Place | None = None
) -> jax.Array:
    """Return `x` cast to `dtype`, and committed to the place `device`.

    The cast happens on the side that `asarray` would choose. A new dtype always makes a new array. With the
    same dtype, `copy=None` copies only what must move, `copy=True` shares no buffer with `x`, and
    `copy=False` shares them all or raises `CopyRequiredError`.

    Examples:
        >>> jaxplace.numpy.astype(jnp.ones(2), "int8", device="cpu")
        Array([1, 1], dtype=int8)
    """
    copy = checked_copy(copy)
    source = _unwrapped(x)
    is_scalar = isinstance(source, int | float | complex | np.generic)
    if is_scalar and device is not None and not internals.staging():
        source = np.asarray(source)
    if not is_array(source) or _jax_will_do(source, copy, device, None):
        result = _by_jax("astype", source, dtype, copy, device)
        return result if left_to_jax(device) else _traced(result, device)
    if _is_traced(source):
        return _traced(original["astype"](source, dtype, copy=bool(copy)), device)

    if dtype is None:
        dtype = float
    target = _target(source, device)
    wanted = internals.requested_dtype(dtype)
    if wanted != device_dtype(source):
        copy = None
    moved = cast(jax.Array, source)
    if is_numpy(source):
        # XLA does the cast, as in jax.numpy: NumPy treats values out of range differently.
        _require_divisible(source, target)
        first_stop = target if wanted == device_dtype(source) else _nearest_computing(target)
        if wanted.itemsize < device_dtype(source).itemsize and shardings.on_accelerator(first_stop):
            first_stop = shardings.first_cpu() or first_stop
        moved = _put(source, first_stop, copy)
        copy = None
    return _finished(_from_jax(moved, wanted, 0, target, copy), source, device, weak_type=False)


def from_dlpack(x: object, /, *, device: Place | None = None, copy: bool | None = None) -> jax.Array:
    """Import another library's array, and commit it to the place `device`, or else to its own device.

    `copy` is as for `asarray`. Narrowing a 64-bit dtype is a copy. Do not write to `x` while it is shared.

    Examples:
        >>> jaxplace.numpy.from_dlpack(np.ones(2, "float32"), device="accelerator")
        Array([1., 1.], dtype=float32)
    """
    copy = checked_copy(copy)
    if hasattr(device, "layout") or not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        return original["from_dlpack"](x, device=device, copy=copy)  # A Format, or JAX's own error.
    source = x if isinstance(x, jax.Array | np.ndarray) else _imported(cast(_DLPack, x), copy)
    if device is None:
        device = "cpu" if isinstance(source, np.ndarray) else source.sharding
    narrow = None
    if source is not x and not is_numpy(source):  # JAX imported it with 64-bit types on.
        narrow = jax.dtypes.canonicalize_dtype(source.dtype)
    return asarray(source, narrow, copy=copy, device=device)


def _imported(x: _DLPack, copy: bool | None) -> jax.Array | HostArray:
    """Return another library's array as NumPy's or JAX's, on the same memory and with the same dtype."""
    if x.__dlpack_device__()[0] == _DLPACK_CPU:
        try:
            return np.from_dlpack(x)
        except (BufferError, RuntimeError):
            pass  # NumPy has no bfloat16.
    may_copy = False if copy is False else None
    try:
        with internals.eagerly(), jax.enable_x64(True):  # Or JAX narrows it, which copies without saying so.
            return original["from_dlpack"](x, copy=may_copy)
    except ValueError as error:
        if copy is False:
            raise CopyRequiredError(str(error)) from None
        raise


def _unwrapped(value: object) -> object:
    """Return the array that an object gives through `__jax_array__`, or else the object."""
    convert = getattr(value, "__jax_array__", None)
    return convert() if convert else value


def _by_jax(
    name: str,
    source: object,
    dtype: DTypeLike | None,
    copy: bool | None,
    device: Place | None,
    **options: object,
) -> jax.Array:
    """Call JAX's own function, which is given `device` only if that is on an abstract mesh."""
    if copy and isinstance(source, np.ndarray) and not internals.staging():
        source = source.copy()  # JAX may adopt NumPy's memory, or read it after returning.
    abstract = device if shardings.is_abstract(device) else None
    return original[name](source, dtype, copy=bool(copy), device=abstract, **options)


def _jax_will_do(source: object, copy: bool | None, device: Place | None, out_sharding: OutSharding) -> bool:
    """Return whether there is no place to honour, and no `copy` or memory kind that JAX would miss."""
    if not left_to_jax(device, out_sharding):
        return False
    if device is not None or out_sharding is not None or _is_traced(source):
        return True
    if isinstance(source, jax.Array) and shardings.is_offloaded(source.sharding):
        return False
    return copy is not False


def _is_traced(source: object) -> bool:
    """Return whether `source` is or holds a tracer, or this call is under `jit`."""
    leaves = jax.tree.leaves(source) if isinstance(source, list | tuple) else [source]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or internals.staging()


def _traced(value: jax.Array, device: Place | None) -> jax.Array:
    """Place a value under a transformation, where there are no buffers yet for `copy` to apply to."""
    if kind := spelling.memory_kind(device):
        space = jax.memory.Space.Host if kind == "pinned_host" else jax.memory.Space.Device
        return jax.device_put(value, space)  # type: ignore[no-any-return]
    return build("asarray", _unchanged, target_of(device), (), (value,))


def _unchanged(value: jax.Array) -> jax.Array:
    return value


def _unpacked(source: object, dtype: DTypeLike | None, copy: bool | None) -> object:
    """Return a JAX or NumPy array for an object that is neither. A list of JAX arrays stays as it is."""
    if hasattr(source, "__cuda_array_interface__"):
        return original["asarray"](source)
    if not isinstance(source, list | tuple | int | float | complex):
        try:
            return np.asarray(memoryview(source))  # type: ignore[arg-type]
        except TypeError:
            pass
    if copy is False:
        raise _refusal(f"a {type(source).__name__} has no memory that an array could share")
    leaves = jax.tree.leaves(source, is_leaf=lambda leaf: leaf is None)
    if any(leaf is None for leaf in leaves):
        raise ValueError("None is not a valid value for an array. Use a number, such as float('nan').")
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return source
    if dtype is None:
        for leaf in filter(is_numpy, leaves):
            require_fit(leaf, _NAME)
        dtype = jax.eval_shape(lambda: original["array"](source)).dtype
    return np.asarray(source, internals.requested_dtype(dtype))


def _stacked(structure: TreeDef, dtype: DTypeLike | None, ndmin: int, *parts: object) -> jax.Array:
    return original["array"](jax.tree.unflatten(structure, parts), dtype, ndmin=ndmin)


def _from_numpy(value: HostArray, dtype: DTypeLike | None, target: Sharding, copy: bool | None) -> jax.Array:
    """Upload a NumPy array with this dtype. A cast that widens it for an accelerator is done there."""
    if dtype is None and not is_array(value):
        raise TypeError(f"JAX has no arrays of {value.dtype}. Convert the data to numbers first.")
    wanted = device_dtype(value) if dtype is None else internals.requested_dtype(dtype)
    if dtype is None or wanted == value.dtype:
        return _put(value, target, copy)
    if copy is False:
        raise _refusal(f"{value.dtype} would become {wanted}")
    _require_divisible(value, target)
    if value.dtype.kind in "iu" and np.dtype(dtype).kind in "iu" and np.dtype(dtype) != wanted:
        require_fit(value.astype(dtype, copy=False), _NAME)  # The narrowing is JAX's, and not the caller's.
    widens = is_array(value) and device_dtype(value) == value.dtype and wanted.itemsize > value.itemsize
    if widens and np.can_cast(value.dtype, wanted) and shardings.on_accelerator(target):
        return _cast(_put(value, target, copy), wanted, 0)
    if not np.ma.isMaskedArray(value):  # A copy would lose the mask, for which `put` has an error.
        value = routes.snapshot(value, wanted)
    return _put(value, target, None)


def _from_jax(value: jax.Array, dtype: DType, ndmin: int, target: Sharding, copy: bool | None) -> jax.Array:
    """Bring a JAX array to `target`, with this dtype and at least `ndmin` axes."""
    if dtype == value.dtype and ndmin <= value.ndim:
        return _put(value, target, copy)
    if copy is False:
        reason = f"{value.dtype} would become {dtype}" if dtype != value.dtype else "ndmin adds axes"
        raise _refusal(reason)
    Leaves(value, _NAME).require_data(0, "convert")
    _require_divisible(jax.ShapeDtypeStruct((1,) * (ndmin - value.ndim) + value.shape, dtype), target)
    cast_at = _place_to_cast(value, dtype, target)
    if ndmin > value.ndim and cast_at != value.sharding:
        cast_at = shardings.replicated(cast_at)
    return _put(_cast(_put(value, cast_at, None), dtype, ndmin), target, None)


def _place_to_cast(value: jax.Array, dtype: DType, target: Sharding) -> Sharding:
    """Return the side on which a cast sends fewer bytes, but never an accelerator for the host's sake."""
    source = value.sharding
    narrows = dtype.itemsize < value.dtype.itemsize
    if not backends.is_accelerator(shardings.first_device(source)) and narrows:
        return shardings.in_device_memory(source)
    if not shardings.on_accelerator(target):
        return _nearest_computing(target)
    return source if narrows and shardings.on_accelerator(source) else target


def _nearest_computing(target: Sharding) -> Sharding:
    """Return `target` if it can compute. For an accelerator's host memory, prefer the CPU."""
    cpu = offloading.cpu_for(target)
    return cpu if cpu and target.is_fully_addressable else shardings.in_device_memory(target)


def _cast(value: jax.Array, dtype: DType, ndmin: int) -> jax.Array:
    with internals.eagerly():
        result: jax.Array = _cast_program(value, dtype, ndmin)
    return result


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cast_program(value: jax.Array, dtype: DType, ndmin: int) -> jax.Array:
    if value.dtype != dtype:
        value = original["astype"](value, dtype)
    return jax.lax.expand_dims(value, range(ndmin - value.ndim))


def _target(source: object, device: Place | None) -> Sharding:
    """Return the sharding that `device` names, or else that of `source`, or else the default device's."""
    current = shardings.sharding_of(source)
    if device is None:
        return current or shards.single(shardings.default_device())
    return shardings.sharding_at(device, current)


def _finished(result: jax.Array, source: object, device: Place | None, weak_type: bool) -> jax.Array:
    """Return `result` with the weak type that JAX gives it, committed only if `device` or `source` is."""
    committed = device is not None or getattr(source, "committed", False)
    if (
        not committed
        and isinstance(source, jax.Array)
        and jax.typeof(source) == jax.typeof(result)
        and _is_weak(source) == weak_type
    ):
        return source
    if committed and _is_weak(result) == weak_type:
        return result
    return routes.relabel(result, weak_type=weak_type, committed=committed)


def _put(value: object, target: Sharding, copy: bool | None) -> jax.Array:
    result: jax.Array = put_leaves(Leaves(value, _NAME), target, copy=copy)
    return result


def _require_divisible(value: Shaped, target: Sharding) -> None:
    planning.require_divisible(Leaves(value, _NAME), 0, target)


def _is_weak(value: object) -> bool:
    return bool(getattr(value, "weak_type", False))


def _refusal(reason: str) -> CopyRequiredError:
    return CopyRequiredError(f"copy=False, but {reason}. Pass copy=None to copy only when it is needed.")
