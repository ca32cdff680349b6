"""Carries the context into threads, and into each task of a thread or process pool."""

import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import ParamSpec, Protocol, TypeVar, cast

from jaxplace._runtime import children, stack
from jaxplace._runtime.context import EMPTY, Assignment, Context, capture, current
from jaxplace._runtime.patches import Patch, apply, apply_when_imported, once

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[..., object]

ASSIGNMENT = "_jaxplace_assignment"  # An attribute of a thread pool's futures.
watchers: list[object] = []  # While there is one, each thread and task is told whose work it does.

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
# From Python 3.14. It is a thread pool too, but pickles its tasks.
_INTERPRETER_POOL = getattr(concurrent.futures, "InterpreterPoolExecutor", ())
_RESTRICTED = (
    'This pool started workers inside jaxplace.on("cpu"), so they have no accelerator, and this task may run '
    "on the CPU too. Use one pool for each place, or submit this task inside the scope as well."
)


@once
def install() -> None:
    """Patch threads and pools so that new work inherits the context."""
    children.install()
    apply(
        [
            Patch(threading.Thread, "start", _wrap_start),
            Patch(concurrent.futures.Future, "add_done_callback", _wrap_done),
            Patch(concurrent.futures.ThreadPoolExecutor, "submit", _wrap_submit),
        ]
    )
    apply_when_imported("multiprocessing.pool", _pool_patches)
    for module in ("concurrent.futures.process", *(f"{loky}.process_executor" for loky in children.LOKY)):
        apply_when_imported(module, _process_executor_patches)


def _for_new_work() -> Context:
    """Return the context for a new thread or task. Under a watch, it records the line that asked."""
    context = capture()
    if not watchers:
        return context
    site = stack.here()
    if not site.is_users and context.assignment is None:
        return context  # A library has started this work for itself.
    return context._replace(assignment=Assignment(site._replace(is_users=False)))


def _carrying(function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` bound to the context that is in force now."""
    context = capture()
    return function if context == EMPTY else functools.partial(context.run, function)


def _wrap_start(original: Method) -> Method:
    """Make a new thread run in the context from which it was started."""

    def start(thread: threading.Thread, *args: object, **kwargs: object) -> None:
        if (watchers or current.get() != EMPTY) and thread.ident is None:
            context = _for_new_work()
            run = thread.run

            def run_once() -> None:
                del thread.run  # Or the thread and its target would be kept alive by a cycle.
                context.run(run)

            thread.run = run_once  # type: ignore[method-assign]
        original(thread, *args, **kwargs)

    return start


def _wrap_done(original: Method) -> Method:
    # joblib submits most of its tasks from such callbacks.
    return lambda future, fn: original(future, _carrying(fn))


def _wrap_submit(original: Method) -> Method:
    """Make a thread pool's task run in the context from which it was submitted."""
    get = current.get  # Every task of the program comes this way.

    def submit(executor: object, fn: Method, /, *args: object, **kwargs: object) -> object:
        if (watchers or get() != EMPTY) and not isinstance(executor, _INTERPRETER_POOL):
            context = _for_new_work()
            # The pool's own threads, which start here, must capture nothing.
            future = EMPTY.run(original, executor, functools.partial(context.run, fn), *args, **kwargs)
            vars(future)[ASSIGNMENT] = context.assignment
            return future
        if kwargs or len(args) > 1:
            return original(executor, fn, *args, **kwargs)
        return original(executor, fn, args[0]) if args else original(executor, fn)  # Cheaper without stars.

    return submit


class _ProcessExecutor(Protocol):
    """The private attributes of a `ProcessPoolExecutor` that are used here. The second is ours."""

    _processes: Mapping[int, object] | None
    _jaxplace_restricted: bool


def _process_executor_patches(module: ModuleType) -> Iterator[Patch]:
    """Yield the patches for a module's `ProcessPoolExecutor`: the standard library's, or loky's."""

    def wrap_init(original: Method) -> Method:
        def init(executor: object, *args: object, **kwargs: object) -> None:
            original(executor, *args, **kwargs)
            if current.get().scope:
                vars(executor)["_jaxplace_context"] = capture()._replace(budgets=())

        return init

    def wrap_submit(original: Method) -> Method:
        def submit(executor: _ProcessExecutor, fn: Method, /, *args: object, **kwargs: object) -> object:
            workers = len(executor._processes or ())
            context = current.get()
            task = children.Task(fn) if context.scope or context.request else fn
            if context.scope:
                future = original(executor, task, *args, **kwargs)
                if len(executor._processes or ()) > workers and context.scope.forgoes_accelerator():
                    executor._jaxplace_restricted = not hasattr(executor, "_jaxplace_context")
                return future
            if vars(executor).pop("_jaxplace_restricted", False):
                warnings.warn(_RESTRICTED, RuntimeWarning, stacklevel=2)
            # Workers start lazily, but belong to the scope in which the pool was made.
            pools_context = getattr(executor, "_jaxplace_context", context)
            return pools_context.run(original, executor, task, *args, **kwargs)

        return submit

    yield Patch(module.ProcessPoolExecutor, "__init__", wrap_init)
    yield Patch(module.ProcessPoolExecutor, "submit", wrap_submit)


def _pool_patches(module: ModuleType) -> Iterator[Patch]:
    """Yield the patches for the pools in `multiprocessing.pool`."""

    def wrap_init(original: Method) -> Method:
        return lambda *args, **kwargs: EMPTY.run(original, *args, **kwargs)

    def wrap_method(original: Method) -> Method:
        def method(pool: object, func: Method, *args: object, **kwargs: object) -> object:
            if isinstance(pool, module.ThreadPool):
                func = _carrying(func)
            elif current.get().scope or current.get().request:
                func = children.Task(func)
            for name in ("callback", "error_callback"):
                if kwargs.get(name):
                    kwargs[name] = _carrying(cast(Method, kwargs[name]))
            return original(pool, func, *args, **kwargs)

        return method

    yield Patch(module.ThreadPool, "__init__", wrap_init)
    for name in _POOL_METHODS:
        yield Patch(module.Pool, name, wrap_method)
