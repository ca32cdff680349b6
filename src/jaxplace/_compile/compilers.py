"""Talks to the hardware's own compiler, which runs in a process of its own.

So its plugin, its logs and its crashes stay out of the user's program, and libtpu is kept off the network.
"""

import atexit
import contextlib
import functools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import NamedTuple

from jaxplace._compile.calls import Call, Plan, Target
from jaxplace._errors import PlaceError
from jaxplace._hardware.chips import Hardware
from jaxplace._runtime import forks, plugins
from jaxplace._runtime.context import EMPTY

_TIMEOUT_VARIABLE = "JAXPLACE_COMPILE_TIMEOUT"
_DEFAULT_TIMEOUT = 1800  # Seconds.
_LONGEST_ERROR = 600  # Characters.
# The compiler's process runs this. It watches for its parent's death from a thread, started before any slow
# import. Waiting for standard input to close would not work: a compile does not read it, and the parent's
# forks hold it open.
_START = """
import os, signal, sys, threading, time
name, parent, *sys.path[:] = sys.argv[1:]
def end_with_parent():
    while os.name != "posix" or os.getppid() == int(parent):
        time.sleep(0.2)
    os._exit(0)
threading.Thread(target=end_with_parent, daemon=True).start()
signal.signal(signal.SIGINT, signal.SIG_IGN)
from jaxplace._runtime import plugins
plugins.expose_only(name)
from jaxplace._compile import server
server.serve(name)
"""


class CompilerError(Exception):
    """The hardware's compiler gave no plan. The message is a clause, to follow "because"."""


class CompilerHung(CompilerError):
    """The compiler was ended for taking too long."""


class CompilerMissing(CompilerError):
    """The compiler cannot be used for any program."""


class Failure(NamedTuple):
    """What the compiler's process answers in place of a plan."""

    reason: str
    permanent: bool = False


def brief(error: object) -> str:
    """Return the start of an error's message, on one line."""
    return " ".join(str(error).split())[:_LONGEST_ERROR] or type(error).__name__


class Compiler:
    """One compiler for one kind of hardware. `name` is "cpu" if the hardware's own is `missing`."""

    def __init__(self, hardware: Hardware, name: str | None = None) -> None:
        self.hardware = hardware
        self.missing = ""  # Why the hardware's own cannot be used, as a clause to follow "because".
        if not name:
            self.missing = plugins.why_not(hardware.chip.platform)
            name = "cpu" if self.missing else plugins.COMPILERS[hardware.chip.platform]
        self.name = name
        self._forget_process()
        forks.in_child(self._forget_process)
        atexit.register(self.close)

    def _forget_process(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def compile(self, call: Call, target: Target) -> Plan:
        """Wait for the plan of one call."""
        with self._lock:
            answer = self._exchange(call, target)
        if isinstance(answer, Plan):
            return answer
        if not answer.permanent:
            raise CompilerError(f"the {self.name} compiler refused it: {answer.reason}")
        self.close()
        self.name = "cpu"
        self.missing = answer.reason
        raise CompilerMissing(answer.reason)

    def _exchange(self, call: Call, target: Target) -> Plan | Failure:
        """Send a call to the process and return its answer. The process is ended if it takes too long."""
        seconds = _timeout()
        process = self.start()
        assert process.stdin
        assert process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        # Python 3.12.0 to 3.12.2 start no thread once the main one has ended:
        # https://github.com/python/cpython/issues/113964
        with contextlib.suppress(RuntimeError):
            timer.start()
        try:
            pickle.dump((call, target, os.environ.get("XLA_FLAGS", "")), process.stdin)
            process.stdin.flush()
            answer: Plan | Failure = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reason = self._crash_reason()
            self.close()
            if expired.is_set():
                raise CompilerHung(
                    f"the {self.name} compiler had not finished after {seconds:g} seconds. "
                    f"Set {_TIMEOUT_VARIABLE} to allow it more."
                ) from None
            raise CompilerError(f"the {self.name} compiler crashed{reason}") from None
        except BaseException:  # Such as Ctrl-C. Its answer would be taken for the next call's.
            self.close()
            raise
        finally:
            timer.cancel()
        return answer

    def _crash_reason(self) -> str:
        """Return the end of the sentence "the compiler crashed", from what the process logged."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if not lines:
            return "."
        # XLA's fatal line begins with F and a date, and a stack follows it.
        fatal = [line.partition("] ")[2] for line in lines if line[:1] == "F" and line[1:5].isdecimal()]
        return f": {brief((fatal or lines)[-1])}"

    def start(self) -> "subprocess.Popen[bytes]":
        """Start the process unless it is running. It takes about as long to be ready as JAX to import."""
        if self._process is not None:
            return self._process
        ignored = ("JAX_PLATFORM", "JAX_NUM_CPU", "JAX_COMPILATION_CACHE", "TPU_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
        # With -E it inherits neither the stand-in nor the watch.
        command = [sys.executable, "-E", "-c", _START, self.name, str(os.getpid()), *map(str, sys.path)]
        if self.name == "tpu":
            command = [*plugins.WITHOUT_NETWORK, *command]
            env |= plugins.tpu_environment(self.hardware)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = EMPTY.run(
            subprocess.Popen,
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        return self._process

    def close(self) -> None:
        """End the process. The next call starts another."""
        process = self._process
        self._process = None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), self._log, process:
                pass  # Leaving these closes the files and waits.


def _timeout() -> float:
    """Return the seconds that one compilation may take."""
    text = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise PlaceError(f"{_TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds, such as 3600.")
    return min(seconds, threading.TIMEOUT_MAX)


@functools.lru_cache(maxsize=8)
def of(hardware: Hardware, name: str | None = None) -> Compiler:
    """Return the hardware's compiler, or the one that is named."""
    return Compiler(hardware, name)
