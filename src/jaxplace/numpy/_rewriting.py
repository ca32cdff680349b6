"""Runs `jax.numpy`'s own creation code with small changes, so that no formula of JAX's is repeated here."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxplace._jax import jaxprs
from jaxplace._jax.jaxprs import Equation, Values

T = TypeVar("T")


def rounding_each_step(fn: Callable[[], T], zero: jax.Array) -> T:
    """Return `fn()` under `jit`, rounded as it is when run eagerly, one operation at a time.

    XLA fuses a multiplication with an addition, and divides by a constant through its reciprocal. Both
    change the last bit. It does neither to a value mixed with `zero`, an integer known only at run time.
    """

    def rule(equation: Equation, inputs: Values) -> Values:
        return jaxprs.bind(equation, [_opaque(value, zero) for value in inputs])

    return _rewritten(fn, rule)


def without_concatenation(fn: Callable[[], T]) -> T:
    """Return `fn()` under `jit`, with each concatenation done by padding and selecting.

    To concatenate along a sharded axis, XLA builds the whole array on each device.
    """

    def rule(equation: Equation, inputs: Values) -> Values:
        if equation.primitive is core.primitives.jit_p:
            return jaxprs.evaluate(equation.params["jaxpr"], inputs, rule)
        if equation.primitive is lax.concatenate_p:
            return [functools.reduce(functools.partial(_join, axis=equation.params["dimension"]), inputs)]
        return jaxprs.bind(equation, inputs)

    return _rewritten(fn, rule)


def _join(head: jax.Array, tail: jax.Array, axis: int) -> jax.Array:
    """Concatenate two arrays with operations that XLA can shard."""

    def padded(part: jax.Array, before: int, after: int) -> jax.Array:
        widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(part.ndim)]
        return lax.pad(part, np.zeros((), part.dtype), widths)

    length = head.shape[axis]
    head = padded(head, 0, tail.shape[axis])
    if tail.shape[axis] == 1:
        tail = lax.broadcast_in_dim(tail, head.shape, range(head.ndim))
    else:
        tail = padded(tail, length, 0)
    index_type = np.uint32 if length < 2**32 else np.uint64
    return lax.select(lax.broadcasted_iota(index_type, head.shape, axis) < index_type(length), head, tail)


def _opaque(value: jax.Array, zero: jax.Array) -> jax.Array:
    """Return a float unchanged, but so that XLA cannot fuse or fold the operations on either side of it."""
    dtype = jax.typeof(value).dtype
    wide_float = jnp.issubdtype(dtype, np.floating) and dtype.itemsize > 1
    return _xor(value, zero) if wide_float else value


@jax.custom_jvp
def _xor(value: jax.Array, zero: jax.Array) -> jax.Array:
    """Return `value` with its bits xor-ed with `zero`."""
    dtype = jax.typeof(value).dtype
    bits = np.dtype(f"uint{8 * dtype.itemsize}")
    mixed = lax.bitcast_convert_type(value, bits) ^ lax.convert_element_type(zero, bits)
    return lax.bitcast_convert_type(mixed, dtype)


_xor.defjvp(lambda primals, tangents: (_xor(*primals), tangents[0]))


def _rewritten(fn: Callable[[], T], rule: jaxprs.Rule) -> T:
    """Trace `fn`, and evaluate its jaxpr with `rule`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return cast(T, jax.tree.unflatten(jax.tree.structure(shapes), jaxprs.evaluate(program, (), rule)))
