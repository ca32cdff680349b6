from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import (
    RemoteDeviceUse,
    RemoteRead,
)
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(RemoteDeviceUse)):
        users = ", ".join(process.label for process in group.processes[:4])
        yield group.evidence(f"{group.first.device} was used as a local device by {users}.")
    # An array on another process's device is wholly remote, and the read is only how that showed.
    for reads in groups(
        pair for pair in recording.tallies(RemoteRead) if not any(pair[0].of(RemoteDeviceUse))
    ):
        remedy = "Read it with `jaxplace.get`, at the same point in every process."
        yield reads.evidence("Part of this array is on other hosts, so JAX cannot read it.")._replace(
            remedy=remedy
        )


RULE = Rule(
    name="remote-device",
    summary="A device of another process was used as if it were local.",
    why="`jax.devices()` lists the devices of every host, so its first entry belongs to process 0. "
    "The code works on one host and fails on all the others of a pod.",
    remedy="Use `jax.local_devices(backend=...)` or `jaxplace.device(...)`.",
    bad='x = jax.device_put(1.0, jax.devices("cpu")[0])',
    good='x = jax.device_put(1.0, jax.local_devices(backend="cpu")[0])',
    detect=detect,
    lint=True,
    rank=1,
)
