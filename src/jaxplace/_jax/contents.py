"""What a program's jaxpr shows, and its compiled form no longer does."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxplace._jax import jaxprs, private
from jaxplace._jax.jaxprs import Equation
from jaxplace._jax.types import Internal, Leaf
from jaxplace._model.labels import PINNED
from jaxplace._model.programs import OFFLOAD, RELOAD, Collective
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._runtime import stack

_jaxprs_in_params = private.lookup("core", "jaxprs_in_params")


class Contents(NamedTuple):
    operations: int = 0
    donors: tuple[str, ...] = ()  # The jitted functions inside that donate, which there counts for nothing.
    offloads: tuple[Collective, ...] = ()


def of(jaxpr: Internal) -> Contents:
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
    return Contents(len(equations), tuple(dict.fromkeys(donors)), offloads)


def constants(jaxpr: Internal) -> Iterator[Leaf]:
    """The closed-over arrays that JAX writes into the program itself, unless it passes them as arguments."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxprs.equations(jaxpr):
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from getattr(inner, "consts", ())


def _offloads(jaxpr: Internal, runs: int) -> Iterator[tuple[str, Equation, int, int]]:
    for equation in jaxprs.opened(jaxpr).eqns:
        if equation.primitive.name == "device_put":
            for value, target in zip(equation.invars, equation.params["devices"], strict=True):
                kind = getattr(target, "memory_kind", None)
                was_on_host = value.aval.memory_space == jax.memory.Space.Host
                to_host = target == jax.memory.Space.Host or kind == PINNED
                if to_host != was_on_host and (kind or isinstance(target, jax.memory.Space)):
                    yield (
                        OFFLOAD if to_host else RELOAD,
                        equation,
                        value.aval.size * value.aval.dtype.itemsize,
                        runs,
                    )
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in _jaxprs_in_params(equation.params):
            yield from _offloads(inner, runs * trips)


def _site(equation: Equation) -> Site:
    traceback: Internal = equation.source_info.traceback
    everything = traceback.frames if traceback else []
    frames = (frame for frame in everything if stack.owner(frame.file_name) is stack.Owner.USER)
    frame = next(frames, None)
    return stack.at(frame.file_name, frame.line_num, frame.function_name) if frame else UNKNOWN
