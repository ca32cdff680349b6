"""Notes the work that a dry run never saw: jitted functions not called, and threads or children that died."""

import ast
import inspect
import multiprocessing.process
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from traceback import walk_tb
from types import TracebackType
from typing import cast

from jaxplace._dry_run import guards
from jaxplace._dry_run.data import absent
from jaxplace._dry_run.program import loading, peeking, syntax
from jaxplace._dry_run.program.harmless import is_harmless
from jaxplace._dry_run.state import dry_run
from jaxplace._jax import executables
from jaxplace._model.events import Event, HarmlessCrash, NeverCalled
from jaxplace._model.reasons import ChildFailed, WorkerDied
from jaxplace._model.sites import Site
from jaxplace._runtime import patches, stack
from jaxplace._runtime.patches import Patch

_MOST_REMEMBERED = 1_000
_SENT_BY_A_PARENT = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT)

Method = Callable[..., object]


class Unseen:
    """Records the work that jitted functions, threads, pools and child processes have left undone."""

    def __init__(self, record: Callable[[Event], None]) -> None:
        self._record = record
        self._uncalled: dict[int, tuple[weakref.ref[object], NeverCalled]] = {}
        self._children: list[tuple[Callable[[], int | None], Site]] = []  # How to get each one's exit status.
        self._failed_tasks: dict[int, WorkerDied] = {}  # Those whose error nobody has asked for.
        executables.trace_listeners.append(self._note_traced)
        patches.apply(
            [
                executables.on_jit(self._note_jitted),
                patches.before(threading, "excepthook", self._note_thread_crash),
                patches.on_crash(self._note_crash),
                Patch(multiprocessing.process.BaseProcess, "start", self._wrap_start),
                Patch(subprocess.Popen, "wait", self._wrap_wait),
                Patch(os, "system", self._wrap_system),
                patches.before(Future, "set_exception", self._note_failed_task),
                *(Patch(Future, name, self._wrap_retrieval) for name in ("result", "exception")),
            ]
        )

    def conclude(self) -> None:
        """Record what is still undone as the program ends."""
        uncalled = [event for function, event in list(self._uncalled.values()) if function() is not None]
        has_no_steps = any(not event.on_import for event in uncalled)  # Perhaps for want of files to read.
        for event in [*uncalled, *(absent.empty_listings() if has_no_steps else ())]:
            self._record(event)
        for event_of_task in self._failed_tasks.values():
            self._record(event_of_task)
        for get_status, site in self._children:
            self._note_status(get_status(), site)

    def _note_jitted(self, function: object) -> None:
        """Remember a newly jitted function as uncalled, unless it is a library's own helper."""
        inner = cast(Method, getattr(function, "func", function))
        code = getattr(inspect.unwrap(inner), "__code__", None)
        is_users = code is not None and stack.owner(code.co_filename) is stack.Owner.USER
        on_import = bool(stack.import_chain())
        if is_users or (not on_import and not _is_a_librarys_own(function)):
            name = getattr(inner, "__name__", type(function).__name__)
            self._uncalled[id(function)] = weakref.ref(function), NeverCalled(stack.here(), name, on_import)

    def _note_traced(self, function: object) -> None:
        self._uncalled.pop(id(function), None)

    def _note_thread_crash(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, Exception) and not _is_a_librarys_report(failure.exc_value):
            self._record(_crash(failure.exc_value, is_task=False))

    def _note_crash(self, error: BaseException, traceback: TracebackType | None) -> None:
        """Excuse a crash that a guard or a shortened loop may have caused, if it leaves no work undone."""
        may_be_ours = _is_refusal(error) or dry_run.short_lengths
        if traceback and may_be_ours and not _has_work_left(traceback):
            self._record(HarmlessCrash(stack.in_traceback(traceback)))

    def _wrap_start(self, original: Method) -> Method:
        def start(child: multiprocessing.process.BaseProcess) -> None:
            original(child)
            if len(self._children) < _MOST_REMEMBERED:
                self._children.append((lambda: _exit_status(child), stack.here()))

        return start

    def _wrap_wait(self, original: Method) -> Method:
        def wait(child: "subprocess.Popen[bytes]", *args: object, **kwargs: object) -> object:
            status = original(child, *args, **kwargs)
            site = stack.here()
            if site.is_users and not site.library and "python" in str(child.args):
                self._note_status(child.returncode, site)
            return status

        return wait

    def _wrap_system(self, original: Callable[[str], int]) -> Method:
        def system(command: str) -> int:
            status = original(command)
            site = stack.here()
            if site.is_users and not site.library and "python" in str(command):
                self._note_status(os.waitstatus_to_exitcode(status), site)
            return status

        return system

    def _note_status(self, status: int | None, site: Site) -> None:
        """Record that a child process failed, unless its parent stopped it."""
        if status and -status not in _SENT_BY_A_PARENT:
            self._record(ChildFailed(site, status))

    def _note_failed_task(self, future: "Future[object]", exception: BaseException) -> None:
        """Remember a task that failed in the user's code."""
        if isinstance(exception, Exception) and exception.__traceback__:
            crash = _crash(exception, is_task=True)
            if crash.site.is_users:
                self._failed_tasks[id(future)] = crash

    def _wrap_retrieval(self, original: Method) -> Method:
        """Wrap a method of `Future` that hands its error to the program, which then deals with it."""

        def retrieve(future: "Future[object]", *args: object, **kwargs: object) -> object:
            try:
                return original(future, *args, **kwargs)
            finally:
                self._failed_tasks.pop(id(future), None)

        return retrieve


def _exit_status(child: multiprocessing.process.BaseProcess) -> int | None:
    try:
        return child.exitcode
    except ValueError:  # The program has closed it.
        return None


def _crash(error: BaseException, is_task: bool) -> WorkerDied:
    site = stack.in_traceback(error.__traceback__) if error.__traceback__ else stack.here()
    return WorkerDied(site, is_task, type(error).__name__, str(getattr(error, "filename", None) or ""))


def _is_refusal(error: BaseException | None) -> bool:
    """Return whether the refusal of a connection caused an error, however a library has wrapped it."""
    return isinstance(guards.refusal_behind(error), guards.RefusedConnection)


def _is_a_librarys_report(error: BaseException) -> bool:
    """Return whether a library's own thread, such as a tracker's, died of a refused connection."""
    owners = (stack.owner(frame.f_code.co_filename) for frame, _ in walk_tb(error.__traceback__))
    return _is_refusal(error) and stack.Owner.USER not in owners


def _has_work_left(traceback: TracebackType) -> bool:
    """Return whether the program would have gone on to use the accelerator, had it not crashed."""
    for frame, _ in walk_tb(traceback):
        owner = stack.owner(frame.f_code.co_filename)
        if owner is stack.Owner.USER:
            file = syntax.of_file(frame.f_code.co_filename)
            node = file.running(frame)
            if node is None:
                return True
            waiting = [call.func for call, _ in file.around(node) if isinstance(call, ast.Call)]
            if not is_harmless([*waiting, *file.what_follows(node)], peeking.names(frame)):
                return True
        elif owner is stack.Owner.LIBRARY and loading.uses_jax(frame.f_globals):
            return True
    return False


def _is_a_librarys_own(function: object) -> bool:
    """Return whether a function was defined in a library, going by its `__module__`.

    Equinox gives its wrapper the module of the user's function, so that counts as the user's.
    """
    file = getattr(sys.modules.get(getattr(function, "__module__", None) or ""), "__file__", None)
    return file is not None and stack.owner(file) is not stack.Owner.USER
