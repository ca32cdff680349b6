"""Defines what a trace holds. Events are counted rather than listed, so its size has a bound."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

from jaxplace._hardware.allocator import Pool
from jaxplace._model.events import Event
from jaxplace._model.memory import Memory, MemoryRequest
from jaxplace._model.programs import Program, Step
from jaxplace._model.sites import Site

E = TypeVar("E", bound=Event)
E_co = TypeVar("E_co", bound=Event, covariant=True)


@dataclass(slots=True)
class Tally(Generic[E_co]):
    """How often one event happened in one process, and the sums of what was measured."""

    event: E_co
    count: int = 1
    nbytes: int = 0
    syncs: int = 0
    seconds: float = 0.0
    first: float = 0.0  # When.
    last: float = 0.0

    @property
    def site(self) -> Site:
        return self.event.site


class Span(NamedTuple):
    """One event on the timeline, which ended at `time`."""

    time: float
    seconds: float
    tally: int
    thread: str
    nbytes: int


class Failure(NamedTuple):
    """The exception that ended a program. Its message is left out, as it may show an array's values."""

    exception: str
    site: Site


class Scratch(NamedTuple):
    """The bytes that a program's libraries allocate as it runs, which no compiler plans without a device."""

    least: int = 0
    estimate: int = 0  # This is counted among the program's temporaries.
    most: int = 0


class Planned(NamedTuple):
    """What the plan of a large program says of its memory, besides its sizes."""

    compiler: str = "cpu"
    scratch: Scratch = Scratch()
    on_host: int = 0  # The temporaries that are offloaded to pinned memory.
    is_collective: bool = False  # Whether its temporaries must lie in the part of the pool that NCCL reaches.
    is_rematerialised: bool = False  # By XLA, for lack of memory.
    lacks_cublas: bool = False  # Whether it has Triton's kernels where a real compile would call cuBLAS.


@dataclass(eq=False)
class Process:
    """All that one process recorded."""

    run: str = ""
    host: str = ""
    pid: int = 0
    started: float = 0.0
    command: str = ""
    job: str = ""  # What the processes of one job have in common: the launcher's name, or a coordinator.
    rank: int | None = None
    worker: bool = False
    wants_accelerator: bool = False  # A worker that was started inside a scope for the accelerator.
    started_at: Site | None = None
    jax: str = ""
    simulated: bool = False
    hardware: str = ""  # What the stand-in passed for.
    device_kind: str = ""  # Of a real accelerator.
    compiler: str = ""  # The one that sized its large programs.
    caveats: list[str] = field(default_factory=list)  # About that compiler.
    dry: bool = False
    capacity: int | None = None
    pool: Pool | None = None  # What the hardware's allocator would do.
    visible: list[int] = field(default_factory=list)  # Which of its host's GPUs it has, if not all.
    # How many devices the named hardware has, or else this process. It is 0 for a watch of one block.
    rented_devices: int = 0
    hosts: int = 1  # The processes of a dry run's job. The others were not there.
    communicators: int = 0  # How many different groups of devices its large programs' collectives join.
    plans: dict[int, Planned] = field(default_factory=dict)  # By the program's key in `programs`.
    accelerators: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    failure: Failure | None = None
    status: int = 0  # As `jaxplace run` saw it end. Negative for a signal.
    complete: bool = False
    migrated: bool = False  # From format version 1.
    updated: float = 0.0
    tallies: dict[int, Tally[Event]] = field(default_factory=dict)
    programs: dict[int, Program] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    memory: dict[str, Memory] = field(default_factory=dict)
    requests: list[MemoryRequest] = field(default_factory=list)  # Only in a dry run.

    @property
    def label(self) -> str:
        if self.worker:
            return f"worker {self.pid}"
        return "main" if self.rank is None else f"process {self.rank}"

    def of(self, kind: type[E]) -> Iterator[Tally[E]]:
        """Yield the tallies of one kind of event, including its subclasses."""
        found = (
            tally for tally in self.tallies.values() if isinstance(tally.event, kind) and tally.count > 0
        )
        return cast(Iterator[Tally[E]], found)


@dataclass
class Recording:
    """One run, of one or more processes."""

    processes: list[Process]
    notes: list[str] = field(default_factory=list)  # About the folder, not the run: they cast no doubt on it.

    def tallies(self, kind: type[E]) -> Iterator[tuple[Process, Tally[E]]]:
        """Yield the tallies of one kind of event, each with its process."""
        return ((process, tally) for process in self.processes for tally in process.of(kind))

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


class FileChange(NamedTuple):
    """A change to a file that the program asked for, and the line that asked."""

    action: str  # "write" or "remove".
    path: str
    file: str
    line: int


class Trial(NamedTuple):
    """What a dry run left behind."""

    recording: Recording
    changes: Sequence[FileChange] = ()  # They were not made.
    interruption: str = ""  # What stopped it, if `fit` did: "--timeout", or a signal's name.
    output: bytes = b""  # What the program printed, unless that was shown as it came.
    trace: Mapping[str, bytes] = {}  # The content of each of its files.
