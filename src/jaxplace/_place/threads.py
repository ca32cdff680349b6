"""Carries a scope into threads, and into each task of a thread or process pool."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from jaxplace._patching import once, patch, when_imported
from jaxplace._place import processes
from jaxplace._place.scope import Snapshot, anything_to_carry, budgets, current, requested

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_NOTHING = Snapshot()
_RESTRICTED = (
    'This pool started workers inside jaxplace.on("cpu"), so they have no accelerator, and this task may run '
    "on the CPU too. Use one pool for each place, or submit this task inside the scope as well."
)


@once
def install() -> None:
    processes.install()
    patch(threading.Thread, "start", _wrap_start)
    when_imported("concurrent.futures", lambda module: patch(module.Future, "add_done_callback", _wrap_done))
    when_imported("concurrent.futures.thread", _patch_thread_executor)
    when_imported("multiprocessing.pool", _patch_pools)
    for package in ("concurrent.futures.process", *(f"{loky}.process_executor" for loky in processes.LOKY)):
        when_imported(package, _patch_process_executor)


def _carrying(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(Snapshot.take().run, function)


def _wrap_start(original: Callable[..., None]) -> Callable[..., None]:
    def start(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        if anything_to_carry() and thread.ident is None:
            run = _carrying(thread.run)

            def run_once() -> None:
                del thread.run  # Or the thread and its target would be kept alive by a cycle.
                run()

            thread.run = run_once  # type: ignore[method-assign]
        original(thread, *args, **kwargs)

    return start


def _wrap_done(original: Callable[..., None]) -> Callable[..., None]:
    # joblib submits most of its tasks from such callbacks.
    def add_done_callback(future: Any, fn: Callable[..., Any]) -> None:
        original(future, _carrying(fn) if anything_to_carry() else fn)

    return add_done_callback


def _patch_thread_executor(module: Any) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        scope, request, budget = current.get, requested.get, budgets.get  # Every task comes this way.

        def submit(executor: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if scope() or request() or budget():
                # The pool's own threads, which start here, must capture nothing.
                return _NOTHING.run(original, executor, _carrying(fn), *args, **kwargs)
            if kwargs or len(args) > 1:
                return original(executor, fn, *args, **kwargs)
            # A call without stars is cheaper, and every task of the program pays for this one.
            return original(executor, fn, args[0]) if args else original(executor, fn)

        return submit

    patch(module.ThreadPoolExecutor, "submit", wrap)


def _patch_process_executor(module: Any) -> None:
    def wrap_init(original: Callable[..., None]) -> Callable[..., None]:
        def init(executor: Any, *args: Any, **kwargs: Any) -> None:
            original(executor, *args, **kwargs)
            if current.get():
                executor._jaxplace_birth = Snapshot.take()._replace(budgets=())

        return init

    def wrap_submit(original: Callable[..., Any]) -> Callable[..., Any]:
        def submit(executor: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            workers = len(executor._processes or ())
            if current.get():
                task = processes.Task(fn)
                future = original(executor, task, *args, **kwargs)
                if len(executor._processes or ()) > workers and task.forgoes_accelerator:
                    executor._jaxplace_restricted = not hasattr(executor, "_jaxplace_birth")
                return future
            if vars(executor).pop("_jaxplace_restricted", False):
                warnings.warn(_RESTRICTED, RuntimeWarning, stacklevel=2)
            fn = processes.Task(fn) if requested.get() else fn
            # Workers start lazily, but belong to the scope in which the pool was made.
            if birth := getattr(executor, "_jaxplace_birth", None):
                return birth.run(original, executor, fn, *args, **kwargs)
            return original(executor, fn, *args, **kwargs)

        return submit

    patch(module.ProcessPoolExecutor, "__init__", wrap_init)
    patch(module.ProcessPoolExecutor, "submit", wrap_submit)


def _patch_pools(module: Any) -> None:
    def wrap_init(original: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: _NOTHING.run(original, *args, **kwargs)

    def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if anything_to_carry():
                func = _carrying(func) if isinstance(pool, module.ThreadPool) else processes.Task(func)
                for name in ("callback", "error_callback"):
                    if kwargs.get(name):
                        kwargs[name] = _carrying(kwargs[name])
            return original(pool, func, *args, **kwargs)

        return method

    patch(module.ThreadPool, "__init__", wrap_init)
    for name in _POOL_METHODS:
        patch(module.Pool, name, wrap_method)
