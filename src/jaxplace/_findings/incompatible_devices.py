"""Explains a crash from inputs that were committed to different devices."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, crashes
from jaxplace._model.events import Crash
from jaxplace._model.findings import Related
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    for crash in crashes(recording, Crash.INCOMPATIBLE_DEVICES):
        places = []
        related = []
        for operand in crash.operands:
            name = f"`{operand.name}`" if operand.name else "an input"
            places.append(f"{name} is on {operand.place}")
            if operand.made_at.file:
                related.append(Related.at(operand.made_at, f"made on {operand.place} by"))
        if crash.detail:
            places.append(f"the {crash.detail} has other devices")
        message = "A computation must keep to one set of devices"
        if places:
            message += ": " + ", and ".join(places)
        yield Evidence(crash.site, f"{message}.", related=tuple(related))


RULE = Rule(
    name="incompatible-devices",
    summary="The program died because one computation's inputs were committed to different devices.",
    why="JAX moves an uncommitted array wherever it is needed, but never one that `device_put`, `device=` or "
    "a sharding has placed, nor the results of work on it. Its error does not say where they were made.",
    remedy="Move them to one place before the call, with `jaxplace.put(x, place)`. Under a mesh, that place "
    "is a sharding on it, such as `jax.NamedSharding(mesh, jax.P())`.",
    bad='weights = jaxplace.put(np.ones(4), "accelerator")\nbatch = jaxplace.put(np.ones(4), "cpu")\n'
    "weights @ batch",
    good='weights = jaxplace.put(np.ones(4), "accelerator")\nbatch = jaxplace.put(np.ones(4), "cpu")\n'
    'weights @ jaxplace.put(batch, "accelerator")',
    detect=detect,
    rank=1,
)
