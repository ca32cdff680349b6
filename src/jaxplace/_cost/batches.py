"""Finds a step's batch among its arguments, to count examples."""

import collections
import math
from typing import NamedTuple

from jaxplace._model import causes
from jaxplace._model.events import LARGE, ArgumentFate
from jaxplace._model.programs import Argument
from jaxplace._model.recording import Process

_TOKEN_IDS = ("uint16", "int32", "uint32", "int64")
_MOST_ARRAYS = 16  # In a batch. A model has more.


class Batch(NamedTuple):
    """The argument that holds a step's examples."""

    parameter: str
    rows: int
    tokens: int | None  # In all the rows, if they are sequences of token ids.


def find(process: Process, number: int) -> Batch | None:
    """Return the parameter that looks most like the batch of a program."""
    by_parameter = collections.defaultdict(list)
    for argument in process.programs[number].arguments:
        if argument.shape and argument.parameter and not _is_key(argument):
            by_parameter[argument.parameter].append(argument)
    sources = {
        t.event.parameter: t.event.source for t in process.of(ArgumentFate) if t.event.program == number
    }
    arguments = process.programs[number].arguments
    weights = [each for each in arguments if causes.of_path(each.path) == causes.PARAMETERS]
    stacked = {each.shape[0] for each in weights if len(each.shape) > 2}  # Numbers of layers or experts.
    candidates = {}
    for position, (name, arrays) in enumerate(by_parameter.items()):
        is_large = sum(array.nbytes for array in arrays) >= LARGE
        is_state = sources.get(name) == "carried" or (is_large and any(array.reused for array in arrays))
        is_state |= is_large and len(arrays) > 1 and all(array.matches for array in arrays)  # Has gradients.
        is_named = causes.of_path(arrays[0].path) == causes.BATCH
        if sources.get(name) != "new" and not is_named:
            is_state |= arrays[0] in weights or arrays[0].shape[0] in stacked
        if not is_state and len(arrays) <= _MOST_ARRAYS and len({array.shape[0] for array in arrays}) == 1:
            # Weights that stay the same come before the batch, as a rule.
            has_rows = max(len(array.shape) for array in arrays) > 1
            candidates[name] = sources.get(name) != "same", has_rows, is_named, position
    best = max(candidates, key=candidates.__getitem__, default=None)
    if best is None:
        return None
    shape = by_parameter[best][0].shape
    has_device_axis = process.programs[number].is_pmap and len(shape) > 1
    rows = shape[0] * shape[1] if has_device_axis else shape[0]
    largest = max(by_parameter[best], key=lambda array: (math.prod(array.shape), array.dtype in _TOKEN_IDS))
    has_tokens = largest.dtype in _TOKEN_IDS and len(largest.shape) == 2 + has_device_axis
    return Batch(best, rows, math.prod(largest.shape) if has_tokens else None)


def _is_key(argument: Argument) -> bool:
    """Return whether an argument is a PRNG key, of the typed kind or the raw."""
    return argument.dtype.startswith("key") or (argument.dtype == "uint32" and argument.shape[-1] == 2)
