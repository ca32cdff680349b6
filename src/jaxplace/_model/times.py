"""Describes the work in a compiled program, and the times that are predicted from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._hardware.prices import Price
from jaxplace._model.sites import Line, Site

# Kinds of `Task`, besides the names of the collectives.
KERNEL = "kernel"
PRODUCT = "product"
CONVOLUTION = "convolution"
ATTENTION = "attention"
SOLVER = "solver"
OFFLOAD = "offload"
WAIT = "wait"
LOOP = "loop"
BRANCH = "branch"

# Kinds of `Part`.
ARITHMETIC = "arithmetic"
MEMORY = "memory"
LAUNCHES = "launches"
COLLECTIVES = "collectives"
HOST = "host"

REMATERIALISED = 1.25  # XLA may bring a peak that is this far over a limit back under it, by recomputing.
_HOST_NOISE = 0.02  # Seconds. A dry run's own work between two calls can take this long.


class Task(NamedTuple):
    """One entry of a schedule. Quantities are one device's, and are the same on any hardware."""

    kind: str
    site: int  # An index into the schedule's `sites`.
    nbytes: int = 0  # What a kernel reads and writes, or a collective's or an offload's payload.
    flops: int = 0  # In matrix products and the like.
    precision: str = "float32"  # Of those: one of `jaxplace._hardware.settings.PRECISIONS`, or "bfloat16".
    operations: int = 0  # Elementwise, in units of a float32 addition.
    # A loop's or a branch's blocks, a collective's group, or the position of the task that is waited for.
    links: tuple[int, ...] = ()
    repeats: int | None = 1  # A loop's trips, if they are known, or the kernels that a library launches.
    overlaps: bool = False  # Whether later tasks go on until one waits for this.
    unknown: str = ""  # The name of an operation whose work is not known beyond its operands and results.


class Schedule(NamedTuple):
    """A program's tasks in the order in which they run. The last block is the program's own."""

    blocks: tuple[tuple[Task, ...], ...]
    sites: tuple[Site, ...]
    groups: tuple[tuple[int, ...], ...]  # The devices of a collective, as numbered over the whole job.
    rough: bool  # It is the CPU compiler's.


class Part(NamedTuple):
    """The time that one line spends in one way."""

    kind: str
    site: Site
    seconds: float
    link: str = ""  # What a collective waits on.


class Gap(NamedTuple):
    """Something that a prediction leaves out."""

    site: Site
    message: str
    unbounded: bool = False  # It could take any time at all, so the prediction is only a floor.


class Loop(NamedTuple):
    """A loop inside a program."""

    site: Site
    trips: int | None
    seconds: float  # Of each trip.


class Timing(NamedTuple):
    """The prediction for one call of a program."""

    seconds: float
    flops: int  # On each device.
    peak_seconds: float  # What those would take at the chip's peak rates.
    parts: tuple[Part, ...]
    gaps: tuple[Gap, ...]
    loops: tuple[Loop, ...]
    rough: bool

    @property
    def is_floor(self) -> bool:
        """Whether `seconds` is only the least that a call could take."""
        return any(gap.unbounded for gap in self.gaps)


class Stage(NamedTuple):
    """The calls that one line makes of one jitted function."""

    function: str
    site: Site
    calls: int
    seconds: float  # Of each, on average.
    loops: tuple[Loop, ...]
    in_step: bool = False


@dataclass(frozen=True)
class Forecast:
    """The prediction for a whole run. Its parts are a step's, or the run's if that has no steps."""

    step: float | None  # Seconds.
    steps: int | None  # None if the loop is endless, or its length is not known.
    run: float | None
    spread: tuple[float, float]  # A time's range, as factors.
    rough: bool
    step_is_floor: bool = False  # Whether `step` is only the least that it could be.
    is_floor: bool = False  # Whether `run` is.
    flops: float = 0.0
    peak_share: float | None = None
    examples: int | None = None  # In a step, over all the devices.
    examples_from: str = ""  # The argument whose rows those are.
    host_seconds: float | None = None  # That this machine spent between two steps, outside JAX.
    price: Price | None = None
    devices: int = 1
    parts: list[Part] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The most that each line's waits, transfers and eager operations add to a step.
    overheads: dict[Line, float] = field(default_factory=dict)
    waits: bool = False  # Whether the host waits for the accelerator at every step.
    scale: float = 1.0  # `run` has been multiplied by this, to compare equal work.

    @property
    def known_step(self) -> float | None:
        return None if self.step_is_floor else self.step

    @property
    def known_run(self) -> float | None:
        return None if self.is_floor else self.run

    @property
    def slow_host(self) -> float:
        """The seconds that the program's own work on the host would add to a step, if that is much."""
        if self.step is None or self.host_seconds is None or self.host_seconds < _HOST_NOISE:
            return 0.0
        added = self.host_seconds
        if not self.waits:  # The host then works while the step runs.
            added -= self.step
        return added if added > 0.1 * self.step else 0.0

    def cost(self, seconds: float | None) -> float | None:
        """Return the dollars that all the devices cost for that long."""
        if seconds is None or self.price is None:
            return None
        return seconds / 3600 * self.price.dollars * self.devices
