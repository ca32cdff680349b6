"""Gathers the causes of single arrays into one for each line, reason and layer."""

import collections
import itertools
import re
from collections.abc import Hashable, Iterable, Sequence

from jaxplace._model.causes import Cause

_NUMBER = re.compile(r"_?\d+")  # Keras gives the first layer of a kind no number.
PATH_STEP = re.compile(r"\[[^\]]*\]|\.?[^.\[]+")


def by_layer(arrays: Iterable[Cause]) -> list[Cause]:
    """Merge arrays whose names differ only in their numbers, as those of a model's repeated layers do."""
    groups = _grouped((_NUMBER.sub("", array.name), array) for array in arrays)
    return [_merged(group, _common_pattern([array.name for array in group])) for group in groups]


def by_variable(arrays: Iterable[Cause]) -> list[Cause]:
    """Merge the leaves of each pytree, under the path that they have in common."""
    groups = _grouped((tuple(PATH_STEP.findall(array.name)[:1]), array) for array in arrays)
    return [_merged(group, _common_path([array.name for array in group])) for group in groups]


def at_most(found: Sequence[Cause], total: int) -> list[Cause]:
    """Return the causes, shrunk in proportion if they add up to more than `total`."""
    counted = sum(cause.nbytes for cause in found)
    if counted <= total:
        return list(found)
    return [cause._replace(nbytes=cause.nbytes * total // counted) for cause in found]


def _grouped(labelled: Iterable[tuple[Hashable, Cause]]) -> Iterable[list[Cause]]:
    groups = collections.defaultdict(list)
    for label, array in labelled:
        if array.nbytes:
            groups[array.cause, array.site.location, array.callers, label].append(array)
    return groups.values()


def _merged(group: Sequence[Cause], name: str) -> Cause:
    largest = max(group, key=lambda cause: cause.nbytes / max(cause.arrays, 1))
    return largest._replace(
        name=name, nbytes=sum(cause.nbytes for cause in group), arrays=sum(cause.arrays for cause in group)
    )


def _common_pattern(names: Sequence[str]) -> str:
    """Return `Block_*/Dense_1` for `Block_0/Dense_1` and `Block_1/Dense_1`."""
    scopes = []
    for alike in zip(*(name.split("/") for name in names), strict=True):
        numbered = max(alike, key=len)
        scopes.append(numbered if len(set(alike)) == 1 else re.sub(r"\d+", "*", numbered))
    return "/".join(scopes)


def _common_path(paths: Sequence[str]) -> str:
    columns = zip(*map(PATH_STEP.findall, paths), strict=False)
    return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
