"""One watch in one process, and its continuation in the children that the process starts."""

import atexit
import contextlib
import copy
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from jaxplace._observe import sites
from jaxplace._observe.recorder import Recorder
from jaxplace._patching import once, patch, when_imported
from jaxplace._place import processes, workers
from jaxplace._trace import folder as trace_folder
from jaxplace._trace.model import Process, Recording, Site

if TYPE_CHECKING:
    from jaxplace._observe.observer import Observer

_WRITE_EVERY = 0.5  # Seconds.
_REPORTED = ("bytes_in_use", "peak_bytes_in_use", "bytes_limit")

_open: list["Session"] = []


def new_run() -> str:
    return os.urandom(6).hex()


class Session:
    def __init__(self, folder: Path | None, run: str, **facts: Any) -> None:
        job, rank = trace_folder.launcher()
        command = " ".join(sys.orig_argv[1:])[:500]
        process = Process(run, socket.gethostname(), os.getpid(), time.time(), command, job, rank)
        vars(process).update(facts)
        process.complete = process.worker  # A worker writes each event at once, so its file is always whole.
        self.recorder = Recorder(process, folder)
        self._folder, self._writes = folder, folder is not None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._observer: Observer | None = None
        self._stopped = threading.Event()
        _open.append(self)
        _install()

    def attach(self) -> None:
        """Start recording. Imports JAX."""
        import jax

        from jaxplace._observe import attachment

        self.recorder.process.jax = jax.__version__
        self._observer = observer = attachment.attach()
        with observer.lock:
            observer.recorders = [*observer.recorders, self.recorder]
            self._refresh()
            if not self.recorder.process.worker:
                self.recorder.write()
        if self._writes and not self.recorder.process.worker:
            threading.Thread(target=self._keep_writing, name="jaxplace-trace", daemon=True).start()

    def _keep_writing(self) -> None:
        while self._observer is not None and not self._stopped.wait(_WRITE_EVERY):
            with self._observer.lock:
                if not self._stopped.is_set():
                    self._refresh()
                    self.recorder.write()

    def refresh(self) -> None:
        if self._observer is not None:
            with self._observer.lock:
                self._refresh()

    def _refresh(self) -> None:
        """Bring in what no event reports. The caller holds the observer's lock."""
        from jaxplace._jax import backends, distributed
        from jaxplace._place import places

        assert self._observer is not None
        process, ledger = self.recorder.process, self._observer.ledger
        process.simulated, process.capacity = backends.simulated(), ledger.capacity
        process.wants_accelerator = workers.born_for_accelerator()
        if process.rank is None:
            process.rank = distributed.process_index()
        ledger.sweep()
        for memory in list(ledger.level):
            self.recorder.measure(memory, ledger, time.time())
        clients = backends.clients()
        devices = [d for name, client in clients.items() if name != "cpu" for d in client.local_devices()]
        process.accelerators = [places.label(device) for device in devices] or process.accelerators
        for device in devices:
            if (gauge := self.recorder.gauges.get(places.label(device))) and (stats := device.memory_stats()):
                gauge.reported = {name: stats[name] for name in _REPORTED if name in stats}

    def note_exception(self, error: BaseException | None, traceback: TracebackType | None) -> None:
        """A warm call that runs out of memory passes no hook, so look at what ended the program."""
        if self._observer is not None and error is not None and traceback is not None:
            self._observer.failed(error, sites.in_traceback(traceback))

    def stop(self) -> None:
        if self not in _open:
            return
        _open.remove(self)
        observer = self._observer
        with observer.lock if observer else contextlib.nullcontext():
            self._stopped.set()
            if observer is not None:
                self._refresh()
                observer.recorders = [other for other in observer.recorders if other is not self.recorder]
            self.recorder.process.complete = True
            if self.recorder.process.tallies or not self.recorder.process.worker:
                self.recorder.write(final=True)
        if observer is not None:
            from jaxplace._observe import attachment

            attachment.detach()
            self._observer = None

    def recording(self) -> Recording:
        """Everything so far, from this process and its children."""
        with self._observer.lock if self._observer else contextlib.nullcontext():
            self.refresh()
            self.recorder.update_memory()
            ours = copy.copy(self.recorder.process)
            ours.tallies = {number: copy.copy(tally) for number, tally in ours.tallies.items()}
            ours.spans, ours.complete = list(ours.spans), True
        stored = trace_folder.load(self._folder, ours.run).processes if self._folder else []
        return Recording([ours, *(process for process in stored if process.worker)])

    def discard_temporary_files(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()

    def describe_for_child(self) -> dict[str, Any]:
        if self._folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="jaxplace-", ignore_cleanup_errors=True)
            self._folder = Path(self._temporary.name)
        site = sites.table[sites.here()]
        if not site.is_users:  # Grain starts its workers from a thread, while the user's loop waits.
            site = sites.table[sites.here(sys._current_frames().get(threading.main_thread().ident or 0))]
        process = self.recorder.process
        return {"folder": str(self._folder), "run": process.run, "worker": True, "started_at": site}


def inherit(descriptions: list[dict[str, Any]]) -> None:
    """Record this whole process, from the moment when it imports JAX."""
    for facts in descriptions:
        if facts.get("started_at"):
            facts["started_at"] = Site(*facts["started_at"])
        _record_process(Session(Path(facts.pop("folder")), **facts))


def _record_process(session: Session) -> None:
    def attach(_: object) -> None:
        atexit.register(session.refresh)  # Runs before JAX's own handler closes the backends.
        try:
            session.attach()
        except Exception as error:  # A failure to record must not break the program.
            session.recorder.note_problem(f"nothing was recorded: {error}")
            session.recorder.write()

    def wrap_excepthook(original: Any) -> Any:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            session.note_exception(error, traceback)
            original(kind, error, traceback)

        return excepthook

    if not session.recorder.process.worker:
        session.recorder.write()
        patch(sys, "excepthook", wrap_excepthook)
    atexit.register(session.stop)
    when_imported("jax", attach)


@once
def _install() -> None:
    processes.bequeath(__name__, _describe_open)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _describe_open() -> list[dict[str, Any]] | None:
    return [session.describe_for_child() for session in _open] or None


_for_forked_child: list[dict[str, Any]] = []


def _before_fork() -> None:
    _for_forked_child[:] = _describe_open() or []


def _after_fork() -> None:
    for session in _open:
        if session._observer is not None:
            from jaxplace._observe import attachment

            attachment.renew_locks()  # Its own handler may come after this one.
            session._observer.recorders = []  # The parent's part is the parent's to write.
            session._observer = None
        if session._temporary is not None:
            session._temporary._finalizer.detach()  # type: ignore[attr-defined]
    _open.clear()
    inherit(_for_forked_child)
