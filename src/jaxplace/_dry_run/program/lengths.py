"""Says how many items an iterable has, without taking any."""

import itertools
import operator
import sys
import threading
from collections.abc import Callable, Sequence, Sized
from typing import cast

# Iterators that hide the length of their input.
WRAPPERS = (enumerate, zip, itertools.islice, map)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.built: dict[int, int | None] = {}  # The lengths of the latest wrappers, by their ids.


_thread = _Thread()
_MOST_REMEMBERED = 64


def of(iterable: object) -> int | None:
    """Return an iterable's length, or None if it is endless or that is not known."""
    kind = type(iterable)
    if kind in WRAPPERS:
        return _thread.built.pop(id(iterable), None)
    if isinstance(iterable, range):  # `len` overflows on a huge one.
        return max(0, -((iterable.start - iterable.stop) // iterable.step))
    if kind.__module__.startswith("tqdm"):
        inner = of(getattr(iterable, "iterable", None))
        total = getattr(iterable, "total", None)
        return total if inner is None and isinstance(total, int) else inner
    if kind.__module__.startswith("grain."):
        return _length_in_grain(iterable)
    return _length(iterable)


def sequence_in(iterable: object) -> Sequence[object] | None:
    """Return the range, list or tuple that an iterable is, or that a progress bar goes over."""
    if type(iterable).__module__.startswith("tqdm"):
        iterable = getattr(iterable, "iterable", None)
    return cast(Sequence[object], iterable) if type(iterable) in (range, list, tuple) else None


def build(kind: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call one of `WRAPPERS`, and remember the length of its result."""
    iterables = args[:1] if kind in (enumerate, itertools.islice) else args[kind is map :]
    length = min((known for known in map(of, iterables) if known is not None), default=None)
    result = kind(*args, **kwargs)
    if kind is itertools.islice:
        limits = slice(*cast("tuple[int | None, ...]", args[1:]))
        available = limits.stop if length is None else length
        length = available and of(range(available)[limits])
    built = _thread.built
    if len(built) >= _MOST_REMEMBERED:
        del built[next(iter(built))]
    built[id(result)] = length
    return result


def _length_in_grain(dataset: object) -> int | None:
    """Return the length of a Grain data set, if it can be worked out.

    An `IterDataset` has none, but one that only maps, batches or prefetches follows its parent's.
    """
    if isinstance(dataset, Sized):
        return _length(dataset)
    name = type(dataset).__name__
    parents = list(getattr(dataset, "parents", ()))
    if len(parents) != 1 or (length := _length_in_grain(parents[0])) is None:
        return None
    if name == "BatchIterDataset" and (size := getattr(dataset, "_batch_size", 0)):
        if getattr(dataset, "_drop_remainder", False):
            return int(length // size)
        return int(-(-length // size))
    return length if "Prefetch" in name or name in ("MapIterDataset", "WithOptionsIterDataset") else None


def _length(iterable: object) -> int | None:
    """Return an iterable's length, or None if it has none or is endless.

    A loader may raise anything to say that it has no length, and an endless one may give a huge one.
    """
    try:
        length = len(iterable) if isinstance(iterable, Sized) else operator.length_hint(iterable, -1)
    except Exception:
        return None
    return length if 0 <= length < sys.maxsize else None
