"""The parts of arrays, shardings and tracing that JAX has no public name for."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxplace._jax import private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.types import Device, DType, Internal, Leaf

config: Internal = jax.config  # JAX 0.10's annotations lack its options.
_update_aval_with_sharding = private.lookup("core", "update_aval_with_sharding")
_under_jit = private.lookup("core", "unsafe_am_i_under_a_jit")
_eval_context = private.lookup("core", "eval_context")
_convert_element_type = private.lookup("lax.lax", "_convert_element_type")
_check_dtype = private.lookup("dtypes", "check_and_canonicalize_user_dtype")
explicit_get = private.lookup("config", "explicit_device_get_scope")
_explicit_put = private.lookup("config", "explicit_device_put_scope")
_concrete_mesh = private.lookup("mesh", "get_concrete_mesh")
_update_aval = private.lookup("dispatch", "update_dp_aval")
_dispatch = private.lookup("dispatch")
_Semantics = private.lookup("dispatch", "ArrayCopySemantics")
private.lookup("dispatch", "_batched_device_put_impl")
private.lookup("sharding", "Sharding._device_assignment")


def assemble(
    shape: tuple[int, ...],
    sharding: Sharding,
    shards: Sequence[jax.Array],
    *,
    weak_type: bool,
    committed: bool = True,
) -> jax.Array:
    """`jax.make_array_from_single_device_arrays`, which cannot make a weak or an uncommitted array."""
    aval = jax.core.ShapedArray(shape, shards[0].dtype, weak_type=weak_type)
    array: jax.Array = ArrayImpl(
        _update_aval_with_sharding(aval, sharding), sharding, list(shards), committed=committed
    )
    return array


def device_put(
    values: Sequence[Leaf], targets: Sequence[Sharding], copies: Sequence[bool]
) -> list[jax.Array]:
    """`jax.device_put` of arrays, outside any trace, without the checks that the caller has made already."""
    arrivals = [
        _arrival(value.aval if type(value) is ArrayImpl else (value.shape, value.dtype), target)
        for value, target in zip(values, targets, strict=True)
    ]
    copy, reuse = _Semantics.ALWAYS_COPY, _Semantics.REUSE_INPUT
    results: list[jax.Array] = _dispatch._batched_device_put_impl(  # Not bound once, as a watch replaces it.
        *values,
        devices=[place for _, place in arrivals],
        srcs=[None] * len(values),
        copy_semantics=[copy if wanted else reuse for wanted in copies],
        dst_avals=[aval for aval, _ in arrivals],
    )
    return results


@functools.lru_cache(maxsize=4096)
def _arrival(kind: Internal, target: Sharding) -> tuple[Internal, Sharding | Device]:
    """The type of an array at `target`, and the quickest spelling of that place."""
    aval = _update_aval(jax.core.ShapedArray(*kind) if isinstance(kind, tuple) else kind, target)
    device = device_order(target)[0]
    return aval, device if target == jax.sharding.make_single_device_sharding(device) else target


def device_order(sharding: Sharding) -> tuple[Any, ...]:
    """The devices of `sharding` in its own order. Everything in one computation must agree on this."""
    return tuple(sharding._device_assignment)


def zeros(shape: tuple[int, ...], dtype: DType, weak_type: bool) -> jax.Array:
    """Zeros of exactly this type, weak or not."""
    array: jax.Array = jax.lax.full(shape, 0, dtype)
    return _convert_element_type(array, dtype, True) if weak_type else array


def requested_dtype(dtype: DType) -> Internal:
    """The dtype that `jax.numpy` makes of a `dtype=` argument, with its warning where it narrows one."""
    return _check_dtype(dtype, "jaxplace.numpy")


def staging() -> bool:
    """Whether operations join a larger computation, as under `jit`. Under `vmap` and `grad` they run."""
    return bool(_under_jit() or jax.sharding.get_abstract_mesh().manual_axes)


def mesh_over(devices: tuple[Device, ...]) -> Internal:
    """The mesh that `jax.set_mesh` has set, if it has these devices in this order."""
    mesh = _concrete_mesh()
    return None if mesh is None or mesh.empty or tuple(mesh.devices.flat) != devices else mesh


def without_mesh(unless: Any = None) -> contextlib.AbstractContextManager[object]:
    """Suspends `jax.set_mesh`, under which nothing can run elsewhere, `unless` it set this mesh."""
    if jax.sharding.get_abstract_mesh().empty or staging():
        return contextlib.nullcontext()
    if unless is not None and _concrete_mesh() == unless:
        return contextlib.nullcontext()
    with _eval_context():  # set_mesh takes effect when it is made, and refuses to under vmap and grad.
        suspended: contextlib.AbstractContextManager[object] = jax.set_mesh(None)
    return suspended


def with_jit() -> contextlib.AbstractContextManager[object]:
    """Suspends `jax.disable_jit`, under which `out_shardings` is ignored."""
    return jax.disable_jit(False) if config.jax_disable_jit else contextlib.nullcontext()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Operations on concrete arrays run now, whatever transformation or mesh the caller is under.

    The caller has asked for their transfers, so `jax.transfer_guard` takes them to be explicit.
    """
    with _eval_context(), without_mesh(), with_jit(), explicit_get(), _explicit_put():
        yield
