"""Keeps a check from firing in a lane of `vmap` whose results are thrown away.

`vmap` runs every branch of a `cond` for all lanes, and the body of a `while_loop` until the last lane has
ended. Just before it does, the checks inside are given the condition under which their lane is live.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxplace._jax import private
from jaxplace._jax.checks.primitive import check_p, core, has_checks, refuse
from jaxplace._jax.checks.walk import Result, Walk, first_site, stage
from jaxplace._jax.jaxprs import Equation, Values, bind
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch

_rules = private.lookup("interpreters.batching", "fancy_primitive_batchers")


@dataclasses.dataclass(frozen=True)
class Mask(Walk):
    """A walk that makes every check pass unless its one input, a boolean scalar, is true.

    Any transform may follow it.
    """

    def check(self, operands: Values, site: object, lanes: int) -> Values:
        check_p.bind(jnp.logical_or(operands[0], ~self.inputs[0]), *operands[1:], site=site, lanes=lanes)
        return []

    def other(self, equation: Equation, args: Values) -> Result:
        match equation.primitive.name:
            case "custom_jvp_call":
                return _masked_custom_jvp(equation)(self.inputs[0], *args), []
            case "custom_vjp_call":
                return _masked_custom_vjp(equation)(self.inputs[0], *args), []
            case "call" | "closed_call" | "eval_jaxpr":
                return self.run(equation.params["call_jaxpr"], args)
            case name:
                refuse(first_site([equation]), f"{name} in a cond or while_loop under vmap")


def _masked(live: jax.Array, function: Wrapped, *args: Internal) -> Internal:
    """Call `function`, with its checks in force only if `live` is true."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs, _ = Mask([live]).run(jaxpr, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _masked_call(equation: Equation) -> Callable[..., Values]:
    """Return an equation's `call_jaxpr` as a function whose first argument masks its checks."""
    return lambda live, *args: Mask([live]).run(equation.params["call_jaxpr"], args)[0]


def _masked_custom_jvp(equation: Equation) -> Callable[..., Values]:
    """Return `_masked_call` with the equation's own JVP rule, whose checks are masked too."""

    def differentiate(primals: Values, tangents: Values) -> Internal:
        return jax.jvp(functools.partial(bind, equation), (primals,), (tangents,))

    function = jax.custom_jvp(_masked_call(equation))
    function.defjvp(lambda primals, tangents: _masked(primals[0], differentiate, primals[1:], tangents[1:]))
    return function


def _masked_custom_vjp(equation: Equation) -> Callable[..., Values]:
    """Return `_masked_call` with the equation's own VJP rules, whose checks are masked too."""

    def forward(live: jax.Array, *args: Internal) -> Internal:
        outputs, pull_back = _masked(
            live, functools.partial(jax.vjp, functools.partial(bind, equation)), args
        )
        return outputs, (live, pull_back)

    def backward(residuals: Internal, cotangents: Values) -> Internal:
        live, pull_back = residuals
        return None, *_masked(
            live, lambda pull_back, cotangents: pull_back(cotangents)[0], pull_back, cotangents
        )

    function = jax.custom_vjp(_masked_call(equation))
    function.defvjp(forward, backward)
    return function


def _batch_cond(
    batch: Internal,
    axis: Internal,
    args: Values,
    dims: Sequence[int | None],
    *,
    branches: Sequence[Internal],
    **params: Internal,
) -> Internal:
    """Batch a `cond` with JAX's rule `batch`, after masking each branch by whether the lane takes it."""
    # With an unmapped index, and in `platform_dependent`, all the lanes take the same branch.
    if dims[0] is None or "branches_platforms" in params or not any(map(has_checks, branches)):
        return batch(axis, args, dims, branches=branches, **params)

    def masked(number: int, branch: Internal) -> Internal:
        def run(index: jax.Array, *operands: Internal) -> Values:
            return Mask([index == number]).run(branch, operands)[0]

        return stage(
            run, [core.mapped_aval(axis.size, dims[0], jax.typeof(args[0])), *branch.in_avals], branch
        )

    branches = tuple(masked(number, branch) for number, branch in enumerate(branches))
    return batch(axis, [args[0], *args], [dims[0], *dims], branches=branches, **params)


def _batch_while(
    batch: Internal, axis: Internal, args: Values, dims: Sequence[int | None], **params: Internal
) -> Internal:
    """Batch a `while_loop` with JAX's rule `batch`, after masking its body by its condition."""
    # The condition's own checks need no mask: a lane that has ended repeats its last, rightful, test.
    cond = params["cond_jaxpr"]
    body = params["body_jaxpr"]
    shared = params["cond_nconsts"]
    masked_already = cond.out_avals[0].shape != ()  # An inner `vmap` has given the condition its lanes.
    if masked_already or not has_checks(body) or all(dim is None for dim in dims):
        return batch(axis, args, dims, **params)
    consts = shared + params["body_nconsts"]

    def run(*operands: Internal) -> Values:
        (is_running,) = core.jaxpr_as_fun(cond)(*operands[:shared], *operands[consts:])
        return Mask([jnp.asarray(is_running)]).run(body, operands[shared:])[0]

    params |= {
        "body_jaxpr": stage(run, [*cond.in_avals[:shared], *body.in_avals], body),
        "body_nconsts": consts,
    }
    return batch(axis, [*args[:shared], *args], [*dims[:shared], *dims], **params)


def mask_idle_lanes() -> list[Patch]:
    """Return the patches of JAX's batching rules for `cond` and `while_loop`."""
    return [
        Patch(_rules, jax.lax.cond_p, lambda batch: functools.partial(_batch_cond, batch)),
        Patch(_rules, jax.lax.while_p, lambda batch: functools.partial(_batch_while, batch)),
    ]
