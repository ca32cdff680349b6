"""What the hooks report, and the state that they share."""

import importlib.util
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxplace._jax import private

_KeyArray = private.lookup(
    "random.prng" if importlib.util.find_spec("jax._src.prng") is None else "prng", "PRNGKeyArray"
)
_WRAPPERS = (_KeyArray, private.lookup("core", "Ref"))

Arrival = tuple[Any, Any]  # What was passed in, and the array that it became.


@dataclass(slots=True)
class Function:
    """Something compiled that can be called."""

    name: str
    is_step: bool = False  # Jitted by the program or a library, as opposed to an eager operation.
    may_donate: bool = True
    original: Any = None  # A weak reference to the Python function.
    static_positions: tuple[int, ...] = ()
    static_names: tuple[str, ...] = ()
    programs: dict[Any, "Program"] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Program:
    """One compilation of a function. Sizes are bytes on each device."""

    used_inputs: frozenset[int]
    temporaries: int
    new_outputs: int


@dataclass(slots=True)
class Call:
    function: Function
    program: Program | None
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    arrivals: Sequence[Arrival]  # The inputs that Python moved. C++ moves others without a word.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener(Protocol):
    limited: bool  # Whether `expect_*` are worth calling.

    def expect_call(self, devices: Sequence[Any], nbytes: int, /) -> None: ...
    def expect_moves(self, sources: Sequence[Any], targets: Sequence[Any], /) -> None: ...
    def called(self, call: Call, /) -> None: ...
    def embedded(self, constants: Sequence[Any], device: Any, /) -> None: ...
    def called_back(self, line: tuple[str, int, str], sent: int, returned: int, /) -> None: ...
    def moved(self, arrivals: Sequence[Arrival], copies: bool, /) -> None: ...
    def assembled(self, shards: Sequence[Any], devices: Sequence[Any], result: Any, /) -> None: ...
    def aliased(self, sources: Sequence[Any], views: Sequence[Any], /) -> None: ...
    def imported(self, array: Any, /) -> None: ...
    def deleted(self, array: Any, /) -> None: ...
    def read(self, array: Any, seconds: float, was_cached: bool, was_ready: bool, /) -> None: ...
    def waited(self, arrays: Sequence[Any], seconds: float, /) -> None: ...
    def started(self, client: Any, platform: str, seconds: float, /) -> None: ...
    def failed(self, error: BaseException, /) -> None: ...
    def broke(self, error: Exception, /) -> None: ...


class _Link:
    __slots__ = ("listener",)

    def __init__(self) -> None:
        self.listener: Listener | None = None


class _Thread(threading.local):
    quiet = False  # Inside something that is reported as a whole, or inside the listener.
    entry: tuple[Function, tuple[Any, ...], dict[str, Any]] | None = None
    swallowed: tuple[int, BaseException] | None = None

    def __init__(self) -> None:
        self.arrivals: list[Arrival] = []


link, thread = _Link(), _Thread()


def listening() -> Listener | None:
    return None if thread.quiet else link.listener


def quietly(listener: Listener, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` without reporting its parts."""
    thread.quiet = True
    try:
        return function(*args, **kwargs)
    except Exception as error:
        listener.failed(error)
        raise
    finally:
        thread.quiet = False


def physical(value: Any) -> Any:
    """The array behind a PRNG key or a `jax.Ref`, or any other value as it is."""
    if type(value) not in _WRAPPERS:
        return value
    return value._base_array if type(value) is _KeyArray else physical(getattr(value._refs, "_buf", None))


# Two objects whose identities settle an array's shape, dtype and sharding, fetched cheaply.
layout_key = operator.attrgetter("aval", "_sharding")


def shard_pointers(array: Any) -> list[int]:
    return [shard.unsafe_buffer_pointer() for shard in array._arrays]
