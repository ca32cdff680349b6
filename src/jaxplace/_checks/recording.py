"""Rewrites a finished program so that its checks become one more output: its record."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxplace._checks import record
from jaxplace._checks.message import Site
from jaxplace._jax import jaxprs
from jaxplace._jax.checks.primitive import refuse
from jaxplace._jax.checks.walk import Result, Walk, checks_in, first_site
from jaxplace._jax.jaxprs import Equation, Jaxpr, Values

# Primitives that just call their `call_jaxpr`. Differentiation is over, so custom rules are too.
_CALLS = {"call", "closed_call", "custom_jvp_call", "custom_vjp_call"}
# Primitives whose own evaluation rule just calls their jaxprs, and so can be traced.
_SELF_EVALUATING = {"custom_linear_solve", "custom_vmap_call", "eval_jaxpr", "linear_call", "remat_opt"}


class _Coded(NamedTuple):
    """A record, and what to multiply its code by."""

    words: jax.Array
    factor: int


@dataclasses.dataclass(frozen=True)
class Recorder(Walk):
    """A walk that makes the checks of a program into a record. No transform may follow it."""

    width: int = 0  # Of the record, in words.
    layouts: list[record.Layout] = dataclasses.field(default_factory=list)  # Of the checks met so far.

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Recorder":
        """Return a recorder whose record is wide enough for any check in `jaxpr`."""
        widths = (
            depth + record.Layout.of(list(map(jaxprs.type_of, check.invars)), **check.params).width
            for check, depth in checks_in(jaxpr.eqns)
        )
        return cls(width=max(widths, default=1))

    def blank(self) -> Values:
        return [record.varying(jnp.zeros(self.width, record.WORD), self.manual_axes)]

    def check(self, operands: Values, site: Site, lanes: int) -> list[_Coded]:
        operands = [jnp.asarray(x) for x in operands]
        if not operands[0].size:
            return []
        self.layouts.append(record.Layout.of(operands, site, lanes, self.enclosing))
        words = record.check(*operands, lanes=lanes, depth=len(self.enclosing), width=self.width)
        return [_Coded(words, len(self.layouts))]

    def merge(self, found: Sequence[jax.Array | _Coded]) -> Values:
        if not found:
            return self.blank()
        # A check comes with the code that it should have. A record from an inner jaxpr has its own already.
        coded = [part if isinstance(part, _Coded) else _Coded(part, 1) for part in found]
        records, factors = zip(*coded, strict=True)
        return [record.varying(record.earliest_of(records, factors), self.manual_axes)]

    def after_iteration(self, found: Values, new: Values, position: Values) -> Values:
        return [record.earliest(found[0], record.at_position(new[0], position[0], len(self.enclosing) - 1))]

    def across_shards(self, rows: Values) -> Values:
        return [record.at_position(*record.earliest_row(rows[0]), len(self.enclosing) - 1)]

    def other(self, equation: Equation, args: Values) -> Result:
        name = equation.primitive.name
        if name in _CALLS:
            return self.run(equation.params["call_jaxpr"], args)
        if name not in _SELF_EVALUATING:
            refuse(first_site([equation]), name)
        evaluate = functools.partial(equation.primitive.impl, **equation.params)
        return self.run(jax.make_jaxpr(evaluate)(*args), args)
