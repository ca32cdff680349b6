"""Describes compiled programs, and the steps that a loop makes by calling them."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.kernels import Schedule
from jaxplace._model.sites import Site
from jaxplace._model.times import Timing

# Kinds of `Collective` whose bytes are those of all the devices together.
OFFLOAD = "offload to host"
RELOAD = "reload from host"


class Argument(NamedTuple):
    """One array among a program's arguments."""

    path: str  # As `state['params']['embed']`.
    shape: tuple[int, ...]
    dtype: str
    weak_type: bool = False
    sharding: str = ""  # As it was passed. Empty for a NumPy array or a Python number.
    committed: bool = False
    nbytes: int = 0  # On each device.
    donated: bool = False
    replicas: int = 1  # How many devices hold each part of it.
    reused: bool = False  # It is donated, and an output takes over its memory.
    matches: bool = False  # It is not reused, though an output could take over its memory.
    obstacle: str = ""  # Or else how an output of its shape differs, as in "is float16, not float32".
    parameter: str = ""  # Of the jitted function, which `path` does not start with if a library wraps it.
    position: int | None = None  # That parameter's, unless it came by keyword.
    made_at: Site | None = None  # Only if it has replicas.
    mesh: tuple[tuple[str, int], ...] = ()  # Its axes and their sizes. Only for an array on a mesh.
    spec: tuple[tuple[str, ...], ...] = ()  # For each dimension, the axes that split it.

    @property
    def root(self) -> str:
        """The variable that `path` starts with."""
        return self.path.partition("[")[0].partition(".")[0]


class Static(NamedTuple):
    """A static argument, or the structure of another, as far as its `repr` tells them apart."""

    name: str
    is_argument: bool
    text: str  # Only of a number, a string or a tuple.
    digest: int
    digest_without_addresses: int


class Temporary(NamedTuple):
    """An array that exists only inside a program."""

    site: Site
    nbytes: int
    shape: str  # As XLA spells it: `f32[8,2048]`.


class Collective(NamedTuple):
    """What one line sends between devices in one call. Bytes are one device's."""

    kind: str
    site: Site
    nbytes: int
    runs: int


@dataclass(frozen=True)
class Program:
    """One compilation of a function, and the line that first called it. Sizes are bytes on each device."""

    function: str
    site: Site
    arguments: tuple[Argument, ...] = ()
    argument_bytes: int = 0
    output_bytes: int = 0
    aliased_bytes: int = 0  # Outputs that reuse a donated argument's memory.
    temporary_bytes: int = 0
    devices: int = 1
    largest_temporaries: tuple[Temporary, ...] = ()
    collectives: tuple[Collective, ...] = ()
    # The rest is known only of a jitted function.
    reusable_bytes: int = 0  # Outputs that have memory of their own.
    statics: tuple[Static, ...] = ()
    results: int = 1  # How many arrays it returns.
    identity: int = 0  # Of the Python function object.
    definition: str = ""  # Where its code is.
    operations: int = 0
    is_pmap: bool = False
    inner_donors: tuple[str, ...] = ()  # Jitted functions inside it that donate.
    compiled_at: float = 0.0  # 0 if XLA did not have to compile it.
    compile_seconds: float = 0.0
    # Known only where the stand-in passes for hardware, and the kernels only in a dry run.
    timing: Timing | None = field(default=None, compare=False, repr=False)
    kernels: Schedule | None = field(default=None, compare=False, repr=False)

    @property
    def touched_bytes(self) -> int:
        """The arguments, outputs and temporaries together, as a rough measure of a call's work."""
        return self.argument_bytes + self.output_bytes + self.temporary_bytes

    @property
    def collective_bytes(self) -> int:
        """What one device sends to the others in one call."""
        return sum(c.nbytes for c in self.collectives if c.kind not in (OFFLOAD, RELOAD))


class Change(NamedTuple):
    """What was added to one tally."""

    tally: int
    count: int  # type: ignore[assignment]
    nbytes: int
    syncs: int
    seconds: float


def merged(changes: Iterable[Iterable[Change]]) -> tuple[Change, ...]:
    """Add up the changes of several steps, tally by tally."""
    sums: dict[int, Change] = {}
    for new in itertools.chain.from_iterable(changes):
        old = sums.get(new.tally)
        sums[new.tally] = Change(new.tally, *map(operator.add, old[1:], new[1:])) if old else new
    return tuple(sums.values())


class Step(NamedTuple):
    """One call of a jitted function. A long run keeps an evenly spaced sample of them."""

    tally: int  # That of a `Call` event, which says what was called and from where.
    number: int  # From 1, among the calls of that function from that line.
    time: float
    live_bytes: int  # On the call's first device, once its outputs were there.
    changes: tuple[Change, ...] = ()  # Since the sample before it, of whichever function.
