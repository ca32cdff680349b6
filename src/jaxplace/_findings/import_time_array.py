"""Finds imports that start a backend."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import StartDuringImport
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    starts = recording.tallies(StartDuringImport)
    for group in groups((process, tally) for process, tally in starts if not process.worker):
        chain = " > ".join(group.first.imports)
        yield group.evidence(f"An import opened the {group.first.platform}. Imported from {chain}.")


RULE = Rule(
    name="import-time-array",
    summary="Importing a module started a backend.",
    why="An array or a device query at module level, in a class body or in a default argument opens the "
    "accelerator in every process that imports the module, before the program can choose its platform "
    "or call `jax.distributed.initialize()`.",
    remedy="Use NumPy for constants, or build the array inside the function that needs it.",
    bad="WEIGHTS = jnp.array([0.299, 0.587, 0.114])",
    good="WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)",
    detect=detect,
    lint=True,
)
