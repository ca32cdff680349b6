"""Makes events of what the host asks of an accelerator besides calls: reads, waits and compilations."""

from collections.abc import Callable, Sequence

import jax

from jaxplace._devices import opening
from jaxplace._devices.labels import device_label, is_local
from jaxplace._jax.hooks.listener import thread
from jaxplace._ledger.bookkeeper import Bookkeeper, guarded
from jaxplace._model import events
from jaxplace._model.events import LARGE
from jaxplace._model.labels import HOST
from jaxplace._model.sites import Site
from jaxplace._runtime import context, stack, threads
from jaxplace._types import Device
from jaxplace._watch import requests
from jaxplace._watch.calls import Calls
from jaxplace._watch.new_arrays import NewArrays
from jaxplace._watch.sinks import Sinks
from jaxplace._watch.uploads import Uploads
from jaxplace._watch.waits import Waits

_REMOTE_BACKEND = (
    "This is a Pathways backend, which jaxplace has never been tried on. Its workers' hosts are not watched."
)


class HostEvents:
    """The `HostListener` of the hooks. It takes the bookkeeper's lock for each event."""

    def __init__(
        self,
        books: Bookkeeper,
        sinks: Sinks,
        calls: Calls,
        waits: Waits,
        uploads: Uploads,
        new_arrays: NewArrays,
    ) -> None:
        self.books = books
        self._sinks = sinks
        self._emit = sinks.emit
        self._calls = calls
        self._waits = waits
        self._uploads = uploads
        self._new_arrays = new_arrays

    @guarded
    def read(self, array: jax.Array, seconds: float, was_cached: bool, was_ready: bool) -> None:
        """Report that the host took an array's value, unless it had it already."""
        entry = self.books.ledger.find(array)
        where = entry.footprint
        self._calls.used([entry])
        # A GPU's array keeps the value that it has sent. The stand-in's does not, so the ledger remembers.
        if was_cached or entry.details().fetched or not where.in_accelerator_memory:
            return
        entry.details().fetched = True
        site = stack.here()
        self._emit(events.Read(site, where.location.label, HOST), where.nbytes, seconds, not was_ready)
        if not was_ready:
            self._waits.waited(site, [entry], seconds)
        if where.nbytes >= LARGE:
            self._new_arrays.used(entry)
            self._uploads.downloaded(site, where.nbytes)

    @guarded
    def waited(self, arrays: Sequence[jax.Array], seconds: float) -> None:
        """Report a `block_until_ready`."""
        found = map(self.books.ledger.find, arrays)
        entries = [entry for entry in found if entry.footprint.location.accelerator]
        if entries:
            site = stack.here()
            self._emit(events.Wait(site, entries[0].footprint.location.label, ""), 0, seconds, 1)
            if not thread.pacing:
                self._calls.reuse.used(entries)
                self._waits.waited(site, entries, seconds)

    def wrap_future_result(self, original: Callable[..., object]) -> Callable[..., object]:
        """Wrap `Future.result`, so that to wait for a task counts as the waits that the task made."""

        def result(future: object, *args: object, **kwargs: object) -> object:
            value = original(future, *args, **kwargs)
            assignment = vars(future).pop(threads.ASSIGNMENT, None)
            if assignment and assignment.waits:
                self._joined(assignment)
            return value

        return result

    @guarded
    def _joined(self, assignment: context.Assignment) -> None:
        self._waits.joined(assignment)

    def follow_request(self, device: Device | str | None) -> Callable[[], None]:
        """Remember what a `jax.default_device` block asks for. Returns what to call as the block ends."""
        if device is not None and not isinstance(device, str):
            if not is_local(device):
                self._chose_remote(device)
            device = device_label(device)
        return requests.begin(device)

    @guarded
    def _chose_remote(self, device: Device) -> None:
        self._emit(events.RemoteDeviceUse(stack.here(), device_label(device)))

    @guarded
    def compiled(self, function: str, jitted: bool, seconds: float) -> None:
        """Report a compilation, unless it is jaxplace's own: for a dry run's values, or to poll checks."""
        if not thread.is_recomputing and not thread.polling:
            self._emit(events.Compile(stack.here(), function, jitted), seconds=seconds)

    @guarded
    def assumed(self, message: str) -> None:
        """Report that the stand-in did something other than the hardware would."""
        self._emit(events.Assumption(stack.here(), message))

    @guarded
    def made_up(self, array: jax.Array) -> None:
        """Report that a dry run gave the program a value that it had not computed."""
        self._emit(events.MadeUpRead(stack.here()))
        if self._calls.observer is not None:
            self._calls.observer.made_up(array)

    @guarded
    def left_unsized(self, message: str, decisive: bool) -> None:
        """Report something whose memory a dry run could not count."""
        self._emit(events.Unsized(stack.here(), message, decisive))

    def called_back(self, site: Site, sent: int, returned: int) -> None:
        """Report the bytes of a host callback's operands and results."""
        with self.books.lock:  # Not `guarded`: on a thread of the runtime's, a budget must not raise.
            self._emit(events.Callback(site, "accelerator", HOST), sent)
            if returned:
                self._emit(events.Callback(site, HOST, "accelerator"), returned)

    @guarded
    def started(self, devices: int, platform: str, seconds: float) -> None:
        """Report that JAX opened a backend."""
        site = stack.here()
        self._emit(events.BackendStart(site, platform), seconds=seconds)
        if platform in opening.REMOTE:
            self._emit(events.Assumption(site, _REMOTE_BACKEND))
        if platform != "cpu":
            for recorder in self._sinks.recorders:
                recorder.process.accelerators = [f"{platform}:{i}" for i in range(devices)]
            if chain := stack.import_chain():
                self._emit(events.StartDuringImport(site, platform, chain))
