"""Gives the program the hardware's clock, which advances by each call's predicted time.

So "every ten minutes" and "for two hours" happen at the steps at which they would, and no real clock decides
a verdict. The clock is for the threads that drive the accelerator. Loaders and other helpers keep the real
one, and so do the standard library, JAX and jaxplace, whose timeouts wait for things that really happen.
"""

import ctypes
import datetime
import functools
import gc
import heapq
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from jaxplace._model.sites import installed_path
from jaxplace._runtime import patches, stack
from jaxplace._runtime.patches import Patch

_TICK = 1e-6  # Seconds that a reading takes. So two readings differ, and a wait that spins on them ends.
_LONGEST_POLL = 0.1  # Seconds that a sleep between two looks at another thread or process really takes.
_SCHEDULED = 5.0  # Seconds. Another thread that sleeps this long is keeping a schedule, and not polling.
_CLOCKS = ("time", "monotonic", "perf_counter")
# These subtract one thread's reading from another's: Keras updates its bar from a pool of threads.
_PROGRESS_BARS = ("keras/src/utils/progbar.py", "tqdm/std.py")

# What each of `time`'s clocks showed as the program started.
_origins: dict[str, float] = {name: getattr(time, name)() for name in _CLOCKS}


class _Clock:
    """The seconds since the program started, on the host and on the accelerator, which works behind it."""

    def __init__(self) -> None:
        self.host = 0.0
        self.accelerator = 0.0
        self.drivers: set[int] = set()  # The threads that have called a jitted function.
        self.on_sleep: Callable[[float], None] | None = None  # It is set once the program has imported JAX.
        self._busy = 0.0
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._has_called = True  # Since the last sleep.
        self._least_host = 0.0  # The host is not behind this: its latest reading or its latest call's start.

    @property
    def now(self) -> float:
        return max(self.host, self.accelerator)

    def call(self, host_seconds: float, accelerator_seconds: float) -> None:
        """Dispatch a call, which starts when the host has prepared it and the one before it has ended."""
        self._has_called = True
        self.host += host_seconds
        self._least_host = max(self.host, self.accelerator)
        self.accelerator = self._least_host + accelerator_seconds
        self._busy += max(host_seconds, accelerator_seconds)
        while self._alarms and self._alarms[0][0] <= self._busy:
            heapq.heappop(self._alarms)[-1]()

    def set_alarm(self, seconds: float, ring: Callable[[], None]) -> None:
        """Call `ring` once calls have taken this long. Skipped time would set off a watchdog."""
        heapq.heappush(self._alarms, (self._busy + seconds, id(ring), ring))

    def tick(self) -> None:
        self.host += _TICK
        self.accelerator += _TICK
        self._least_host = self.now

    def wait(self, seconds: float) -> None:
        """Wait for the accelerator, and then so much longer."""
        self.host = self.now + seconds

    def sleep(self, seconds: float) -> float:
        """Sleep in the program's time, and return how long to really sleep."""
        self.host = max(self.host, self._least_host) + seconds
        if not self._has_called:  # The program is waiting for something outside it.
            return min(seconds, _LONGEST_POLL)
        self._has_called = False
        return 0.0


clock = _Clock()


class TimeFunction:
    """Replaces a function of `time`. Like a builtin, it pickles by name and never becomes a method."""

    # An exit empties this module before it frees the program's last objects, such as a bar left open.
    is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, original: Callable[..., float | None]) -> None:
        self._original = original
        self.__module__ = "time"
        self.__name__ = original.__name__

    def __reduce__(self) -> str:
        return self.__name__


class Reader(TimeFunction):
    """Replaces a function that reads a clock."""

    def __call__(self) -> float | None:
        if self.is_exiting():
            return self._original()
        frame = sys._getframe().f_back
        if _is_predicted_for(frame) and not (self.__name__ == "monotonic" and _keeps_timeouts(frame)):
            clock.tick()
            return self.predicted()
        if frame and installed_path(frame.f_code.co_filename) in _PROGRESS_BARS:
            return self.predicted()  # With no tick, as how often another thread reads depends on the machine.
        return self._original()

    def predicted(self) -> float:
        """Return what the program would read now."""
        seconds = _origins[self.__name__.removesuffix("_ns")] + clock.now
        return int(seconds * 1e9) if self.__name__.endswith("_ns") else seconds


class _Sleep(TimeFunction):
    def __call__(self, seconds: float) -> None:
        if self.is_exiting():
            self._original(seconds)
            return
        if clock.on_sleep is not None and seconds > 0 and _is_predicted_for(sys._getframe().f_back):
            asked = float(seconds)
            seconds = clock.sleep(asked)
            if not seconds:  # How often a program polls depends on this machine.
                clock.on_sleep(asked)
        elif seconds >= _SCHEDULED and _is_users(sys._getframe().f_back):
            is_due = threading.Event()
            clock.set_alarm(seconds, functools.partial(_wake, is_due.set))
            is_due.wait(seconds)
            return
        self._original(seconds)


def timestamp() -> float:
    """Return what `time.time` would give the program now."""
    return _origins["time"] + clock.now


def install() -> None:
    """Patch `time` and `datetime`. This has to come before the program imports names from them."""
    wrapped = [Patch(time, name + unit, Reader) for name in _CLOCKS for unit in ("", "_ns")]
    wrapped += [Patch(time, "sleep", _Sleep), Patch(threading.Timer, "start", _wrap_timer)]
    for kind, name in ((datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today")):
        # A class written in C refuses `setattr`. A subclass in its place would break pickles and extensions.
        (namespace,) = gc.get_referents(vars(kind))
        wrapped.append(Patch(namespace, name, _wrap_date))
    patches.apply(wrapped)
    for kind in (datetime.datetime, datetime.date):
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _wrap_timer(original: Callable[[threading.Timer], None]) -> Callable[[threading.Timer], None]:
    """Wrap `Timer.start`, so that a timer of the user's goes off by whichever clock gets there first."""

    def start(timer: threading.Timer) -> None:
        def ring() -> None:
            if not timer.finished.is_set():
                timer.cancel()
                _wake(
                    threading.Thread(None, timer.function, None, timer.args, timer.kwargs, daemon=True).start
                )

        original(timer)
        if timer.interval >= _SCHEDULED and _is_users(sys._getframe().f_back):
            clock.set_alarm(timer.interval, ring)

    return start


def _wake(start: Callable[[], None]) -> None:
    """Let another thread go, and give it a moment in which to act before the next step."""
    start()
    threading.Event().wait(0.01)


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and stack.owner(frame.f_code.co_filename) is stack.Owner.USER


def _is_predicted_for(frame: FrameType | None) -> bool:
    """Return whether the code in this frame lives by the predicted clock."""
    if frame is None or stack.owner(frame.f_code.co_filename) is stack.Owner.PLUMBING:
        return False
    return threading.get_ident() in clock.drivers or (
        threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process()
    )


def _keeps_timeouts(frame: FrameType | None) -> bool:
    """Return whether a frame is of a library's module that has no use for JAX.

    What that reads from `time.monotonic` is for a timeout. wandb, for one, checks it in another thread.
    """
    return bool(
        frame
        and stack.owner(frame.f_code.co_filename) is stack.Owner.LIBRARY
        and "jax" not in frame.f_globals
    )


def _wrap_date(original: Callable[..., datetime.date]) -> object:
    """Wrap `now`, `utcnow` or `today`."""
    is_exiting = TimeFunction.is_exiting

    def read(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.date:
        zone = [tz] if tz else []
        if is_exiting() or not _is_predicted_for(sys._getframe().f_back):
            return original(cls, *zone)
        clock.tick()
        moment = timestamp()
        if original.__name__ == "utcnow":
            return cls.fromtimestamp(moment, datetime.UTC).replace(tzinfo=None)
        return cls.fromtimestamp(moment, *zone)

    return classmethod(read)
