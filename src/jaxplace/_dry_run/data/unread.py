"""NumPy arrays that stand for more floating-point data than a dry run should hold.

Such an array is a mapping of its file, or is made up. What a program derives from it on the host is computed
while an allowance lasts, and made up after that, so casting or stacking a model's weights fills no memory.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxplace._model.events import LARGE
from jaxplace._runtime import patches

T = TypeVar("T")
Array = NDArray[np.generic]
Index = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]
Function = Callable[..., object]  # One of NumPy's or safetensors', whose arguments are passed through.
_ArrayFunction = Callable[..., Array]

# Arrays of this type have a shape and no data, so NumPy can work out a result's shape for free.
_NO_BYTES: np.dtype[np.void] = np.dtype([])
_PASSES_CALLS_ON = "jaxplace._dry_run.doubt.calls"  # Its frames stand between a caller and NumPy.
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_SELECTIONS = {np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero, np.unique}


class Allowance:
    """A number of bytes that can be spent once. It is fixed, so that every machine gives the same answer."""

    def __init__(self, nbytes: int = 2**30) -> None:
        self.left = nbytes

    def spend(self, nbytes: int) -> bool:
        """Return whether `nbytes` can be afforded, and deduct them if so. Small amounts are free."""
        if nbytes < LARGE:
            return True
        if nbytes > self.left:
            return False
        self.left -= nbytes
        return True


for_results = Allowance()  # For the arrays that the program derives from unread ones.


def is_floating(dtype: np.dtype[np.generic]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"  # bfloat16 has no kind of NumPy's own.


def can_make_up() -> bool:
    """Return whether the program has imported JAX, which making up an array needs.

    Importing it earlier would have it read its environment variables before the program has set them.
    """
    return "jax" in sys.modules


def made_up(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> "Unread":
    """Return an array of zeros that takes no memory, and note that its values are made up."""
    from jaxplace._dry_run import hollow
    from jaxplace._jax.hooks.listener import note

    note("Large floating-point data from a file was not read. Its shapes are real, and its values are zeros.")
    array = of(hollow.zeros(shape, dtype))
    array.is_made_up = True
    return array


def of(array: Array) -> "Unread":
    """Return an `Unread` view of an array."""
    _patch_conversions()
    return array.view(Unread)


def _is_made_up(value: object) -> bool:
    return isinstance(value, Unread) and value.is_made_up


def _derive(
    sources: Sequence[object], shape: tuple[int, ...], dtype: DTypeLike, compute: Callable[[], Array]
) -> Array:
    """Return `compute()`, or a made-up array if a source is made up or the allowance is spent.

    Only floating-point arrays are ever made up. Integers and booleans may decide shapes.
    """
    dtype = np.dtype(dtype)
    for source in sources:
        if isinstance(source, Unread) and (result := source.stand_in(shape, dtype)) is not None:
            return result
    if not shape or not is_floating(dtype):
        return compute()
    if any(map(_is_made_up, sources)):
        return made_up(shape, dtype)
    if for_results.spend(math.prod(shape) * dtype.itemsize) or not can_make_up():
        return of(compute())
    return made_up(shape, dtype)


def _plain(value: T) -> T:
    """Return an `Unread` array, or those in a list or tuple, as ordinary NumPy arrays."""
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return cast(T, type(value)(map(_plain, value)))
    return cast(T, value.view(np.ndarray)) if isinstance(value, Unread) else value


def _emptied(value: ArrayLike) -> ArrayLike:
    """Return an empty array of the same type in place of an array, from which NumPy can infer types."""
    return np.empty(0, value.dtype) if isinstance(value, np.ndarray) else value


def _check_selection(sources: Iterable[object]) -> None:
    """Rule out "fits" if a source is made up: a mask from it may decide the size of a batch."""
    if any(_is_made_up(source) and type(source) is Unread for source in sources):  # A subclass has doubt.
        from jaxplace._jax.hooks.listener import note_unsized

        note_unsized("The program selects by values of a large file, which were made up.", decisive=True)


def _copying(name: str) -> Callable[..., Any]:
    """Return an override for a method of `ndarray` that may copy the elements and keeps their type."""

    def method(self: "Unread", *args: object, **kwargs: object) -> object:
        args = _plain(args)
        real = getattr(np.ndarray, name)
        is_view = name in ("reshape", "ravel") and self.flags.c_contiguous
        if name == "__getitem__":
            parts = args[0] if isinstance(args[0], tuple) else args
            is_view = all(isinstance(part, int | slice) or part is None or part is ... for part in parts)
        if is_view:
            return real(self, *args, **kwargs)
        if name == "copy":
            shape = self.shape
        elif name in ("flatten", "ravel"):
            shape = (self.size,)
        else:
            shape = np.shape(real(np.empty(self.shape, _NO_BYTES), *args, **kwargs))
        return _derive([self], shape, self.dtype, lambda: real(_plain(self), *args, **kwargs))

    return method


class Unread(np.ndarray[tuple[int, ...], np.dtype[np.generic]]):
    """A NumPy array whose large floating-point results are computed only while the allowance lasts."""

    is_made_up: bool
    copy = _copying("copy")
    flatten = _copying("flatten")
    ravel = _copying("ravel")
    repeat = _copying("repeat")
    reshape = _copying("reshape")
    __getitem__ = _copying("__getitem__")

    def __array_finalize__(self, parent: object) -> None:
        self.is_made_up = _is_made_up(parent)

    def stand_in(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array | None:
        """Return a made-up result of this shape, or None to compute the real one. A subclass overrides it."""
        return None

    def astype(self, dtype: DTypeLike, *args: object, **kwargs: object) -> Array:  # type: ignore[override]
        if dtype == self.dtype and kwargs.get("copy") is False:
            return self
        real: _ArrayFunction = np.ndarray.astype
        return _derive([self], self.shape, dtype, lambda: real(_plain(self), dtype, *args, **kwargs))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not _is_made_up(self):
            super().__setitem__(index, value)

    def fill(self, value: object) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: ArrayLike, **kwargs: Any) -> Any:
        outputs = kwargs.get("out", ())
        if any(map(_is_made_up, outputs)):
            return outputs[0]

        def compute() -> Array:
            options = {name: _plain(value) for name, value in kwargs.items()}
            real: _ArrayFunction = getattr(ufunc, method)
            return real(*_plain(inputs), **options)

        if ufunc in _COMPARISONS:
            _check_selection(inputs)
        is_elementwise = method == "__call__" and not ufunc.signature and ufunc.nout == 1
        if not is_elementwise or not all(isinstance(output, Unread) for output in outputs):
            return compute()
        if outputs:  # As in `weights *= 2`, which binds the name to what this returns.
            return _derive(inputs, outputs[0].shape, outputs[0].dtype, compute)
        samples = list(map(_emptied, inputs))
        if any(map(np.size, filter(np.ndim, samples))):  # A list, or an array of JAX's.
            return compute()
        dtype = ufunc(*samples, dtype=kwargs.get("dtype")).dtype
        return _derive(inputs, np.broadcast_shapes(*map(np.shape, inputs)), dtype, compute)

    def __array_function__(
        self, function: Function, types: Iterable[type], args: Any, kwargs: Mapping[str, Any]
    ) -> object:
        if function in _SELECTIONS:
            _check_selection(args)
        if function is np.copy:
            return self.copy()
        # `stack`, `hstack` and their like come back here, as `concatenate`.
        if function is not np.concatenate or kwargs.get("out") is not None:
            return super().__array_function__(function, types, args, kwargs)
        parts = args[0]
        axis = args[1] if len(args) > 1 else kwargs.get("axis", 0)
        if axis is None or not all(isinstance(part, np.ndarray) for part in parts):
            return function(*_plain(args), **kwargs)
        # Parts with nothing along the axis are enough for NumPy to check the shapes and choose the type.
        empties = [_plain(part).swapaxes(0, axis)[:0].swapaxes(0, axis) for part in parts]
        empty = function(empties, *args[1:], **kwargs)
        shape = list(empty.shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return _derive(parts, tuple(shape), empty.dtype, lambda: function(*_plain(args), **kwargs))


@patches.once
def _patch_conversions() -> None:
    """Patch `np.array` and its like, which would copy an `Unread` array or drop its class.

    A subclass cannot override them.
    """

    def wrap(name: str, original: _ArrayFunction) -> Function:
        def convert(*args: object, **kwargs: object) -> object:
            if not args or not isinstance(array := args[0], Unread) or kwargs.get("ndmin"):
                return original(*args, **kwargs)
            frame = sys._getframe(1)
            while frame.f_globals.get("__name__") == _PASSES_CALLS_ON and frame.f_back:
                frame = frame.f_back
            caller = frame.f_globals.get("__name__", "")
            if caller.startswith(("numpy.", "jaxplace.")):  # They need a plain array.
                return original(*args, **kwargs)
            asked = args[1] if len(args) > 1 else kwargs.get("dtype")
            dtype = array.dtype if asked is None else cast(DTypeLike, asked)
            if dtype == array.dtype and name == "asarray" and not kwargs.get("copy"):
                result: Array = array
            else:
                result = _derive([array], array.shape, dtype, lambda: original(*args, **kwargs))
            return _plain(result) if caller.startswith("jax.") else result

        return convert

    def conversions() -> Iterator[patches.Patch]:
        for name in ("array", "asarray", "ascontiguousarray"):
            yield patches.Patch(np, name, functools.partial(wrap, name))

    patches.apply(conversions())
    if can_make_up():
        from jaxplace._dry_run.doubt import calls

        calls.notice_patches()
