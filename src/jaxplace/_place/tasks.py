"""Keeps a scope that is held across an `await` inside its own asyncio task."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jaxplace._jax import settings
from jaxplace._patching import once, patch, when_imported
from jaxplace._place.scope import Scope, current

# JAX's settings as a task left them, inside this scope.
_suspended: ContextVar[tuple[Scope, settings.Saved]] = ContextVar("jaxplace_suspended")


@once
def install() -> None:
    when_imported("asyncio", _patch_handles)


def _patch_handles(asyncio: Any) -> None:
    # The first scope may be entered by a step that began before this patch, and that nothing cleans up after.
    unfinished = {threading.get_ident(): settings.save()} if asyncio._get_running_loop() else {}

    def wrap_run(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def run_step(handle: Any) -> None:
            if unfinished:
                settings.restore(unfinished.pop(threading.get_ident(), [])[: settings.PLACEMENT])
            context, outer = handle._context, current.get()
            scope, before = context.get(current), settings.save()
            if scope is not outer:
                left_in, left_with = context.get(_suspended, (None, []))
                if scope is not None and left_in is scope:
                    settings.restore(left_with)
                else:
                    settings.enter(scope and scope.device, scope and scope.mesh)
            try:
                original(handle)
            finally:
                still_in = context.get(current)
                if still_in is not outer and still_in is not None and still_in.carries_settings:
                    context.run(_suspended.set, (still_in, settings.save()))
                    settings.restore(before)
                elif scope is not outer or still_in is not outer:
                    settings.restore(before[: settings.PLACEMENT])

        return run_step

    def wrap_create(original: Callable[..., Any]) -> Callable[..., Any]:
        def create_task(*args: Any, **kwargs: Any) -> Any:
            if (scope := current.get()) is not None and scope.carries_settings:
                _suspended.set((scope, settings.save()))  # The task copies this context.
            return original(*args, **kwargs)

        return create_task

    patch(asyncio.Handle, "_run", wrap_run)
    patch(asyncio.BaseEventLoop, "create_task", wrap_create)
