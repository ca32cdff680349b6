"""Intercepts JAX's calls of cuDNN's attention, which a CPU cannot run."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxplace._jax import private
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch

_MODULE = "cudnn.fused_attention_stablehlo"
_cudnn = private.lookup(_MODULE)
hide_frames(__file__)


class KernelCall(NamedTuple):
    """A call of cuDNN's kernel, after JAX has checked the arguments and turned any mask into a bias."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    heads_first: bool  # Whether the axis of heads comes before that of positions.
    is_causal: bool
    window: int | None
    return_residual: bool
    require_supported: Callable[[], None]  # Raises what JAX would for shapes that cuDNN does not take.


def report_version(version: int) -> Patch:
    """Return a patch that has JAX find this version of cuDNN."""
    return private.patch(_MODULE, "check_cudnn_version", lambda _: lambda: version)


def patch_public(wrap: Callable[[Wrapped], object]) -> list[Patch]:
    """Return patches of `jax.nn.dot_product_attention`, under both of its names."""
    return [Patch(owner, "dot_product_attention", wrap) for owner in (jax.nn, private.lookup("nn.functions"))]


def patch_direct(wrap: Callable[[Wrapped], object]) -> Patch:
    """Return a patch of the private `dot_product_attention`, which libraries such as MaxText call."""
    return Patch(_cudnn, "dot_product_attention", wrap)


def replace_kernel(replacement: Callable[[KernelCall], object]) -> Patch:
    """Return a patch that calls `replacement` where JAX would call the kernel."""

    def wrap(original: Internal) -> Wrapped:
        signature = inspect.signature(original.fun)  # It is a `custom_vjp`.
        return lambda *args: replacement(_describe(signature.bind(*args).arguments))

    return Patch(_cudnn, "_dot_product_attention", wrap)


def _describe(given: dict[str, Internal]) -> KernelCall:
    """Read a call from the arguments of JAX's `_dot_product_attention`, by name."""
    query, key, value, layout = (given[name] for name in ("query", "key", "value", "layout"))
    has_bias = given["variadic_args"][0]
    bias = given["bias"] if has_bias else None

    def require_supported() -> None:
        is_packed = _cudnn.get_max_seg_per_batch(given["q_offsets"]) > 1
        _cudnn.check_is_flash_attention(
            query, key, value, layout, given["cudnn_version"], has_bias, False, is_packed
        )

    return KernelCall(
        query,
        key,
        value,
        bias,
        heads_first=layout == _cudnn.AttentionLayout.BNTH.value,
        is_causal="CAUSAL" in given["mask_type"].name,
        window=given["sliding_window_length"],
        return_residual=given["return_residual"],
        require_supported=require_supported,
    )
