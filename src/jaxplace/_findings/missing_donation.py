"""`missing-donation`: a step holds its old state beside the new, though nothing needs the old."""

import collections
from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FREEING, Evidence, Rule, held_cost
from jaxplace._model.events import ArgumentFate, ArgumentNeeded
from jaxplace._model.labels import on_accelerator
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Line, Site
from jaxplace._sizes import format_size

_SHARE_OF_PEAK = 0.1
_FEWEST_SAMPLES = 2
CAUTION = "That deletes the old arrays, so code that keeps them must keep `jax.tree.map(jnp.copy, ...)`."


def detect(recording: Recording) -> Iterator[Evidence]:
    reported: set[tuple[Line, str]] = set()  # Every process of a job makes the same calls.
    for process in recording.processes:
        peaks = (memory.peak for name, memory in process.memory.items() if on_accelerator(name))
        least = max(WORTH_FREEING, _SHARE_OF_PEAK * max(peaks, default=0))
        for program, fates in _steps(process):
            site = fates[0].site
            evidence = _unusable(program) or _missing(process, program, _spent(process, program, fates))
            if evidence and evidence.nbytes >= least and (site.location, program.function) not in reported:
                reported.add((site.location, program.function))
                yield evidence._replace(site=site)


def donatable(process: Process) -> Iterator[tuple[Program, list[Argument]]]:
    """Yield each step that donation would help, with the leaves that are never needed after the call."""
    for program, fates in _steps(process):
        leaves = _spent(process, program, fates)
        if savings(program, leaves) >= WORTH_FREEING:
            yield program, leaves


def needed_parameters(process: Process, program: Program) -> set[str]:
    """Return the parameters that must not be donated.

    Donation is written at the `jit`, so every line that calls the function has a say.
    """

    def is_same_function(number: int) -> bool:
        other = process.programs.get(number, program)
        return other.identity == program.identity

    events: list[ArgumentNeeded | ArgumentFate] = [tally.event for tally in process.of(ArgumentNeeded)]
    # The first call's argument is often kept for its own sake, so only the step's own results count.
    events += [t.event for t in process.of(ArgumentFate) if t.event.source != "new" and not t.event.dropped]
    return {
        event.parameter
        for event in events
        if event.function == program.function and is_same_function(event.program)
    }


def _steps(process: Process) -> Iterator[tuple[Program, list[Tally[ArgumentFate]]]]:
    """Yield the latest program of each line's calls of a function, with the samples of its arguments."""
    by_call = collections.defaultdict(list)
    for tally in process.of(ArgumentFate):
        by_call[tally.site.location, tally.event.function].append(tally)
    for fates in by_call.values():
        program = process.programs.get(fates[-1].event.program)
        if program and _can_be_changed(fates[0].site):
            yield program, fates


def _can_be_changed(site: Site) -> bool:
    """Return whether the user's own code says what is donated."""
    return site.library is None or site.library.module.startswith(("flax.nnx.", "equinox."))


def _spent(process: Process, program: Program, fates: list[Tally[ArgumentFate]]) -> list[Argument]:
    """Return the leaves that the step replaces, and that nothing needs afterwards."""
    carried = collections.Counter[str]()
    for tally in fates:
        if tally.event.source == "carried":
            carried[tally.event.parameter] += tally.count
    replaced = {name for name, count in carried.items() if count >= _FEWEST_SAMPLES}
    spent = replaced - needed_parameters(process, program)
    return [
        leaf for leaf in program.arguments if leaf.parameter in spent and leaf.matches and not leaf.donated
    ]


def savings(program: Program, leaves: list[Argument]) -> int:
    return min(sum(leaf.nbytes for leaf in leaves), program.reusable_bytes)


def _missing(process: Process, program: Program, leaves: list[Argument]) -> Evidence | None:
    if not leaves:
        return None
    nbytes = savings(program, leaves)
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(_users_name(program, leaf) for leaf in leaves))
    message = (
        f"{program.function} returns a new {names}, and this run never used the old again, yet both are held "
        f"during the call. Donating saves up to {format_size(nbytes)} on each device."
    )
    if program.inner_donors:
        message += f" {program.inner_donors[0]} donates, but that counts for nothing inside another `jit`."
    library = program.site.library
    if library and library.module.startswith("equinox."):
        remedy = _equinox_remedy(program, needed_parameters(process, program))
    else:
        remedy = _remedy(program, leaves)
    return Evidence(program.site, message, nbytes=nbytes, remedy=f"{remedy} {CAUTION}")


def _users_name(program: Program, leaf: Argument) -> str:
    return leaf.root if program.site.library or leaf.parameter.startswith("args[") else leaf.parameter


def _equinox_remedy(program: Program, needed: set[str]) -> str:
    """Equinox donates either all the arguments, or all but the first."""
    kept = [leaf for leaf in program.arguments if leaf.parameter in needed]
    if not kept:
        return (
            'Use `eqx.filter_jit(donate="all")`. To keep some arguments, such as the batch, put them '
            'first, in one tuple, and use `donate="all-except-first"`.'
        )
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(leaf.root for leaf in kept))
    if all(leaf.position == 0 for leaf in kept):
        return f'Use `eqx.filter_jit(donate="all-except-first")`, which keeps {names}.'
    return (
        f"The program needs {names} again, so pass that as the first argument, in one tuple, and use "
        '`eqx.filter_jit(donate="all-except-first")`.'
    )


def _remedy(program: Program, leaves: list[Argument]) -> str:
    transform = "`jax.jit`"
    if program.site.library:
        transform = "`nnx.jit`"
    elif program.is_pmap:
        transform = "`jax.pmap`"
    name, value = option(program, leaves)
    return f"Give {program.function}'s {transform} the option `{name}={value}`."


def option(program: Program, leaves: list[Argument]) -> tuple[str, str]:
    """Return the name and the value of `jit`'s option that donates these leaves too."""
    donated = [*leaves, *(argument for argument in program.arguments if argument.donated)]
    if any(leaf.position is None for leaf in donated):
        return "donate_argnames", repr(tuple(dict.fromkeys(leaf.parameter for leaf in donated)))
    positions = sorted({leaf.position or 0 for leaf in donated})
    return "donate_argnums", str(positions[0] if len(positions) == 1 else tuple(positions))


def _unusable(program: Program) -> Evidence | None:
    # Donating a batch that no result resembles does no harm, and libraries do it unasked.
    wasted = [a for a in program.arguments if a.donated and not a.reused and a.obstacle]
    if not wasted:
        return None
    first = max(wasted, key=lambda leaf: leaf.nbytes)
    nbytes = sum(leaf.nbytes for leaf in wasted)
    why = f"the result of that shape {first.obstacle}"
    message = (
        f"`{first.path}` is donated to {program.function}, which cannot use it: {why}. "
        f"So {format_size(nbytes)} on each device is held twice."
    )
    remedy = (
        "Return it with the shape, dtype and sharding that it came with, or make it so before the first call."
    )
    return Evidence(program.site, message, nbytes=nbytes, remedy=remedy)


RULE = Rule(
    name="missing-donation",
    summary="A large input that is never used again doubles the peak, or its donation could not be used.",
    why=(
        "A jitted function writes its results into new memory, so the old state and the new are both held "
        "during the call. An argument that is donated is overwritten in place."
    ),
    remedy="Give `jax.jit` the option `donate_argnums`.",
    bad="step, state = jax.jit(lambda state: state * 0.9), jnp.ones((4096, 4096))\n"
    "for _ in range(10):\n    state = step(state)",
    good="step, state = jax.jit(lambda state: state * 0.9, donate_argnums=0), jnp.ones((4096, 4096))\n"
    "for _ in range(10):\n    state = step(state)",
    detect=detect,
    cost=held_cost,
)
