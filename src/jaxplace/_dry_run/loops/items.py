"""Inspects what a `for` loop goes over: its length, the counters in its items, and their sizes."""

import collections
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Sized
from typing import NamedTuple, TypeGuard, cast

from jaxplace._dry_run.loops.conditions import Number, fit_trend

_IN_MEMORY = (list, tuple, dict, set, frozenset, collections.deque, MappingView)
_PROGRESS_BARS = ("tqdm", "tqdm_asyncio", "tqdm_notebook", "tqdm_rich")
_DEEPEST = 3
_WIDEST = 16

Path = tuple[object, ...]  # The keys and indices that lead to a part of an item.


class Description(NamedTuple):
    """What is known of an iterable without taking an item from it."""

    length: int | None
    in_memory: bool = False  # Then taking an item costs nothing.
    is_ranged: bool = False  # Whether it is a `range`.


def describe(iterable: object) -> Description:
    """Return what is known of an iterable before its first item is taken."""
    known = _built.pop(id(iterable), None)
    if known and type(iterable) in (enumerate, zip, itertools.islice):
        return known
    if isinstance(iterable, range):
        steps = -((iterable.start - iterable.stop) // iterable.step)  # `len` overflows on a huge range.
        return Description(max(0, steps), is_ranged=True)
    if isinstance(iterable, _IN_MEMORY):
        return Description(len(iterable), in_memory=True)
    if any(kind.__name__ in _PROGRESS_BARS for kind in type(iterable).__mro__):
        inner = describe(getattr(iterable, "iterable", None))
        total = getattr(iterable, "total", None)
        return inner._replace(length=total) if inner.length is None and isinstance(total, int) else inner
    if type(iterable) in (enumerate, zip):
        parts = iterable.__reduce__()[1]  # Only the pickle protocol gives access to their iterators.
        return _together([describe(part) for part in parts if not isinstance(part, int)])
    if type(iterable).__module__.startswith("grain.") and not isinstance(iterable, Sized):
        return Description(_length_in_grain(iterable))
    return Description(_length(iterable))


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


def _together(parts: list[Description]) -> Description:
    """Return the description of several iterables that are zipped together."""
    lengths = [part.length for part in parts if part.length is not None]
    are_free = all(part.in_memory or part.is_ranged for part in parts)
    return Description(min(lengths, default=None), are_free and any(part.in_memory for part in parts))


_built: dict[int, Description] = {}  # By the id of what `measuring` has made, until its loop asks.


def measuring(function: Callable[..., object]) -> Callable[..., object]:
    """Wrap `enumerate`, `zip` or `islice`, whose results no longer say how long their arguments were."""
    original = function  # Type checkers narrow `function` to the three, which take different arguments.
    if function not in (enumerate, zip, itertools.islice):
        return function

    def build(*args: object, **kwargs: object) -> object:
        iterables = args if function is zip else args[:1]
        description = _together([describe(iterable) for iterable in iterables])
        result = original(*args, **kwargs)
        if function is itertools.islice:
            limits = slice(*cast("tuple[int | None, ...]", args[1:]))
            available = description.length if description.length is not None else limits.stop
            description = description._replace(length=available and len(range(available)[limits]))
        _built[id(result)] = description
        return result

    return build


def leaves(item: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Yield the parts of an item, through a few small tuples, lists and dicts."""
    if len(path) >= _DEEPEST or not isinstance(item, tuple | list | Mapping) or len(item) > _WIDEST:
        yield path, item
        return
    parts = item.items() if isinstance(item, Mapping) else enumerate(item)
    for key, part in parts:
        yield from leaves(part, (*path, key))


class Items:
    """Learns from a loop's items which of their parts are counters, and how large the rest get."""

    def __init__(self) -> None:
        self.are_ragged = False  # Whether arrays have differed in size.
        self.are_opaque = False  # Whether any part is neither an array nor a count.
        self._numbers: dict[Path, list[tuple[int, Number]]] = collections.defaultdict(list)
        self._largest: dict[Path, Number] = {}
        self._offsets: dict[Path, int] = {}
        self._is_jumping = False

    def take(self, index: int, item: object) -> object:
        """Note an item, and return it with its counts moved on by what has been skipped."""
        if self._is_jumping:
            self._is_jumping = False
            self._find_offsets(index, item)
        if self._offsets:
            item = self._moved(item, ())
        self.is_larger(item)
        self.are_opaque = False
        for path, leaf in leaves(item):
            if _is_integer(leaf):
                self._numbers[path] = [*self._numbers[path][-2:], (index, int(leaf))]
                self.are_opaque |= not self._is_counter(path)
            elif not hasattr(leaf, "shape"):
                self.are_opaque = True
        return item

    def _is_counter(self, path: Path) -> bool:
        return fit_trend(self._numbers.get(path, ())) is not None

    def is_larger(self, item: object) -> bool:
        """Note an item's sizes, and return whether any part but a counter is larger than all before it."""
        is_larger = False
        for path, leaf in leaves(item):
            size = _size(leaf)
            if size is None or (_is_integer(leaf) and self._is_counter(path)):
                continue
            largest = self._largest.setdefault(path, size)
            self.are_ragged |= size != largest and not _is_integer(leaf) and not isinstance(leaf, str)
            is_larger |= size > largest
            self._largest[path] = max(size, largest)
        return is_larger

    def expect_jump(self) -> None:
        """Note that the index has jumped, so that the counters in all later items are advanced to match."""
        self._is_jumping = True

    def _find_offsets(self, index: int, item: object) -> None:
        """Work out how far each counter in an item lags behind what its trend gives for `index`."""
        for path, leaf in leaves(item):
            if _is_integer(leaf) and (trend := fit_trend(self._numbers.get(path, ()))) and trend.slope:
                self._offsets[path] = int(trend.at(index)) - leaf

    def _moved(self, item: object, path: Path) -> object:
        """Return an item with its counters advanced by their offsets."""
        if path in self._offsets and _is_integer(item):
            return item + self._offsets[path]
        if type(item) is tuple and len(path) < _DEEPEST and len(item) <= _WIDEST:
            return tuple(self._moved(part, (*path, position)) for position, part in enumerate(item))
        return item


def _is_integer(value: object) -> TypeGuard[int]:
    """Return whether a value is an integer of Python's or NumPy's, without importing NumPy."""
    return type(value) is int or type(value).__name__ in ("int32", "int64")


def _size(leaf: object) -> int | None:
    """Return an integer's value, a sequence's length or an array's bytes, and None for anything else."""
    if _is_integer(leaf):
        return int(leaf)
    if isinstance(leaf, str | list | tuple):
        return len(leaf)
    size = getattr(leaf, "nbytes", None) if hasattr(type(leaf), "shape") else None
    return size if isinstance(size, int) else None


def device_bytes(item: object) -> int:
    """Return the size of the JAX arrays in an item."""
    return sum(_size(leaf) or 0 for _, leaf in leaves(item) if type(leaf).__name__ == "ArrayImpl")
