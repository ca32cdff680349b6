"""Reads from a program's jaxpr what its compiled form no longer shows."""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxplace._jax import broadcasts, jaxprs
from jaxplace._jax.jaxprs import Equation, Jaxpr
from jaxplace._jax.private import Internal
from jaxplace._model.labels import PINNED
from jaxplace._model.programs import OFFLOAD, RELOAD, Collective
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._runtime import stack


class Contents(NamedTuple):
    """What a jaxpr shows of a program."""

    operations: int = 0
    donors: tuple[str, ...] = ()  # The jitted functions inside it that donate. JAX ignores their donation.
    offloads: tuple[Collective, ...] = ()  # Its transfers to and from pinned host memory, by line.
    has_broadcast: bool = False  # Of a column against a row.
    expert_copies: frozenset[int] = frozenset()  # The sizes that its `ragged_dot`s take, if they are dense.
    jaxpr: Callable[[], Jaxpr | None] = lambda: None  # A weak reference, as it may close over arrays.


def of(jaxpr: Internal) -> Contents:
    """Count a jaxpr's operations, and find its inner donations and its offloading."""
    equations = list(jaxprs.equations(jaxpr))
    donors = (
        e.params["name"] for e in equations if e.primitive.name == "jit" and any(e.params["donated_invars"])
    )
    sums: dict[tuple[str, Site], list[int]] = collections.defaultdict(lambda: [0, 0])
    if any(equation.primitive.name == "device_put" for equation in equations):
        for kind, equation, nbytes, runs in _offloads(jaxpr, 1):
            total = sums[kind, _site(equation)]
            total[0] += nbytes * runs
            total[1] += runs
    offloads = tuple(Collective(kind, site, *total) for (kind, site), total in sums.items())
    return Contents(
        len(equations),
        tuple(dict.fromkeys(donors)),
        offloads,
        any(broadcasts.column_side(equation) is not None for equation in equations),
        frozenset(size for equation in equations for size in _expert_copies(equation)),
        weakref.ref(jaxpr),
    )


def _expert_copies(equation: Equation) -> set[int]:
    """Return the elements of a `ragged_dot`'s input and output, each with a copy for every expert."""
    if not equation.primitive.name.startswith("ragged_dot"):
        return set()
    rows, weights, groups, *_ = map(jaxprs.type_of, equation.invars)
    result = jaxprs.type_of(equation.outvars[0])
    if result.ndim != rows.ndim:  # It is the weights' gradient.
        return set()
    return {groups.shape[-1] * each.size for each in (rows, result)} - {weights.size}


def _offloads(jaxpr: Internal, runs: int) -> Iterator[tuple[str, Equation, int, int]]:
    """Yield each transfer to or from host memory: its direction, equation, bytes and number of runs."""
    for equation in jaxprs.opened(jaxpr).eqns:
        if equation.primitive.name == "device_put":
            for value, target in zip(equation.invars, equation.params["devices"], strict=True):
                aval = jaxprs.type_of(value)
                kind = getattr(target, "memory_kind", None)
                was_on_host = aval.memory_space == jax.memory.Space.Host
                to_host = target == jax.memory.Space.Host or kind == PINNED
                if to_host != was_on_host and (kind or isinstance(target, jax.memory.Space)):
                    direction = OFFLOAD if to_host else RELOAD
                    yield direction, equation, aval.size * aval.dtype.itemsize, runs
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs.inside(equation):
            yield from _offloads(inner, runs * trips)


def _site(equation: Equation) -> Site:
    """Return the innermost line of the user's in the traceback of an equation."""
    traceback: Internal = equation.source_info.traceback
    if traceback:
        for frame in traceback.frames:
            if stack.owner(frame.file_name) is stack.Owner.USER:
                return stack.at(frame.file_name, frame.line_num, frame.function_name)
    return UNKNOWN
