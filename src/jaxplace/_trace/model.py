"""What a trace holds. Events are counted by line rather than listed, so its size has a bound."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Kind(enum.StrEnum):
    # Things that happened.
    COMPUTE = "compute"
    UPLOAD = "upload"
    READ = "read"
    MOVE = "move"
    WAIT = "wait"
    CALLBACK = "callback"
    BACKEND = "backend"
    # Remarks on them, which only the live program could make, and which the analysis weighs.
    LOST = "lost"
    STAGED = "staged"
    STALL = "stall"
    REPEAT = "repeat"
    RETURN = "return"
    PULLED = "pulled"
    REMOTE = "remote"
    IMPORT = "import"
    FULL = "full"
    HELD = "held"


TRAFFIC = frozenset({Kind.UPLOAD, Kind.READ, Kind.MOVE, Kind.WAIT, Kind.CALLBACK})
HOST = "host"  # NumPy's memory, as opposed to a JAX array's on "cpu:0" or in "pinned_host".


def on_accelerator(label: str) -> bool:
    return bool(label) and not label.startswith(("cpu", HOST, "pinned_host"))


def direction(source: str, target: str) -> str | None:
    """`"to_host"`, `"to_device"` or `"between_devices"`, or None if no accelerator takes part."""
    if not source or not target:
        return None
    if on_accelerator(source):
        return "between_devices" if on_accelerator(target) else "to_host"
    return "to_device" if on_accelerator(target) else None


class Site(NamedTuple):
    """A line of the user's, and the library frame below it, if any, that did the work."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    library: str = ""
    is_users: bool = False


@dataclass(slots=True)
class Tally:
    """All the events of one kind at one site between the same two places."""

    kind: str
    site: Site
    source: str = ""
    target: str = ""
    name: str = ""
    origin: Site | None = None
    count: int = 0
    nbytes: int = 0
    syncs: int = 0
    seconds: float = 0.0
    first: float = 0.0


class Span(NamedTuple):
    """One event on the timeline, which ended at `time`."""

    time: float
    seconds: float
    tally: int
    thread: str
    nbytes: int


class Holder(NamedTuple):
    site: Site
    nbytes: int
    temporaries: bool


@dataclass
class Memory:
    """One device's memory. `reported` is the device's own `memory_stats()`, which the stand-in lacks."""

    live: int = 0
    peak: int = 0
    peak_time: float = 0.0
    holders: list[Holder] = field(default_factory=list)
    series: list[tuple[float, int]] = field(default_factory=list)
    reported: dict[str, int] = field(default_factory=dict)


@dataclass
class Process:
    run: str = ""
    host: str = ""
    pid: int = 0
    started: float = 0.0
    command: str = ""
    job: str = ""  # The launcher's name for the job, under Slurm or MPI.
    rank: int | None = None
    worker: bool = False
    wants_accelerator: bool = False  # A worker that was started inside a scope for the accelerator.
    started_at: Site | None = None
    jax: str = ""
    simulated: bool = False
    capacity: int | None = None
    accelerators: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    complete: bool = False
    updated: float = 0.0
    tallies: dict[int, Tally] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    memory: dict[str, Memory] = field(default_factory=dict)

    @property
    def label(self) -> str:
        if self.worker:
            return f"worker {self.pid}"
        return "main" if self.rank is None else f"process {self.rank}"


@dataclass
class Recording:
    processes: list[Process]

    def tallies(self, *kinds: Kind) -> Iterator[tuple[Process, Tally]]:
        for process in self.processes:
            for tally in process.tallies.values():
                if tally.count > 0 and (not kinds or tally.kind in kinds):
                    yield process, tally

    @property
    def complete(self) -> bool:
        return all(process.complete for process in self.processes)

    @property
    def simulated(self) -> bool:
        return any(process.simulated and process.accelerators for process in self.processes)

    @property
    def saw_accelerator(self) -> bool:
        return any(process.accelerators for process in self.processes)

    @property
    def started(self) -> float:
        return min((process.started for process in self.processes), default=0.0)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(problem for process in self.processes for problem in process.problems))
