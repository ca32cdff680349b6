"""Describes what one device held."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.causes import Cause
from jaxplace._model.sites import Site

# The first group with a word that is in an array's path gets the array.
_GROUPS = {
    "optimiser state": {
        "opt",
        "optim",
        "optimiser",
        "optimizer",
        "mu",
        "nu",
        "momentum",
        "moments",
        "adam",
        "ema",
    },
    "parameters": {"params", "param", "parameters", "weights", "model", "kernel", "variables", "trainable"},
    "batch": {"batch", "x", "y", "data", "inputs", "images", "labels", "tokens", "targets"},
}


def group_of_path(path: str) -> str:
    """Return the heading that a report puts an array under, from its pytree path."""
    words = set(re.findall(r"[a-z]+", path.lower()))
    return next((group for group, known in _GROUPS.items() if words & known), "other arrays")


class Holder(NamedTuple):
    """Bytes on one device, and the line that allocated them."""

    site: Site
    nbytes: int
    temporaries: bool = False


class Named(NamedTuple):
    """Bytes on one device, under their pytree path if a step has taken them as an argument."""

    name: str
    site: Site
    nbytes: int
    temporaries: bool = False


class MemoryRequest(NamedTuple):
    """What one call, transfer or compilation asked of a memory, on each of its devices.

    Each of `arrays` is a block. A process's blocks are numbered from 0, in the order of its requests.
    """

    site: Site
    memory: str  # A label, such as `gpu:0,1` or `pinned_host`.
    freed: tuple[int, ...]  # The blocks, of any memory, that were released since the request before.
    arrays: tuple[int, ...]  # The bytes of each new array. A result in a donated array's place is not new.
    copied: int = 0  # The inputs that the call brought to the device, and dropped afterwards.
    temporaries: int = 0
    program: int = 0  # A key of the process's `programs`, if that program was described.
    is_compile: bool = False  # Whether the program was compiled at this moment, and not called.


@dataclass
class Memory:
    """One memory's level and peak. `reported` is a real device's own `memory_stats()`."""

    live: int = 0
    peak: int = 0
    peak_time: float = 0.0
    holders: list[Holder] = field(default_factory=list)
    series: list[tuple[float, int]] = field(default_factory=list)
    reported: dict[str, int] = field(default_factory=dict)
    named: list[Named] = field(default_factory=list)  # From within 2% of the peak, if that is 4 MiB or more.
    peak_site: Site | None = None
    peak_program: int | None = None  # The one that was running then.
    causes: list[Cause] = field(default_factory=list)  # Only in a dry run. From the same moment as `named`.
