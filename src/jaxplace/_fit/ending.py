"""Ends a dry run once going on would show nothing new."""

import atexit
import collections
import inspect
import multiprocessing
import os
import resource
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from traceback import walk_stack
from types import FrameType

from jaxplace._jax import executables
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Producer
from jaxplace._model.events import LARGE, EarlyEnd, MadeUpRead, NeverCalled
from jaxplace._model.sites import Site
from jaxplace._runtime import patches, stack
from jaxplace._watch import session, watcher

_CALM_STEPS = 12  # Enough for the findings about loops.
_CALM_STEPS_WHILE_WAITING = 100  # For a function that has been jitted and not yet called.
_MOST_STEPS = 300
_MOST_SECONDS = 120.0  # For a loop that does not settle.
_PATIENCE = float(os.environ.get("JAXPLACE_FIT_PATIENCE", 20))  # Seconds in which nothing new happens.
_BUSY = {"infer_params", "run_python_pjit", "call_in_python", "compile", "lower", "trace_to_jaxpr"}
_NOTABLE_RISE = 2**16  # Bytes. A list of losses takes less.


def inherit(steps: int | None) -> None:
    _Monitor(steps)


class _Monitor:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._watcher = watcher.shared.acquire()
        self._pid = os.getpid()
        self._uncalled: dict[int, tuple[weakref.ref[object], NeverCalled]] = {}
        self._sources: dict[Producer, set[Producer]] = collections.defaultdict(set)
        self._unused: dict[Producer, set[int]] = {}  # The large arrays that were there at its first call.
        self._began: dict[Producer, float] = {}
        self._calm = collections.Counter[Producer]()  # Calls since anything new happened.
        self._programs: set[int] = set()
        self._peak = 0
        self._last_news = "compiling"
        self._news_time = self._call_time = time.monotonic()
        patches.apply([executables.on_jit(self._jitted)])
        executables.trace_listeners.append(lambda function: self._uncalled.pop(id(function), None) and None)
        self._watcher.observers.append(self._called)
        atexit.register(self._name_uncalled)
        threading.Thread(target=self._keep_watch, name="jaxplace-fit", daemon=True).start()

    def _jitted(self, function: object) -> None:
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        at_top = next(
            (frame for frame in stack.frames(*stack.Owner) if frame.f_code.co_name == "<module>"), None
        )
        by_an_import = at_top is not None and stack.owner(stack.file_of(at_top)) is not stack.Owner.USER
        code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)  # type: ignore[arg-type]
        is_users = code is not None and stack.owner(code.co_filename) is stack.Owner.USER
        if is_users or (
            not by_an_import and package not in ("jax", "jaxplace") and not _by_a_library_itself(function)
        ):
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            self._uncalled[id(function)] = weakref.ref(function), NeverCalled(stack.here(), name)

    def _waiting(self) -> list[NeverCalled]:
        return [event for function, event in list(self._uncalled.values()) if function() is not None]

    def _called(self, launch: Launch, entries: Sequence[Entry | None]) -> None:
        producer, now = launch.producer, time.monotonic()
        if os.getpid() != self._pid or not producer.location.accelerator:
            return
        self._call_time = now
        inputs = [entry for entry in entries if entry]
        self._sources[producer].update(filter(None, (entry.origin.producer for entry in inputs)))
        if news := self._news(launch, inputs):
            self._last_news, self._news_time = news, now
            self._calm.clear()
        self._calm[producer] += 1
        began = self._began.setdefault(producer, now)
        is_large = launch.executable is not None and launch.executable.is_large
        trains = producer.jitted and self._feeds_itself(producer)
        if self._steps is not None:
            takes_state = producer.jitted and any(entry.footprint.nbytes >= LARGE for entry in inputs)
            if (trains or takes_state) and producer.runs >= self._steps:
                self._end("steps", producer.site, producer.runs)
        elif trains and (is_large or not self._waiting()):
            if self._calm[producer] >= (_CALM_STEPS_WHILE_WAITING if self._waiting() else _CALM_STEPS):
                self._end("steady", producer.site, producer.runs)
            if producer.runs >= _MOST_STEPS and self._calm[producer] < _CALM_STEPS:
                self._end(self._last_news, producer.site, producer.runs)
        if self._steps is None or not trains:
            if now - self._news_time > _PATIENCE and self._calm[producer] >= 3:
                self._end("steady" if trains and is_large else "repeating", producer.site, producer.runs)
            if now - began > _MOST_SECONDS and producer.runs >= 2 * _CALM_STEPS and self._calm[producer] < 3:
                self._end(self._last_news, producer.site, producer.runs)

    def _news(self, launch: Launch, inputs: list[Entry]) -> str:
        producer, ledger, news = launch.producer, self._watcher.ledger, ""
        if (
            producer.jitted
        ):  # A loop over layers looks like one over steps, but takes other weights each time.
            if producer not in self._unused:
                self._unused[producer] = {
                    id(e) for e in ledger.entries.values() if e.footprint.nbytes >= LARGE
                }
            if taken := self._unused[producer].intersection(map(id, inputs)):
                self._unused[producer] -= taken
                news = "repeating"
        if launch.executable and launch.executable.number not in self._programs:
            self._programs.add(launch.executable.number)
            news = "compiling"
        level = max(ledger.level[memory] for memory in producer.location.device_memories)
        if level > self._peak + _NOTABLE_RISE:
            self._peak = level
            news = news if news == "compiling" else "growing"
        return news

    def _feeds_itself(self, producer: Producer) -> bool:
        """Whether its results come back to it, as a model's state does."""
        seen, pending = set[Producer](), [producer]
        while pending and producer not in seen:
            new = self._sources[pending.pop()] - seen
            seen |= new
            pending += new
        return producer in seen

    def _keep_watch(self) -> None:
        """For what makes no call: a loop that waits for a made-up value, or one that fills the host."""
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        unit = 1 if sys.platform == "darwin" else 1024
        while True:
            time.sleep(0.2)
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit > 0.7 * host_memory:
                self._end("host-memory", stack.here(_main_frame()), 0)
            if time.monotonic() - self._call_time > _PATIENCE and self._made_up_a_value():
                if any(frame.f_code.co_name in _BUSY for frame, _ in walk_stack(_main_frame())):
                    self._call_time += _PATIENCE / 4  # It is tracing or compiling.
                else:
                    self._end("stuck", stack.here(_main_frame()), 0)

    def _made_up_a_value(self) -> bool:
        with self._watcher.books.lock:
            return any(any(recorder.process.of(MadeUpRead)) for recorder in self._watcher.recorders)

    def _name_uncalled(self) -> None:
        with self._watcher.books.lock:
            for event in self._waiting() if os.getpid() == self._pid else ():
                self._watcher.emit(event)

    def _end(self, reason: str, site: Site, steps: int) -> None:
        """An exception could be caught, or run a `finally` block that saves, so the process just ends."""
        with self._watcher.books.lock:
            self._name_uncalled()
            self._watcher.emit(EarlyEnd(site, reason, steps))
            session.stop_all()
            for worker in multiprocessing.active_children():
                worker.kill()
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(0)


def _main_frame() -> FrameType | None:
    """To hold it is to keep its arrays alive, and so to raise the peak."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _by_a_library_itself(function: object) -> bool:
    """Equinox gives its wrapper the module of the user's function. A library's own helpers keep theirs."""
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return file is not None and stack.owner(file) is not stack.Owner.USER
