"""Hooks the buffer protocol, by which NumPy takes the stand-in's arrays unseen. A GPU's arrays lack it.

NumPy discards any error from this protocol and tries `__array__` next, so an error is put aside for that.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ClassVar

import jax

from jaxplace._jax import backends, points, private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import host_listener, thread
from jaxplace._jax.hooks.reads import report_read
from jaxplace._jax.internals import hide_frames
from jaxplace._runtime.patches import Patch

_BeforeExport = Callable[[jax.Array], None]
_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_AS_BUFFER_FIELD = 20  # Where `tp_as_buffer` lies in Python 3.11's PyTypeObject, in pointers.
hide_frames(__file__)


class _Slot:
    """Stands for the array type's `bf_getbuffer` slot on Python 3.11, which has no `__buffer__` to patch.

    Setting `address` swaps the C function that the type points to.
    """

    address: int
    # By the address that it wraps: a C function, in which a thread may still be, and what it calls now.
    kept_alive: ClassVar[dict[int, tuple[object, list[_BeforeExport]]]] = {}

    def __init__(self) -> None:
        field = id(ArrayImpl) + _AS_BUFFER_FIELD * ctypes.sizeof(ctypes.c_void_p)
        pointer = ctypes.c_void_p.from_address(ctypes.c_void_p.from_address(field).value or 0)
        vars(self).update(pointer=pointer, address=pointer.value)

    def __setattr__(self, name: str, address: int) -> None:
        vars(self)["pointer"].value = vars(self)[name] = address


_slot = _Slot() if sys.version_info < (3, 12) else None


def _patch(compose: points.Wrap) -> Patch:
    """Return the patch whose stages are given an array before its buffer is exported, and may raise."""
    if _slot is None:
        return private.patch("array", "ArrayImpl.__buffer__", functools.partial(_wrap_buffer, compose))
    return Patch(_slot, "address", functools.partial(_wrap_address, compose))


POINT = points.Point(_patch)


def stages() -> dict[points.Point, points.Wrap]:
    """Return the watch's stage for the buffer protocol."""
    return {POINT: lambda inner: functools.partial(_report, inner)}


def _report(inner: _BeforeExport, array: jax.Array) -> None:
    """Report the export of a stand-in array's buffer as a read."""
    inner(array)
    # Arrays on several devices are refused by the protocol, and are read through `_value`.
    if (
        backends.simulated()
        and host_listener()
        and not array.is_deleted()
        and array.sharding.num_devices == 1
    ):
        try:
            report_read(array)
        except BaseException as error:
            thread.discarded_error = (id(array), error)
            raise


def _wrap_buffer(compose: points.Wrap, original: Callable[..., memoryview]) -> Callable[..., memoryview]:
    """Wrap `__buffer__`, which is how Python 3.12 and later show the protocol."""
    before_export = compose(lambda array: None)

    def get_buffer(self: jax.Array, flags: int) -> memoryview:
        before_export(self)
        return original(self, flags)

    return get_buffer


def _wrap_address(compose: points.Wrap, address: int) -> int | None:
    """Return the address of a C function that runs the stages, and then the function at `address`."""
    before_export = compose(lambda array: None)
    original = _GetBuffer(address)
    stages = [before_export]

    def get_buffer(array: jax.Array, view: int, flags: int) -> int:
        try:
            stages[0](array)
            return int(original(array, view, flags))
        except BaseException:  # No exception can pass through ctypes.
            return -1

    function, current = _Slot.kept_alive.setdefault(address, (_GetBuffer(get_buffer), stages))
    current[0] = before_export
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]
