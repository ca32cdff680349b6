"""Keeps a scope that is held across an `await` inside its own asyncio task."""

import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING

from jaxplace._jax import settings
from jaxplace._place.placement import placement_of
from jaxplace._runtime.context import EMPTY, current
from jaxplace._runtime.patches import Patch, apply_when_imported, once

if TYPE_CHECKING:  # asyncio is slow to import, so it is patched only if the program imports it.
    from asyncio import Handle

# JAX's settings as a task left them, inside this scope. Tasks copy it, but threads and children must not.
_suspended: ContextVar[tuple[object, settings.Saved]] = ContextVar("jaxplace_suspended")


@once
def install() -> None:
    apply_when_imported("asyncio", _patches)


def _patches(asyncio: ModuleType) -> Iterator[Patch]:
    """Yield the patches that swap JAX's thread-local settings whenever the event loop changes task."""
    # The first scope may be entered by a step that began before this patch, and that nothing cleans up after.
    unfinished = {}
    if asyncio._get_running_loop():
        unfinished[threading.get_ident()] = settings.save()

    def wrap_run(original: Callable[["Handle"], None]) -> Callable[["Handle"], None]:
        def run_step(handle: "Handle") -> None:
            """Run one step of a task with JAX's settings as its scope has them, and then restore them."""
            if unfinished:
                settings.restore(unfinished.pop(threading.get_ident(), [])[: settings.PLACEMENT])
            variables = handle._context  # type: ignore[attr-defined]
            outer = placement_of(current.get())
            scope = placement_of(variables.get(current, EMPTY))
            before = settings.save()
            if scope is not outer:
                left_in, left_with = variables.get(_suspended, (None, []))
                if scope is not None and left_in is scope:
                    settings.restore(left_with)
                elif scope is not None:
                    settings.enter(scope.device, scope.mesh)
                else:
                    settings.enter(None)
            try:
                original(handle)
            finally:
                still_in = placement_of(variables.get(current, EMPTY))
                if still_in is not outer and still_in is not None and still_in.carries_settings:
                    variables.run(_suspended.set, (still_in, settings.save()))
                    settings.restore(before)
                elif scope is not outer or still_in is not outer:
                    settings.restore(before[: settings.PLACEMENT])

        return run_step

    def wrap_create(original: Callable[..., object]) -> Callable[..., object]:
        def create_task(*args: object, **kwargs: object) -> object:
            if (scope := placement_of(current.get())) is not None and scope.carries_settings:
                _suspended.set((scope, settings.save()))  # The task copies this context.
            return original(*args, **kwargs)

        return create_task

    yield Patch(asyncio.Handle, "_run", wrap_run)
    yield Patch(asyncio.BaseEventLoop, "create_task", wrap_create)
