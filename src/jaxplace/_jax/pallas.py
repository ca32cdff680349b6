"""Replaces the lowering of Pallas kernels, which a CPU can only interpret."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxplace._jax import private
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal
from jaxplace._runtime.patches import Patch, apply_when_imported

hide_frames(__file__)

# Given the types of a kernel's outputs, and the input that each aliased output reuses, both by position.
# Returns the function of the kernel's operands to lower in its place.
Substitute = Callable[[Sequence[ShapedArray], dict[int, int]], Callable[..., list[jax.Array]]]


def replace_kernels(substitute: Substitute) -> None:
    """Lower a substitute for each kernel that is not interpreted, once the program has imported Pallas."""
    apply_when_imported("jax._src.pallas.pallas_call", functools.partial(_patches, substitute))


def _patches(substitute: Substitute, module: ModuleType) -> Iterator[Patch]:
    """Yield a patch of `pallas_call`'s entry in JAX's table of lowering rules."""

    def wrap(entry: Internal) -> Internal:
        def lower(context: Internal, *operands: object, **params: Internal) -> object:
            if params["interpret"]:
                return entry.rule(context, *operands, **params)
            aliases = {output: operand for operand, output in params["input_output_aliases"]}
            function = substitute(context.avals_out, aliases)
            return mlir.lower_fun(function, multiple_results=True)(context, *operands)

        return dataclasses.replace(entry, rule=lower)

    yield Patch(private.lookup("interpreters.mlir", "_lowerings"), module.pallas_call_p, wrap)
