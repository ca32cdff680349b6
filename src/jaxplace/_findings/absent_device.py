"""Finds a crash from restoring a checkpoint to devices that are not there."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, crashes
from jaxplace._model.events import Crash
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    for crash in crashes(recording, Crash.ABSENT_DEVICES):
        yield Evidence(
            crash.site, "Orbax was not told where to restore this, and its saved devices are not here."
        )


RULE = Rule(
    name="absent-device",
    summary="The program died of restoring an Orbax checkpoint that names devices which are not here.",
    why="Without a target, Orbax restores each array to the devices that it was saved from. A checkpoint "
    "from eight GPUs then opens neither on a laptop nor on four GPUs.",
    remedy="Give `restore` a target of `jax.ShapeDtypeStruct`s with the shardings that you want. "
    "`jaxplace explain absent-device` has the code that restores on the CPU.",
    bad="state = ocp.StandardCheckpointer().restore(path)",
    good="checkpointer = ocp.StandardCheckpointer()\n"
    "saved = checkpointer.metadata(path).item_metadata.tree\n"
    'cpu = jax.sharding.make_single_device_sharding(jaxplace.device("cpu"))\n'
    "target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=cpu), saved)\n"
    "state = checkpointer.restore(path, target)",
    detect=detect,
    rank=1,
)
