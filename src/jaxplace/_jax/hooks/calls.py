"""Hooks calls of compiled programs: warm calls in C++, and first calls in Python."""

import contextlib
import sys
from collections.abc import Iterator

from jaxplace._jax import executables, points, private
from jaxplace._jax.arrays import physical
from jaxplace._jax.executables import Function, Miss, flatten
from jaxplace._jax.hooks.listener import Dispatch, array_listener, link, thread
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._types import PyTree

_jax_hook = private.lookup("api", "_post_hook_state")  # jax_debug_nans owns this slot, and resets it.
_our_hook = private.lookup("config", "config_ext.Config")("jaxplace_hook", None, include_in_jit_key=False)
_known = executables.tables.of_jitted
_new = tuple.__new__  # Several times quicker than a NamedTuple's own constructor.
hide_frames(__file__)


def stages() -> dict[points.Point, points.Wrap]:
    """Return the watch's stage for calls from Python."""
    return {points.EXECUTE: _wrap_execute}


@contextlib.contextmanager
def warm_calls_reported() -> Iterator[None]:
    """Have C++ call `_after_warm_call` after each warm call.

    C++ calls whatever one setting holds. It is pointed at a setting of ours, whose function then calls JAX's.
    """
    use_setting = private.lookup("lib", "jax_jit.set_post_hook_state")
    _our_hook.set_global(_after_warm_call)
    use_setting(_our_hook)
    try:
        yield
    finally:
        use_setting(_jax_hook)


def _after_warm_call(
    jitted: Internal, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], result: PyTree
) -> None:
    """Report a warm call. This runs after every operation, so it is written for speed."""
    listener = link.arrays
    if listener is not None and not thread.quiet:
        caller = sys._getframe(1)
        arrivals = thread.arrivals
        if arrivals:
            thread.arrivals = []
        try:
            function = _known.get(id(jitted)) or executables.of_warm_call(jitted, caller)
            inputs, rest = function.split(args, kwargs)
            dispatch = _new(
                Dispatch, (function, None, inputs, rest, flatten(result)[0], arrivals, args, kwargs)
            )
        except Exception as error:
            listener.broke(error)
        else:
            listener.called(dispatch, caller)
    if (chained := _jax_hook.value) is not None:
        quiet = thread.quiet  # JAX's hook reads the results to look for NaNs.
        thread.quiet = True
        try:
            chained(jitted, args, kwargs, result)
        finally:
            thread.quiet = quiet


def _wrap_execute(original: Wrapped) -> Wrapped:
    """Report each call that Python runs, with the inputs that it had to move."""

    def execute(self: Internal, *inputs: object) -> object:
        listener = array_listener()
        if listener is None:
            return original(self, *inputs)
        executable = executables.of_execution(self)
        miss = executables.thread.miss
        executable.arity = len(inputs)
        if listener.limited:
            listener.expect_call(self._local_devices, executable, inputs)
        arrivals = thread.arrivals = []
        try:
            outputs = original(self, *inputs)
        except Exception as error:
            listener.failed(error)
            raise
        finally:
            thread.arrivals = []
        if miss is None:  # A program that was compiled ahead of time passes no hook of `jit`'s.
            miss = Miss(Function(executable.name, jitted=True), (), {}, 0.0)
        taken = list(map(physical, inputs))
        made = list(map(physical, outputs))
        dispatch = Dispatch(miss.function, executable, taken, None, made, arrivals, miss.args, miss.kwargs)
        listener.called(dispatch, sys._getframe(1))
        return outputs

    return execute
