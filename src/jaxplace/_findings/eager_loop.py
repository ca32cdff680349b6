"""Finds loops that dispatch many operations one by one at every step."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxplace._findings.rule import Evidence, Rule
from jaxplace._model.events import Call, Repetition, Visit
from jaxplace._model.findings import Related
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Site
from jaxplace._model.steps import main_loop

_MANY_IN_THE_LOOP = 30  # Operations a step, over all the loop's lines.
_MANY_ON_ONE_LINE = 10
_FEWEST_STEPS = 8
_SECONDS_AN_OPERATION = 3e-5  # For ranking only.
# The functions in which Flax, Equinox and Haiku make a layer's parameters.
_INITIALISER = re.compile(r"(^|_)init(_|$)|^(param|get_parameter)$")
# Half their share of the operations in `init` of a Flax transformer, which was measured as 38%.
_INITIALISING_SHARE = 0.19


class _EagerLine:
    """One line's eager operations on the accelerator: how many they were, and when they ran."""

    def __init__(self, tallies: list[Tally[Call]]) -> None:
        self.site = max(tallies, key=lambda tally: tally.count).site
        self.count = sum(tally.count for tally in tallies)
        self.initialising = sum(
            tally.count
            for tally in tallies
            if tally.site.library and _INITIALISER.search(tally.site.library.function)
        )
        self.first = min(tally.first for tally in tallies)
        self.last = max(tally.last for tally in tallies)

    def overlaps(self, first: float, last: float) -> bool:
        """Return whether the line was running between these two times."""
        return first < self.last and self.first < last


def detect(recording: Recording) -> Iterator[Evidence]:
    found = (evidence for process in recording.processes for evidence in _of_process(process))
    yield from {evidence.site.location: evidence for evidence in found}.values()


def _of_process(process: Process) -> Iterator[Evidence]:
    """Yield evidence for each eager loop of one process, on the loop's busiest line."""
    by_line = collections.defaultdict(list)
    for tally in process.of(Call):
        if not tally.event.jitted and on_accelerator(tally.event.devices) and tally.site.file and tally.last:
            by_line[tally.site.location].append(tally)
    lines = sorted(map(_EagerLine, by_line.values()), key=lambda line: -line.count)
    while lines:
        busiest = lines[0]
        # The lines of one loop run at the same time. Set-up code ends before it begins.
        loop = [line for line in lines if line is busiest or busiest.overlaps(line.first, line.last)]
        lines = [line for line in lines if line not in loop]
        steps = _steps(process, busiest, loop)
        count = sum(line.count for line in loop)
        is_busy = count >= _MANY_IN_THE_LOOP * steps and busiest.count >= _MANY_ON_ONE_LINE * steps
        # A loop that builds a model goes over its layers, once, and takes no steps.
        builds_model = sum(line.initialising for line in loop) >= _INITIALISING_SHARE * count
        if steps < _FEWEST_STEPS or not is_busy or builds_model:
            continue
        on_line = round(busiest.count / steps)
        in_loop = round(count / steps)
        message = f"This line dispatches {on_line:,} operations a step, one by one"
        if in_loop > on_line:
            message += f", of the loop's {in_loop:,}"
        others = [line for line in loop[1:4] if line.count >= _MANY_ON_ONE_LINE * steps]
        related = tuple(Related.at(line.site, f"{round(line.count / steps):,} more from") for line in others)
        yield Evidence(busiest.site, f"{message}.", count, related=related, remedy=_remedy(busiest.site))


def _steps(process: Process, busiest: _EagerLine, lines: Sequence[_EagerLine]) -> int:
    """Return how many steps the loop of these `lines` took, or 0 if they do not run at every step.

    That is the calls of the jitted step if one runs meanwhile, or else how often the lines were entered.
    """
    if loop := main_loop(process):
        calls = [tally for tally in process.of(Call) if loop.makes(tally.event)]
        first = min(tally.first for tally in calls)
        last = max(tally.last for tally in calls)
        if busiest.overlaps(first, last):
            # Work that is done now and then, such as an evaluation, is not at every step. A line that is
            # entered once is the loop's only eager one.
            visits = _visits(process, busiest)
            return loop.steps if 4 * visits >= loop.steps or visits == 1 else 0
        if busiest.last <= first:
            return 0
    if steps := _fewest_steps(_visits(process, line) for line in lines):
        return steps
    repetitions = (tally for tally in process.of(Repetition) if tally.site.location == busiest.site.location)
    return _fewest_steps(tally.count + 1 for tally in repetitions)


def _fewest_steps(counts: Iterable[int]) -> int:
    """Return the smallest of `counts` that is enough for a loop, or 0."""
    return min((count for count in counts if count >= _FEWEST_STEPS), default=0)


def _visits(process: Process, line: _EagerLine) -> int:
    """Return how often eager work moved to this line from another."""
    return sum(tally.count for tally in process.of(Visit) if tally.site.location == line.site.location)


def _remedy(site: Site) -> str:
    """Return a remedy in the spelling of the library that does the work, if it is a known one."""
    library = site.library.module if site.library else ""
    if library.startswith(("flax.nnx.", "equinox.")):
        transform = "nnx.jit" if library.startswith("flax") else "eqx.filter_jit"
        return f"Move this line into the step's function, and decorate that with `{transform}`."
    if library.startswith("optax."):
        return (
            "Move the optimiser's `update`, and `optax.apply_updates`, into the function that `jax.jit` "
            "compiles."
        )
    return ""


RULE = Rule(
    name="eager-loop",
    summary="Every step dispatches a great many small operations, one by one.",
    why=(
        "Outside `jax.jit`, each operation is a program of its own. The host takes longer to launch a "
        "small one than the accelerator takes to run it, and nothing is fused."
    ),
    remedy="Move this line into a function that `jax.jit` compiles.",
    bad="params = [jnp.ones(8)] * 20\nfor _ in range(10):\n"
    "    grads = [jnp.cos(p) for p in params]\n    params = [p - 0.1 * g for p, g in zip(params, grads)]",
    good="step = jax.jit(lambda params: [p - 0.1 * jnp.cos(p) for p in params])\n"
    "params = [jnp.ones(8)] * 20\nfor _ in range(10):\n    params = step(params)",
    detect=detect,
    cost=lambda finding: finding.count * _SECONDS_AN_OPERATION,
    follows_misplacement=True,
)
