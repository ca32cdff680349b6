"""Hooks the functions of JAX's that several parts of jaxplace intercept.

Each has one hook. The parts are stages inside that hook, and always run in the order of `Stage`, whichever
was set up first.
"""

import enum
import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from jaxplace._jax import private
from jaxplace._jax.private import Internal
from jaxplace._runtime import forks, patches

Wrap = Callable[[Internal], Internal]  # Given the next stage inwards, returns what is called in its place.


class Stage(enum.IntEnum):
    """The order of a hook's stages, from the innermost, which calls JAX's own function, to the outermost."""

    NOTE = enum.auto()  # Notes what each compilation is.
    SIZE = enum.auto()  # Has the hardware's compiler size a large program.
    DRY_RUN = enum.auto()  # Gives hollow arrays in place of large work.
    WATCH = enum.auto()  # Tells the ledger and the watch what the stages inside it did.
    CHECK = enum.auto()  # Rewrites a program that holds checks, so that the others see the final one.
    PACE = enum.auto()  # Times what a dry run's program does outside all of these.


class Point:
    """A function or property of JAX's, with the stages that are hooked to it."""

    def __init__(self, patch_for: Callable[[Wrap], patches.Patch]) -> None:
        self._patch_for = patch_for
        self._stages: dict[Stage, Wrap] = {}
        self._hook = ExitStack()

    def set(self, stage: Stage, wrap: Wrap | None) -> None:
        """Add a stage or, with None, remove it."""
        with _lock:
            patch = self._patch_for(self._compose)
            if wrap is None:
                del self._stages[stage]
            else:
                self._stages[stage] = wrap
            old = self._hook
            self._hook = ExitStack()
            old.close()
            if self._stages:
                self._hook = patches.apply([patch])

    def _compose(self, original: Internal) -> Internal:
        """Return `original` wrapped in every stage."""
        for stage in sorted(self._stages):
            original = self._stages[stage](original)
        return original


def _at(module: str, path: str) -> Point:
    return Point(functools.partial(private.patch, module, path))


PYTHON_CALL = _at("pjit", "_pjit_call_impl_python")  # A call of a jitted function that C++ did not know.
COMPILE = _at("interpreters.pxla", "MeshComputation.compile")
EXECUTE = _at("interpreters.pxla", "ExecuteReplicated.__call__")  # Python running a compiled program.
SHARD_ARGUMENTS = _at("interpreters.pxla", "shard_args")  # Whole values going to their shardings.
PUT_SHARDS = _at("interpreters.pxla", "batched_device_put")  # Shards going to their devices.
READ = _at("array", "ArrayImpl._value")  # The host reading an array.

_lock = threading.RLock()


def hook(stage: Stage, wraps: Mapping[Point, Wrap]) -> ExitStack:
    """Add a stage to each of these points, or to none if JAX has moved one. Closing the result undoes it."""
    with ExitStack() as stack:
        for point, wrap in wraps.items():
            point.set(stage, wrap)
            stack.callback(point.set, stage, None)
        return stack.pop_all()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


forks.in_child(_renew_lock)
