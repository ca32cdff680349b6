"""The part of `fit` that runs in the program's process and follows what the accelerator does."""

import atexit
import contextlib
import json
import multiprocessing
import os
import resource
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import jax

from jaxplace._dry_run import pace, unseen
from jaxplace._dry_run.loops import loading
from jaxplace._dry_run.loops.doubts import doubts
from jaxplace._dry_run.loops.history import CALLS, COMPILES, Effect, History
from jaxplace._dry_run.loops.state import process, thread
from jaxplace._dry_run.settings import PROGRESS, Settings
from jaxplace._dry_run.source.flow import Kind
from jaxplace._jax import backends, internals
from jaxplace._model import steps
from jaxplace._model.events import Call, EarlyEnd, Event, HostWork
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack
from jaxplace._runtime.activity import activity
from jaxplace._watch import session, watcher
from jaxplace._watch.observer import ObservedCall

# A step that is called this often was not shortened, so a library's loop that was not rewritten may drive it.
_CALLS_BEFORE_SEARCH = 1_000
_MOST_HOST_MEMORY = 0.7  # Of this machine's memory.
_NOTABLE_RISE = 1.01  # Of the peak, as a factor.


def start(settings: Settings) -> None:
    process.accelerator = Monitor(settings)


class Monitor:
    """Observes the accelerator's calls for the loops' runtime, and implements its `Accelerator` protocol."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._watcher = watcher.shared.acquire()
        self._unseen = unseen.Unseen(self.record)
        self._functions: set[tuple[Site, str]] = set()
        self._programs: set[int] = set()
        self._counted_steps: set[Call] = set()
        self._compiled_peak = 0
        self._latest: Site | None = None
        self._watcher.calls.observer = self
        pace.install(self._note_host_work)
        atexit.register(self._conclude)
        threading.Thread(target=self._keep_watch, name="jaxplace-fit", daemon=True).start()

    @property
    def limit(self) -> int:
        return backends.choice.capacity or 0

    @property
    def peak(self) -> int:
        return self._watcher.memory.peak()

    def held(self) -> Mapping[Line, int]:
        return self._watcher.memory.held_by_line()

    def large_arrays(self) -> set[int]:
        return self._watcher.memory.large_arrays()

    def hold(self, line: Line, nbytes: int, permanently: bool) -> None:
        self._watcher.memory.hold(line, nbytes, permanently)

    def record(self, event: Event, count: int = 1) -> None:
        self._watcher.record(event, count)

    def called(self, call: ObservedCall) -> None:
        """Add a call on the accelerator to the current iteration, and end the run if `--steps` is reached."""
        event = call.event
        iteration = thread.iteration
        thread.calls += 1
        iteration.work += 1
        iteration.has_step |= event.jitted
        iteration.carries_state |= call.carries_state
        iteration.effects[Effect(CALLS, event)] += 1
        if thread.depth:
            iteration.inputs.update(call.large_inputs)
        self._latest = event.site
        if call.executable not in self._programs or (event.site, event.function) not in self._functions:
            self._note_first_call(call)
        if self._settings.steps is not None and call.takes_large_arrays and steps.may_be_step(event):
            self._counted_steps.add(event)
            if call.runs >= self._settings.steps:
                self._end(EarlyEnd(event.site, EarlyEnd.STEPS, call.runs))
        if call.runs == _CALLS_BEFORE_SEARCH and event.jitted:
            self._look_for_a_library_loop()

    def _note_first_call(self, call: ObservedCall) -> None:
        """Note a function or a program that has not been called before, which may unsettle a loop."""
        event = call.event
        iteration = thread.iteration
        is_new_function = (event.site, event.function) not in self._functions
        # Batches of other lengths keep compiling. That only matters while it keeps raising the peak.
        iteration.is_new |= is_new_function or self.peak > _NOTABLE_RISE * self._compiled_peak
        self._compiled_peak = self.peak
        self._functions.add((event.site, event.function))
        if call.executable not in self._programs:
            self._programs.add(call.executable)
            iteration.effects[Effect(COMPILES)] += not is_new_function
            doubts.note_new_program(
                event.site, call.is_large and (call.has_static_arguments or not event.jitted)
            )

    def made_up(self, array: jax.Array) -> None:
        """Follow a made-up value that the program has just read to the host."""
        if jax.numpy.issubdtype(array.dtype, jax.numpy.inexact):
            kind = Kind.FLOAT
        elif array.dtype == bool:
            kind = Kind.MASK
        else:
            kind = Kind.INTEGER
        doubts.note_read(sys._getframe(1), kind)

    def may_shorten(self, history: History) -> bool:
        latest = history.steady[-3:]
        if not internals.at_top_level():  # An eager `grad`, for one, keeps something of every iteration.
            return False
        # `--steps N` asks for N real calls of the step.
        if any(
            Effect(CALLS, step) in iteration.effects for step in self._counted_steps for iteration in latest
        ):
            return False
        # A loader's thread or worker may use the accelerator too. Its loop must give all its data.
        is_main = (
            threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process()
        )
        return is_main or any(iteration.carries_state for iteration in latest)

    def _note_host_work(self, site: Site, seconds: float) -> None:
        with self._watcher.books.lock:
            self._watcher.emit(HostWork(site), seconds=seconds)

    def _look_for_a_library_loop(self) -> None:
        """End the run if a loop that was not rewritten drives the step. `fit` then starts it again."""
        if files := loading.libraries_in_a_loop():
            Path(self._settings.scratch, loading.MISSED).write_text("\n".join(files))
            self._end(EarlyEnd(stack.here(), EarlyEnd.RESTART, 0))

    def _keep_watch(self) -> None:
        """Report progress, and end the run before the program's own data fills this machine."""
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        unit = 1 if sys.platform == "darwin" else 1024  # Of `ru_maxrss`, in bytes.
        while True:
            time.sleep(0.2)
            if self._settings.shows_progress and not multiprocessing.parent_process():
                with contextlib.suppress(OSError):
                    Path(self._settings.scratch, PROGRESS).write_text(
                        json.dumps([self._activity(), self.peak])
                    )
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit > _MOST_HOST_MEMORY * host_memory:
                main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
                self._end(EarlyEnd(stack.here(main_frame), EarlyEnd.HOST_MEMORY, 0))

    def _activity(self) -> str:
        if text := activity.text:
            return text
        return f"running {self._latest.path}:{self._latest.line}" if self._latest else "starting"

    def _conclude(self) -> None:
        """Record the work that never ran. A forked child leaves that to its parent."""
        if os.getpid() == self._pid:
            doubts.conclude()
            self._unseen.conclude()

    def _end(self, event: EarlyEnd) -> None:
        """End the process at once. An exception could be caught, or run a `finally` block that saves."""
        self._conclude()
        self.record(event)
        session.stop_all()
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)
