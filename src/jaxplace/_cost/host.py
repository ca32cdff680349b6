"""Gives the host's time to dispatch a call, to upload an array and to read one.

The figures were measured on the H200's host, a virtual machine with 16 Xeon cores, with JAX 0.11.2. They
depend on the host and hardly on the GPU, and a good workstation is quicker.
"""

from jaxplace._hardware.chips import Chip
from jaxplace._model.events import Traffic
from jaxplace._model.labels import PINNED, direction

_CALL = 40e-6
_EAGER_CALL = 100e-6  # An addition of two arrays.
# An array that goes in and comes out again took 8 to 14 µs. Most of that is taken to be its new buffer.
_INPUT = 2e-6
_OUTPUT = 9e-6
_WAIT = 160e-6  # What reading a scalar adds to a call.
# Bytes a second. NumPy's memory is pageable, so the host's own cores copy it to and from a pinned buffer.
_UPLOAD = 7.5e9
_DOWNLOAD = 2.1e9  # From 1.3 to 3.3 GB/s was seen.
_PINNED = 0.8  # Of the link to the host: 48 of 64 GB/s from Python, and 55 inside a program.


def dispatch(inputs: int = 1, outputs: int = 1, jitted: bool = True) -> float:
    """Return the seconds to start a call with so many arrays, or else an eager operation."""
    return (_CALL if jitted else _EAGER_CALL) + _INPUT * max(inputs - 1, 0) + _OUTPUT * max(outputs - 1, 0)


def upload(nbytes: float, chip: Chip, count: int = 1) -> float:
    """Return the seconds to send `count` NumPy arrays, of so many bytes in all, to the devices."""
    return count * _CALL + max(nbytes / _UPLOAD, pinned(nbytes, chip))


def read(nbytes: float, waits: int = 1) -> float:
    """Return the seconds from a device's finishing to the host's having so many bytes of results."""
    return waits * _WAIT + nbytes / _DOWNLOAD


def transfer(event: Traffic, nbytes: float, chip: Chip, count: int = 1) -> float:
    """Return the seconds for which `count` transfers to or from a device hold the host up, without waits."""
    way = direction(event.source, event.target)
    if way is None or way == "between_devices":
        return 0.0
    if PINNED in event.source + event.target:
        return count * _CALL + pinned(nbytes, chip)
    return upload(nbytes, chip, count) if way == "to_device" else read(nbytes, 0)


def pinned(nbytes: float, chip: Chip) -> float:
    """Return the seconds for one device to copy to or from the host's pinned memory."""
    return nbytes / (chip.host_bandwidth * _PINNED)
