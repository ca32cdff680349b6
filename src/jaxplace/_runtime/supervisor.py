"""Runs the program's processes: passes signals on, labels their output, and ends them together."""

import contextlib
import ctypes
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from jaxplace._model.sites import is_notebook
from jaxplace._text import printable, signal_name

_PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_FROM_A_TERMINAL = [number for number in _PASSED_ON if number.name in ("SIGINT", "SIGHUP")]
_GRACE = 3.0  # Seconds that the others get to end by themselves after one has failed.
_PR_SET_PDEATHSIG = 1
# The note that JAX prints after a traceback, and the traceback's own frames.
_NOT_THE_ERROR = (b"---", b"For simplicity", b" ")

Process = subprocess.Popen[bytes]


class Ending(NamedTuple):
    """How a process ended."""

    status: int  # Or minus the signal that ended the process.
    pid: int


def run_one(command: list[str], env: dict[str, str]) -> Ending:
    """Run a command to its end, passing our signals on to it."""
    process = start(command, env, close_fds=False)
    with _passing_signals([process]):
        return Ending(process.wait(), process.pid)


def run_job(command: list[str], envs: Sequence[dict[str, str]]) -> Ending:
    """Run a command once in each environment, and return the ending of the first process to fail.

    Only the first process gets standard input. Once one has failed, the others are soon ended.
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = []
    for index, env in enumerate(envs):
        stdin = subprocess.DEVNULL if index else None
        processes.append(start(command, {"PYTHONUNBUFFERED": "1"} | env, stdin=stdin, **pipes))
    failed = None
    deadline = float("inf")
    output = _Output(processes)
    try:
        with _passing_signals(processes):
            while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
                output.relay(0.05)
                if failed is None and (failed := _first_failure(processes, output)) is not None:
                    deadline = time.monotonic() + _GRACE
    finally:
        ended = [index for index, process in enumerate(processes) if process.poll() is None]
        for process in processes:
            process.kill()  # JAX takes SIGTERM for a notice of preemption, and carries on.
            process.wait()
        output.drain()
    if failed is None and (failed := _first_failure(processes, output)) is None:
        return Ending(0, processes[0].pid)
    status = processes[failed].returncode
    print(_describe_failure(failed, status, ended, output.last_error(failed)), file=sys.stderr)
    return Ending(status, processes[failed].pid)


def _describe_failure(failed: int, status: int, ended: Sequence[int], last_error: str) -> str:
    """Say how a process failed, which others had to be ended, and what it last wrote to standard error."""
    if status < 0:
        text = f"jaxplace: process {failed} was killed by {signal_name(-status)}"
    else:
        text = f"jaxplace: process {failed} exited with status {status}"
    if ended:
        noun = "process" if len(ended) == 1 else "processes"
        text += f", so {noun} {', '.join(map(str, ended))} had to be ended"
    return f"{text}. Its last words: {last_error}" if last_error else f"{text}."


def _first_failure(processes: Sequence[Process], output: "_Output") -> int | None:
    """Return the failed process that fell silent first. The others may only have lost contact with it."""
    failures = [index for index, process in enumerate(processes) if process.poll()]
    return min(failures, key=output.last_heard.__getitem__, default=None)


def start(command: list[str], env: dict[str, str], **options: Any) -> Process:
    """Start a process that ends if we are killed, and that gets each signal only once."""
    if is_notebook(command[1]):
        command = [command[0], "-m", "jaxplace._notebook", *command[1:]]
    if sys.platform == "linux":  # If we are killed outright, the program should not run on unseen.
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.name == "posix" and not _has_terminal():
        options["process_group"] = 0
    return subprocess.Popen(command, env=env, **options)


class _Output:
    """Copies each process's lines to our own streams, behind its number."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._selector = selectors.DefaultSelector()
        self._last_error = [b""] * len(processes)
        self.last_heard = [0.0] * len(processes)
        for index, process in enumerate(processes):
            for pipe, ours in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)):
                assert pipe is not None
                self._selector.register(pipe, selectors.EVENT_READ, (index, ours, bytearray()))

    def relay(self, timeout: float) -> bool:
        """Copy whatever output arrives within `timeout` seconds, and return whether there was any."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            index, ours, pending = key.data
            chunk = os.read(key.fd, 2**16)
            pending += chunk
            end = len(pending)
            if chunk:  # Keep an unfinished line back. A final "\r" may be the start of a "\r\n".
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
            self._write(index, ours, bytes(pending[:end]))
            del pending[:end]
            if not chunk:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def _write(self, index: int, ours: IO[bytes], text: bytes) -> None:
        for line in text.splitlines(keepends=True):
            ending = b"" if line.endswith((b"\n", b"\r")) else b"\n"
            ours.write(b"[%d] %s%s" % (index, line, ending))
            if ours is sys.stderr.buffer and line.strip() and not line.startswith(_NOT_THE_ERROR):
                self._last_error[index] = line
                self.last_heard[index] = time.monotonic()
        ours.flush()

    def drain(self) -> None:
        """Copy the output that is left once the processes have ended."""
        deadline = time.monotonic() + _GRACE  # A grandchild may hold a pipe open and keep writing.
        while self.relay(0.05) and time.monotonic() < deadline:
            pass

    def last_error(self, index: int) -> str:
        """Return the last line of a process's standard error that says something."""
        return printable(self._last_error[index].decode(errors="replace").strip()[:300])


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _passing_signals(processes: Sequence[Process]) -> Iterator[None]:
    """Have each signal reach the program once.

    With no terminal the program has a process group of its own, and hears only from us. On a terminal it
    must stay in ours, to read from it, so Ctrl-C and a hang-up have reached it already.
    """
    shares_group = os.name != "posix" or _has_terminal()

    def handle(number: int, _: object) -> None:
        for process in processes:
            if not shares_group:
                send = os.killpg if number in _FROM_A_TERMINAL else os.kill
                with contextlib.suppress(ProcessLookupError):
                    send(process.pid, number)
            elif number not in _FROM_A_TERMINAL:
                process.send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
