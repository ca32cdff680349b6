"""Falls back to one process with all the devices, for a script that crashes when it has several hosts."""

from jaxplace._hardware.chips import Hardware
from jaxplace._model import events
from jaxplace._model.recording import Failure, Recording, Trial


def may_need_one_process(hardware: Hardware, trial: Trial) -> bool:
    """Return whether a dry run crashed in a way that being the first of several hosts may explain."""
    failure = _failure(trial.recording)
    is_refused = any(tally.event.decisive for _, tally in trial.recording.tallies(events.Unsized))
    return bool(
        hardware.hosts > 1 and failure and failure.exception != "KeyboardInterrupt" and not is_refused
    )


def better(hardware: Hardware, as_host: Trial, as_one_process: Trial) -> Trial:
    """Return the second dry run, with a caveat, unless it crashed as well."""
    failure = _failure(as_host.recording)
    if failure is None or _failure(as_one_process.recording) is not None:
        return as_host
    for process in as_one_process.recording.processes:
        process.caveats.append(
            f"As host 0 of {hardware.hosts}, the program raised {failure.exception} at {failure.site.path}:"
            f"{failure.site.line}, and it probably would on the hardware. So it was sized as one process "
            f"that has all {hardware.devices} devices."
        )
    return as_one_process


def _failure(recording: Recording) -> Failure | None:
    return next((p.failure for p in recording.processes if p.failure and not p.worker), None)
