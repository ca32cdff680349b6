"""Says which arrays are too large for a dry run to compute."""

from collections.abc import Sequence

from jaxplace._jax import backends
from jaxplace._jax.hooks.listener import thread
from jaxplace._model.events import LARGE
from jaxplace._types import Device

_LARGE_ON_THE_CPU = 16 * 2**20  # A loader's own work there should stay real.
_LARGE_IN_ALL = 64 * 2**20  # With a copy on each device.


def is_large(nbytes: int, devices: Sequence[Device]) -> bool:
    """Return whether a dry run leaves an array of this size hollow on these devices."""
    if thread.is_recomputing:
        return False
    if not backends.is_accelerator(devices[0]):
        return nbytes >= _LARGE_ON_THE_CPU
    return nbytes >= LARGE or nbytes * len(devices) >= _LARGE_IN_ALL
