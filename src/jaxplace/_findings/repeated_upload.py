"""Finds host arrays that are uploaded again and again."""

from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FIXING, Evidence, Rule, groups
from jaxplace._model.events import Reupload
from jaxplace._model.recording import Recording
from jaxplace._sizes import format_size

_FEWEST_REPEATS = 2


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(Reupload)):
        if group.nbytes >= WORTH_FIXING and group.count >= _FEWEST_REPEATS:
            size = format_size(group.nbytes)
            yield group.evidence(f"The same data was uploaded {group.count:,} more times, {size} in all.")


RULE = Rule(
    name="repeated-upload",
    summary="The same large host array is uploaded again and again.",
    why="A NumPy argument is copied to the accelerator on every call. Nothing is cached.",
    remedy="Upload it once, before the loop, with `jax.device_put` or `jaxplace.put`.",
    bad="table = np.ones((1024, 1024), np.float32)\nfor _ in range(20):\n    jnp.sum(table)",
    good="table = jax.device_put(np.ones((1024, 1024), np.float32))\nfor _ in range(20):\n    jnp.sum(table)",
    detect=detect,
    gives_way_to=("step-on-host",),
    follows_misplacement=True,
)
