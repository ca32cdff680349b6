"""`unroll`: does several steps of a compiled loop in each trip, so that fewer kernels are launched."""

import ast
import collections
from collections.abc import Iterator

from jaxplace._fixes import jits, timed
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import kernels, times
from jaxplace._model.kernels import Schedule, ScheduleEntry
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import last_name

FIX = "unroll"

_FORI_LOOP = "jax.lax.fori_loop"
_LOOPS = {"jax.lax.scan", _FORI_LOOP, "haiku.scan"}
_LOOPS |= {f"flax.{api}.{name}" for api in ("linen", "nnx") for name in ("scan", "RNN")}
_CHECKPOINTED_SCAN = "checkpointed_scan"  # What the fix `checkpoint` writes.
_LIBRARIES = (kernels.PRODUCT, kernels.CONVOLUTION, kernels.FFT, kernels.SOLVER)  # Their calls never merge.
_MOST_STEPS = 16  # In a trip. By then a trip's own cost is a sixteenth, and compiling only takes longer.
_MOST_KERNELS = 256  # In an unrolled trip, which also bounds the compiler's work.
_FEWEST_TRIPS = 8


def propose(case: Case) -> Iterator[Proposal]:
    inside: dict[tuple[Module, ast.Call], set[Frame | None]] = collections.defaultdict(set)
    steps: dict[ast.Call, int] = {}
    for schedule in timed.schedules(case):
        frames = [case.frame(site.location) for site in schedule.sites]
        for loop, body in _innermost_loops(schedule):
            if (home := frames[loop.site]) and (call := _call_to_edit(home)):
                inside[home.module, call].update(frames[each.site] for each in [loop, *body])
                most = min(steps.get(call, _MOST_STEPS), _MOST_KERNELS // max(len(body), 1), loop.trips or 1)
                steps[call] = 1 << max(most.bit_length() - 1, 0)
    launches = [(f, p) for f, p in timed.parts(case) if p.kind == times.LAUNCHES and p.work not in _LIBRARIES]
    for (module, call), lines in inside.items():
        if steps[call] > 1:
            editor = Editor(module)
            editor.set_keyword(call, "unroll", str(steps[call]))
            message = f"Do {steps[call]} steps in each trip of this loop, which then launches fewer kernels."
            variant = Variant(message, (editor.change(),))
            seconds = sum(part.seconds for frame, part in launches if frame in lines)
            proposal = Proposal(FIX, str(module.path), call.lineno, 0, (variant,), seconds=seconds)
            yield proposal.safe_unless(_doubt(module, call))


def _innermost_loops(schedule: Schedule) -> Iterator[tuple[ScheduleEntry, list[ScheduleEntry]]]:
    """Yield each long loop of a known length that has no other such inside it, with its body."""

    def is_long(entry: ScheduleEntry) -> bool:
        return entry.kind == kernels.COUNTED_LOOP and (entry.trips or 0) >= _FEWEST_TRIPS

    for loop in (entry for entry, _ in timed.entries(schedule) if is_long(entry)):
        body = [entry for block in loop.links for entry in schedule.blocks[block]]
        if not any(map(is_long, body)):
            yield loop, body


def _call_to_edit(home: Frame) -> ast.Call | None:
    """Return the call that takes `unroll` for the loop of a line."""
    module = home.module
    candidates: list[object] = [*reversed(home.calls)]
    for origin in (origin for call in home.calls for origin in module.origins(call.func)):
        # A layer or a function, which may come from `nn.scan(Cell)(...)` or be under `@nnx.scan(...)`.
        candidates += origin, getattr(origin, "func", None), *getattr(origin, "decorator_list", ())
    if any(last_name(keyword.value) == "unroll" for call in home.calls for keyword in call.keywords):
        candidates += module.calls_named(_CHECKPOINTED_SCAN)  # It passes its own on.
    return next(
        (each for each in candidates if isinstance(each, ast.Call) and _can_unroll(module, each)), None
    )


def _can_unroll(module: Module, call: ast.Call) -> bool:
    has_choice = any(keyword.arg in ("unroll", None) for keyword in call.keywords) or len(call.args) > 5
    is_loop = jits.transform_of(module, call) in _LOOPS or last_name(call.func) == _CHECKPOINTED_SCAN
    return is_loop and not has_choice


def _doubt(module: Module, call: ast.Call) -> str:
    bounds = [module.number(each) for each in call.args[:2]]
    is_fixed = module.callee(call) == _FORI_LOOP and len(bounds) == 2 and None not in bounds
    if jits.transform_of(module, call) == _FORI_LOOP and not is_fixed:
        return "`fori_loop` refuses `unroll` whenever a bound is an array"
    return ""
