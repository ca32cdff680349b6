"""Times what the program does between its calls: its Python and its libraries', and waiting for input.

The thread's clocks stop during each call, transfer and read, which is where a dry run does its own work. They
are read only around the first few dozen calls from a line, so a replayed call costs next to nothing more.
"""

import functools
import itertools
import operator
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, cast

from jaxplace._jax import points
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.execution import intercept_calls
from jaxplace._jax.internals import at_top_level, hide_frames
from jaxplace._ledger.ledger import Producer
from jaxplace._model.events import Event, HostWork, PythonWork
from jaxplace._model.sites import Line
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

TIMED_CALLS = 39  # From each line. After these the meter profiles a few, which makes Python slower.
_REPORTED_AT = (3, 8, 18, 38)  # Samples. A short loop gives only the first.
_LONGEST_STEP = 20_000  # Calls. The clocks run for this many after one that is timed.
_AFTER_THE_LAST = 200  # And for this many after a line's last, within which another line may want them.
_READS = ("__float__", "__int__", "__bool__", "__index__", "__array__", "item", "tolist", "block_until_ready")
# What `_reference` would take on the host that `_cost.host` is for. Two measured programs wait for Python, an
# NNX tutorial and an eager gradient descent. With this, one is as much too fast as the other is too slow.
_REFERENCE_SECONDS = 7.5e-5
hide_frames(__file__)


class _Reading(NamedTuple):
    """Seconds outside JAX: in all, and those for which the thread was running."""

    elapsed: float
    running: float


class _Stopwatch(threading.local):
    def __init__(self) -> None:
        self.calls_left = 0
        self.is_stopped = False
        self.total = _Reading(0, 0)
        self.started = _Reading(0, 0)
        # At each call from a line, with the seconds that `_reference` then took.
        self.readings: dict[tuple[str, Line], list[tuple[_Reading, float]]] = {}


_watch = _Stopwatch()
_listeners: list[Callable[[Event, float], None]] = []


def install(listener: Callable[[Event, float], None]) -> None:
    """Tell `listener` the usual seconds between two calls from each line."""
    _listeners.append(listener)
    moving = (points.PYTHON_CALL, points.EXECUTE, points.SHARD_ARGUMENTS, points.PUT_SHARDS, points.READ)
    points.hook(points.Stage.PACE, dict.fromkeys(moving, _wrap_member))
    reads = (Patch(ArrayImpl, name, _wrap_member) for name in _READS)
    patches.apply([*reads, *intercept_calls(functools.partial(_wrap, is_call=True))])


def note(producer: Producer) -> None:
    """Note one of the first `TIMED_CALLS` calls from a line."""
    if not _watch.calls_left:  # The clocks have not been running.
        _watch.readings.clear()
        _watch.started = _now()
    _watch.calls_left = _LONGEST_STEP if producer.runs < TIMED_CALLS else _AFTER_THE_LAST
    readings = _watch.readings.setdefault((producer.name, producer.site.location), [])
    readings.append((_watch.total, min(_reference() for _ in range(3))))
    if (samples := len(readings) - 1) in _REPORTED_AT:
        steps = [(*map(operator.sub, b, a), speed) for (a, _), (b, speed) in itertools.pairwise(readings)]
        # This machine's speed varies with its other work, so each step is scaled by its speed just then.
        # That work also empties the caches, which only ever slows a step, so the quicker ones are truer.
        python = _REFERENCE_SECONDS * sorted(running / speed for _, running, speed in steps)[samples // 4]
        waiting = statistics.median_low(elapsed - running for elapsed, running, _ in steps)
        for listener in _listeners:
            listener(HostWork(producer.site, producer.name, samples), python + max(waiting, 0))
            listener(PythonWork(producer.site, producer.name, samples), python)


def _reference() -> float:
    """Return the seconds of a fixed piece of Python, to tell how quick this machine is."""
    begun = time.thread_time()
    table = {number: (str(number), [number]) for number in range(300)}
    sorted(table.items(), key=lambda item: isinstance(item[1], tuple) and item[1][0])
    return max(time.thread_time() - begun, 1e-6)


def _now() -> _Reading:
    return _Reading(time.clock_gettime(time.CLOCK_MONOTONIC), time.thread_time())


def _wrap_member(original: property | Callable[..., object]) -> object:
    if isinstance(original, property):
        return property(_wrap(cast(Callable[..., object], original.fget)))
    return _wrap(original)


def _wrap(original: Callable[..., object], is_call: bool = False) -> Callable[..., object]:
    """Return a function of JAX's that stops this thread's clocks while it runs."""

    def timed(*args: object, **kwargs: object) -> object:
        watch = _watch
        # Under an eager `grad` or `vmap`, a call is first JAX's own Python, which a real run has too.
        if not watch.calls_left or watch.is_stopped or (is_call and not at_top_level()):
            return original(*args, **kwargs)
        watch.total = _Reading(*map(operator.add, watch.total, map(operator.sub, _now(), watch.started)))
        watch.calls_left -= 1
        watch.is_stopped = True
        try:
            return original(*args, **kwargs)
        finally:
            watch.is_stopped = False
            watch.started = _now()

    return timed
