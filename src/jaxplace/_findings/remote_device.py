"""Finds uses of another process's devices as if they were local."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, crashes, groups
from jaxplace._model.events import Crash, RemoteDeviceUse
from jaxplace._model.recording import Recording


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(RemoteDeviceUse)):
        users = ", ".join(process.label for process in group.processes[:4])
        yield group.evidence(f"{group.first.device} was used as a local device by {users}.")
    if any(recording.tallies(RemoteDeviceUse)):
        return  # A crash on reading the array is only how that use showed.
    for crash in crashes(recording, Crash.SPANS_HOSTS):
        remedy = "Read it with `jaxplace.get`, at the same point in every process."
        yield Evidence(
            crash.site, "Part of this array is on other hosts, so JAX cannot read it.", remedy=remedy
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
