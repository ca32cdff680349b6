"""Checks that the threads and children inside a `jax.default_device` block keep to its device."""

from collections.abc import Callable

from jaxplace._jax import settings
from jaxplace._ledger.footprint import Location
from jaxplace._model.events import WorkOutsideScope
from jaxplace._model.sites import Site
from jaxplace._runtime import context, stack
from jaxplace._runtime.context import Request, current
from jaxplace._watch.sinks import Emit


def begin(device: str | None) -> Callable[[], None]:
    """Note a block that asks for the device with this label. Returns what to call as the block ends."""
    request = None
    if isinstance(device, str):
        request = Request(device, stack.here()._replace(library=None))
    current.set(current.get()._replace(requests=(*current.get().requests, request)))

    def end() -> None:
        current.set(current.get()._replace(requests=context.without(current.get().requests, request)))

    return end


def check(emit: Emit, site: Site, location: Location, nbytes: int) -> None:
    """Report uncommitted work that ran at `location`, if its block asked for another device."""
    request = current.get().request
    if request and settings.thread_default_device() is None:
        wanted = request.device if ":" in request.device else f"{request.device}:0"
        if location.label != wanted:
            emit(WorkOutsideScope(site, request.site, request.device, location.label), nbytes)
