"""Describes what one device held."""

import enum
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.causes import Cause
from jaxplace._model.sites import UNKNOWN, Site

# The first group with a word that is in an array's path gets the array.
_GROUPS = {
    "optimiser state": "opt optim optimiser optimizer mu nu momentum moments adam ema",
    "parameters": "params param parameters weights model kernel variables trainable",
    "batch": "batch x y data inputs images labels tokens targets",
}


def group_of_path(path: str) -> str:
    """Return the heading that a report puts an array under, from its pytree path."""
    words = set(re.findall(r"[a-z]+", path.lower()))
    return next((group for group, known in _GROUPS.items() if words & set(known.split())), "other arrays")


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


class Tuning(NamedTuple):
    """A kernel that XLA times as it compiles, on copies of its arrays."""

    site: Site
    operation: str  # JAX's name for it, such as `dot_general`.
    shape: str  # Of the largest array.
    sizes: tuple[int, ...]  # Of its operands and its result.
    is_certain: bool  # A product or a convolution is. Another fusion is timed if Triton could run it too.


class MemoryRequest(NamedTuple):
    """What one call, transfer or compilation asked of the memory of each of some devices.

    Each of `arrays` is a block. A process's blocks are numbered from 0, in the order of its requests.
    """

    site: Site
    memory: str  # The devices' label, such as `gpu:0,1`.
    freed: tuple[int, ...] = ()  # The blocks, of any memory, that were released since the request before.
    arrays: tuple[int, ...] = ()  # The bytes of each new one. A result in a donated array's place is not new.
    copied: int = 0  # The inputs that the call brought to the device, and dropped afterwards.
    temporaries: int = 0
    program: int = 0  # A key of the process's `plans`, if it is a call of a large program.
    is_pinned: bool = False  # Whether the arrays are in the devices' pinned memory, on the host.
    tuning: Tuning | None = None  # If it is a compilation.


class BottleneckKind(enum.Enum):
    """A reason why a request can fail while the device has room for all the program's arrays."""

    FRAGMENTATION = "fragmentation"
    AUTOTUNING = "autotuning"
    GROWTH = "pool-growth"  # The pool could grow far enough, but not in one piece.
    PINNED = "pinned-memory"


class Bottleneck(NamedTuple):
    """The request that needs the largest pool."""

    kind: BottleneckKind
    site: Site
    needed: int  # That pool.
    nbytes: int  # The request, or all the autotuner's copies.
    holders: tuple[Holder, ...]  # Of all that was in use before it.
    largest_free: int  # In one piece, which may be the unused end of the pool.
    source: Site = UNKNOWN  # The line that left the holes, or that of the kernel that is timed.
    tuning: Tuning | None = None
    largest_hole: int = 0  # Between arrays, or at the end of a region.
    is_collective: bool = False  # Whether the request is for collectives' memory, which no hole can serve.

    @property
    def in_use(self) -> int:
        return sum(holder.nbytes for holder in self.holders)


class RemedyKind(enum.Enum):
    """A way to make a program fit that leaves its arrays as they are."""

    FRACTION = enum.auto()
    PREALLOCATE = enum.auto()  # With a fraction.
    NO_POOL = enum.auto()
    PINNED_LIMIT = enum.auto()
    COMPILE_FIRST = enum.auto()


class Remedy(NamedTuple):
    """A change under which all of a dry run's requests succeed."""

    kind: RemedyKind
    value: str = ""  # Of the setting.
    limit: int = 0  # With that value.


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
