"""Finds work that escaped a `jax.default_device` block through a thread or a process."""

from collections.abc import Hashable, Iterator

from jaxplace._findings.rule import Evidence, Rule, groups, users_line
from jaxplace._model.events import Event, WorkOutsideScope
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line
from jaxplace._sizes import format_size
from jaxplace._text import plural


def detect(recording: Recording) -> Iterator[Evidence]:
    def same_function(event: WorkOutsideScope) -> Hashable:
        return event.scope.location, event.site.file, event.site.function

    for group in groups(recording.tallies(WorkOutsideScope), same_function):
        first = group.first
        workers = sum(process.worker for process in group.processes)
        runner = plural(workers, "worker process", "worker processes") if workers else "another thread"
        lines = len({tally.site.line for tally in group.tallies})
        extent = f" on {lines} lines from here" if lines > 1 else ""
        message = (
            f"{plural(group.count, 'operation')}{extent} ({format_size(group.nbytes)}) "
            f"ran on {first.devices}, not {first.requested}, in {runner} that never saw the scope."
        )
        site = users_line(first.site, first.scope)
        if site is first.site:
            yield group.evidence(message, "the scope", first.scope)
        else:  # Only libraries were on the stack, so the scope's own line is blamed.
            yield group.evidence(message)._replace(site=site)


def misplaced(recording: Recording, is_reported: bool) -> Iterator[Line]:
    """Yield every line of the functions that ran outside their scope."""
    lost = {tally.site for _, tally in recording.tallies(WorkOutsideScope)}
    if not lost:
        return
    # Not the function that only started a library's thread: its other lines are no part of that work.
    functions = {(site.file, site.function) for site in lost if site.is_users}
    for _, tally in recording.tallies(Event):
        if tally.site in lost or (tally.site.file, tally.site.function) in functions:
            yield tally.site.location


RULE = Rule(
    name="scope-lost",
    summary="Work started under a default-device scope ran elsewhere, in a thread or a child process.",
    why="`jax.default_device` is thread-local. Threads, pool tasks and worker processes never see it, "
    "so their work lands on the accelerator. Held across an `await` or a `yield`, it leaks into other "
    "code instead.",
    remedy='Use `jaxplace.on("cpu")` for the scope, or wrap the loader in `jaxplace.pipeline(...)`.',
    bad='with jax.default_device("cpu"), ThreadPoolExecutor() as pool:\n'
    "    images = list(pool.map(jnp.tanh, np.ones((4, 64, 64))))",
    good='with jaxplace.on("cpu"), ThreadPoolExecutor() as pool:\n'
    "    images = list(pool.map(jnp.tanh, np.ones((4, 64, 64))))",
    detect=detect,
    lint=True,
    rank=4,
    misplaced=misplaced,
)
