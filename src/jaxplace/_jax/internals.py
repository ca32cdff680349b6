"""Gives names to the parts of arrays, shardings and tracing that JAX keeps private."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from jaxplace._jax import private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.private import Internal
from jaxplace._types import Device, DType, HostArray

config: Internal = jax.config  # JAX 0.10's annotations lack its options.
_update_aval_with_sharding = private.lookup("core", "update_aval_with_sharding")
_under_jit = private.lookup("core", "unsafe_am_i_under_a_jit")
_eval_context = private.lookup("core", "eval_context")
_convert_element_type = private.lookup("lax.lax", "_convert_element_type")
_check_dtype = private.lookup("dtypes", "check_and_canonicalize_user_dtype")
explicit_get = private.lookup("config", "explicit_device_get_scope")
_explicit_put = private.lookup("config", "explicit_device_put_scope")
_concrete_mesh = private.lookup("mesh", "get_concrete_mesh")
at_top_level: Callable[[], bool] = private.lookup("core", "trace_state_clean")  # Under no jit, grad or vmap.
_update_aval = private.lookup("dispatch", "update_dp_aval")
_dispatch = private.lookup("dispatch")
_new_array = private.lookup("array", "ArrayImpl")
_Semantics = private.lookup("dispatch", "ArrayCopySemantics")
# These two are read later. Looking them up now makes a release that has moved them fail with a clear error.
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
    """Make an array of single-device arrays, without copying.

    Unlike `jax.make_array_from_single_device_arrays`, this can make a weakly typed or an uncommitted array.
    """
    aval = jax.core.ShapedArray(shape, shards[0].dtype, weak_type=weak_type)
    array: jax.Array = _new_array(
        _update_aval_with_sharding(aval, sharding), sharding, list(shards), committed=committed
    )
    return array


def device_put(
    values: Sequence[jax.Array | HostArray], targets: Sequence[Sharding], copies: Sequence[bool]
) -> list[jax.Array]:
    """Do what `jax.device_put` does outside any trace, without the checks that the caller has made."""
    kinds = [value.aval if type(value) is ArrayImpl else (value.shape, value.dtype) for value in values]
    destinations = list(map(_destination, kinds, targets))
    copy = _Semantics.ALWAYS_COPY
    reuse = _Semantics.REUSE_INPUT
    results: list[jax.Array] = _dispatch._batched_device_put_impl(  # Not bound once, as a watch replaces it.
        *values,
        devices=[place for _, place in destinations],
        srcs=[None] * len(values),
        copy_semantics=[copy if wanted else reuse for wanted in copies],
        dst_avals=[aval for aval, _ in destinations],
    )
    return results


@functools.lru_cache(maxsize=4096)
def _destination(kind: Internal, target: Sharding) -> tuple[Internal, Sharding | Device]:
    """Return an array's type at `target`, and the spelling of `target` that JAX handles quickest."""
    if isinstance(kind, tuple):
        kind = jax.core.ShapedArray(*kind)
    device = device_order(target)[0]
    if target == jax.sharding.make_single_device_sharding(device):
        return _update_aval(kind, target), device
    return _update_aval(kind, target), target


def device_order(sharding: Sharding) -> tuple[Device, ...]:
    """Return the devices of `sharding` in its own order, which all of a computation must agree on."""
    return tuple(sharding._device_assignment)


def zeros(shape: tuple[int, ...], dtype: DType, weak_type: bool) -> jax.Array:
    """Return zeros of exactly this dtype and weak type."""
    array: jax.Array = jax.lax.full(shape, 0, dtype)
    if weak_type:  # The public `convert_element_type` takes no `weak_type`.
        array = _convert_element_type(array, dtype, True)
    return array


def requested_dtype(dtype: DTypeLike) -> DType:
    """Return the dtype that `jax.numpy` makes of a `dtype=` argument, and warn as it does if that narrows."""
    checked: DType = _check_dtype(dtype, "jaxplace.numpy")
    return checked


def staging() -> bool:
    """Return whether operations join a larger program, as under `jit`. Under `vmap` and `grad` they run."""
    return bool(_under_jit() or jax.sharding.get_abstract_mesh().manual_axes)


def mesh_over(devices: tuple[Device, ...]) -> Mesh | None:
    """Return the mesh that `jax.set_mesh` has set, if it has these devices in this order."""
    mesh: Mesh | None = _concrete_mesh()
    if mesh is None or mesh.empty or tuple(mesh.devices.flat) != devices:
        return None
    return mesh


def without_mesh(unless: Mesh | None = None) -> contextlib.AbstractContextManager[object]:
    """Suspend `jax.set_mesh`, under which nothing can run elsewhere, `unless` it set this very mesh."""
    if jax.sharding.get_abstract_mesh().empty or staging():
        return contextlib.nullcontext()
    if unless is not None and _concrete_mesh() == unless:
        return contextlib.nullcontext()
    with _eval_context():  # set_mesh takes effect when it is made, and refuses to under vmap and grad.
        suspended: contextlib.AbstractContextManager[object] = jax.set_mesh(None)
    return suspended


def with_jit() -> contextlib.AbstractContextManager[object]:
    """Suspend `jax.disable_jit`, under which JAX ignores `out_shardings`."""
    return jax.disable_jit(False) if config.jax_disable_jit else contextlib.nullcontext()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Make operations on concrete arrays run now, whatever transformation or mesh the caller is under.

    The caller has asked for their transfers, so `jax.transfer_guard` takes them to be explicit.
    """
    with _eval_context(), without_mesh(), with_jit(), explicit_get(), _explicit_put():
        yield


def hide_frames(file: str) -> None:
    """Keep a file out of users' tracebacks, and out of the source lines that JAX stores in programs."""
    private.lookup("traceback_util", "register_exclusion")(file)
    private.lookup("source_info_util", "register_exclusion")(file)
