"""Refuses Pallas kernels, which a CPU cannot run, or in a dry run replaces each with a stub.

A stub keeps the same arrays alive as the kernel does, and computes nothing of worth.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxplace._errors import PlaceError
from jaxplace._jax import pallas
from jaxplace._jax.hooks.listener import note
from jaxplace._jax.internals import hide_frames
from jaxplace._runtime import stack

hide_frames(__file__)


def install(dry: bool) -> None:
    """Replace every Pallas kernel that the program goes on to call."""
    pallas.replace_kernels(_substitute if dry else _refuse)


def _refuse(outputs: Sequence[ShapedArray], aliases: dict[int, int]) -> NoReturn:
    raise PlaceError(
        f"The Pallas kernel called from {stack.user_line()} cannot run on the stand-in, "
        "which is a CPU. Give pallas_call `interpret=True`, or size it with `jaxplace fit`."
    )


def _substitute(outputs: Sequence[ShapedArray], aliases: dict[int, int]) -> Callable[..., list[jax.Array]]:
    note("A Pallas kernel was sized by its operands and results, and its own code was not compiled.")
    return functools.partial(_stub, outputs, aliases)


@jax.named_scope("jaxplace_pallas")
def _stub(outputs: Sequence[ShapedArray], aliases: dict[int, int], *operands: jax.Array) -> list[jax.Array]:
    """Return results that depend on every operand, so that XLA must hold them all at one moment."""
    results = [
        operands[aliases[i]] if i in aliases else jnp.zeros(aval.shape, aval.dtype)
        for i, aval in enumerate(outputs)
    ]
    others = [x for i, x in enumerate(operands) if i not in aliases.values() and x.size]
    results, others = lax.optimization_barrier((results, others))
    flag = functools.reduce(jnp.logical_or, (jnp.any(x != 0) for x in others), jnp.bool_(False))
    for index, x in enumerate(results):
        if x.size:
            results[index] = x.at[(0,) * x.ndim].set(flag.astype(x.dtype))
    return list(lax.optimization_barrier(results))
