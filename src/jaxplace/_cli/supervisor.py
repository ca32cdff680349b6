"""Runs the program's processes: passes signals on, labels their output, and ends them together."""

import contextlib
import ctypes
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from jaxplace._text import printable

_PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_GRACE = 3.0  # Seconds that the others get to end by themselves after one has failed.
_PR_SET_PDEATHSIG = 1

Process = subprocess.Popen[bytes]


def run_one(command: list[str], env: dict[str, str]) -> int:
    """The exit status, or minus the signal that ended the process."""
    process = _start(command, env, close_fds=False)
    with _passing_signals([process]):
        return process.wait()


def run_job(command: list[str], envs: Sequence[dict[str, str]]) -> int:
    """The status of the first process to fail, or 0. Only the first process gets standard input."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [
        _start(command, {"PYTHONUNBUFFERED": "1"} | env, stdin=subprocess.DEVNULL if index else None, **pipes)
        for index, env in enumerate(envs)
    ]
    failed, deadline = None, float("inf")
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
        return 0
    status = processes[failed].returncode
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
    others = (
        f", so {'process' if len(ended) == 1 else 'processes'} {', '.join(map(str, ended))} had to be ended"
    )
    cause = f". Its last words: {output.last_words(failed)}" if output.last_words(failed) else "."
    print(f"jaxplace: process {failed} {how}{others if ended else ''}{cause}", file=sys.stderr)
    return status


def _signal_name(number: int) -> str:
    """Real-time signals have no names."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _first_failure(processes: Sequence[Process], output: "_Output") -> int | None:
    """Of those that have failed, the one that fell silent first: the others may only have lost contact."""
    failures = [index for index, process in enumerate(processes) if process.poll()]
    return min(failures, key=output.last_heard.__getitem__, default=None)


def _start(command: list[str], env: dict[str, str], **options: Any) -> Process:
    if sys.platform == "linux":  # If we are killed outright, the program should not run on unseen.
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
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
        ready = self._selector.select(timeout)
        for key, _ in ready:
            index, ours, pending = key.data
            chunk = os.read(key.fd, 2**16)
            pending += chunk
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1 if chunk else len(pending)
            self._write(index, ours, bytes(pending[:end]))
            del pending[:end]
            if not chunk:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def _write(self, index: int, ours: IO[bytes], text: bytes) -> None:
        for line in text.splitlines(keepends=True):
            ours.write(b"[%d] %s%s" % (index, line, b"" if line.endswith((b"\n", b"\r")) else b"\n"))
            if (
                ours is sys.stderr.buffer
                and line.strip()
                and not line.startswith((b"---", b"For simplicity", b" "))
            ):
                self._last_error[index], self.last_heard[index] = line, time.monotonic()
        ours.flush()

    def drain(self) -> None:
        deadline = time.monotonic() + _GRACE  # A grandchild may hold a pipe open and keep writing.
        while self.relay(0.05) and time.monotonic() < deadline:
            pass

    def last_words(self, index: int) -> str:
        return printable(self._last_error[index].decode(errors="replace").strip()[:300])


@contextlib.contextmanager
def _passing_signals(processes: Sequence[Process]) -> Iterator[None]:
    """Pass on a signal that was sent to us alone. One sent to our group, as Ctrl-C is, has reached them.

    An idle process in the group tells the two apart, by dying.
    """
    cat = shutil.which("cat")

    def new_canary() -> Process | None:
        return subprocess.Popen([cat], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) if cat else None

    canary = new_canary()

    def handle(number: int, _: object) -> None:
        nonlocal canary
        time.sleep(0.05)
        if canary is not None and canary.poll() is not None:
            canary.communicate()
            canary = new_canary()
        elif canary is not None or number != signal.SIGINT:
            for process in processes:
                process.send_signal(number)

    before = {n: signal.signal(n, handle) for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if canary is not None:
            canary.communicate()
