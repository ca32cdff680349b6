"""Facts about a run. An event is never taken back, and judges nothing: that is a finding's job.

Equal events are counted together, in a `Tally`. So an event's fields must take few values in a run:
quantities belong in the tally, and a field that counts something has a ceiling.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar, dataclass_transform

from jaxplace._model.memory import Holder
from jaxplace._model.programs import Program
from jaxplace._model.sites import Site

LARGE = 2**20  # Bytes. Smaller arrays are counted, but what becomes of them is not followed.
MOST_PASSES = 3
MOST_IN_A_ROW = 9

KINDS: dict[str, type["Event"]] = {}  # By the name that a trace stores.


@dataclass(frozen=True)
class Event:
    """Something that happened on a line. `kind` is the name that a trace stores for its class."""

    kind: ClassVar[str]
    site: Site


E = TypeVar("E", bound=Event)


@dataclass_transform(frozen_default=True)
def event(cls: type[E]) -> type[E]:
    """Make a frozen dataclass of an event's class, and register it so that traces can store it."""
    KINDS[cls.kind] = cls
    return dataclass(frozen=True)(cls)


@event
class Call(Event):
    """A computation was dispatched."""

    kind = "compute"
    function: str
    devices: str
    jitted: bool = False  # By the program or a library. Otherwise it is one of JAX's eager operations.
    program: int | None = None  # A key of the process's `programs`.
    scoped: bool = False  # Whether a scope named the default device, when this line first made the call.


@event
class Compile(Event):
    """XLA compiled a program. The seconds include tracing and lowering it."""

    kind = "compile"
    function: str
    jitted: bool = False


@dataclass(frozen=True)
class Traffic(Event):
    """Data crossed, or the host waited. The tally's `syncs` says how often it had to wait."""

    source: str
    target: str


@event
class Upload(Traffic):
    """A NumPy array, a Python number or a program's constants went to an accelerator."""

    kind = "upload"


@event
class Read(Traffic):
    """The host took an array's value."""

    kind = "read"


@event
class Move(Traffic):
    """A JAX array went to other devices, or to another kind of memory."""

    kind = "move"


@event
class Wait(Traffic):
    """The host called `block_until_ready`. The event has no target."""

    kind = "wait"


@event
class Callback(Traffic):
    """The operands or the results of a host callback."""

    kind = "callback"


@event
class BackendStart(Event):
    """JAX opened the backend of a platform."""

    kind = "backend"
    platform: str


@event
class StartDuringImport(Event):
    """An accelerator's backend started while a module other than the main one was being imported."""

    kind = "import"
    platform: str
    imports: tuple[str, ...]  # The `file:line` of each import under way, outermost first.


@event
class WorkOutsideScope(Event):
    """Uncommitted work that began under a `jax.default_device` block ran without it, on other devices."""

    kind = "lost"
    scope: Site
    requested: str
    devices: str


@event
class NewArrayMoved(Event):
    """A large array, made here from nothing and not yet used, was copied to other devices."""

    kind = "staged"
    moved_at: Site
    source: str
    target: str
    jitted: bool = False  # Whether a jitted function made it.
    uploaded: bool = False  # Whether it began as a NumPy array.


@event
class MovedArrayUsed(Event):
    """The array of an earlier event was then used where it had been made."""

    kind = "used"
    moved: NewArrayMoved


@event
class WaitForLatest(Event):
    """The host waited for the latest result of work dispatched since this line last waited."""

    kind = "stall"
    function: str  # The work: a jitted step, or else a typical eager operation.
    called_at: Site
    jitted: bool
    passes: int  # How often that ran since this line last waited, up to MOST_PASSES.
    in_a_row: int  # Which wait this is, of a series with fewer passes than that; up to MOST_IN_A_ROW.
    entered_at: Site | None = None  # For a wait in a library, the outermost call of that library.


@event
class Reupload(Event):
    """A large host array that this line had uploaded in the last few steps went up again, unchanged."""

    kind = "repeat"


@event
class ReadReturned(Event):
    """A large array was read here, and something computed from it was uploaded before the next step."""

    kind = "return"
    uploaded_at: Site
    callers: tuple[str, ...] = ()  # The functions that the read and the upload were inside.


@event
class StepOnCpu(Event):
    """A jitted function ran on the CPU of a process with an accelerator, and no scope had asked for it."""

    kind = "pulled"
    function: str
    argument: str = ""  # An input that was committed to the CPU, if there was one.
    committed_at: Site | None = None
    from_dlpack: bool = False  # Whether that is what committed it.
    fetched_bytes: int = 0  # The largest input that had to leave the accelerator.

    @property
    def is_accidental(self) -> bool:
        """Whether `from_dlpack` committed the input unasked, or more than a key had to follow it."""
        return self.from_dlpack or self.fetched_bytes >= 1024


@event
class Detour(Event):
    """An operation on the CPU had to wait for an input that eager operations had made on the accelerator."""

    kind = "detour"
    route: tuple[Site, ...]  # The last few lines that it came through, earliest first.


@event
class RemoteDeviceUse(Event):
    """Uncommitted data, or a `jax.default_device` block, was given a device of another process."""

    kind = "remote"
    device: str


class Operand(NamedTuple):
    """An array that had a part in a crash."""

    name: str
    place: str
    made_at: Site


@event
class Crash(Event):
    """The program died here, of one of these errors."""

    SPANS_HOSTS = "spans hosts"
    NO_CPU = "no cpu"  # The detail is the platforms that there are.
    INCOMPATIBLE_DEVICES = "incompatible devices"  # The detail is what else named devices, such as a mesh.
    MIXED_MEMORY = "mixed memory"  # The detail is the operation.
    ABSENT_DEVICES = "absent devices"

    kind = "crash"
    cause: str
    detail: str = ""
    operands: tuple[Operand, ...] = ()


@event
class AllocationFailure(Event):
    """A device had no room for an allocation."""

    kind = "full"
    device: str
    message: str = ""  # A real device's. The stand-in's tally has the bytes instead.
    holders: tuple[Holder, ...] = ()
    program: Program | None = None  # The one that was being called.
    held: int = 0  # In all, on that device.
    raised_at: Site | None = None  # If the error came later, at a read or a wait.


@event
class ArgumentFate(Event):
    """What became of a large argument of a step, as seen at that step's next call. These are a sample."""

    kind = "argument"
    function: str
    program: int
    parameter: str
    source: str  # "carried" from the step's own results, the "same" arrays at both calls, or "new".
    dropped: bool  # All its arrays were gone by then, and nothing had used them again.


@event
class ArgumentNeeded(Event):
    """An argument of a step was still needed after the call, so it must not be donated."""

    kind = "needed"
    function: str
    program: int
    parameter: str


@event
class Reshard(Event):
    """An array went from some accelerators to others, or to other parts on the same ones."""

    kind = "reshard"
    source: str  # Shardings.
    target: str
    content: str  # The "same" array as an earlier move's, the "state" of a step, or "new".
    starts_round: bool  # The line's first move since a step, or since it last moved this array.
    by_jit: bool = False
    follows_step: bool = True  # Whether it starts a round because a step has run.


@event
class Growth(Event):
    """This line held more than at each of the last few samples of a loop. The tally has how much."""

    kind = "growth"
    function: str  # The loop's step.
    called_at: Site
    step: int  # Samples grow further apart, so there are few.
    rate: int  # Bytes a step, since the last sample.
    level: int  # Of the whole device.
    keeper: str = ""
    most_items: int = 0  # If the keeper has a limit.


@event
class Constants(Event):
    """Closed-over arrays were compiled into a program. The tally has their bytes on each device."""

    kind = "constants"
    function: str
    variables: tuple[str, ...] = ()


@event
class Broadcast(Event):
    """A column met a vector of its length here, and the square that they gave was used."""

    kind = "broadcast"
    column: Site | None  # Where that was made.
    length: int
    is_summed: bool  # Whether this use was a sum of all its elements.


@event
class Visit(Event):
    """Eager operations began on this line, after work on another."""

    kind = "visit"


@event
class Repetition(Event):
    """An eager operation on this line was given the very arrays that it first had."""

    kind = "repetition"
    function: str


@event
class Assumption(Event):
    """The stand-in did something other than the hardware would."""

    kind = "assumption"
    message: str


@event
class MadeUpRead(Event):
    """In a dry run, the host read an array that was never computed, and got a made-up value."""

    kind = "made-up"
    message = "This read a value that was never computed, and got a made-up one."


@event
class NeverCalled(Event):
    """A function that was jitted here had not been traced when a dry run ended."""

    kind = "uncalled"
    function: str
    on_import: bool = False  # Whether that happened as a module other than the main one was imported.


@event
class Refusal(Event):
    """A dry run's guard refused a connection to this address, or a write to this path."""

    CONNECTION = "connection"
    WRITE = "write"

    kind = "refusal"
    action: str
    target: str


@event
class CrashAtGuard(Event):
    """The process died here of a guard's refusal, or of an error that one by the kernel would cause."""

    kind = "guard-crash"
    action: str  # One of `Refusal`'s, or "" if it may have been either.
    target: str = ""  # Known only if the refusal is certain.


@event
class HarmlessCrash(Event):
    """A refused connection or a loop cut short killed the program here, with no work left to size."""

    kind = "harmless"


@event
class DataDeclared(Event):
    """A dry run was told of data that is not on this machine."""

    kind = "declared"
    name: str
    shapes: str
    is_required: bool  # Whether it is an error if the program never asks for it.


@event
class DataServed(Event):
    """This line was given declared data."""

    kind = "served"
    name: str
    shapes: str


@event
class StepsFromData(Event):
    """The number of this line's jitted calls follows the size of the data that `loop` is over."""

    kind = "data-length"
    loop: Site


@event
class TotalSteps(Event):
    """A dry run was told how many steps the real run takes."""

    kind = "total-steps"
    steps: int


@event
class MissingData(Event):
    """A dry run died here for want of data, which `--data name=shapes` would give it."""

    kind = "missing-data"
    message: str  # The exception's.
    name: str  # It is empty if there is nothing to declare.
    shapes: str  # With a placeholder for whatever is not known.


@event
class MissingPackage(Event):
    """A dry run died here, as it could not import this module."""

    kind = "missing-package"
    module: str


@event
class SkippedCall(Event):
    """The iterations that a dry run skipped would have made this call. The tally says how often."""

    kind = "skipped"
    function: str
    devices: str
    jitted: bool = False
    program: int | None = None


@event
class ShortenedLoop(Event):
    """A dry run did not run every iteration of the loop on this line. The tally counts the times."""

    kind = "shortened"
    length: int | None  # How many iterations it really has, or None if it is endless or that is not known.
    ran: int
    growth_bytes: int = 0  # What the skipped iterations would have added to the fullest device.


@event
class HostWork(Event):
    """In a dry run, the usual seconds between two of this line's calls: its `PythonWork`, and waiting."""

    kind = "host"
    function: str = ""
    samples: int = 0


@event
class PythonWork(Event):
    """The part of `HostWork` for which the thread was running, scaled to the speed of a cloud's host."""

    kind = "python"
    function: str
    samples: int


@event
class Sleep(Event):
    """In a dry run, the program slept here, in its own time. The tally has the seconds."""

    kind = "sleep"


@event
class Unsized(Event):
    """Something that a dry run could not size. The message says why, and how to reach it."""

    kind = "unsized"
    message: str
    decisive: bool = False  # Whether it leaves the verdict unknown.


@event
class EarlyEnd(Event):
    """A dry run was ended here, for one of these reasons. Older traces have others."""

    STEPS = "steps"
    HOST_MEMORY = "host-memory"
    RESTART = "restart"  # To rewrite a library's loop.

    kind = "end"
    reason: str
    steps: int
