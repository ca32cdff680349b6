"""Follows a run while it goes."""

import contextlib
import time
from pathlib import Path
from typing import IO

from jaxplace._findings import find
from jaxplace._model.recording import Recording
from jaxplace._model.steps import count_steps
from jaxplace._report import text
from jaxplace._trace import folder

_LOOK_EVERY = 1.0  # Seconds.
_REPEAT_EVERY = 60.0  # Into a file or a pipe, if there is no new finding.
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def follow(path: Path, file: IO[str]) -> None:
    """Show the run that is going on in `path`, or else the next one. Return after its whole report."""
    earlier = _load(path)
    if earlier and any(map(folder.is_running, earlier.processes)):
        earlier = None
    elif earlier and path.is_file():  # No other run will write to it.
        return text.show(earlier, file)
    else:
        ended = f". The run there has ended: see it with `jaxplace report {path}`" if earlier else ""
        print(f"jaxplace: waiting for a trace in {path}{ended}", file=file, flush=True)
    shown = None  # The findings that were last shown.
    shown_at = 0.0
    while True:
        if (recording := _load(path)) and not _runs(recording) <= _runs(earlier):
            if not any(map(folder.is_running, recording.processes)):
                break
            findings = [(finding.rule, finding.file, finding.line) for finding in find(recording)]
            if file.isatty() or findings != shown or time.monotonic() - shown_at > _REPEAT_EVERY:
                shown = findings
                shown_at = time.monotonic()
                _show_so_far(recording, path, file)
        time.sleep(_LOOK_EVERY)
    if file.isatty() or shown is not None:
        _start_afresh(file)
    text.show(_load(path) or recording, file)  # The command may have added how the run ended.


def _runs(recording: Recording | None) -> set[str]:
    return {process.run for process in recording.processes} if recording else set()


def _has_trace(path: Path) -> bool:
    return path.is_file() or any(path.glob(f"*{folder.SUFFIX}"))


def _load(path: Path) -> Recording | None:
    with contextlib.suppress(FileNotFoundError):  # A new run is clearing the folder.
        return folder.load(path) if _has_trace(path) else None
    return None


def _start_afresh(file: IO[str]) -> None:
    """Clear a terminal, or leave a blank line in anything else."""
    separator = _CLEAR_SCREEN if file.isatty() else "\n"
    file.write(separator)


def _show_so_far(recording: Recording, path: Path, file: IO[str]) -> None:
    for process in filter(folder.is_running, recording.processes):
        process.complete = True  # As far as it has got.
    _start_afresh(file)
    print(
        f"jaxplace: still running at {time.strftime('%X')}, after {count_steps(recording):,} steps", file=file
    )
    if recording.saw_accelerator:
        text.show(recording, file, folder=str(path))
    file.flush()
