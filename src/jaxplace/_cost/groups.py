"""Reads which devices take part in a collective, from any of the forms that XLA prints."""

import itertools
import re
from collections.abc import Sequence

from jaxplace._model.hlo import Instruction

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


def members(instruction: Instruction, devices: int) -> list[int]:
    """Return the first group of a collective. For a permutation, return its sources and targets in pairs."""
    if pairs := instruction.find(r"source_target_pairs=\{([\d,{}]*)\}"):
        return _numbers(pairs)
    if listed := instruction.find(r"replica_groups=\{\{([\d,]+)\}"):
        return _numbers(listed)
    if match := re.search(rf"replica_groups=\[\d+,(\d+)\]<={_IOTA}", instruction.attributes):
        return _transposed(match[2], match[3])[: int(match[1])]
    if match := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", instruction.attributes):
        return _on_mesh(*match.groups())
    return list(range(devices))


def _on_mesh(axes: str, order: str, named: str) -> list[int]:
    """Return the first group along the `named` axes of a mesh, as in `mesh['x'=2,'y'=4] {'y'}`."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", axes)}
    strides = dict(zip(sizes, _strides(list(sizes.values())), strict=True))
    ranges = []
    # `'x':(2)4` is the part of the axis x that has size 4, after a more major part of size 2.
    for name, before, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", named):
        count = int(size or sizes[name])
        stride = strides[name] * sizes[name] // (int(before or 1) * count)
        ranges.append(range(0, count * stride, stride))
    group = [sum(offsets) for offsets in itertools.product(*ranges)]
    if match := re.search(rf"device_ids=\({_IOTA}", order):
        identities = _transposed(match[1], match[2])
    else:
        identities = _numbers(order)
    if not identities:  # The mesh has the devices in their own order.
        return group
    return [identities[position] for position in group]


def _transposed(shape: str, permutation: str | None) -> list[int]:
    """Return `arange(size).reshape(shape).transpose(permutation).ravel()`."""
    sizes = _numbers(shape)
    strides = _strides(sizes)
    axes = _numbers(permutation) if permutation else range(len(sizes))
    ranges = [range(0, sizes[axis] * strides[axis], strides[axis]) for axis in axes]
    return [sum(offsets) for offsets in itertools.product(*ranges)]


def _strides(sizes: Sequence[int]) -> list[int]:
    strides = [1]
    for size in reversed(sizes[1:]):
        strides.insert(0, strides[0] * size)
    return strides


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
