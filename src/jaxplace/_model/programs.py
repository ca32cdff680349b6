"""Compiled programs, and the steps that a loop makes by calling them."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._model.sites import Site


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

    @property
    def root(self) -> str:
        """The name of the function's parameter."""
        return self.path.partition("[")[0].partition(".")[0]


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


class Step(NamedTuple):
    """One call of a jitted function. A long run keeps an evenly spaced sample of them."""

    tally: int  # That of a `Call` event, which says what was called and from where.
    number: int  # From 1, among the calls of that function from that line.
    time: float
    live_bytes: int  # On the call's first device, once its outputs were there.
