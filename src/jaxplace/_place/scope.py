"""A scope: the place that this thread or task computes on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jax.sharding import Mesh, NamedSharding, Sharding

from jaxplace._devices import opening
from jaxplace._errors import PlaceError
from jaxplace._jax import backends, settings
from jaxplace._jax.types import Device
from jaxplace._place import places, spelling, tasks, workers
from jaxplace._place.places import Place
from jaxplace._runtime import forks, threads
from jaxplace._runtime.context import Context, current
from jaxplace._runtime.patches import once


class Entry(NamedTuple):
    """What a block must undo. It is kept in the scope, since threads and tasks may share the block."""

    block: object
    outer: Context
    device: object = None  # JAX's settings before.
    meshes: settings.Saved | None = None


class Scope(NamedTuple):
    place: Place  # As the user gave it.
    device: Device  # What JAX's default device is set to.
    mesh: Mesh | None = None
    carries_settings: bool = True
    entry: Entry | None = None
    overrides: Mapping[str, object] = {}  # The settings that it took along from another thread.

    def captured(self) -> "Scope":
        return self._replace(overrides=settings.result_settings()) if self.carries_settings else self

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        saved = settings.enter(self.device, self.mesh, self.overrides)
        try:
            yield
        finally:
            settings.restore(saved)

    def for_process(self) -> Callable[[], "Scope"]:
        return functools.partial(_in_worker, places.name_for_child(self.place), self.captured().overrides)

    def forgoes_accelerator(self) -> bool:
        return opening.could_have_accelerator() and places.name_for_child(self.place).startswith("cpu")


class _Resolved(dict[Place, Scope]):
    cache_clear = dict.clear
    __hash__ = object.__hash__  # type: ignore[assignment]  # JAX keeps its caches in a weak dict.


resolved = _Resolved()
backends.on_clear(resolved)
forks.in_child(resolved.clear)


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
            return Scope(place, places.device(place), place.mesh)  # type: ignore[arg-type]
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
    """Take `block` out of the context. Returns its entry if it was the innermost, so that JAX must follow.

    A generator that was suspended inside a block can end it at any depth, or in another thread.
    """
    context = current.get()
    scope, inner = context.scope, list[tuple[Scope, Entry]]()
    while isinstance(scope, Scope) and scope.entry is not None:
        entry = Entry(*scope.entry)
        if entry.block is not block:
            inner.append((scope, entry))
            scope = entry.outer.scope
            continue
        if not inner:
            current.set(context._replace(scope=entry.outer.scope))
            return entry
        # The block just inside takes over what this one had to restore.
        heir, heirs = inner.pop()
        scope = heir._replace(entry=entry._replace(block=heirs.block, meshes=entry.meshes or heirs.meshes))
        for above, its in reversed(inner):
            scope = above._replace(entry=its._replace(outer=its.outer._replace(scope=scope)))
        current.set(context._replace(scope=scope))
        break
    return None
