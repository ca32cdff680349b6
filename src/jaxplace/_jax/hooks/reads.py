"""Hooks on the host reading an array or waiting for one."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxplace._jax import backends, private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import listening, quietly, thread
from jaxplace._jax.ready import polling
from jaxplace._patching import Undo

Wrapped = Callable[..., Any]

_wait = ArrayImpl.block_until_ready


def install() -> list[Undo]:
    return [
        private.patch("array", "ArrayImpl._value", _wrap_value),
        private.patch("array", "ArrayImpl.__dlpack__", _wrap_dlpack),
        private.patch("array", "ArrayImpl.block_until_ready", _wrap_wait),
        private.patch("lib", "xla_client.batched_block_until_ready", _wrap_wait_for_all),
    ]


def report_read(array: Any, fetch: Wrapped = _wait) -> Any:
    """Call `fetch(array)`, and report it as a read of `array`."""
    listener = listening()
    if listener is None:
        return fetch(array)
    was_cached, was_ready = array._npy_value is not None, polling.now and array.is_ready()
    begun = time.perf_counter()
    value = quietly(listener, fetch, array)
    listener.read(array, time.perf_counter() - begun, was_cached, was_ready)
    return value


def _wrap_value(original: property) -> property:
    def value(self: Any) -> Any:
        if thread.swallowed is not None:
            (array_id, error), thread.swallowed = thread.swallowed, None
            if array_id == id(self):
                raise error
        return report_read(self, original.__get__)

    return property(value)


def _wrap_dlpack(original: Wrapped) -> Wrapped:
    def dlpack(self: Any, *args: Any, **kwargs: Any) -> Any:
        capsule = original(self, *args, **kwargs)
        # The stand-in exports host memory. A card exports its own, and PyTorch takes that where it lies.
        if backends.simulated() and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            report_read(self)
        return capsule

    return dlpack


def _wrap_wait(original: Wrapped) -> Wrapped:
    return lambda self: _report_wait([self], original, self)


def _wrap_wait_for_all(original: Wrapped) -> Wrapped:
    return lambda arrays: _report_wait(arrays, original, arrays)


def _report_wait(arrays: Sequence[Any], wait: Wrapped, argument: Any) -> Any:
    listener = listening()
    if listener is None:
        return wait(argument)
    begun = time.perf_counter()
    result = quietly(listener, wait, argument)
    listener.waited(arrays, time.perf_counter() - begun)
    return result
