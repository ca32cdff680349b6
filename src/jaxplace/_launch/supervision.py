"""Waits for dry runs, stops them at a deadline or a signal, and leaves none of their processes behind."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from jaxplace._launch.progress import StatusLine
from jaxplace._runtime import supervisor

_POLL_SECONDS = 0.1
_REAPING_SECONDS = 1.0
_PR_SET_CHILD_SUBREAPER = 36  # Of prctl(2).
# In the command of multiprocessing's and joblib's trackers, which free the others' shared memory as they end.
_TRACKER = b"resource_tracker import main"


class Ending(NamedTuple):
    """How the program's main process ended."""

    status: int
    pid: int
    interruption: str = ""  # What stopped it, if `fit` did: "--timeout", or a signal's name.


class Command(NamedTuple):
    """A program to start."""

    words: list[str]
    env: dict[str, str]
    output: IO[bytes] | None  # Gets all that it prints. With None, that goes to standard error.


def run(commands: Sequence[Command], deadline: float, status_line: StatusLine | None) -> list[Ending]:
    """Run the programs side by side until all have ended, or until `time.monotonic()` passes `deadline`."""
    if sys.platform == "linux":  # A process whose parent dies becomes ours, so it can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_long, (1, 0, 0, 0)))
    shown = subprocess.PIPE if status_line else sys.stderr.fileno()
    processes: list[supervisor.Process] = []
    with _catching_signals() as interruptions:
        try:
            for words, env, output in commands:
                env = {"PYTHONUNBUFFERED": "1"} | env if status_line else env
                streams = {"stdout": output or shown, "stderr": subprocess.STDOUT}
                processes.append(supervisor.start(words, env, close_fds=False, **streams))
            for process in processes:
                while not interruptions and not _wait_a_little(process, status_line):
                    if time.monotonic() > deadline:
                        interruptions.append("--timeout")
            # A program that has ended beat the deadline. After a signal, it may have ended of that signal.
            cause = interruptions[0] if interruptions else ""
            causes = ["" if cause == "--timeout" and each.poll() is not None else cause for each in processes]
        finally:
            _kill_descendants(spares_trackers=True)
            statuses = [process.wait() for process in processes]
            if not _reap():
                _kill_descendants(spares_trackers=False)
                _reap()
            if status_line:
                while any(_relay(process, status_line, 0) for process in processes):
                    pass
                status_line.erase()
    return list(map(Ending, statuses, [process.pid for process in processes], causes))


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[str]]:
    """Catch the signals that ask `fit` to stop, and add their names to the list that is yielded."""
    caught: list[str] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda n, _: caught.append(signal.Signals(n).name))
                stack.callback(signal.signal, number, previous)
        yield caught


def _wait_a_little(process: supervisor.Process, status_line: StatusLine | None) -> bool:
    """Wait briefly, pass on the program's output, and return whether the process has ended."""
    if status_line:
        has_printed = _relay(process, status_line, _POLL_SECONDS)
        status_line.refresh()
        if has_printed:
            return process.poll() is not None
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_SECONDS)
    return process.returncode is not None


def _relay(process: supervisor.Process, status_line: StatusLine, seconds: float) -> bool:
    """Pass on what the program has printed, and return whether there was any."""
    if process.stdout is None or not select.select([process.stdout], [], [], seconds)[0]:
        return False
    if output := os.read(process.stdout.fileno(), 2**16):
        status_line.relay(output)
    return bool(output)


def _kill_descendants(spares_trackers: bool) -> None:
    """Kill every process below this one, and any that they fork meanwhile. JAX would ignore SIGTERM."""
    killed: set[int] = set()
    while found := _descendants(spares_trackers) - killed:
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _descendants(spares_trackers: bool) -> set[int]:
    """Return the ids of the processes below this one."""
    parents = {
        pid: parent for pid, parent, command in _processes() if not (spares_trackers and _TRACKER in command)
    }
    family = {os.getpid()}
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family - {os.getpid()}


def _processes() -> Iterator[tuple[int, int, bytes]]:
    """Yield the id of each process, its parent's, and its command line."""
    if sys.platform == "linux":
        for file in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                parent = int(file.read_bytes().rpartition(b")")[2].split()[1])
                yield int(file.parent.name), parent, file.with_name("cmdline").read_bytes()
    else:
        with subprocess.Popen(["ps", "-Aww", "-o", "pid=,ppid=,command="], stdout=subprocess.PIPE) as lister:
            for pid, parent, command in (row.split(None, 2) for row in lister.stdout or ()):
                if int(pid) != lister.pid:
                    yield int(pid), int(parent), command


def _reap() -> bool:
    """Wait briefly for all descendants, so that none is left as a zombie. Return whether all have ended."""
    deadline = time.monotonic() + _REAPING_SECONDS
    try:
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)
    except ChildProcessError:
        return True
    return False
