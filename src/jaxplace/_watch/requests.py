"""What `jax.default_device` blocks ask for, and whether the threads and children inside them keep to it."""

from collections.abc import Callable

from jaxplace._jax import settings
from jaxplace._ledger.footprint import Location
from jaxplace._model.events import WorkOutsideScope
from jaxplace._model.sites import Site
from jaxplace._runtime import context, stack
from jaxplace._runtime.context import Request, current
from jaxplace._watch.waits import Emit


def begin(device: object) -> Callable[[], None]:
    """Note a block that asks for the device with this label. Returns what to call as the block ends."""
    request = Request(device, stack.here()._replace(library=None)) if isinstance(device, str) else None
    current.set(current.get()._replace(requests=(*current.get().requests, request)))

    def end() -> None:
        current.set(current.get()._replace(requests=context.without(current.get().requests, request)))

    return end


def check(emit: Emit, site: Site, location: Location, nbytes: int) -> None:
    """`location` is where some uncommitted work ran."""
    if (request := current.get().request) and settings.thread_default_device() is None:
        wanted = request.device if ":" in request.device else f"{request.device}:0"
        if location.label != wanted:
            emit(WorkOutsideScope(site, request.site, request.device, location.label), nbytes)
