"""`on`: says where computation runs."""

import os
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

# Bound once: a block may be entered for each example, and should cost little more than JAX's own.
_new_scope: Callable[..., Scope] = tuple.__new__
_get_scope, _set_scope = current.get, current.set
_swap_device, _set_device = settings.device_state.swap_local, settings.device_state.set_local
_mesh, _NO_MESH = settings.mesh_state, settings.mesh_state.get_global()


class _Resolved:
    def __init__(self) -> None:
        self.scopes: dict[Any, Scope] = {}
        self.cache_clear = self.scopes.clear


_cache = _Resolved()
_resolved = _cache.scopes
backends.on_clear(_cache)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resolved.clear)


@once
def install() -> None:
    threads.install()
    workers.install()
    tasks.install()


def scope_for(place: Place) -> Scope:
    """Resolves `place` in this process, and installs the patches that carry a scope."""
    install()
    workers.prepare_for_scope()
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

    # What a block must undo is kept in its scope, since threads and tasks may share this object.
    __slots__ = ("place",)

    def __init__(self, place: Place) -> None:
        self.place = place
        if type(place) is str and place in _resolved:
            return
        if isinstance(place, str):
            names.parse(place)
        elif not isinstance(place, Sharding):
            places.device(place)

    def __enter__(self) -> None:
        place, device, mesh, _, _ = _resolved.get(self.place) or scope_for(self.place)
        meshes = None if mesh is None and _mesh.value is _NO_MESH else settings.enter_mesh(mesh)
        undo = (self, _get_scope(), _swap_device(device), meshes)
        _set_scope(_new_scope(Scope, (place, device, mesh, True, undo)))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        scope = _get_scope()
        # Only a generator that was suspended inside a block makes this go round, or find nothing.
        while scope is not None and scope[4] is not None:
            block, scope, device, meshes = scope[4]
            if block is self:
                _set_scope(scope)
                _set_device(device)
                if meshes:
                    settings.restore(meshes)
                return

    def __call__(self, function: F) -> F:
        return cast(F, decorate.placed(function, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return on, (self.place if isinstance(self.place, str) else workers.name_for_child(self.place),)

    def __repr__(self) -> str:
        return f"jaxplace.on({self.place!r})"
