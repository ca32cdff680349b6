"""Hooks the host's reads of an array, and its waits for one."""

import sys
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxplace._jax import backends, points, private
from jaxplace._jax.arrays import unwatched_wait
from jaxplace._jax.hooks.listener import host_listener, quietly, thread
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import HostArray

hide_frames(__file__)


def stages() -> dict[points.Point, points.Wrap]:
    """Return the watch's stage for reads."""
    return {points.READ: _wrap_value}


def patches() -> list[Patch]:
    """Return the hooks of waits, and of exports through DLPack."""
    return [
        private.patch("array", "ArrayImpl.__dlpack__", _wrap_dlpack),
        private.patch("array", "ArrayImpl.block_until_ready", _wrap_wait),
        private.patch("lib", "xla_client.batched_block_until_ready", _wrap_wait_for_all),
    ]


def read_ready(array: jax.Array) -> HostArray:
    """Return the value of an array that should be ready. A watch counts a wait only if it was not."""
    thread.polling = True
    try:
        return np.asarray(array)
    finally:
        thread.polling = False


def unwatched(program: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Call a program with which jaxplace polls for results. A watch counts neither it nor its compilation."""
    thread.polling = True
    try:
        return quietly(program, *arrays)
    finally:
        thread.polling = False


def wait_for_room(array: jax.Array) -> jax.Array:
    """Wait for a copy, so that its source can be freed. A watch counts the wait, but blames no loop."""
    thread.pacing = True
    try:
        return array.block_until_ready()
    finally:
        thread.pacing = False


def report_read(array: Internal, fetch: Wrapped = unwatched_wait) -> object:
    """Call `fetch(array)`, and report it as a read of `array`."""
    listener = host_listener()
    if listener is None:
        return fetch(array)
    was_cached = array._npy_value is not None
    was_ready = thread.polling and array.is_ready()
    begun = time.perf_counter()
    value = quietly(fetch, array)
    listener.read(array, time.perf_counter() - begun, was_cached, was_ready)
    return value


def _wrap_value(original: property) -> property:
    """Report each read of `_value`, through which `float`, `item`, `device_get` and the like all pass."""

    def value(self: jax.Array) -> object:
        if thread.discarded_error is not None:  # NumPy has ignored it, and now tries this way.
            array_id, error = thread.discarded_error
            thread.discarded_error = None
            if array_id == id(self):
                raise error
        return report_read(self, original.__get__)

    return property(value)


def _wrap_dlpack(original: Wrapped) -> Wrapped:
    """Report an export through DLPack as a read, if it would take one on a GPU."""

    def dlpack(self: jax.Array, *args: object, **kwargs: object) -> object:
        capsule = original(self, *args, **kwargs)
        # The stand-in exports host memory. A GPU exports its own, and PyTorch takes that where it lies.
        if backends.simulated() and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            report_read(self)
        return capsule

    return dlpack


def _wrap_wait(original: Wrapped) -> Wrapped:
    return lambda self: _report_wait([self], original, self)


def _wrap_wait_for_all(original: Wrapped) -> Wrapped:
    return lambda arrays: _report_wait(arrays, original, arrays)


def _report_wait(arrays: Sequence[jax.Array], wait: Wrapped, argument: object) -> object:
    """Call `wait(argument)`, and report it as a wait for `arrays`."""
    listener = host_listener()
    if listener is None:
        return wait(argument)
    begun = time.perf_counter()
    result = quietly(wait, argument)
    listener.waited(arrays, time.perf_counter() - begun)
    return result
