"""A hook on the buffer protocol, by which NumPy takes the stand-in's arrays unseen. A card has no such door.

NumPy discards any error from this protocol and tries `__array__` next, so an error is put aside for that.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from jaxplace._jax import backends, private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import listening, thread
from jaxplace._jax.hooks.reads import report_read
from jaxplace._patching import Undo

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_AS_BUFFER_FIELD = 20  # Where `tp_as_buffer` lies in Python 3.11's PyTypeObject, in pointers.
_kept_alive: list[Any] = []


def install() -> list[Undo]:
    if sys.version_info >= (3, 12):
        return [private.patch("array", "ArrayImpl.__buffer__", _wrap_buffer)]
    return [_replace_slot()]


def _report(array: Any) -> None:
    # Arrays on several devices are refused by the protocol, and are read through `_value`.
    if backends.simulated() and listening() and not array.is_deleted() and array.sharding.num_devices == 1:
        try:
            report_read(array)
        except BaseException as error:
            thread.swallowed = (id(array), error)
            raise


def _wrap_buffer(original: Callable[..., memoryview]) -> Callable[..., memoryview]:
    def get_buffer(self: Any, flags: int) -> memoryview:
        _report(self)
        return original(self, flags)

    return get_buffer


def _replace_slot() -> Undo:
    """Python 3.11 has no `__buffer__`, so swap the C function that the type points to."""
    field = id(ArrayImpl) + _AS_BUFFER_FIELD * ctypes.sizeof(ctypes.c_void_p)
    slot = ctypes.c_void_p.from_address(ctypes.c_void_p.from_address(field).value or 0)
    address = slot.value
    original = _GetBuffer(address or 0)

    def get_buffer(array: Any, view: int, flags: int) -> int:
        try:
            _report(array)
            return int(original(array, view, flags))
        except BaseException:  # No exception can pass through ctypes.
            return -1

    def undo() -> None:
        slot.value = address

    _kept_alive[:] = [*_kept_alive[-1:], _GetBuffer(get_buffer)]  # A thread may still be in the last one.
    slot.value = ctypes.cast(_kept_alive[-1], ctypes.c_void_p).value
    return undo
