"""Has safetensors and `np.load` give large arrays from their headers, so that weights need not fit in memory.

Files are read as usual until an allowance is spent. After that, integers and booleans, which may decide
shapes, are mapped with their real values. So are the floating-point arrays of NumPy's files, which may be
data. Those of safetensors files, and of compressed archives, are made up.
"""

import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Literal, Protocol, Self

import numpy as np

from jaxplace._dry_run.data import files, unread
from jaxplace._dry_run.data.unread import Array, Function, Index
from jaxplace._dry_run.guards import mappings
from jaxplace._model.events import LARGE
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

_Order = Literal["C", "F"]

for_files = unread.Allowance()  # For the files that are read as usual.
# The decision for each safetensors file is kept, because loaders open one again for each tensor.
_is_affordable: dict[str, bool] = {}


class _SafeSlice(Protocol):
    """What safetensors' `get_slice` returns."""

    def get_shape(self) -> list[int]: ...
    def get_dtype(self) -> str: ...


class _SafeFile(Protocol):
    """What safetensors' `safe_open` returns."""

    def offset_keys(self) -> list[str]: ...
    def get_tensor(self, name: str) -> object: ...
    def get_slice(self, name: str) -> _SafeSlice: ...
    def __exit__(self, *error: object) -> None: ...


@patches.once
def install() -> None:
    """Patch both libraries. It needs no JAX, so it can run before the program imports their functions."""
    patches.apply([Patch(np.lib.format, "read_array", _wrap_read_array)])
    for name in ("safetensors", "safetensors.numpy", "safetensors.flax"):
        patches.apply_when_imported(name, lambda module: [Patch(module, "safe_open", _wrap_safe_open)])


def _mapped(
    file: IO[bytes], offset: int, shape: Sequence[int], dtype: np.dtype[np.generic], order: _Order = "C"
) -> Array | None:
    """Map an array from a file, or return None if the file cannot be mapped or is cut short."""
    try:
        array = np.ndarray(shape, dtype, mappings.copy_on_write(file.fileno()), offset, order=order)
    except (OSError, TypeError):
        return None
    return unread.of(array) if unread.is_floating(dtype) else array


def _wrap_read_array(original: Function) -> Function:
    """Wrap the function through which `np.load` reads each array of an `.npy` or `.npz` file."""

    def read_array(file: object, *args: object, **kwargs: object) -> object:
        if not isinstance(file, io.BufferedReader | zipfile.ZipExtFile) or not file.seekable():
            return original(file, *args, **kwargs)
        start = file.tell()
        if (array := _from_header(file)) is not None:
            return array
        file.seek(start)
        return original(file, *args, **kwargs)

    return read_array


def _from_header(file: io.BufferedReader | zipfile.ZipExtFile) -> Array | None:
    """Return the array at the file's position without reading it, or None to let NumPy read it."""
    readers = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
    try:
        shape, is_fortran, dtype = readers[np.lib.format.read_magic(file)](file)
    except (KeyError, ValueError):  # NumPy reads it, or says what is wrong.
        return None
    nbytes = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or for_files.spend(nbytes):
        return None
    order: _Order = "F" if is_fortran else "C"
    if not isinstance(file, zipfile.ZipExtFile):
        if file.tell() + nbytes > os.fstat(file.fileno()).st_size:
            return None
        array = _mapped(file, file.tell(), shape, dtype, order)
        file.seek(nbytes, os.SEEK_CUR)  # Another array may follow.
    elif (member := vars(file))["_compress_type"] == zipfile.ZIP_STORED:
        # An uncompressed member can be mapped. Only `zipfile`'s private attributes say where it starts.
        offset = member["_orig_compress_start"] + file.tell()
        array = _mapped(member["_fileobj"]._file, offset, shape, dtype, order)
    else:
        array = None
    if array is None and unread.is_floating(dtype) and unread.can_make_up():
        return unread.made_up(shape, dtype)
    return array


def _wrap_safe_open(original: Callable[..., _SafeFile]) -> Function:
    def safe_open(
        filename: str | os.PathLike[str], framework: str, *args: object, **kwargs: object
    ) -> object:
        opened = original(filename, framework, *args, **kwargs)  # It checks the header.
        if framework not in ("np", "numpy", "flax", "jax") or isinstance(opened, _Tensors | files.Tensors):
            return opened
        path = os.path.abspath(filename)
        if path not in _is_affordable:
            _is_affordable[path] = for_files.spend(os.path.getsize(path))
        if _is_affordable[path]:
            return opened
        if framework in ("flax", "jax"):
            return _Tensors(opened, path, _upload)
        return _Tensors(opened, path, lambda array: array)

    return safe_open


def _upload(array: Array) -> object:
    import jax.numpy as jnp

    return jnp.asarray(array)


class _Tensors:
    """An open safetensors file whose large tensors are not read."""

    def __init__(self, opened: _SafeFile, filename: str, convert: Callable[[Array], object]) -> None:
        self._opened = opened
        self._filename = filename
        self._convert = convert
        with open(filename, "rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)

    def __getattr__(self, name: str) -> object:
        return getattr(self._opened, name)

    def get_tensors(self) -> dict[str, object]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_tensor(self, name: str) -> object:
        array = self._large(name)
        return self._opened.get_tensor(name) if array is None else self._convert(array)

    def get_slice(self, name: str) -> object:
        real = self._opened.get_slice(name)
        array = self._large(name)
        return real if array is None else _Slices(real, lambda index: self._convert(array[index]))

    def _large(self, name: str) -> Array | None:
        """Return a large tensor, mapped or made up, or None to let safetensors read it."""
        entry = self._header.get(name, {})
        start, end = entry.get("data_offsets", (0, 0))
        if end - start < LARGE or (dtype := _dtype(entry["dtype"])) is None:
            return None
        if unread.is_floating(dtype) and unread.can_make_up():
            return unread.made_up(tuple(entry["shape"]), dtype)
        with open(self._filename, "rb") as file:
            return _mapped(file, self._start + start, entry["shape"], dtype)


class _Slices:
    """Stands in for what safetensors' `get_slice` returns."""

    def __init__(self, real: _SafeSlice, take: Callable[[Index], object]) -> None:
        self.get_shape = real.get_shape
        self.get_dtype = real.get_dtype
        self._take = take

    def __getitem__(self, index: Index) -> object:
        return self._take(index)


def _dtype(code: str) -> np.dtype[np.generic] | None:
    """Return the type that safetensors calls `code`, as "BF16" or "U8", if NumPy knows it."""
    special = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    kinds = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
    try:
        return np.dtype(special.get(code) or kinds[code[0]] + code[1:])
    except (KeyError, TypeError):
        return None
