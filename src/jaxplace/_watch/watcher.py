"""Connects the hooks and the ledger to the parts that make events, while a watch or budget is open."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

import jax

from jaxplace._jax import backends, executables, hooks, settings
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger import bookkeeper
from jaxplace._ledger.bookkeeper import guarded
from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry
from jaxplace._ledger.transfers import Transfer
from jaxplace._model import events
from jaxplace._model.events import LARGE, Event
from jaxplace._model.labels import HOST
from jaxplace._model.sites import Site
from jaxplace._runtime import patches, threads
from jaxplace._runtime.shared import Shared
from jaxplace._watch import naming, requests
from jaxplace._watch.allowance import Allowance
from jaxplace._watch.calls import Calls
from jaxplace._watch.crashes import Crashes
from jaxplace._watch.failures import is_out_of_memory
from jaxplace._watch.host import HostEvents
from jaxplace._watch.moves import Moves
from jaxplace._watch.new_arrays import NewArrays
from jaxplace._watch.recorder import Recorder
from jaxplace._watch.sinks import Sinks
from jaxplace._watch.uploads import Uploads
from jaxplace._watch.waits import Waits


class Watcher:
    """The bookkeeper's `Follower`. There is one in a process, which all watches and budgets share."""

    def __init__(self) -> None:
        self.sinks = Sinks()
        self.emit = self.sinks.emit
        self._last_failure = 0  # The id of an exception.

    def __enter__(self) -> Self:
        threads.install()
        with ExitStack() as installed:
            self.books = installed.enter_context(bookkeeper.shared.used())
            self._build_parts()
            executables.refusal_listeners.append(self._call_failed)
            installed.callback(executables.refusal_listeners.remove, self._call_failed)
            installed.enter_context(hooks.install_for_host(self.host))
            installed.enter_context(settings.follow_default_device(self.host.follow_request))
            installed.enter_context(
                patches.apply([patches.Patch(Future, "result", self.host.wrap_future_result)])
            )
            threads.watchers.append(self)
            installed.callback(threads.watchers.remove, self)
            self.books.follow(self)
            installed.callback(self.books.follow, None)
            self._installed = installed.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._installed.close()

    def _build_parts(self) -> None:
        self.ledger = self.books.ledger
        waits = Waits(self.emit)
        uploads = Uploads(self.emit, waits)
        self._new_arrays = NewArrays(self.emit)
        self.calls = Calls(self.sinks, self.ledger, waits, self._new_arrays)
        self.host = HostEvents(self.books, self.sinks, self.calls, waits, uploads, self._new_arrays)
        self.crashes = Crashes(self.ledger)
        self._moves = Moves(self.emit, self.ledger, waits, uploads, self._new_arrays, self.calls.used)

    def set_recorders(self, recorders: list[Recorder]) -> None:
        """Send events to these recorders from now on."""
        self.calls.flush()
        self.sinks.recorders = recorders
        self.sinks.urgent = self.sinks.has_worker()
        self.calls.forget()

    def add_allowance(self, allowance: Allowance) -> None:
        """Charge events to this allowance too, from now on."""
        self.sinks.allowances.append(allowance)
        self.calls.levels.quiet_until = 0.0

    def record(self, event: Event, count: int = 1) -> None:
        """Add an event that did not come from a hook."""
        with self.books.lock:
            for recorder in self.sinks.recorders:
                recorder.add(event, time.time(), count)

    def catch_up(self) -> None:
        """Bring the recorders and the ledger up to date, before either is read."""
        self.calls.flush()
        try:
            self.ledger.sweep()
        except Exception as error:
            self.broke(error)

    @guarded
    def _call_failed(self, error: Exception, call: executables.Miss) -> None:
        self.crashes.call_failed(error, call)

    # The rest is the `Follower` protocol, which says what each method is told.

    @property
    def urgent(self) -> bool:
        return self.sinks.urgent

    def write_urgent(self) -> None:
        self.calls.flush()
        self.sinks.write_urgent()

    def broke(self, error: Exception) -> None:
        self.sinks.note_problem(error)

    def called(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]) -> None:
        self.calls.called(launch, dispatch, entries)

    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool) -> None:
        self._moves.transferring(transfer, site, whole, by_jit)

    def placed(self, array: jax.Array, entry: Entry, site: Site, uploaded: bool) -> None:
        where = entry.footprint
        if not array.committed:
            if uploaded and where.nbytes >= LARGE:
                self._new_arrays.uploaded(entry)
            requests.check(self.emit, site, where.location, where.nbytes)
        self.calls.levels.measure(where.location.memories, time.time())

    def embedded(self, constants: Sequence[jax.Array], where: Footprint, site: Site) -> None:
        location = where.location
        miss = executables.thread.miss
        if location.accelerator:
            self.emit(events.Upload(site, HOST, location.label), where.nbytes * len(location.devices))
            if miss and where.nbytes >= LARGE:
                variables = naming.of_constants(miss.function, constants)
                self.emit(events.Constants(site, miss.function.name, variables), where.nbytes)
        self.calls.levels.measure(location.memories, time.time())

    def failed(self, error: BaseException, site: Site | None = None) -> None:
        if id(error) == self._last_failure:  # One error may pass through several hooks.
            return
        if backends.has_accelerator() and is_out_of_memory(error):
            self._last_failure = id(error)
            with self.books.lock:
                self.calls.failures.report_real(error, site)
                self.write_urgent()

    def refused(self, memory: str, nbytes: int, call: bookkeeper.Pending | None) -> None:
        self.calls.failures.report_simulated(memory, nbytes, call)
        self.write_urgent()


shared = Shared(Watcher)
