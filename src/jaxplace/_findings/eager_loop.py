import collections
from collections.abc import Iterator, Sequence

from jaxplace._findings.rule import Evidence, Rule
from jaxplace._model.events import Call, Repetition, Visit
from jaxplace._model.findings import Related
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Site
from jaxplace._model.steps import main_loop

_MANY = 30  # Operations a step, over all the loop's lines.
_MANY_ON_ONE_LINE = 10
_FEWEST_STEPS = 8
_SECONDS_AN_OPERATION = 3e-5  # For ranking only.


class _Busy:
    """One line's eager operations on the accelerator."""

    def __init__(self, tallies: list[Tally[Call]]) -> None:
        self.site = max(tallies, key=lambda tally: tally.count).site
        self.count = sum(tally.count for tally in tallies)
        self.first = min(tally.first for tally in tallies)
        self.last = max(tally.last for tally in tallies)


def detect(recording: Recording) -> Iterator[Evidence]:
    found = (evidence for process in recording.processes for evidence in _of_process(process))
    yield from {evidence.site.location: evidence for evidence in found}.values()


def _of_process(process: Process) -> Iterator[Evidence]:
    by_line = collections.defaultdict(list)
    for tally in process.of(Call):
        if not tally.event.jitted and on_accelerator(tally.event.devices) and tally.site.file and tally.last:
            by_line[tally.site.location].append(tally)
    lines = sorted(map(_Busy, by_line.values()), key=lambda line: -line.count)
    while lines:
        busiest = lines[0]
        # The lines of one loop run at the same time. Set-up code ends before it begins.
        together = [
            line
            for line in lines
            if line is busiest or (line.first < busiest.last and busiest.first < line.last)
        ]
        lines = [line for line in lines if line not in together]
        steps, count = _steps(process, busiest, together), sum(line.count for line in together)
        if steps >= _FEWEST_STEPS and count >= _MANY * steps and busiest.count >= _MANY_ON_ONE_LINE * steps:
            others = [line for line in together[1:4] if line.count >= _MANY_ON_ONE_LINE * steps]
            message = f"This line dispatches {round(busiest.count / steps):,} operations a step, one by one"
            message += (
                f", of the loop's {round(count / steps):,}."
                if round(count / steps) > round(busiest.count / steps)
                else "."
            )
            related = tuple(
                Related.at(line.site, f"{round(line.count / steps):,} more from") for line in others
            )
            yield Evidence(busiest.site, message, count, related=related, remedy=_remedy(busiest.site))


def _steps(process: Process, busiest: _Busy, together: Sequence[_Busy]) -> int:
    """The calls of the jitted step, if that runs meanwhile. Or else how often the loop's lines came round."""
    if loop := main_loop(process):
        calls = [tally for tally in process.of(Call) if loop.makes(tally.event)]
        first, last = min(tally.first for tally in calls), max(tally.last for tally in calls)
        if first < busiest.last and busiest.first < last:
            # Work that is done now and then, such as an evaluation, is not at every step.
            return (
                loop.steps
                if 4 * _visits(process, busiest) >= loop.steps or _visits(process, busiest) == 1
                else 0
            )
        if busiest.last <= first:
            return 0
    if visits := min((n for line in together if (n := _visits(process, line)) >= _FEWEST_STEPS), default=0):
        return visits
    again = (
        tally.count + 1 for tally in process.of(Repetition) if tally.site.location == busiest.site.location
    )
    return min((count for count in again if count >= _FEWEST_STEPS), default=0)


def _visits(process: Process, line: _Busy) -> int:
    return sum(tally.count for tally in process.of(Visit) if tally.site.location == line.site.location)


def _remedy(site: Site) -> str:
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
        "small one "
        "than the accelerator takes to run it, and nothing is fused."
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
