"""Turns what JAX does, in Python and in C++, into calls on a listener.

Each `install_*` puts in all its hooks or none, and raises `UnsupportedJaxError` if JAX has moved one.
Closing the result takes them out.
"""

from contextlib import ExitStack

from jaxplace._jax import executables, points
from jaxplace._jax.hooks import buffer, calls, reads, runtime, transfers
from jaxplace._jax.hooks.listener import ArrayListener, HostListener, link
from jaxplace._runtime import patches


def take_notes() -> None:
    """Record compilations and callbacks from now on, so that a later watch understands their warm calls."""
    executables.remember()
    runtime.count_callbacks()


def install_for_arrays(listener: ArrayListener) -> ExitStack:
    """Report to `listener` all that makes, shares or frees a buffer."""
    take_notes()
    with ExitStack() as stack:
        stack.enter_context(patches.apply(transfers.patches()))
        stack.enter_context(points.hook(points.Stage.WATCH, calls.stages() | transfers.stages()))
        stack.enter_context(calls.warm_calls_reported())
        link.arrays = listener
        stack.callback(setattr, link, "arrays", None)
        return stack.pop_all()


def install_for_host(listener: HostListener) -> ExitStack:
    """Report to `listener` the host's reads, waits, callbacks and compilations."""
    with ExitStack() as stack:
        stack.enter_context(patches.apply([*reads.patches(), *runtime.patches()]))
        stack.enter_context(points.hook(points.Stage.WATCH, reads.stages() | buffer.stages()))
        executables.compile_listeners.append(listener.compiled)
        stack.callback(executables.compile_listeners.remove, listener.compiled)
        link.host = listener
        stack.callback(setattr, link, "host", None)
        return stack.pop_all()
