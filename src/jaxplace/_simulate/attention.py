"""Stands in for cuDNN's attention, which a CPU cannot run.

The stub keeps the same arrays alive as the kernel does, and computes nothing of worth. In a dry run it takes
the place of only the kernel itself, so JAX still checks the arguments and turns a mask into a bias.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxplace._compile.stubs import STUB
from jaxplace._cost.kernels.attention import SCOPE
from jaxplace._hardware.chips import Chip
from jaxplace._jax import cudnn
from jaxplace._jax.hooks.listener import note
from jaxplace._jax.internals import hide_frames
from jaxplace._model.events import LARGE
from jaxplace._runtime import refusals
from jaxplace._runtime.patches import Patch
from jaxplace._types import PyTree

_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")
_SIZED = "cuDNN attention was sized as a fused kernel, which keeps no square of scores."
_RAN = "cuDNN attention ran as XLA's own implementation."
_OLDEST_CAPABILITY = 8.0
# The prediction of time reads these scopes. The second marks the operation that stands for the kernel.
_MARK = "jaxplace_{direction}_{kernel.length}_{kernel.keys}_{head}"
hide_frames(__file__)


T = TypeVar("T")
_Arrays = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # The query, key, value and bias.
_Extras = dict[str, object] | None  # The mask and the sequences' lengths, which have no gradient.
_Residuals = tuple[_Arrays, _Extras, jax.Array, jax.Array]  # With the output and the softmax's statistics.


class _Kernel(NamedTuple):
    """The static arguments of one call of the fused kernel."""

    length: int  # Of the keys.
    keys: int  # How many each query attends to.
    plain: Callable[..., jax.Array] | None = None  # What the CPU runs in its place. None in a dry run.


def patches(chip: Chip, dry: bool) -> Iterator[Patch]:
    """Yield the patches that replace cuDNN's attention, in JAX's public function and below it."""
    yield from cudnn.patch_public(functools.partial(_wrap_public, dry))
    if dry:
        yield cudnn.patch_direct(_wrap_direct)
        yield cudnn.replace_kernel(functools.partial(_stub_kernel, chip))


@contextlib.contextmanager
def _as_on_hardware() -> Iterator[None]:
    """Mark the errors from this block as ones that the hardware would raise too."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # NotImplementedError is among them.
        refusals.mark(error)
        raise


def _wrap_public(dry: bool, original: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Replace `implementation="cudnn"` with XLA's attention if it is small, and else with the stub."""

    def dot_product_attention(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        **options: object,
    ) -> jax.Array:
        if options.get("implementation") != "cudnn":
            return original(query, key, value, bias, mask, **options)
        arrays = (query, key, value, bias)
        extras = {"mask": mask, **{name: options.pop(name, None) for name in _LENGTHS}}

        def call(implementation: str, arrays: _Arrays, extras: dict[str, object]) -> jax.Array:
            return original(*arrays, **extras, **options | {"implementation": implementation})

        # Whether the square of scores, in float32, would be large.
        is_large = 4 * math.prod(jnp.shape(query)[:-1]) * jnp.shape(key)[-3] >= LARGE
        if dry:
            with _as_on_hardware():
                if is_large:
                    note(_SIZED)
                    return call("cudnn", arrays, extras)
                jax.eval_shape(functools.partial(call, "cudnn"), arrays, extras)
        if not is_large or options.get("return_residual"):
            note(_RAN)
            return call("xla", arrays, extras)
        note(f"{_RAN} The hardware's compiler sizes it as a fused kernel, which keeps no square of scores.")
        length = jnp.shape(key)[-3]
        keys = _keys(length, bool(options.get("is_causal")), None)
        output: jax.Array = _fused(_Kernel(length, keys, functools.partial(call, "xla")), arrays, extras)
        return output

    return dot_product_attention


def _wrap_direct(original: Callable[..., object]) -> Callable[..., object]:
    """Wrap JAX's inner cuDNN function, which libraries call directly, to report its use and its errors."""

    def dot_product_attention(*args: object, **kwargs: object) -> object:
        note(_SIZED)
        with _as_on_hardware():
            return original(*args, **kwargs)

    return dot_product_attention


def _stub_kernel(chip: Chip, call: cudnn.KernelCall) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Refuse a call that the chip would refuse, and return the stub's results for any other."""
    if float(chip.capability or 0) < _OLDEST_CAPABILITY:
        raise NotImplementedError(f"cuDNN attention needs an Ampere GPU or later, not a {chip.kind}.")
    call.require_supported()
    length = call.key.shape[2] if call.heads_first else call.key.shape[1]
    kernel = _Kernel(length, _keys(length, call.is_causal, call.window))
    output: jax.Array = _fused(kernel, (call.query, call.key, call.value, call.bias), None)
    if not call.return_residual:
        return output
    statistics = lax.stop_gradient(output).astype(jnp.float32).sum(-1)
    if not call.heads_first:
        statistics = statistics.swapaxes(1, 2)
    return output, statistics


def _keys(length: int, is_causal: bool, window: int | None) -> int:
    """Return how many keys a query attends to, on average."""
    visible = length // 2 if is_causal else length
    return min(visible, window or length)


def _by_platform(kernel: _Kernel, real: Callable[..., T] | None, stub: Callable[..., T], *args: object) -> T:
    """Call `stub` in a dry run. Otherwise the CPU runs `real`, and the hardware's compiler sees `stub`."""
    if kernel.plain is None or real is None:
        return stub(*args)
    result: T = lax.platform_dependent(*args, cpu=real, default=stub)
    return result


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(kernel: _Kernel, arrays: _Arrays, extras: _Extras) -> jax.Array:
    """Return attention's output, keeping alive only what cuDNN's kernel and its gradient would."""
    return _forward(kernel, arrays, extras)[0]


def _summary(x: jax.Array, like: jax.Array) -> jax.Array:
    """Reduce `x` until it broadcasts with `like`: over positions and heads, and any axis that differs."""
    others = [axis for axis in range(x.ndim - 3) if x.shape[axis] not in (1, like.shape[axis])]
    last = [x.ndim - 1] if x.shape[-1] != like.shape[-1] else []
    return x.mean((*others, x.ndim - 3, x.ndim - 2, *last), keepdims=True).astype(like.dtype)


def _widened(x: jax.Array, width: int) -> jax.Array:
    """Give `x` heads of another size, as values have in latent attention."""
    if x.shape[-1] == width:
        return x
    return x.mean(-1, keepdims=True) * jnp.ones(width, x.dtype)


def _forward(kernel: _Kernel, arrays: _Arrays, extras: _Extras) -> tuple[jax.Array, _Residuals]:
    """Return attention's output, and the arrays that cuDNN saves for the gradient."""

    @jax.named_scope(SCOPE)
    def stub(arrays: _Arrays, extras: _Extras) -> jax.Array:
        query, key, value, bias = lax.optimization_barrier(arrays)
        query = _widened(query, value.shape[-1])
        rest = _summary(key, query) + _summary(value, query)
        if bias is not None and kernel.plain is None:
            rest += _summary(bias, query)
        with jax.named_scope(_MARK.format(direction="forward", kernel=kernel, head=query.shape[-1])):
            output = lax.add(query, rest)
        marked: jax.Array = checkpoint_name(output, STUB)
        marked, _ = lax.optimization_barrier((marked, arrays))
        return marked

    output = _by_platform(kernel, kernel.plain, stub, arrays, extras)
    with jax.named_scope(SCOPE):
        statistics = lax.optimization_barrier(output.astype(jnp.float32).sum(-1, keepdims=True))
    return output, (arrays, extras, output, statistics)


def _backward(kernel: _Kernel, residuals: _Residuals, cotangent: jax.Array) -> tuple[PyTree, None]:
    """Return the gradients of the query, key, value and bias, using the workspace that cuDNN would."""

    def real(arrays: _Arrays, extras: _Extras, *rest: jax.Array) -> PyTree:
        assert kernel.plain is not None
        return jax.vjp(functools.partial(kernel.plain, extras=extras), arrays)[1](rest[-1])[0]

    @jax.named_scope(SCOPE)
    def stub(arrays: _Arrays, extras: _Extras, *rest: jax.Array) -> PyTree:
        (query, key, value, bias), (output, statistics, cotangent) = lax.optimization_barrier((arrays, rest))
        product = (query * _widened(output * cotangent, query.shape[-1])).astype(jnp.float32)
        if bias is not None and kernel.plain is None:
            product += _summary(bias, product)
        with jax.named_scope(_MARK.format(direction="backward", kernel=kernel, head=query.shape[-1])):
            workspace = lax.mul(product, statistics)  # cuDNN adds up the query's gradient in float32.
        workspace = lax.optimization_barrier(workspace)
        others = [x * _summary(workspace, x) for x in (key, value)]
        of_bias = None if bias is None else (bias * workspace.mean()).astype(bias.dtype)
        return lax.optimization_barrier((workspace.astype(query.dtype), *others, of_bias))

    return _by_platform(kernel, real, stub, *residuals, cotangent), None


_fused.defvjp(_forward, _backward)
