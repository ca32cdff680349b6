"""Fills in the items that skipped iterations would have stored, by repeating the last real one."""

import itertools
from collections.abc import MutableSequence

from jaxplace._dry_run.loops import items

_MOST_ITEMS = 1_000_000
_MOST_SMALL_ARRAYS = 10_000  # On a device, where stacking them later takes a call for each.
_WORTH_STACKING = 256 * 2**20


def extend(container: MutableSequence[object], missed: int) -> None:
    """Pad a list, or a deque, to the length that it would have."""
    if container and _is_affordable(container[-1], missed):
        container.extend(itertools.repeat(container[-1], missed))


def fill(container: list[object] | dict[int, object], previous: int, latest: int, missed: int) -> None:
    """Store the item at `latest` at the `missed` evenly spaced indices between `previous` and `latest`."""
    stride = round((latest - previous) / (missed + 1))
    if stride and _is_affordable(container[latest], missed):
        for index in range(previous + stride, latest, stride):
            container[index] = container[latest]


def _is_affordable(item: object, count: int) -> bool:
    """Return whether to add `count` copies of an item.

    Many small device arrays are left out, because stacking them is slow and their memory does not matter.
    """
    nbytes = items.device_bytes(item)
    is_cheap = not nbytes or count <= _MOST_SMALL_ARRAYS
    return 0 < count <= _MOST_ITEMS and (is_cheap or count * nbytes >= _WORTH_STACKING)
