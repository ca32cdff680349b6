"""Finds functions that are compiled again and again, and says what changed each time."""

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._findings.rule import Evidence, Rule
from jaxplace._model.events import Call, Compile
from jaxplace._model.labels import on_accelerator
from jaxplace._model.programs import Argument, Program, Static
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line, installed_path
from jaxplace._text import plural

_MANY = 8  # Compilations for different shapes or static values, each hardly used.
_FAR_TOO_MANY = 20  # However much each is used.
_MANY_OF_THE_SAME = 4  # Of a small program, with nothing different that matters.
_WELL_USED = 10  # Calls for each compilation.
# Any one of these three makes a program large.
_LARGE_OPERATIONS = 200
_LARGE_BYTES = 64 * 2**20
_LARGE_SECONDS = 2.0
_CONTROL_FLOW = {"scan", "while", "cond"}  # Eager control flow is compiled like a jitted function.

_REMEDIES = {
    "function": (
        "Call `jax.jit` once, outside the loop, on a function that is defined once. Pass what changes "
        "as an argument, in `static_argnames` if it is a shape."
    ),
    "object": (
        "Make that object once and reuse it. An optimiser or a function that is made anew is never equal "
        "to the last one."
    ),
    "shape": "Pad that argument to one shape, or to a few buckets such as powers of two.",
    "value": "Pass that value as an ordinary argument, not a static one, or let it take only a few values.",
    "type": (
        "Give it at first the type that it has later, as with `jnp.zeros((), jnp.int32)` in place of `0`."
    ),
    "sharding": "Put it where the function's result will be before the first call, with `jax.device_put`, or "
    "fix the result's place with `out_shardings`.",
}


class _Change(NamedTuple):
    """What differs between two compilations of one function."""

    cause: str  # A key of `_REMEDIES`.
    why: str  # A clause, to follow "because".


class _Recompilation(NamedTuple):
    program: Program
    change: _Change
    earlier_calls: int  # How often the compilation before it was called.


def detect(recording: Recording) -> Iterator[Evidence]:
    found = (
        evidence
        for process in recording.processes
        for evidence in (*_of_jit(process), *_of_control_flow(process))
    )
    yield from {evidence.site.location: evidence for evidence in found}.values()


def _of_jit(process: Process) -> Iterator[Evidence]:
    """Yield evidence for each jitted function that one process compiled needlessly."""
    calls = collections.Counter[int | None]()
    for tally in process.of(Call):
        if on_accelerator(tally.event.devices):
            calls[tally.event.program] += tally.count
    by_function = collections.defaultdict(list)
    for number, program in sorted(process.programs.items()):
        if program.compiled_at >= process.started and calls[number]:
            by_function[program.function, program.definition].append((program, calls[number]))
    for compilations in by_function.values():
        if evidence := _of_function(process, compilations):
            yield evidence


def _of_function(process: Process, compilations: Sequence[tuple[Program, int]]) -> Evidence | None:
    """Return evidence of the commonest needless change among one function's programs and their calls."""
    by_cause = collections.defaultdict[tuple[Line, str], list[_Recompilation]](list)
    for (before, calls), (after, _) in itertools.pairwise(compilations):
        if change := _change(before, after):
            by_cause[after.site.location, change.cause].append(_Recompilation(after, change, calls))
    for again in sorted(by_cause.values(), key=len, reverse=True):
        program, change, _ = again[-1]
        uses = sum(each.earlier_calls for each in again) / len(again)
        if not _is_needless(change.cause, len(again) + 1, uses, program):
            continue
        # A trace describes only so many programs. Compilations past that limit are only counted.
        line = program.site.location
        counted = sum(
            tally.count
            for tally in process.of(Compile)
            if tally.site.location == line and tally.event.function == program.function
        )
        described = sum(each.site.location == line for each, _ in compilations)
        count = len(again) + max(0, counted - described)
        seconds = sum(each.program.compile_seconds for each in again) * count / len(again)
        message = f"{program.function} was compiled {plural(count, 'more time')}, because {change.why}."
        return Evidence(program.site, message, count, seconds=seconds, remedy=_remedy(change.cause, program))
    return None


def _remedy(cause: str, program: Program) -> str:
    frame = program.site.library
    if cause in ("object", "function") and frame and frame.function == "fori_collect":  # NumPyro's sampler.
        return (
            "Put the whole fit, from `MCMC(..., progress_bar=False)` to `get_samples()`, in one function "
            "for `jax.jit`."
        )
    return _REMEDIES[cause]


def _is_needless(cause: str, compilations: int, uses: float, program: Program) -> bool:
    """Return whether so many compilations for one cause, each called `uses` times, are worth a finding."""
    if cause in ("shape", "value"):
        return compilations >= _FAR_TOO_MANY or (compilations >= _MANY and uses < _WELL_USED)
    is_large = (
        program.operations >= _LARGE_OPERATIONS
        or program.argument_bytes >= _LARGE_BYTES
        or program.compile_seconds >= _LARGE_SECONDS
    )
    if cause in ("type", "sharding"):  # A first call whose result differs from its own argument.
        return uses <= 1 and (is_large or compilations >= _MANY)
    if program.site.library and not program.arguments:
        return False  # A library is making arrays, as Keras does with an initialiser for each variable.
    may_be_a_librarys = cause == "function" or installed_path(program.definition)
    if may_be_a_librarys and program.site.library and compilations < _MANY:
        return False  # A library may build a few for each run of it, which is not the caller's choice.
    return compilations >= _MANY_OF_THE_SAME or (is_large and (cause == "object" or compilations > 2))


def _change(before: Program, after: Program) -> _Change | None:
    """Return what made JAX compile `after`, or None if the two programs do different jobs."""
    if len(before.arguments) != len(after.arguments):
        return None
    is_same_line = after.site.location == before.site.location
    pairs = list(zip(before.arguments, after.arguments, strict=True))
    if reshaped := [(old, new) for old, new in pairs if old.shape != new.shape]:
        return _shape_change(reshaped) if is_same_line else None
    if before.identity != after.identity:
        if is_same_line and before.output_bytes == after.output_bytes:
            return _Change("function", "`jax.jit` is given a new function object each time")
        return None
    changes = itertools.chain(
        map(_static_change, before.statics, after.statics), itertools.starmap(_argument_change, pairs)
    )
    return next(filter(None, changes), None)


def _shape_change(reshaped: Sequence[tuple[Argument, Argument]]) -> _Change | None:
    """Return the change if the arguments look like batches of changing sizes.

    Batches keep their rank and most of their axes. The leaves of a model differ in every way.
    """
    if any(len(old.shape) != len(new.shape) for old, new in reshaped):
        return None
    if all(sum(map(operator.ne, old.shape, new.shape)) > max(1, len(old.shape) - 2) for old, new in reshaped):
        return None
    old, new = reshaped[0]
    return _Change("shape", f"the shape of `{new.path}` keeps changing, as from {old.shape} to {new.shape}")


def _static_change(old: Static, new: Static) -> _Change | None:
    what = f"the static argument `{new.name}`" if new.is_argument else f"a static field of `{new.name}`"
    if old.digest_without_addresses != new.digest_without_addresses:
        values = f", as from {old.text} to {new.text}" if old.text and new.text else ""
        return _Change("value", f"{what} keeps changing{values}")
    if old.digest != new.digest:
        return _Change("object", f"{what} holds a new object or function that looks just like the last")
    return None


def _argument_change(old: Argument, new: Argument) -> _Change | None:
    if (old.dtype, old.weak_type) != (new.dtype, new.weak_type):
        return _Change("type", f"`{new.path}` was {_type(old)} and then {_type(new)}")
    if old.sharding and new.sharding and old.sharding != new.sharding:
        return _Change("sharding", f"`{new.path}` was on {old.sharding} and then on {new.sharding}")
    if old.committed and not new.committed:
        return _Change("sharding", f"`{new.path}` was committed and then uncommitted")
    if new.committed and not old.committed:
        return _Change("sharding", f"`{new.path}` was uncommitted and then committed")
    return None


def _type(argument: Argument) -> str:
    return f"weakly typed {argument.dtype}" if argument.weak_type else argument.dtype


def _of_control_flow(process: Process) -> Iterator[Evidence]:
    """Yield evidence for each `scan`, `while` or `cond` that is compiled anew outside `jax.jit`."""
    for tally in process.of(Compile):
        name = tally.event.function
        if name in _CONTROL_FLOW and not tally.event.jitted and tally.count >= _FAR_TOO_MANY:
            message = (
                f"`{name}` was compiled {tally.count:,} times, outside `jax.jit`. It is compiled for each "
                "new body."
            )
            remedy = "Put the call inside a function that is given to `jax.jit` once."
            yield Evidence(tally.site, message, tally.count, seconds=tally.seconds, remedy=remedy)


RULE = Rule(
    name="recompile",
    summary="One function is compiled again for no good reason.",
    why=(
        "JAX compiles a function for each new shape, dtype, sharding and static value, and for each new "
        "function object. The accelerator idles meanwhile, often for longer than thousands of steps take."
    ),
    remedy=_REMEDIES["function"],
    bad="x = jnp.ones(8)\nfor i in range(10):\n    x = jax.jit(lambda x: x * i)(x)",
    good="x, scale = jnp.ones(8), jax.jit(lambda x, i: x * i)\nfor i in range(10):\n    x = scale(x, i)",
    detect=detect,
    lint=True,
    cost=lambda finding: finding.seconds,
    is_timed=True,
)
