"""Joins the parts of a dry run to the watch, in the program's process, once the program has imported JAX."""

import atexit
import collections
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

from jaxplace._dry_run import holdings, hollow, pace, recipes, unseen
from jaxplace._dry_run.accounting import Accounting
from jaxplace._dry_run.clock import clock
from jaxplace._dry_run.doubt import calls as doubtful_calls
from jaxplace._dry_run.loops import branches, data_sizes, runs
from jaxplace._dry_run.meter import meter
from jaxplace._dry_run.program import loading, runtime
from jaxplace._dry_run.replay import Replayer
from jaxplace._dry_run.settings import PROGRESS, Settings
from jaxplace._dry_run.state import dry_run
from jaxplace._jax import backends, internals
from jaxplace._ledger.launches import Launch
from jaxplace._model import steps
from jaxplace._model.events import Call, EarlyEnd, Event, SkippedCall, Sleep, StepsFromData, TotalSteps
from jaxplace._model.labels import on_accelerator
from jaxplace._model.reasons import ShapeFromSkipped
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack
from jaxplace._runtime.activity import activity
from jaxplace._watch import session, watcher
from jaxplace._watch.call_records import CallRecord

_MOST_HOST_MEMORY = 0.7  # Of this machine's memory.
_MANY_STEPS = 100  # Calls from one line. Fewer are not worth starting again for.
_MANY_OPERATIONS = 3_000  # Likewise. Brax makes hundreds at each epoch, one for each leaf of its state.
_BETWEEN_SEARCHES = 1 / 12  # Of the budget: how often to look for a library's loop that was not rewritten.


def start(settings: Settings) -> None:
    meter.budget *= settings.effort
    dry_run.accelerator = Monitor(settings)
    doubtful_calls.install()
    activate_runtime()


def activate_runtime() -> None:
    """Have rewritten code call the real functions, which need JAX."""
    for module, names in {
        doubtful_calls: ("callee", "item", "decided", "truth", "storing"),
        branches: ("test", "flag", "under", "is_waived"),
        runs: ("Run", "run_of"),
    }.items():
        vars(runtime).update({name: getattr(module, name) for name in names})


class Monitor:
    """Hears of each call and event, and is the `Accelerator` that loops see."""

    def __init__(self, settings: Settings) -> None:
        assert backends.choice.hardware is not None
        self._settings = settings
        self._pid = os.getpid()
        self._watcher = watcher.shared.acquire()
        self._accounting = Accounting(backends.choice.hardware.chip)
        self._replayer = Replayer(self._watcher, self._accounting, self)
        self._holdings = holdings.Holdings(self._watcher, self._replayer.recycler)
        self._unseen = unseen.Unseen(self.record)
        self._executables: set[int] = set()
        self.programs = 0
        self._counted_steps: set[tuple[Line, str]] = set()
        self._next_search = _BETWEEN_SEARCHES * meter.budget
        self._latest: Site | None = None
        self._watcher.calls.observer = self
        self._watcher.calls.provenance.fingerprint = lambda array: recipes.fingerprint(
            hollow.recipe_of(array)
        )
        self._watcher.sinks.on_event = self._note_event
        self.held = self._holdings.by_line
        self.hold = self._holdings.add
        clock.on_sleep = lambda seconds: self._emit_time(Sleep(stack.here()), seconds)
        pace.install(self._emit_time)
        atexit.register(self._conclude)
        if settings.total_steps:
            session.record_once(TotalSteps(Site(), settings.total_steps))
        threading.Thread(target=self._poll_progress_and_memory, name="jaxplace-fit", daemon=True).start()

    @property
    def limit(self) -> int:
        return backends.choice.capacity or 0

    @property
    def peak(self) -> int:
        return self._holdings.peak()

    def record(self, event: Event, count: int = 1) -> None:
        self._watcher.record(event, count)

    def calls(self) -> collections.Counter[SkippedCall]:
        counts = collections.Counter[SkippedCall]()
        with self._watcher.books.lock:
            self._watcher.calls.flush()
            for recorder in self._watcher.sinks.recorders[:1]:
                for tally in recorder.process.tallies.values():
                    call = tally.event
                    if isinstance(call, Call | SkippedCall) and on_accelerator(call.devices):
                        counts[
                            SkippedCall(call.site, call.function, call.devices, call.jitted, call.program)
                        ] += tally.count
        return counts

    def may_skip(self, calls: Mapping[SkippedCall, int]) -> bool:
        if not internals.at_top_level():  # An eager `grad`, for one, keeps something of every iteration.
            return False
        if any((call.site.location, call.function) in self._counted_steps for call in calls):
            return False  # `--steps N` asks for N real calls of the step.
        # A loader's thread or worker may use the accelerator too. Its loop must give all its data.
        is_main = (
            threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process()
        )
        return is_main or threading.get_ident() in clock.drivers

    def called(self, launch: Launch, record: CallRecord) -> None:
        """Note a call on the accelerator that went the whole way, and end the run if `--steps` is reached."""
        event = record.event
        count = launch.producer.runs
        self._latest = event.site
        self._accounting.called(launch, record)
        self._replayer.note_call(launch, record)
        if launch.executable and launch.executable.number not in self._executables:
            self._executables.add(launch.executable.number)
            self.programs += launch.executable.is_large
            self._note_new_program(launch, record)
        if count == 2 and steps.may_be_step(event):
            self._note_length(event.site)
        if self._settings.steps is not None and record.large_inputs and steps.may_be_step(event):
            self._counted_steps.add((event.site.location, event.function))
            if count >= self._settings.steps:
                self._end(EarlyEnd(event.site, EarlyEnd.STEPS, count))
        elif meter.spent > self._next_search and count > (_MANY_STEPS if event.jitted else _MANY_OPERATIONS):
            self._next_search = meter.spent + _BETWEEN_SEARCHES * meter.budget
            self._look_for_a_library_loop()

    def wants_whole_call(self, launch: Launch) -> bool:
        """Return whether the next call from a line must come to `called`, and so not be replayed."""
        if self._settings.steps is not None:
            return launch.producer.runs + 1 == self._settings.steps
        return meter.spent > self._next_search

    def made_up(self, array: jax.Array) -> None:
        doubtful_calls.note_read(array)

    def _note_event(self, event: Event, nbytes: int, syncs: int) -> None:
        self._accounting.emitted(event, nbytes, syncs)
        self._replayer.note_event(event, nbytes, syncs)

    def _emit_time(self, event: Event, seconds: float) -> None:
        with self._watcher.books.lock:
            self._watcher.emit(event, seconds=seconds)

    def _note_length(self, step: Site) -> None:
        """Record where the number of steps comes from, if that is a data set's size."""
        if loop := data_sizes.loop_over_data():
            self.record(StepsFromData(step, loop if loop.is_users else step))

    def _note_new_program(self, launch: Launch, record: CallRecord) -> None:
        """Report the sizes that were not the real ones, which reach the accelerator only in a new program."""
        while dry_run.doubtful_sizes:
            self.record(dry_run.doubtful_sizes.pop())
        arguments = record.program.arguments if record.program else ()
        arrays = [(origin.footprint.shape, origin.shard_bytes) for origin in launch.origins]
        arrays += [(argument.shape, argument.nbytes) for argument in arguments]
        for loop, (counts, factor) in dry_run.short_lengths.items():
            axes = [sum(any(size and size % n == 0 for n in counts) for size in shape) for shape, _ in arrays]
            missing = sum(
                nbytes * (factor**count - 1) for (_, nbytes), count in zip(arrays, axes, strict=True)
            )
            missing += launch.temporary_bytes * (factor ** max(axes, default=0) - 1)
            if missing > max(self.limit - self.peak, 0) / 100:
                self.record(ShapeFromSkipped(record.event.site, loop))

    def _look_for_a_library_loop(self) -> None:
        """End the run if a loop that was not rewritten drives the step. `fit` then starts it again."""
        if files := set(loading.loops_not_rewritten()) - set(self._settings.libraries):
            Path(self._settings.scratch, loading.MISSED_LOOPS_FILE).write_text("\n".join(files))
            self._end(EarlyEnd(stack.here(), EarlyEnd.RESTART, 0))

    def _poll_progress_and_memory(self) -> None:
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
            branches.conclude()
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
