"""Defines what a scope holds. `scope` makes scopes, and `tasks` and `workers` carry them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self, cast

from jax.sharding import Mesh

from jaxplace._jax import settings
from jaxplace._jax.settings import DefaultDevice
from jaxplace._place.places import Place
from jaxplace._runtime.context import Context


class Entry(NamedTuple):
    """What a block must undo. It is kept in the scope, since threads and tasks may share the block."""

    block: object
    outer: Context
    device: object = None  # JAX's default device before the block.
    meshes: settings.Saved | None = None  # JAX's meshes before the block, if it changed them.


class Placement(NamedTuple):
    """The place that a thread or a task computes on, as JAX's settings."""

    place: Place  # As the user gave it.
    device: DefaultDevice
    mesh: Mesh | None = None
    carries_settings: bool = True  # Whether settings such as `enable_x64` go with it to other threads.
    entry: Entry | None = None
    overrides: Mapping[str, object] = {}  # The settings that it took along from another thread.

    def captured(self) -> Self:
        """Return it with the calling thread's settings, for another thread."""
        if not self.carries_settings:
            return self
        return self._replace(overrides=settings.result_settings())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make JAX in this thread follow it, for the length of a block."""
        saved = settings.enter(self.device, self.mesh, self.overrides)
        try:
            yield
        finally:
            settings.restore(saved)


def placement_of(context: Context) -> Placement | None:
    """Return a context's scope with the fields that `_runtime`, which never imports JAX, does not know."""
    return cast("Placement | None", context.scope)
