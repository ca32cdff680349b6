"""Evaluates a jaxpr again with its checks changed, and everything that holds no check as it was.

`Walk` knows how to get inside each of JAX's higher-order primitives. Its subclasses say what becomes of a
check: `Mask`, in `lanes`, makes it conditional, and `Recorder`, in `_checks`, makes it part of a record.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxplace._jax import jaxprs, private
from jaxplace._jax.checks.primitive import check_p, core, has_checks
from jaxplace._jax.jaxprs import Equation, Jaxpr, Values
from jaxplace._jax.private import Internal

_partial_eval = private.lookup("interpreters.partial_eval")
_wrap_init = private.lookup("linear_util", "wrap_init")
_UNSPECIFIED = private.lookup("sharding_impls", "UNSPECIFIED")

Result = tuple[Values, Values]  # An equation's own outputs, then the walk's: one record, or nothing.

# The primitives that run a check many times, and what an error calls one of those runs.
_POSITIONS = {"scan": "scan iteration", "while": "while_loop iteration", "shard_map": "shard"}


def stage(function: Callable[..., Values], avals: Sequence[Internal], like: Internal) -> Jaxpr:
    """Trace `function` to a closed jaxpr, under the name of the jaxpr `like` that it replaces."""
    info = jaxprs.opened(like).debug_info._replace(result_paths=None)
    if len(avals) != len(jaxprs.opened(like).invars):
        info = info.with_unknown_names()
    jaxpr, _, consts = _partial_eval.trace_to_jaxpr_dynamic(
        _wrap_init(function, debug_info=info), list(avals)
    )
    return jaxprs.close(jaxpr, consts)


def jit_params(params: dict[str, Any], jaxpr: Internal) -> dict[str, Any]:
    """Return the parameters of a `jit` whose new `jaxpr` has more inputs in front, or more outputs behind."""
    more_in = len(jaxpr.in_avals) - len(params["in_shardings"])
    more_out = len(jaxpr.out_avals) - len(params["out_shardings"])
    return params | {
        "jaxpr": jaxpr,
        "in_shardings": (_UNSPECIFIED,) * more_in + tuple(params["in_shardings"]),
        "in_layouts": (None,) * more_in + tuple(params["in_layouts"]),
        "donated_invars": (False,) * more_in + tuple(params["donated_invars"]),
        "out_shardings": tuple(params["out_shardings"]) + (_UNSPECIFIED,) * more_out,
        "out_layouts": tuple(params["out_layouts"]) + (None,) * more_out,
    }


def checks_in(equations: Sequence[Equation], depth: int = 0) -> Iterator[tuple[Equation, int]]:
    """Yield every check in `equations`, with the number of loops and `shard_map`s around it."""
    for equation in filter(has_checks, equations):
        if equation.primitive is check_p:
            yield equation, depth
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from checks_in(jaxpr.eqns, depth + (equation.primitive.name in _POSITIONS))


def first_site(equations: Sequence[Equation]) -> object:
    """Return the line of the first check in `equations`, for an error."""
    return next((check.params["site"] for check, _ in checks_in(equations)), "an unknown line")


@dataclasses.dataclass(frozen=True)
class Walk(abc.ABC):
    """Evaluates jaxprs, and threads what their checks give through loops, branches and calls."""

    inputs: Values = ()  # What the walk itself must pass into each inner jaxpr.
    enclosing: tuple[str, ...] = ()  # The loops and `shard_map`s around this jaxpr, outermost first.
    manual_axes: tuple[Hashable, ...] = ()  # The mesh axes along which a result must be typed as varying.

    @abc.abstractmethod
    def check(self, operands: Values, site: Any, lanes: int) -> Sequence[object]:
        """Evaluate one check, and return what `merge` should get for it."""

    @abc.abstractmethod
    def other(self, equation: Equation, args: Values) -> Result:
        """Evaluate an equation that holds a check, and whose primitive this class does not know."""

    def blank(self) -> Values:
        """Return the walk's result for a jaxpr with no check."""
        return []

    def merge(self, found: Sequence[Any]) -> Values:
        """Return one result, given those of a jaxpr's equations."""
        return []

    def after_iteration(self, found: Values, new: Values, position: Values) -> Values:
        """Return a loop's result so far, given that of the iterations before and that of this one."""
        return []

    def across_shards(self, rows: Values) -> Values:
        """Return a `shard_map`'s result, given those of its shards stacked as rows."""
        return []

    def run(self, jaxpr: Internal, args: Values) -> Result:
        """Evaluate `jaxpr`, and return its outputs and the walk's result."""
        found: list[Internal] = []

        def rule(equation: Equation, inputs: Values) -> Values:
            if not has_checks(equation):
                return jaxprs.bind(equation, inputs)
            outputs, new = self._enter(equation, inputs)
            found.extend(new)
            return outputs

        return jaxprs.evaluate(jaxpr, args, rule), self.merge(found)

    def staged(self, jaxpr: Internal) -> Jaxpr:
        """Return `jaxpr` as this walk runs it: with `inputs` first, and the walk's result last."""

        def run(*args: Internal) -> Values:
            count = len(self.inputs)
            outputs, found = dataclasses.replace(self, inputs=args[:count]).run(jaxpr, args[count:])
            return [*outputs, *found]

        return stage(
            run, [*map(jax.typeof, self.inputs), *(v.aval for v in jaxprs.opened(jaxpr).invars)], jaxpr
        )

    def _enter(self, equation: Equation, args: Values) -> tuple[Values, Sequence[object]]:
        """Evaluate an equation that holds a check."""
        name = equation.primitive.name
        params = equation.params
        match name:
            case check_p.name:
                return [], self.check(args, **params)
            case "scan":
                return self._inside(name)._scan(args, **params)
            case "while":
                return self._inside(name)._while(args, **params)
            case "shard_map":
                return self._inside(name)._shard_map(args, **params)
            case "jit":
                params = jit_params(params, self.staged(params["jaxpr"]))
                args = [*self.inputs, *args]
            case "cond":
                params = params | {"branches": tuple(map(self.staged, params["branches"]))}
                args = [args[0], *self.inputs, *args[1:]]
            case "remat2":  # Its jaxpr is an open one, so constants have to become inputs.
                body: Internal = self.staged(params["jaxpr"])
                added = [*body.consts, *self.inputs]
                params = params | {"jaxpr": _partial_eval.convert_constvars_jaxpr(body.jaxpr)}
                if isinstance(params["prevent_cse"], tuple):
                    params["prevent_cse"] = (False,) * len(added) + params["prevent_cse"]
                args = [*added, *args]
            case _:
                return self.other(equation, args)
        outputs = equation.primitive.bind(*args, **params)
        return outputs[: len(equation.outvars)], outputs[len(equation.outvars) :]

    def _inside(self, primitive: str) -> Self:
        return dataclasses.replace(self, enclosing=(*self.enclosing, _POSITIONS[primitive]))

    def _scan(
        self, args: Values, *, jaxpr: Internal, length: int, reverse: bool, unroll: int, **split: Internal
    ) -> Result:
        """Evaluate a `scan`, with the walk's result and the iteration's number added to its carry."""
        if "ft_in" in split:  # Newer releases describe the operands as a tree.
            num_consts, num_carry, _ = map(len, split["ft_in"].unpack())
        else:
            num_consts = split["num_consts"]
            num_carry = split["num_carry"]
        consts = args[:num_consts]
        rest = list(args[num_consts:])

        def step(state: Internal, xs: Values) -> tuple[Internal, Values]:
            carry, found, position = state
            outputs, new = self.run(jaxpr, [*consts, *carry, *xs])
            following = [i - 1 if reverse else i + 1 for i in position]
            state = outputs[:num_carry], self.after_iteration(found, new, position), following
            return state, outputs[num_carry:]

        blank = self.blank()
        first = length - 1 if reverse else 0
        start = rest[:num_carry], blank, [jnp.int32(first) for _ in blank]
        (carry, found, _), ys = lax.scan(step, start, rest[num_carry:], length, reverse, unroll)
        return [*carry, *ys], found

    def _while(
        self,
        args: Values,
        *,
        cond_jaxpr: Internal,
        body_jaxpr: Internal,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> Result:
        """Evaluate a `while_loop`, with the walk's result and the iteration's number added to its carry."""
        cond_consts = args[:cond_nconsts]
        rest = args[cond_nconsts:]
        body_consts = rest[:body_nconsts]
        carry = list(rest[body_nconsts:])

        # A condition has no way to return a record, so it is evaluated at the end of the body.
        def test(carry: Values, found: Values, position: Values) -> Internal:
            (is_running,), new = self.run(cond_jaxpr, [*cond_consts, *carry])
            return jnp.asarray(is_running), carry, self.after_iteration(found, new, position), position

        def step(state: Internal) -> Internal:
            is_running, carry, found, position = state
            outputs, new = self.run(body_jaxpr, [*body_consts, *carry])
            if is_running.ndim:  # Under vmap, a lane that has ended keeps its values.
                outputs = [
                    jnp.where(jnp.expand_dims(is_running, range(is_running.ndim, jnp.ndim(old))), output, old)
                    for output, old in zip(outputs, carry, strict=True)
                ]
            return test(outputs, self.after_iteration(found, new, position), [i + 1 for i in position])

        blank = self.blank()
        start = test(carry, blank, [jnp.int32(0) for _ in blank])
        _, carry, found, _ = lax.while_loop(lambda state: state[0].any(), step, start)
        return carry, found

    def _shard_map(
        self,
        args: Values,
        *,
        jaxpr: Internal,
        mesh: Internal,
        in_specs: Sequence[PartitionSpec],
        out_specs: Sequence[PartitionSpec],
        **params: Internal,
    ) -> Result:
        """Evaluate a `shard_map`, in which each shard also returns the walk's result."""
        axes = tuple(axis for axis in mesh.axis_names if axis in params["newly_manual_axes"])
        manual_axes = (*self.manual_axes, *axes) if params["check_vma"] else ()

        def per_shard(inputs: Values, *args: Internal) -> Result:
            outputs, found = dataclasses.replace(self, inputs=inputs, manual_axes=manual_axes).run(
                jaxpr, args
            )
            return tuple(outputs), [words[None] for words in found]

        outputs, rows = jax.shard_map(
            per_shard,
            mesh=mesh,
            in_specs=(PartitionSpec(), *in_specs),
            out_specs=(tuple(out_specs), PartitionSpec(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )(self.inputs, *args)
        return outputs, self.across_shards(rows)
