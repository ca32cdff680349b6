"""Resolves a place to a scope, and takes a scope out of the context when its block ends."""

import functools
from collections.abc import Callable, Mapping
from typing import cast

from jax.sharding import Mesh, NamedSharding, Sharding

from jaxplace._devices import opening
from jaxplace._errors import PlaceError
from jaxplace._jax import backends
from jaxplace._place import places, spelling, tasks, workers
from jaxplace._place.placement import Entry, Placement
from jaxplace._place.places import Place
from jaxplace._runtime import forks, threads
from jaxplace._runtime.context import current
from jaxplace._runtime.patches import once


class Scope(Placement):
    """A placement that can also be sent to a child process."""

    __slots__ = ()

    def for_process(self) -> Callable[[], "Scope"]:
        """Return a function that pickles, and that makes the same scope in a worker."""
        return functools.partial(_in_worker, places.name_for_child(self.place), self.captured().overrides)

    def forgoes_accelerator(self) -> bool:
        """Return whether a process that starts in this scope gives up an accelerator that it could have."""
        return opening.could_have_accelerator() and places.name_for_child(self.place).startswith("cpu")


class _Resolved(dict[Place, Scope]):
    """A cache of scopes by place, which `jax.clear_backends` can clear."""

    cache_clear = dict.clear
    __hash__ = object.__hash__  # type: ignore[assignment]  # JAX keeps its caches in a weak dict.


resolved = _Resolved()
backends.on_clear(resolved)
forks.in_child(resolved.clear)


@once
def install() -> None:
    """Install the patches that carry a scope into threads, workers and asyncio tasks."""
    threads.install()
    workers.install()
    tasks.install()


def scope_for(place: Place) -> Scope:
    """Resolve `place` in this process, and install the patches that carry a scope."""
    install()
    workers.prepare_for_scope()
    if isinstance(place, Sharding):
        if isinstance(place, NamedSharding) and place.num_devices > 1:
            return Scope(place, places.device(place), cast(Mesh, place.mesh))
        if place.num_devices > 1:
            raise PlaceError(f"on() cannot compute on {place}. Use a NamedSharding or a single device.")
        return Scope(place, places.device(place))
    if not backends.started() and isinstance(place, str) and spelling.parse(place) == ("cpu", None):
        chosen = backends.chosen_platforms()
        if not chosen or "cpu" in chosen:
            return Scope(place, "cpu")  # Resolving it would open every backend.
    scope = resolved[place] = Scope(place, places.device(place))
    return scope


def _in_worker(place: str, overrides: Mapping[str, object]) -> Scope:
    return scope_for(place)._replace(overrides=overrides)


def leave(block: object) -> Entry | None:
    """Take `block` out of the context. If it was the innermost, return its entry, for JAX to be restored.

    A generator that was suspended inside a block can end it at any depth, or in another thread.
    """
    context = current.get()
    scope = context.scope
    inner: list[tuple[Scope, Entry]] = []  # The blocks inside this one, innermost first.
    while isinstance(scope, Scope) and scope.entry is not None:
        entry = Entry(*scope.entry)  # For speed, `on` stores a plain tuple.
        if entry.block is not block:
            inner.append((scope, entry))
            scope = entry.outer.scope
            continue
        if not inner:
            current.set(context._replace(scope=entry.outer.scope))
            return entry
        # The block just inside takes over what this one had to restore.
        next_scope, next_entry = inner.pop()
        meshes = entry.meshes or next_entry.meshes
        scope = next_scope._replace(entry=entry._replace(block=next_entry.block, meshes=meshes))
        for inner_scope, inner_entry in reversed(inner):
            outer = inner_entry.outer._replace(scope=scope)
            scope = inner_scope._replace(entry=inner_entry._replace(outer=outer))
        current.set(context._replace(scope=scope))
        break
    return None
