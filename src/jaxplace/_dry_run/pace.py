"""Times what the program does outside JAX between its calls, such as waiting for its input pipeline."""

import functools
import threading
import time
from collections.abc import Callable
from typing import cast

from jaxplace._jax import executables, points
from jaxplace._jax.internals import hide_frames
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack

hide_frames(__file__)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_inside = False
        self.left_at = time.perf_counter()
        self.outside = 0.0  # Seconds, in all.
        self.at_last_call: dict[Line, float] = {}


_thread = _Thread()


def install(listener: Callable[[Site, float], None]) -> None:
    """Tell `listener`, at each jitted call, the seconds spent outside JAX since that line's last one."""
    wraps = {points.PYTHON_CALL: functools.partial(_wrap, functools.partial(_report, listener))}
    for point in (points.EXECUTE, points.SHARD_ARGUMENTS, points.PUT_SHARDS, points.READ):
        wraps[point] = functools.partial(_wrap, None)
    points.hook(points.Stage.PACE, wraps)


def _wrap(report: Callable[[], None] | None, original: property | Callable[..., object]) -> object:
    """Return a function or property of JAX's that stops this thread's clock while it runs."""
    if isinstance(original, property):
        return property(_timed(report, cast(Callable[..., object], original.fget)))
    return _timed(report, original)


def _timed(report: Callable[[], None] | None, original: Callable[..., object]) -> Callable[..., object]:
    def timed(*args: object, **kwargs: object) -> object:
        if _thread.is_inside:
            return original(*args, **kwargs)
        _thread.outside += time.perf_counter() - _thread.left_at
        _thread.is_inside = True
        try:
            if report:
                report()
            return original(*args, **kwargs)
        finally:
            _thread.is_inside = False
            _thread.left_at = time.perf_counter()

    return timed


def _report(listener: Callable[[Site, float], None]) -> None:
    miss = executables.thread.miss
    if miss is None or not miss.function.jitted:
        return
    site = stack.here()
    before = _thread.at_last_call.get(site.location)
    _thread.at_last_call[site.location] = _thread.outside
    if before is not None:
        listener(site, _thread.outside - before)
