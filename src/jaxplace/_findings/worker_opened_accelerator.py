"""Finds worker processes that open the accelerator."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups, users_line
from jaxplace._model.events import BackendStart, Call, Event
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line, Site
from jaxplace._text import plural

_REMEDY_FOR_A_KERAS_DATASET = (
    "Give Keras `jaxplace.pipeline(dataset)` in place of the dataset. A scope around `fit` would move the "
    "training to the CPU too."
)
_REMEDY_FOR_A_LOADER_UNDER_KERAS = (
    "Give the loader a `worker_init_fn` that calls `jaxplace.cpu_only()`. Keras takes no pipeline over this "
    "loader, and a scope around `fit` would move the training to the CPU too."
)


def detect(recording: Recording) -> Iterator[Evidence]:
    opened = (
        (process, tally)
        for process, tally in recording.tallies(BackendStart)
        if process.worker and not process.wants_accelerator and on_accelerator(tally.event.platform)
    )
    for group in groups(opened):
        workers = plural(len(group.processes), "worker process", "worker processes")
        start = group.processes[0].started_at
        evidence = group.evidence(f"{workers} opened the {group.first.platform}.")
        yield evidence._replace(site=users_line(group.first.site, start), remedy=_remedy(recording, start))


def _remedy(recording: Recording, start: Site | None) -> str:
    """Return a remedy for workers that Keras started at `start`, where the rule's own would fail."""
    if start is None:
        return ""
    if start.library and start.library.module.endswith("py_dataset_adapter"):
        return _REMEDY_FOR_A_KERAS_DATASET
    libraries = (t.site.library for _, t in recording.tallies(Call) if t.site.location == start.location)
    if any(library and library.module.startswith("keras.") for library in libraries):
        return _REMEDY_FOR_A_LOADER_UNDER_KERAS
    return ""


def misplaced(recording: Recording, is_reported: bool) -> Iterator[Line]:
    """Yield every line that ran in a worker which was not meant to use the accelerator."""
    if not is_reported:
        return
    for process, tally in recording.tallies(Event):
        if process.worker and not process.wants_accelerator:
            yield tally.site.location


RULE = Rule(
    name="worker-opened-accelerator",
    summary="A child process opened the accelerator.",
    why="A process opens every backend at its first array or device query, even one for the CPU. On a "
    "GPU that reserves memory which the model needs, and a TPU admits only one process.",
    remedy='Wrap the loader in `jaxplace.pipeline(...)`, or start the workers inside `jaxplace.on("cpu")`.',
    bad='with get_context("spawn").Pool(1) as pool:\n    pool.apply(jax.device_count)',
    good='with jaxplace.on("cpu"), get_context("spawn").Pool(1) as pool:\n    pool.apply(jax.device_count)',
    detect=detect,
    rank=2,
    misplaced=misplaced,
)
