"""Falls back to one process with all the devices, for a script that crashes when it has several hosts."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from jaxplace._hardware.chips import Hardware
from jaxplace._model import events
from jaxplace._model.recording import Failure, Recording


class _Trial(Protocol):
    @property
    def recording(self) -> Recording: ...


T = TypeVar("T", bound=_Trial)


def run(hardware: Hardware, attempt: Callable[[int], T]) -> T:
    """Return `attempt(hardware.hosts)`, or `attempt(1)` if the first crashes and the second does not."""
    first = attempt(hardware.hosts)
    failure = _failure(first.recording)
    is_refused = any(tally.event.decisive for _, tally in first.recording.tallies(events.Unsized))
    if hardware.hosts == 1 or failure is None or failure.exception == "KeyboardInterrupt" or is_refused:
        return first
    second = attempt(1)
    if _failure(second.recording) is not None:
        return first
    for process in second.recording.processes:
        process.caveats.append(
            f"As host 0 of {hardware.hosts}, the program raised {failure.exception} at {failure.site.path}:"
            f"{failure.site.line}, and it probably would on the hardware. So it was sized as one process "
            f"that has all {hardware.devices} devices."
        )
    return second


def _failure(recording: Recording) -> Failure | None:
    return next((p.failure for p in recording.processes if p.failure and not p.worker), None)
