"""`unroll`: does several steps of a compiled loop in each trip, so that fewer kernels are launched."""

import ast
import collections
from collections.abc import Iterator

from jaxplace._fixes import jits, timed
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import kernels, times
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module

FIX = "unroll"

_FORI_LOOP = "jax.lax.fori_loop"
_LOOPS = {"jax.lax.scan", _FORI_LOOP, "haiku.scan"}
_LOOPS |= {f"flax.{api}.{name}" for api in ("linen", "nnx") for name in ("scan", "RNN")}
_MOST_STEPS = 16  # In a trip. By then a trip's own cost is a sixteenth, and compiling only takes longer.
_MOST_KERNELS = 256  # In an unrolled trip, which also bounds the compiler's work.
_FEWEST_TRIPS = 8


def propose(case: Case) -> Iterator[Proposal]:
    launches: dict[Frame | None, float] = collections.defaultdict(float)
    for frame, part in timed.parts(case):
        launches[frame] += part.seconds if part.kind == times.LAUNCHES else 0
    inside: dict[Frame, set[Frame | None]] = {}
    steps: dict[Frame, int] = {}
    for schedule in timed.schedules(case):
        for entry, _ in timed.entries(schedule):
            home = (
                case.frame(schedule.sites[entry.site].location)
                if entry.kind == kernels.COUNTED_LOOP
                else None
            )
            if home is None or not entry.trips or entry.trips < _FEWEST_TRIPS:
                continue
            body = [each for block in entry.links for each in schedule.blocks[block]]
            if all(each.kind != kernels.COUNTED_LOOP or each.trips == 1 for each in body):  # It is innermost.
                sites = (schedule.sites[each.site] for each in body)
                inside.setdefault(home, {home}).update(case.frame(site.location) for site in sites)
                most = min(steps.get(home, _MOST_STEPS), _MOST_KERNELS // max(len(body), 1), entry.trips)
                steps[home] = 1 << max(most.bit_length() - 1, 0)
    for home, frames in inside.items():
        call = next((call for call in reversed(home.calls) if _can_unroll(home.module, call)), None)
        made = (origin for each in home.calls for origin in home.module.origins(each.func))
        call = call or next((each for each in _transforms(made) if _can_unroll(home.module, each)), None)
        if call and steps[home] > 1:
            editor = Editor(home.module)
            editor.set_keyword(call, "unroll", str(steps[home]))
            message = f"Do {steps[home]} steps in each trip of this loop, which then launches fewer kernels."
            variant = Variant(message, (editor.change(),))
            seconds = sum(launches[frame] for frame in frames)
            proposal = Proposal(FIX, str(home.module.path), call.lineno, 0, (variant,), seconds=seconds)
            yield proposal.safe_unless(_doubt(home.module, call))


def _transforms(origins: Iterator[ast.AST]) -> Iterator[ast.Call]:
    """Yield the calls that made a layer or a function, with the class that `nn.scan(Cell)()` builds."""
    for origin in origins:
        nodes = [origin, getattr(origin, "func", None), *getattr(origin, "decorator_list", ())]
        yield from (node for node in nodes if isinstance(node, ast.Call))


def _can_unroll(module: Module, call: ast.Call) -> bool:
    has_choice = any(keyword.arg in ("unroll", None) for keyword in call.keywords) or len(call.args) > 5
    return jits.transform_of(module, call) in _LOOPS and not has_choice


def _doubt(module: Module, call: ast.Call) -> str:
    bounds = [module.number(each) for each in call.args[:2]]
    if module.callee(call) == _FORI_LOOP and (len(bounds) < 2 or None in bounds):
        return "`fori_loop` refuses `unroll` whenever a bound is an array"
    return ""
