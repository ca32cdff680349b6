"""What becomes of cuDNN's attention and of Pallas kernels, neither of which a CPU can run.

A stub keeps the same arrays alive as the kernel does, and computes nothing of worth.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import mlir

from jaxplace._errors import PlaceError
from jaxplace._jax import private
from jaxplace._jax.hooks.listener import note
from jaxplace._jax.jaxprs import Equation
from jaxplace._jax.private import Wrapped
from jaxplace._jax.types import Internal, Leaf, Option, PyTree
from jaxplace._model.events import LARGE
from jaxplace._runtime import stack
from jaxplace._runtime.patches import Patch

PALLAS_MODULE = "jax._src.pallas.pallas_call"
_STUB = "jaxplace_stub"
_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")
private.hide_frames(__file__)


def is_stubbed(equation: Equation) -> bool:
    name, params = equation.primitive.name, equation.params
    return (name == "name" and params["name"] == _STUB) or (name == "pallas_call" and not params["interpret"])


def attention_patches(dry: bool) -> Iterator[Patch]:
    for owner in (jax.nn, private.lookup("nn.functions")):
        yield Patch(owner, "dot_product_attention", functools.partial(_wrap_attention, dry))


def pallas_patches(dry: bool, module: ModuleType) -> Iterator[Patch]:
    def wrap(entry: Internal) -> Internal:
        def lower(context: Internal, *operands: object, **params: Internal) -> object:
            if params["interpret"]:
                return entry.rule(context, *operands, **params)
            if not dry:
                raise PlaceError(
                    f"The Pallas kernel called from {stack.user_line()} cannot run on the stand-in, "
                    "which is a CPU. Give pallas_call `interpret=True`, or size it with `jaxplace fit`."
                )
            note("A Pallas kernel was sized by its operands and results, and its own code was not compiled.")
            stub = functools.partial(
                _opaque, context.avals_out, {output: i for i, output in params["input_output_aliases"]}
            )
            return mlir.lower_fun(stub, multiple_results=True)(context, *operands)

        return dataclasses.replace(entry, rule=lower)

    yield Patch(private.lookup("interpreters.mlir", "_lowerings"), module.pallas_call_p, wrap)


def _opaque(avals: Internal, aliases: dict[int, int], *operands: Leaf) -> list[Leaf]:
    results = [
        operands[aliases[i]] if i in aliases else jnp.zeros(a.shape, a.dtype) for i, a in enumerate(avals)
    ]
    others = [x for i, x in enumerate(operands) if i not in aliases.values() and x.size]
    results, others = lax.optimization_barrier((results, others))
    flag = functools.reduce(jnp.logical_or, (jnp.any(x != 0) for x in others), jnp.bool_(False))
    return list(
        lax.optimization_barrier(
            [x.at[(0,) * x.ndim].set(flag.astype(x.dtype)) if x.size else x for x in results]
        )
    )


def _wrap_attention(dry: bool, original: Wrapped) -> Wrapped:
    def dot_product_attention(
        query: Leaf, key: Leaf, value: Leaf, bias: Leaf = None, mask: Leaf = None, **options: Option
    ) -> PyTree:
        if options.get("implementation") != "cudnn":
            return original(query, key, value, bias, mask, **options)
        extras = {"mask": mask} | {name: options.pop(name, None) for name in _LENGTHS}

        def plain(arrays: PyTree, extras: PyTree) -> PyTree:
            return original(*arrays, **extras, **options | {"implementation": "xla"})

        scores = 4 * math.prod(jnp.shape(query)[:-1]) * jnp.shape(key)[-3]
        if scores < LARGE or options.get("return_residual"):
            note("cuDNN attention ran as XLA's own implementation.")
            return plain((query, key, value, bias), extras)
        how = "was sized" if dry else "ran as XLA's own implementation. The hardware's compiler sizes it"
        note(f"cuDNN attention {how} as a fused kernel, which keeps no square of scores.")
        return _fused(None if dry else plain, (query, key, value, bias), extras)

    return dot_product_attention


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(plain: Wrapped | None, arrays: PyTree, extras: PyTree) -> jax.Array:
    return _forward(plain, arrays, extras)[0]


def _summary(x: jax.Array) -> jax.Array:
    return x.mean((-3, -2), keepdims=True)  # Over positions and heads, so that it broadcasts with any other.


def _either(plain: Wrapped | None, real: Wrapped, stub: Wrapped, *args: PyTree) -> PyTree:
    return stub(*args) if plain is None else lax.platform_dependent(*args, cpu=real, default=stub)


def _forward(plain: Wrapped | None, arrays: PyTree, extras: PyTree) -> tuple[jax.Array, PyTree]:
    def stub(arrays: PyTree, extras: PyTree) -> PyTree:
        query, key, value, _ = lax.optimization_barrier(arrays)
        output = checkpoint_name(query + (_summary(key) + _summary(value)).astype(query.dtype), _STUB)
        return lax.optimization_barrier((output, output, arrays))[0]

    output = _either(plain, plain or stub, stub, arrays, extras)
    statistics = lax.optimization_barrier(output.astype(jnp.float32).sum(-1, keepdims=True))
    return output, (arrays, extras, output, statistics)


def _backward(plain: Wrapped | None, residuals: PyTree, cotangent: jax.Array) -> PyTree:
    def real(arrays: PyTree, extras: PyTree, *rest: jax.Array) -> PyTree:
        assert plain is not None
        return jax.vjp(lambda arrays: plain(arrays, extras), arrays)[1](rest[-1])[0]

    def stub(arrays: PyTree, extras: PyTree, *rest: jax.Array) -> PyTree:
        (query, key, value, bias), (output, statistics, cotangent) = lax.optimization_barrier((arrays, rest))
        # cuDNN adds up the query's gradient in a float32 workspace.
        workspace = lax.optimization_barrier(statistics * (query * output * cotangent))
        scale = _summary(workspace)
        others = [(x * scale).astype(x.dtype) for x in (key, value)]
        of_bias = None if bias is None else (bias * scale.mean()).astype(bias.dtype)
        return lax.optimization_barrier((workspace.astype(query.dtype), *others, of_bias))

    return _either(plain, real, stub, *residuals, cotangent), None


_fused.defvjp(_forward, _backward)
