"""Intercepts a finished program that holds checks, as it is called from Python or lowered."""

import copy
import functools
from collections.abc import Callable, Sequence

import jax
from jax.stages import Lowered, Traced

from jaxplace._jax import points, private
from jaxplace._jax.checks.primitive import core, has_checks
from jaxplace._jax.checks.walk import jit_params
from jaxplace._jax.jaxprs import Jaxpr, Values
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import PyTree

# Given a jaxpr, its function's name and its arguments. Returns the jaxpr to run, which has one more output,
# and the function that takes that output.
CallRewriter = Callable[[Jaxpr, str, Sequence[object]], tuple[Jaxpr, Callable[[jax.Array], None]]]
# Given a traced function, JAX's own way to lower one, and whether this is for `jax.export`.
Lowerer = Callable[[Traced, Callable[[Traced], Lowered], bool], object]


def without_high_primitives(jaxpr: Internal) -> Jaxpr:
    """Return `jaxpr` with JAX's high-level ("hijax") primitives expanded, as they are before compiling."""
    if jaxpr.jaxpr.is_high:
        jaxpr = private.lookup("interpreters.partial_eval", "lower_jaxpr2")(jaxpr)
    expanded: Jaxpr = jaxpr
    return expanded


def has_high_types(traced: Internal) -> bool:
    """Return whether an argument or result is of a hijax type, which only JAX's Python path can pass."""
    return any(aval.is_high for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals))


def jaxpr_of(traced: Internal, *, expanded: bool = False) -> Jaxpr:
    """Return the jaxpr of a traced function, or with `expanded`, the one that JAX would lower."""
    jaxpr: Jaxpr = traced.lojax.jaxpr if expanded else traced.jaxpr
    return jaxpr


def constants_of(traced: Internal) -> Values:
    """Return the closed-over values that the jaxpr of a traced function takes ahead of its arguments."""
    return list(traced._consts)


def run(jaxpr: Jaxpr, args: Values) -> Values:
    """Evaluate a jaxpr as it is."""
    return list(core.jaxpr_as_fun(jaxpr)(*args))


def with_jaxpr(traced: Internal, jaxpr: Jaxpr, outputs: PyTree) -> Traced:
    """Return a copy of a traced function with another jaxpr, whose outputs are structured as `outputs`."""
    changed = copy.copy(traced)
    changed._params = jit_params(traced._params, jaxpr)
    changed._lojax = None  # A cache of the old jaxpr.
    changed.out_tree = jax.tree.structure(outputs)
    result: Traced = changed
    return result


def intercept_calls(rewrite: CallRewriter) -> None:
    """Permanently have `rewrite` change each program with checks that JAX calls from Python."""

    def wrap(call: Wrapped) -> Wrapped:
        def call_with_record(*args: object, **params: Internal) -> object:
            if not has_checks(params["jaxpr"]):
                return call(*args, **params)
            jaxpr, receive = rewrite(params["jaxpr"], params["name"], args)
            (*outputs, words), _, *rest = call(*args, **jit_params(params, jaxpr))
            receive(words)
            return outputs, None, *rest  # With no executable to remember, JAX comes this way on every call.

        return call_with_record

    points.hook(points.Stage.CHECK, {points.PYTHON_CALL: wrap})


def intercept_lowering(lowerer: Lowerer) -> Patch:
    """Return a patch that has `lowerer` lower each traced function that holds checks."""

    def wrap(lower: Wrapped) -> Wrapped:
        def lower_with_record(traced: Internal, **options: object) -> object:
            if not has_checks(traced.jaxpr):
                return lower(traced, **options)
            for_export = getattr(options.get("_private_parameters"), "for_export", False)
            return lowerer(traced, functools.partial(lower, **options), for_export)

        return lower_with_record

    return private.patch("stages", "Traced.lower", wrap)
