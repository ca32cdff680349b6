"""Counts the work that a dry run has done, to decide which loops it cannot afford to finish.

The unit is a microsecond of a laptop's core, but nothing is timed: each kind of work has a fixed price, so
every machine skips the same iterations. The prices are rounded from benchmarks/replay.py.
"""

import queue
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from jaxplace._runtime import stack

if TYPE_CHECKING:  # Importing it would import NumPy before the program does.
    from jaxplace._types import HostArray

REPLAY = 10
EACH_REPLAYED_ARRAY = 0.2  # For each input and output.
SMALL_CALL = 20  # One that really runs, besides its arithmetic.
HOLLOW_CALL = 300
EACH_HOLLOW_ARRAY = 15
TRANSFER = 100
DOUBTFUL_TEST = 30
COMPILE = 50_000
LARGE_READ = 5_000  # It is most often part of a checkpoint, which takes its library far longer than the read.
EACH_READ_BYTE = 1e-3
_EACH_FILLED_BYTE = 1.5e-4  # Of a new batch whose elements are all alike, as `np.ones` makes.
_EACH_DRAWN_BYTE = 2e-3  # Of any other new batch. NumPy draws random numbers at about this rate.
LOADER_ITEM = 4_000  # A loader's threads and workers cannot be counted from here.
_EACH_PYTHON_EVENT = 0.15  # A call or a return.
_MOST_EVENTS = 200_000


class _Meter:
    """The work done so far, and the work that the whole dry run may do."""

    def __init__(self) -> None:
        self.spent = 0.0
        self.budget = 30e6


meter = _Meter()


class PythonSample:
    """Prices the Python that this thread runs from now until `finish`, by counting its calls."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._events = 0
        self._has_loader = False
        sys.setprofile(self._count)

    def _count(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if stack.is_ours(code.co_filename):
            return
        self._events += 1
        if self._events > _MOST_EVENTS:
            sys.setprofile(None)
        if code is queue.Queue.get.__code__ or (
            code.co_name == "__next__" and stack.owner(code.co_filename) is stack.Owner.LIBRARY
        ):
            self._has_loader = True

    def finish(self) -> None:
        sys.setprofile(None)
        price = self._events * _EACH_PYTHON_EVENT
        # A wait for a loader's thread takes a different number of calls each time, which must not count.
        self._report(LOADER_ITEM * (1 + price // LOADER_ITEM) if self._has_loader else price)


def of_batch(batch: "HostArray") -> float:
    """Return the price of making a NumPy array. One that is part of a larger one costs nothing."""
    owner = batch.base if batch.base is not None else batch
    if batch.size < 3 or getattr(owner, "nbytes", 0) != batch.nbytes:
        return 0.0
    first, middle, last = (batch.flat[position] for position in (0, batch.size // 2, -1))
    return batch.nbytes * (_EACH_FILLED_BYTE if first == middle == last else _EACH_DRAWN_BYTE)
