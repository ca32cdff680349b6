"""What the runtime keeps for each thread and for the process, and what it needs of the accelerator."""

import collections
import threading
from collections.abc import Mapping, MutableSequence
from typing import TYPE_CHECKING, Protocol

from jaxplace._dry_run.loops.conditions import Number
from jaxplace._dry_run.loops.history import History, Iteration
from jaxplace._dry_run.loops.keys import Key
from jaxplace._model.events import Event
from jaxplace._model.sites import Line

if TYPE_CHECKING:
    from jaxplace._dry_run.loops.cursor import Cursor


class Accelerator(Protocol):
    """The dry run's view of the stand-in. It exists once the program has imported JAX."""

    @property
    def limit(self) -> int: ...
    @property
    def peak(self) -> int: ...
    def held(self) -> Mapping[Line, int]:
        """Return what each line holds on the fullest device."""

    def large_arrays(self) -> set[int]:
        """Return the numbers by which `Iteration.inputs` knows the large arrays that are alive."""

    def hold(self, line: Line, nbytes: int, permanently: bool) -> None:
        """Count memory that skipped iterations would have left, for as long as the line's arrays live."""

    def may_shorten(self, history: History) -> bool:
        """Return whether a loop that has settled may be shortened, in this thread and at this moment."""

    def record(self, event: Event, count: int = 1) -> None: ...


class _Thread(threading.local):
    calls = 0  # On the accelerator.
    depth = 0  # How many loops that use the accelerator are running.
    conditions_seen = 0
    is_ending = False  # A `while` loop's test has just failed.
    feeders: "list[Cursor] | None" = None  # The generators' loops that advanced while an item was fetched.

    def __init__(self) -> None:
        self.iteration = Iteration()  # Of the innermost of those loops.
        self.lefts: dict[Key, Number | None] = {}  # Left operands that wait for the right ones.
        self.latest_conditions: collections.deque[Key] = collections.deque(maxlen=16)
        self.owed: dict[Key, float] = {}  # What counters and lists must catch up on.
        self.lengths: dict[Key, int] = {}  # Of each list that is appended to, or the index last stored at.
        self.lists: dict[Key, MutableSequence[object]] = {}  # Those that the innermost loop appends to.
        self.forced: dict[Key, bool] = {}  # The side that each of these branches is to take next.


class _Process:
    def __init__(self) -> None:
        self.accelerator: Accelerator | None = None
        self.sides_taken: set[tuple[Key, bool]] = set()
        self.settled: set[Key] = set()  # The loops that have settled in some run.
        self.moduli: dict[Key, dict[object, Key]] = collections.defaultdict(dict)  # See `keys.variant`.
        self.shortening_thread: threading.Thread | None = None  # The one that last shortened a loop.


thread = _Thread()
process = _Process()
