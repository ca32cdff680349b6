"""Runs one watch in one process, and continues it in the children that the process starts."""

import atexit
import contextlib
import copy
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, cast

from jaxplace._hardware.chips import Hardware
from jaxplace._model import events
from jaxplace._model.recording import Failure, Process, Recording
from jaxplace._model.sites import Frame
from jaxplace._runtime import children, forks, patches, stack
from jaxplace._trace import folder as trace_folder
from jaxplace._watch.recorder import Recorder

if TYPE_CHECKING:
    from jaxplace._place.workers import Description
    from jaxplace._types import Device
    from jaxplace._watch.watcher import Watcher

_WRITE_EVERY = 0.5  # Seconds.
_REPORTED = ("bytes_in_use", "peak_bytes_in_use", "bytes_limit")


class Order(NamedTuple):
    """Tells a new process to record itself."""

    folder: str
    run: str
    rank: int | None = None
    started_at: tuple[str, int, str] | None = None  # For a worker, the file, line and function.
    started_by: Frame | None = None  # And the library below that line.


_open: list["Session"] = []
_for_forked_child: list[Order] = []


class Session:
    """One watch. It can be made before JAX is imported, and records from `attach` until `stop`."""

    def __init__(self, folder: Path | None, run: str, order: Order | None = None) -> None:
        job, rank = trace_folder.launcher()
        command = " ".join(sys.orig_argv[1:])[:500]
        process = Process(run, socket.gethostname(), os.getpid(), time.time(), command, job, rank)
        if order and order.rank is not None:
            process.rank = order.rank
        if order and order.started_at:
            # A worker writes each event at once, so its file is always whole.
            process.worker = True
            process.complete = True
            process.started_at = stack.at(*order.started_at)._replace(
                library=order.started_by and Frame(*order.started_by)
            )
        self.recorder = Recorder(process, folder)
        self.watcher: Watcher | None = None
        self._folder = folder
        self._is_whole_program = order is not None
        self._stopped = threading.Event()
        _open.append(self)
        _install()

    def _locked(self) -> AbstractContextManager[object]:
        return self.watcher.books.lock if self.watcher else contextlib.nullcontext()

    def attach(self) -> None:
        """Start recording. Imports JAX."""
        import jax

        from jaxplace._watch import watcher

        self.recorder.process.jax = jax.__version__
        self.watcher = watcher.shared.acquire()
        with self._locked():
            self.watcher.set_recorders([*self.watcher.sinks.recorders, self.recorder])
            if missed := self.watcher.books.missed:
                self.watcher.broke(missed)
            self.refresh()
            if self.recorder.journal and not self.recorder.process.worker:
                self.recorder.write()
                threading.Thread(target=self._keep_writing, name="jaxplace-trace", daemon=True).start()

    def _keep_writing(self) -> None:
        while not self._stopped.wait(_WRITE_EVERY):
            with self._locked():
                if not self._stopped.is_set():
                    self.refresh()
                    self.recorder.write()

    def refresh(self) -> None:
        """Update what no event reports, such as the process's devices and their present levels."""
        watcher = self.watcher
        if watcher is None:
            return
        from jaxplace._devices import processes
        from jaxplace._devices.labels import device_label
        from jaxplace._jax import backends, distributed

        process = self.recorder.process
        ledger = watcher.ledger
        with self._locked():
            process.simulated = backends.simulated()
            process.capacity = backends.choice.capacity
            if hardware := backends.choice.hardware:
                self._describe_hardware(hardware, backends.choice.dry)
            scope = children.inherited.get(children.SCOPE)
            place = cast("Description", scope.value)["place"] if scope else None
            process.wants_accelerator = place is not None and not place.startswith("cpu")
            if process.rank is None and (rank := processes.process_index()) is not None:
                process.rank = rank
                process.job = distributed.coordinator()
            watcher.catch_up()
            if watcher.books.log is not None:
                process.requests = watcher.books.log.requests
            self.recorder.measure(list(ledger.level), ledger, time.time())
            devices = {device_label(device): device for device in backends.open_accelerators()}
            process.accelerators = list(devices) or process.accelerators
            if self._is_whole_program and (hardware or not process.simulated):
                process.rented_devices = hardware.devices if hardware else len(process.accelerators)
            if not process.simulated:
                self._describe_real_devices(devices)

    def _describe_real_devices(self, devices: "Mapping[str, Device]") -> None:
        for label, device in devices.items():
            self.recorder.process.device_kind = device.device_kind
            gauge = self.recorder.gauges.get(label)
            if gauge and (stats := device.memory_stats()):
                gauge.reported = {name: stats[name] for name in _REPORTED if name in stats}

    def _describe_hardware(self, hardware: Hardware, dry: bool) -> None:
        """Record the hardware that the stand-in passes for, and which compiler sized its programs."""
        from jaxplace._compile import compilers, stage
        from jaxplace._jax import backends

        process = self.recorder.process
        compiler = compilers.of(hardware)
        process.hardware = hardware.name
        process.dry = dry
        process.pool = backends.choice.pool
        process.visible = backends.choice.visible or []
        process.hosts = backends.choice.hosts
        process.communicators = len(stage.communicators)
        process.plans = dict(stage.plans)
        process.compiler = "cpu" if stage.fell_back else compiler.name
        process.caveats = []
        if compiler.missing:
            process.caveats.append(
                f"Temporaries are the CPU compiler's, and rough, because {compiler.missing}."
            )
        elif hardware.chip.compiled_as:
            process.caveats.append(
                f"CUDA 13 no longer compiles for the {hardware.chip.kind}, so this was compiled as for "
                f"the {hardware.chip.compiled_as}, with the {hardware.chip.name}'s memory."
            )

    def note_exception(self, error: BaseException, traceback: TracebackType | None) -> None:
        """Record the exception that ends the program, and what jaxplace can tell of its cause."""
        if not isinstance(error, Exception | KeyboardInterrupt):
            return
        site = stack.in_traceback(traceback) if traceback else stack.here()
        self.recorder.process.failure = Failure(type(error).__name__, site)
        if self.watcher is not None:  # A warm call that runs out of memory passes no hook.
            from jaxplace._runtime import refusals

            self.watcher.failed(error, site)
            with self._locked():
                if crash := self.watcher.crashes.recognise(error, site):
                    self.watcher.emit(crash)
                if refusal := refusals.behind(error):
                    message = f"The hardware would refuse this: {str(refusal).partition(chr(10))[0]}"
                    self.watcher.emit(events.Unsized(site, message, decisive=True))

    def stop(self) -> None:
        """Stop recording, and mark the trace as complete."""
        if self not in _open:
            return
        _open.remove(self)
        with self._locked():
            self._stopped.set()
            self.refresh()
            if self.watcher is not None:
                others = [each for each in self.watcher.sinks.recorders if each is not self.recorder]
                self.watcher.set_recorders(others)
            self.recorder.process.complete = True
            if self.recorder.process.tallies or not self.recorder.process.worker:
                self.recorder.write(final=True)
        if self.watcher is not None:
            from jaxplace._watch import watcher

            self.watcher = None
            watcher.shared.release()

    def recording(self) -> Recording:
        """Return a copy of everything so far, from this process and its children."""
        with self._locked():
            self.refresh()
            self.recorder.update_memory()
            ours = copy.copy(self.recorder.process)
            ours.tallies = {number: copy.copy(tally) for number, tally in ours.tallies.items()}
            ours.programs = dict(ours.programs)
            ours.steps = list(ours.steps)
            ours.spans = list(ours.spans)
            ours.complete = True
        if self._folder is None:
            return Recording([ours])
        return Recording([ours, *trace_folder.workers_of(self._folder, ours)])

    def discard_temporary_files(self) -> None:
        """Remove the folder that was made only for the children's traces, if there is one."""
        if self._folder and not self.recorder.journal and self.recorder.process.pid == os.getpid():
            shutil.rmtree(self._folder, ignore_errors=True)

    def order_for_child(self) -> Order:
        """Return what a child that starts now needs, to record itself as a worker of this run."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="jaxplace-"))
        site = stack.here()
        library = site.library
        if not site.is_users:  # Grain starts its workers from a thread, while the user's loop waits.
            site = stack.here(sys._current_frames().get(threading.main_thread().ident or 0))
        line = site.file, site.line, site.function
        return Order(str(self._folder), self.recorder.process.run, None, line, library)


def record_once(event: events.Event) -> None:
    """Write an event to every watch that lacks it, even before JAX is imported or if it never is."""
    for session in list(_open):
        with session._locked():
            if all(tally.event != event for tally in session.recorder.process.tallies.values()):
                session.recorder.add(event, time.time(), 1)
                session.recorder.write()


def stop_all() -> None:
    """Stop every watch of this process."""
    for session in list(_open):
        session.stop()


def part(*orders: Order) -> children.Inheritance | None:
    """Return what a new process must inherit to follow these orders."""
    return children.Inheritance(__name__, orders) if orders else None


def inherit(orders: list[Order]) -> None:
    """Record this whole process, from the moment when it imports JAX."""
    for order in (Order(*fields) for fields in orders):
        _record_process(Session(Path(order.folder), order.run, order))


def _record_process(session: Session) -> None:
    """Attach a session when JAX is imported, and stop it when the process exits."""

    def attach(_: object) -> None:
        atexit.register(session.refresh)  # Runs before JAX's own handler closes the backends.
        try:
            session.attach()
        except Exception as error:  # A failure to record must not break the program.
            session.recorder.note_problem(f"nothing was recorded: {error}")
            session.recorder.write()

    if not session.recorder.process.worker:
        session.recorder.write()
        patches.apply([patches.on_crash(session.note_exception)])
    atexit.register(session.stop)
    patches.when_imported("jax", attach)


@patches.once
def _install() -> None:
    """Have every child process take up the open watches."""
    children.hand_down(__name__, lambda: part(*(session.order_for_child() for session in _open)))
    forks.before(_before_fork)
    forks.in_repaired_child(_after_fork)


def _before_fork() -> None:
    _for_forked_child[:] = [session.order_for_child() for session in _open]


def _after_fork() -> None:
    for session in _open:
        if session.watcher is not None:
            session.watcher.set_recorders([])  # The parent's part is the parent's to write.
            session.watcher = None
    _open.clear()
    inherit(_for_forked_child)
