"""Finds arrays that go to the host and straight back."""

from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FIXING, Evidence, Rule, groups
from jaxplace._model.events import ReadReturned
from jaxplace._model.recording import Recording
from jaxplace._sizes import format_size
from jaxplace._text import plural

# A checkpoint has to pass through the host. These are the verbs that functions which handle one start with.
_STORAGE_VERBS = {"save", "savez", "dump", "dumps", "load", "loads", "restore"}
_STORAGE_FUNCTIONS = {"to_bytes", "from_bytes", "__reduce__"}


def detect(recording: Recording) -> Iterator[Evidence]:
    trips = recording.tallies(ReadReturned)
    for group in groups((process, tally) for process, tally in trips if not _is_checkpoint(tally.event)):
        if group.nbytes >= WORTH_FIXING:
            message = (
                f"{plural(group.count, 'array')} went to the host and straight back, "
                f"moving {format_size(group.nbytes)}."
            )
            yield group.evidence(message, "uploaded again by", group.first.uploaded_at)


def _is_checkpoint(event: ReadReturned) -> bool:
    """Return whether the functions around a round trip are named like those that save or load."""
    names = {*event.callers, *event.site.names_before("("), *event.uploaded_at.names_before("(")}
    verbs = {name.partition("_")[0] for name in names}
    serialises = any("seriali" in name for name in names)
    return bool(verbs & _STORAGE_VERBS or names & _STORAGE_FUNCTIONS or serialises)


RULE = Rule(
    name="round-trip",
    summary="A large array went to the host and straight back.",
    why="A NumPy function given a JAX array waits for it and copies it to the host. The next JAX "
    "operation uploads the result again.",
    remedy="Use the `jax.numpy` function instead, so that the data stays on the accelerator.",
    bad="x = jnp.ones((1024, 1024))\ny = jnp.tanh(np.maximum(x, 0))",
    good="x = jnp.ones((1024, 1024))\ny = jnp.tanh(jnp.maximum(x, 0))",
    detect=detect,
    gives_way_to=("step-on-host",),
    follows_misplacement=True,
)
