"""Defines `on`, which says where computation runs."""

import inspect
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from jax.sharding import Sharding

from jaxplace._jax import settings
from jaxplace._place import decorator, places, spelling
from jaxplace._place.places import Place
from jaxplace._place.scope import Scope, leave, resolved, scope_for
from jaxplace._runtime.context import Context, current

F = TypeVar("F", bound=Callable[..., object])

# A block may be entered for each example, and should cost little more than JAX's own. So these are bound
# once, and `__enter__` and `__exit__` treat `Scope`, `Entry` and `Context` as plain tuples.
_new = tuple.__new__
_get_context = current.get
_set_context = current.set
_swap_device = settings.device_state.swap_local
_mesh = settings.mesh_state
_NO_MESH = settings.mesh_state.get_global()


class on:
    """Run computation on `place`, as a context manager or a decorator.

    Unlike `jax.default_device`, the scope reaches the threads, pool tasks and child processes that are
    started inside it, and stays within its own asyncio task. A process started inside `on("cpu")` never
    opens the accelerator. Arrays that are committed to a device still pull work there.

    It decorates functions, methods, generators and coroutines, and pickles if the function does. Use the
    decorator for a generator: a `with` block around a `yield` would also cover the caller.

    Examples:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with jaxplace.on("cpu"), ThreadPoolExecutor() as pool:
        ...     image = pool.submit(jnp.ones, (8, 8)).result()
        >>> jaxplace.assert_on(image, "cpu")
    """

    __slots__ = ("place",)

    def __init__(self, place: Place) -> None:
        self.place = place
        if type(place) is str and place in resolved:
            return
        if isinstance(place, str):
            spelling.parse(place)
        elif not isinstance(place, Sharding):
            places.device(place)

    def __enter__(self) -> None:
        place, device, mesh, _, _, overrides = resolved.get(self.place) or scope_for(self.place)
        meshes = None
        if mesh is not None or _mesh.value is not _NO_MESH:
            meshes = settings.enter_mesh(mesh)
        outer = _get_context()
        _, requests, budgets, assignment = outer
        entry = self, outer, _swap_device(device), meshes
        scope = _new(Scope, (place, device, mesh, True, entry, overrides))
        _set_context(_new(Context, (scope, requests, budgets, assignment)))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        scope: Scope
        scope, requests, budgets, _ = _get_context()  # type: ignore[assignment]
        entry = scope and scope.entry
        # Usually this is the innermost block, and the rest of the context is as it was before it.
        if entry and entry[0] is self and entry[1].requests is requests and entry[1].budgets is budgets:
            _set_context(entry[1])
        elif not (entry := leave(self)):
            return
        _, _, device_before, meshes_before = entry
        found = _swap_device(device_before)
        if found is not scope.device and sys._getframe(1).f_code.co_flags & inspect.CO_GENERATOR:
            _swap_device(found)  # Whoever resumed this generator has a `jax.default_device` block open.
        if meshes_before:
            settings.restore(meshes_before)

    def __call__(self, function: F) -> F:
        return cast(F, decorator.placed(function, self))

    def __reduce__(self) -> tuple[object, ...]:
        name = self.place if isinstance(self.place, str) else places.name_for_child(self.place)
        return on, (name,)

    def __repr__(self) -> str:
        return f"jaxplace.on({self.place!r})"
