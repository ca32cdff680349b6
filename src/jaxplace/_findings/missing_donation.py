import collections
from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FREEING, Evidence, Rule, groups, held_cost
from jaxplace._model.events import ArgumentFate
from jaxplace._model.labels import on_accelerator
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Recording, Tally
from jaxplace._model.sites import Line, Site
from jaxplace._sizes import format_size

_SHARE_OF_PEAK = 0.1
_FEWEST_SAMPLES = 2


def detect(recording: Recording) -> Iterator[Evidence]:
    def same_call(fate: ArgumentFate) -> tuple[Line, str]:
        return fate.site.location, fate.function

    for group in groups(recording.tallies(ArgumentFate), same_call):
        process = group.processes[0]
        fates = [tally for owner, tally in group.members if owner is process]
        program = process.programs.get(fates[-1].event.program)
        peak = max(
            (memory.peak for name, memory in process.memory.items() if on_accelerator(name)), default=0
        )
        if program and _can_be_changed(group.first.site):
            evidence = _unusable(program) or _missing(program, fates)
            if evidence and evidence.nbytes >= max(WORTH_FREEING, _SHARE_OF_PEAK * peak):
                yield evidence._replace(site=group.first.site)


def _can_be_changed(site: Site) -> bool:
    """Whether the user's own code says what is donated."""
    return site.library is None or site.library.module.startswith(("flax.nnx.", "equinox."))


def _missing(program: Program, fates: list[Tally[ArgumentFate]]) -> Evidence | None:
    carried = collections.Counter[str]()
    for tally in fates:
        carried[tally.event.parameter] += tally.count if tally.event.source == "carried" else 0
    # The first call's argument is often kept for its own sake, so only the step's own results count.
    needed = {t.event.parameter for t in fates if t.event.source != "new" and not t.event.dropped}
    spent = {name for name, count in carried.items() if count >= _FEWEST_SAMPLES} - needed
    leaves = [a for a in program.arguments if a.parameter in spent and a.matches and not a.donated]
    if not leaves:
        return None
    nbytes = min(sum(leaf.nbytes for leaf in leaves), program.reusable_bytes)
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(_users_name(program, leaf) for leaf in leaves))
    message = (
        f"{program.function} returns a new {names}, and the old is never used again, yet both are held "
        f"during the call. Donating saves up to {format_size(nbytes)} on each device."
    )
    if program.inner_donors:
        message += f" {program.inner_donors[0]} donates, but that counts for nothing inside another `jit`."
    return Evidence(program.site, message, nbytes=nbytes, remedy=_remedy(program, leaves))


def _users_name(program: Program, leaf: Argument) -> str:
    return leaf.root if program.site.library or leaf.parameter.startswith("args[") else leaf.parameter


def _remedy(program: Program, leaves: list[Argument]) -> str:
    library = program.site.library.module if program.site.library else ""
    if library.startswith("equinox."):
        return (
            'Use `eqx.filter_jit(donate="all")`. To keep some arguments, such as the batch, put them '
            'first, in one tuple, and use `donate="all-except-first"`.'
        )
    donated = [*leaves, *(argument for argument in program.arguments if argument.donated)]
    transform = "`nnx.jit`" if library else "`jax.pmap`" if program.is_pmap else "`jax.jit`"
    if any(leaf.position is None for leaf in donated):
        option = f"donate_argnames={tuple(dict.fromkeys(leaf.parameter for leaf in donated))!r}"
    else:
        positions = sorted({leaf.position or 0 for leaf in donated})
        option = f"donate_argnums={positions[0] if len(positions) == 1 else tuple(positions)}"
    return f"Give {program.function}'s {transform} the option `{option}`."


def _unusable(program: Program) -> Evidence | None:
    # Donating a batch that no result resembles does no harm, and libraries do it unasked.
    wasted = [a for a in program.arguments if a.donated and not a.reused and a.obstacle]
    if not wasted:
        return None
    first, nbytes = max(wasted, key=lambda leaf: leaf.nbytes), sum(leaf.nbytes for leaf in wasted)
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
        "during "
        "the call. An argument that is donated is overwritten in place."
    ),
    remedy="Give `jax.jit` the option `donate_argnums`.",
    bad="step, state = jax.jit(lambda state: state * 0.9), jnp.ones((4096, 4096))\n"
    "for _ in range(10):\n    state = step(state)",
    good="step, state = jax.jit(lambda state: state * 0.9, donate_argnums=0), jnp.ones((4096, 4096))\n"
    "for _ in range(10):\n    state = step(state)",
    detect=detect,
    cost=held_cost,
)
