"""`on`: says where computation runs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from jax.sharding import NamedSharding, Sharding

from jaxplace._errors import PlaceError
from jaxplace._jax import backends, settings
from jaxplace._patching import once
from jaxplace._place import decorate, names, places, tasks, threads, workers
from jaxplace._place.places import Place
from jaxplace._place.scope import Scope, current

F = TypeVar("F", bound=Callable[..., Any])


class _Resolved:
    def __init__(self) -> None:
        self.scopes: dict[Any, Scope] = {}
        self.cache_clear = self.scopes.clear


_cache = _Resolved()
_resolved = _cache.scopes
backends.on_clear(_cache)


@once
def install() -> None:
    threads.install()
    workers.install()
    tasks.install()


def scope_for(place: Place) -> Scope:
    """Resolves `place` in this process, and installs the patches that carry a scope."""
    install()
    if isinstance(place, Sharding):
        if isinstance(place, NamedSharding) and place.num_devices > 1:
            return Scope(place, places.device(place), place.mesh)
        if place.num_devices > 1:
            raise PlaceError(f"on() cannot compute on {place}. Use a NamedSharding or a single device.")
        return Scope(place, places.device(place))
    if not backends.started() and isinstance(place, str) and names.parse(place) == ("cpu", None):
        chosen = backends.chosen_platforms()
        if not chosen or "cpu" in chosen:
            return Scope(place, "cpu")  # Resolving it would open every backend.
    scope = _resolved[place] = Scope(place, places.device(place))
    return scope


class on:
    """Run computation on `place`, as a context manager or a decorator.

    Unlike `jax.default_device`, the scope reaches the threads, pool tasks and child processes that are
    started inside it, and stays within its own asyncio task. A process started inside `on("cpu")` never
    opens the accelerator. Arrays that are committed to a device still pull work there.

    It decorates functions, methods, generators and coroutines, and pickles if the function does. Use the
    decorator for a generator: a `with` block around a `yield` would also cover the caller.
    """

    __slots__ = ("_open", "place")

    def __init__(self, place: Place) -> None:
        if type(place) is str:
            names.parse(place)
        elif not isinstance(place, str | Sharding):
            places.device(place)
        self.place = place
        self._open: dict[int, Any] = {}

    def __enter__(self) -> None:
        # Each entry gets a scope of its own to be known by, as threads and tasks may share this object.
        scope = _new_scope(Scope, _resolved.get(self.place) or scope_for(self.place))
        self._open[id(scope)] = (current.set(scope), settings.enter(scope[1], scope[2]))

    def __exit__(self, *error: object) -> None:
        token, saved = self._open.pop(id(current.get()), None) or self._open.popitem()[1]
        try:
            current.reset(token)
        except ValueError:  # A generator that held the block was closed in another thread or task.
            return
        settings.restore(saved)

    def __call__(self, function: F) -> F:
        return cast(F, decorate.placed(function, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return on, (self.place if isinstance(self.place, str) else workers.name_for_child(self.place),)

    def __repr__(self) -> str:
        return f"jaxplace.on({self.place!r})"


_new_scope: Callable[..., Scope] = tuple.__new__
