"""Keeps a scope that is held across an `await` inside its own asyncio task."""

import threading
from collections.abc import Callable
from typing import Any

from jaxplace._jax import settings
from jaxplace._patching import once, patch, when_imported
from jaxplace._place.scope import current


@once
def install() -> None:
    when_imported("asyncio", _patch_handles)


def _patch_handles(asyncio: Any) -> None:
    # The first scope may be entered by a step that began before this patch, and that nothing cleans up after.
    unfinished = {threading.get_ident(): settings.save()} if asyncio._get_running_loop() else {}

    def wrap(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def run_step(handle: Any) -> None:
            if unfinished:
                settings.restore(unfinished.pop(threading.get_ident(), []))
            context, outer = handle._context, current.get()
            scope, before = context.get(current), settings.save()
            if scope is not outer:
                settings.enter(scope and scope.device, scope and scope.mesh)
            try:
                original(handle)
            finally:
                if scope is not outer or context.get(current) is not outer:
                    settings.restore(before)

        return run_step

    patch(asyncio.Handle, "_run", wrap)
