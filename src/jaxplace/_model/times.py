"""Describes the times that are predicted for a program and for a run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._hardware.prices import Price
from jaxplace._model.sites import Line, Site

# Raise it with any change that moves predicted times, so that `diff` does not blame the program for that.
MODEL = 2

# Kinds of `TimeShare`.
ARITHMETIC = "arithmetic"
MEMORY = "memory"
LAUNCHES = "launches"
COLLECTIVES = "collectives"
HOST = "host"

# Kinds of work that are no kernel's.
PYTHON = "python"  # The program's own, between its calls.
SLEEP = "sleep"
# Those after the first, of a loop that may stop before its bound, and a slow branch that may not be taken.
POSSIBLE_TRIPS = "possible trips"

# Reasons for a `TimeGap`.
UNKNOWN_WORK = "unknown work"  # The detail is the operation's name.
UNKNOWN_TRIPS = "unknown trips"
BOUNDED_TRIPS = "bounded trips"  # The detail is the bound.
UNEVEN_BRANCHES = "uneven branches"
DEPENDS_ON_INDICES = "depends on indices"
UNREAD_PROGRAM = "unread program"  # The detail is the function's name.

_HOST_NOISE = 0.02  # Seconds. A busy machine can hold a thread up for this long.


class TimeShare(NamedTuple):
    """The time that one line spends in one way."""

    kind: str
    site: Site
    seconds: float
    link: str = ""  # What a collective waits on.
    work: str = ""  # The kind of work, which decides how far off the time may be. By default, `kind`.


class TimeGap(NamedTuple):
    """Something that a prediction leaves out, or has to assume."""

    site: Site
    reason: str
    unbounded: bool = False  # It could take any time at all, so the prediction is only a floor.
    detail: str = ""


class CompiledLoop(NamedTuple):
    """A loop inside a program."""

    site: Site
    trips: int | None
    seconds: float  # Of each trip.


class Timing(NamedTuple):
    """The prediction for one call of a program."""

    seconds: float  # On the device.
    flops: int  # On each device.
    peak_seconds: float  # What the useful ones would take at the peak of the chip's quick type.
    parts: tuple[TimeShare, ...]
    gaps: tuple[TimeGap, ...]
    loops: tuple[CompiledLoop, ...]
    rough: bool
    model: int = 1  # The `MODEL` that made it. The first did not say.
    launching: float = 0.0  # The host's seconds to launch its kernels after the first, while those run.

    @property
    def is_floor(self) -> bool:
        """Whether `seconds` is only the least that a call could take."""
        return any(gap.unbounded for gap in self.gaps)


class TimedCalls(NamedTuple):
    """The calls that one line makes of one jitted function."""

    function: str
    site: Site
    calls: int
    seconds: float  # Of each, on average.
    loops: tuple[CompiledLoop, ...]
    in_step: bool = False


class EqualWork(NamedTuple):
    """The time and cost of some work that is the same for all the forecasts that are compared."""

    amount: int
    unit: str  # "token", "example", "step" or "run".
    seconds: float
    cost: float | None
    is_of_runs: bool  # Otherwise it is scaled from steps, and leaves out whatever happens outside them.


@dataclass(frozen=True)
class Forecast:
    """The prediction for a whole run. Its parts are a step's, or the run's if that has no steps."""

    step: float | None  # Seconds.
    steps: int | None  # None if the loop is endless, or its length is not known.
    run: float | None
    spread: tuple[float, float]  # The range of the parts' sum, as factors.
    rough: bool
    run_spread: tuple[float, float] = (1.0, 1.0)
    step_is_floor: bool = False  # Whether `step` is only the least that it could be.
    is_floor: bool = False  # Whether `run` is.
    flops: float = 0.0
    peak_share: float | None = None
    examples: int | None = None  # In a step, over all the devices.
    tokens: int | None = None  # In those examples, if they are rows of integers.
    examples_from: str = ""  # The argument whose rows those are.
    host_seconds: float | None = None  # That this machine spent between two steps, outside JAX.
    python_seconds: float = 0.0  # What the Python among that adds to a step. It is the only measured part.
    compile_seconds: float | None = None  # Of all the programs. It is in no other figure.
    price: Price | None = None
    devices: int = 1
    parts: list[TimeShare] = field(default_factory=list)
    run_parts: list[TimeShare] = field(default_factory=list)
    stages: list[TimedCalls] = field(default_factory=list)
    gaps: list[TimeGap] = field(default_factory=list)
    # The most that each line's waits, transfers and eager operations add to a step.
    overheads: dict[Line, float] = field(default_factory=dict)
    waits: bool = False  # Whether the host waits for the accelerator at every step.
    waiting_lines: tuple[Line, ...] = ()  # Where it does.
    data_loop: Site | None = None  # The loop, if `steps` came of the size of a data set.
    is_given: bool = False  # Whether `steps` is from `--total-steps`.
    so_far: float | None = None  # The seconds of an unfinished run, if it got past setting up.
    scale: float = 1.0  # `run` has been multiplied by this, to compare equal work.

    @property
    def known_step(self) -> float | None:
        return None if self.step_is_floor else self.step

    @property
    def known_run(self) -> float | None:
        return None if self.is_floor else self.run

    @property
    def slow_host(self) -> float:
        """The seconds that waiting for an input pipeline would add to a step, if that is much."""
        if self.step is None or self.host_seconds is None or self.host_seconds < _HOST_NOISE:
            return 0.0
        added = self.host_seconds - self.python_seconds
        if not self.waits:  # The host then works while the step runs.
            added = self.host_seconds - self.step
        return added if added > 0.1 * self.step else 0.0

    def cost(self, seconds: float | None) -> float | None:
        """Return the dollars that all the devices cost for that long."""
        if seconds is None or self.price is None:
            return None
        return seconds / 3600 * self.price.dollars * self.devices
