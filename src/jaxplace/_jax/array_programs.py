"""Runs `jax.numpy`'s own creation code with small changes, so that no formula of JAX's is repeated here."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxplace._jax import private

_dce_jaxpr = private.lookup("interpreters.partial_eval", "dce_jaxpr")

_Rule: TypeAlias = Callable[[Any, list[Any]], Any]


def used_inputs(program: Any) -> list[bool]:
    """For each input of a closed jaxpr, whether an output depends on its value."""
    jaxpr = getattr(program, "jaxpr", program)
    used = _dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return list(used[len(used) - len(program.in_avals) :])


def rounding_each_step(fn: Callable[[], Any], zero: jax.Array) -> Any:
    """`fn()` under `jit`, rounded as it is when run eagerly, one operation at a time.

    XLA fuses a multiplication with an addition, and divides by a constant through its reciprocal. Both
    change the last bit. It does neither to a value mixed with `zero`, an integer known only at run time.
    """

    def rule(equation: Any, inputs: list[Any]) -> Any:
        return equation.primitive.bind(*(_disguise(value, zero) for value in inputs), **equation.params)

    return _rewritten(fn, rule)


def without_concatenation(fn: Callable[[], Any]) -> Any:
    """`fn()` under `jit`. To concatenate along a split axis, XLA builds the whole on each device."""

    def rule(equation: Any, inputs: list[Any]) -> Any:
        if equation.primitive is core.primitives.jit_p:
            return _replay(equation.params["jaxpr"], inputs, rule)
        if equation.primitive is lax.concatenate_p:
            return functools.reduce(functools.partial(_join, axis=equation.params["dimension"]), inputs)
        return equation.primitive.bind(*inputs, **equation.params)

    return _rewritten(fn, rule)


def _join(head: jax.Array, tail: jax.Array, axis: int) -> jax.Array:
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


def _disguise(value: Any, zero: jax.Array) -> Any:
    dtype = jax.typeof(value).dtype
    wide_float = jnp.issubdtype(dtype, np.floating) and dtype.itemsize > 1
    return _xor(value, zero) if wide_float else value


@jax.custom_jvp
def _xor(value: Any, zero: jax.Array) -> jax.Array:
    dtype = jax.typeof(value).dtype
    bits = np.dtype(f"uint{8 * dtype.itemsize}")
    mixed = lax.bitcast_convert_type(value, bits) ^ lax.convert_element_type(zero, bits)
    return lax.bitcast_convert_type(mixed, dtype)


_xor.defjvp(lambda primals, tangents: (_xor(*primals), tangents[0]))


def _rewritten(fn: Callable[[], Any], rule: _Rule) -> Any:
    program, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _replay(program, (), rule))


def _replay(program: Any, args: Sequence[Any], rule: _Rule) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = rule(equation, [read(atom) for atom in equation.invars])
        values.update(
            zip(equation.outvars, results if equation.primitive.multiple_results else [results], strict=True)
        )
    return [read(atom) for atom in jaxpr.outvars]
