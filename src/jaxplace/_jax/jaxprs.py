"""Walks, prunes and evaluates jaxprs, in the same way on every release of JAX."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol, cast

import jax
from jax.core import ShapedArray
from jax.extend import core

from jaxplace._jax import private
from jaxplace._jax.private import Internal

_source_info = private.lookup("source_info_util")
_jaxprs_in_params = private.lookup("core", "jaxprs_in_params")
_dce_jaxpr = private.lookup("interpreters.partial_eval", "dce_jaxpr")

Equation = core.JaxprEqn
Atom = core.Var | core.Literal
Values = Sequence[jax.Array]
Rule = Callable[[Equation, Values], Values]


class Jaxpr(Protocol):
    """A jaxpr with its constants: a `ClosedJaxpr` on older releases, and a `Jaxpr` on newer ones."""

    @property
    def eqns(self) -> list[Equation]: ...
    @property
    def in_avals(self) -> Sequence[ShapedArray]: ...
    @property
    def out_avals(self) -> Sequence[ShapedArray]: ...
    @property
    def effects(self) -> Collection[object]: ...


# Given a jaxpr and its constants. Newer releases have one class for both.
close: Callable[..., Jaxpr] = getattr(core, "ClosedJaxpr", core.Jaxpr)


def opened(jaxpr: Internal) -> core.Jaxpr:
    """Return a jaxpr without the `ClosedJaxpr` that older releases wrap it in."""
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def type_of(atom: Atom) -> ShapedArray:
    """Return the type of a variable or a literal. That of a token has no shape and no dtype."""
    return cast(ShapedArray, atom.aval)


def inside(equation: Equation) -> list[core.Jaxpr]:
    """Return the jaxprs that an equation calls, such as a loop's body."""
    return list(_jaxprs_in_params(equation.params))


def bind(equation: Equation, args: Values) -> Values:
    """Apply an equation's primitive to `args`, and return its outputs."""
    outputs = equation.primitive.bind(*args, **equation.primitive.get_bind_params(equation.params))
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def evaluate(closed: Internal, args: Values, rule: Rule) -> Values:
    """Run a jaxpr with `rule` in place of `bind`. Each equation keeps its source line and its settings."""
    jaxpr = opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args], strict=True))

    def read(atoms: Sequence[Atom]) -> Values:
        return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        names = _source_info.current_name_stack() + equation.source_info.name_stack
        with (
            _source_info.user_context(equation.source_info.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            known.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def equations(jaxpr: Internal) -> Iterator[Equation]:
    """Yield every equation, at any depth. A jaxpr that is called many times is walked once."""
    pending = [opened(jaxpr)]
    seen = set()
    while pending:
        inner = pending.pop()
        if id(inner) not in seen:
            seen.add(id(inner))
            for equation in inner.eqns:
                yield equation
                pending += _jaxprs_in_params(equation.params)


def constants(jaxpr: Internal) -> Iterator[jax.Array]:
    """Yield the closed-over arrays that JAX builds into a program, unless it passes them as arguments."""
    yield from getattr(jaxpr, "consts", ())
    for equation in equations(jaxpr):
        for parameter in equation.params.values():
            candidates = parameter if isinstance(parameter, tuple) else (parameter,)
            for inner in candidates:
                if hasattr(inner, "eqns"):
                    yield from getattr(inner, "consts", ())


def prune(closed: Internal, outputs: Collection[int]) -> tuple[Jaxpr, list[bool]]:
    """Return the part of a jaxpr that gives the outputs at these positions, and which inputs it needs."""
    used = [position in outputs for position in range(len(closed.out_avals))]
    pruned, needed = _dce_jaxpr(opened(closed), used)
    return close(pruned, closed.consts), needed


def used_inputs(closed: Internal) -> list[bool]:
    """Return, for each input of a jaxpr, whether an output depends on its value."""
    jaxpr = opened(closed)
    used = _dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return list(used[len(used) - len(closed.in_avals) :])
