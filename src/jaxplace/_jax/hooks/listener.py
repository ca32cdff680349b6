"""Defines what the hooks report, and holds the state that they share."""

import threading
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

import jax
from jax.sharding import Sharding

from jaxplace._jax.executables import Executable, Function
from jaxplace._jax.internals import hide_frames
from jaxplace._model.sites import Site
from jaxplace._types import Device, PyTree

P = ParamSpec("P")
T = TypeVar("T")

hide_frames(__file__)

Arrival = tuple[object, jax.Array]  # What was passed in, and the array that it became.


class Dispatch(NamedTuple):
    """One call of a compiled program, just after it was dispatched."""

    function: Function
    executable: Executable | None  # None for a warm call. Then ask `function.executable_for`.
    inputs: Sequence[object]
    rest: Hashable  # What else tells a warm call's program apart: see `Function.split`.
    outputs: Sequence[jax.Array]  # A call from Python may also return a token.
    arrivals: Sequence[Arrival]  # The inputs that Python moved. C++ moves others and does not say so.
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


class ArrayListener(Protocol):
    """Is told of all that makes, shares or frees a buffer."""

    @property
    def limited(self) -> bool:
        """Whether memory is limited, so that the `expect_` methods are worth calling."""

    def expect_call(
        self, devices: Sequence[Device], executable: Executable, inputs: Sequence[object], /
    ) -> None:
        """Raise if a call that is about to be made would not fit."""

    def expect_moves(self, sources: Sequence[object], targets: Sequence[Sharding | Device], /) -> None:
        """Raise if transfers that are about to be made would not fit."""

    def called(self, dispatch: Dispatch, caller: FrameType, /) -> None:
        """Note a call that the code in the frame `caller` has just dispatched."""

    def moved(self, arrivals: Sequence[Arrival], copies: bool, /) -> None:
        """Note transfers. With `copies`, their results share no buffer with their sources."""

    def assembled(self, shards: Sequence[object], devices: Sequence[Device], result: jax.Array, /) -> None:
        """Note an array that was put together from one shard for each device."""

    def aliased(self, sources: Sequence[jax.Array], views: Sequence[jax.Array], /) -> None:
        """Note arrays that are views of others' buffers."""

    def embedded(self, constants: Sequence[jax.Array], devices: Sequence[Device], owner: object, /) -> None:
        """Note closed-over arrays that were compiled into the program `owner`."""

    def imported(self, array: jax.Array, /) -> None:
        """Note an array that came through DLPack."""

    def deleted(self, array: jax.Array, /) -> None:
        """Note that the program has deleted an array."""

    def failed(self, error: BaseException, /) -> None:
        """Note an error of JAX's, which may be a device's running out of memory."""

    def broke(self, error: Exception, /) -> None:
        """Note an error of jaxplace's own, by which an event was lost."""


class HostListener(Protocol):
    """Is told of the rest of what the host asks of an accelerator."""

    def read(self, array: jax.Array, seconds: float, was_cached: bool, was_ready: bool, /) -> None:
        """Note that the host took an array's value."""

    def waited(self, arrays: Sequence[jax.Array], seconds: float, /) -> None:
        """Note a `block_until_ready`."""

    def called_back(self, site: Site, sent: int, returned: int, /) -> None:
        """Note the bytes of a host callback's operands and results."""

    def compiled(self, function: str, jitted: bool, seconds: float, /) -> None:
        """Note a compilation."""

    def assumed(self, message: str, /) -> None:
        """Note that the stand-in did something other than the hardware would."""

    def made_up(self, array: jax.Array, /) -> None:
        """Note that a dry run gave the program a value that it had not computed."""

    def left_unsized(self, message: str, decisive: bool, /) -> None:
        """Note something whose memory a dry run could not count."""

    def started(self, devices: int, platform: str, seconds: float, /) -> None:
        """Note that JAX opened a backend."""


class _Link:
    """The listeners that are installed, if any."""

    __slots__ = ("arrays", "host")

    def __init__(self) -> None:
        self.arrays: ArrayListener | None = None
        self.host: HostListener | None = None


class _Thread(threading.local):
    """The state that the hooks keep for each thread."""

    quiet = False  # Inside something that is reported as a whole, or inside a listener.
    is_recomputing = False  # A dry run is computing a value, so programs really run, whatever their size.
    pacing = False  # Waiting only to bound the memory that a transfer takes.
    polling = False  # Reading a result that is thought to have arrived.
    # An array's id, and what its buffer hook raised.
    discarded_error: tuple[int, BaseException] | None = None

    def __init__(self) -> None:
        self.arrivals: list[Arrival] = []  # The inputs moved so far for the call that is under way.


link = _Link()
thread = _Thread()


def array_listener() -> ArrayListener | None:
    """Return the listener to tell of an array, or None if there is none or this thread is quiet."""
    return None if thread.quiet else link.arrays


def host_listener() -> HostListener | None:
    """Return the listener to tell of a read or a wait, or None if there is none or this thread is quiet."""
    return None if thread.quiet else link.host


def note(message: str) -> None:
    """Tell a watch that the stand-in has done something other than the hardware would."""
    if link.host is not None:
        link.host.assumed(message)


def note_unsized(message: str, decisive: bool = False) -> None:
    """Tell a watch of something that could not be sized. If `decisive`, `fit` cannot say that it fits."""
    if link.host is not None:
        link.host.left_unsized(message, decisive)


def quietly(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` with the hooks inside it silent. A failure is still reported."""
    thread.quiet = True
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if link.arrays is not None:
            link.arrays.failed(error)
        raise
    finally:
        thread.quiet = False
