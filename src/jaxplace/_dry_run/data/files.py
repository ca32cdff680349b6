"""Shows the program the files that `--data` declares. They are in listings, and nowhere on the disk."""

import builtins
import fnmatch
import functools
import glob
import io
import json
import math
import os
import pickle
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn, Self

from jaxplace._dry_run.data import declared
from jaxplace._dry_run.data.declared import DeclarationError, Function
from jaxplace._dry_run.guards import redirection
from jaxplace._dry_run.guards.redirection import DirEntry, PatchedBuiltin, ScandirIterator
from jaxplace._model import declarations
from jaxplace._model.declarations import Array, Declaration, Repeated, Shapes, Text
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

_SUFFIX = re.compile(r"\.(\w{1,4}|safetensors)$")  # Without one, a dotted name is taken for a function's.
_WILDCARD = re.compile(r"\*|(?:\?|\[[^]]+\])+")


class _DeclaredFiles:
    """The files of one declaration."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.shapes = declaration.shapes  # Of each file.
        self.count = 1
        if declaration.is_glob and isinstance(self.shapes, Repeated):
            self.count = self.shapes.count or 1
            self.shapes = self.shapes.item
        name = declaration.name.replace("**/", "").replace("**\\", "")
        self.pattern = declarations.absolute(name, glob.escape(declaration.folder))
        self.matches = re.compile(fnmatch.translate(self.pattern)).match
        self._name = name

    def paths(self) -> Iterator[str]:
        """Yield the paths that a listing shows. A number stands in place of each wildcard."""
        for number in range(self.count):
            name = _WILDCARD.sub(functools.partial(_numbered, number), self._name)
            yield declarations.absolute(name, self.declaration.folder)

    @property
    def nbytes(self) -> int:
        return _nbytes(self.shapes)

    def read(self, library: str = "") -> Any:
        declared.note_use(self.declaration)
        shapes = self.shapes
        if isinstance(shapes, Repeated) and isinstance(shapes.item, Array) and shapes.count:
            shapes = Array(shapes.item.dtype, (shapes.count, *shapes.item.shape))
        return declared.build(shapes, library)


def _numbered(number: int, wildcard: re.Match[str]) -> str:
    width = 6 if wildcard[0] == "*" else len(re.findall(r"\?|\[[^]]+\]", wildcard[0]))
    return str(number).zfill(width)


def _nbytes(shapes: Shapes) -> int:
    match shapes:
        case Array(dtype, shape):
            bits = re.search(r"\d+", dtype)
            return math.prod(shape) * max(1, int(bits[0]) // 8 if bits else 1)
        case Repeated(count, item):
            return (count or 1) * _nbytes(item)
        case dict():
            return sum(map(_nbytes, shapes.values()))
    return shapes.length if isinstance(shapes, Text) else 1


_files: list[_DeclaredFiles] = []
_folders: dict[str, dict[str, _DeclaredFiles]] = {}  # The names that declarations add to each folder.


def install(found: Sequence[Declaration]) -> None:
    """Patch Python's file functions, and the readers of NumPy and safetensors."""
    _files[:] = sorted(
        map(_DeclaredFiles, found), key=lambda each: each.declaration.is_glob
    )  # Paths, then globs.
    for each in _files:
        if each.declaration.function and not _SUFFIX.search(each.declaration.name):
            continue
        for path in each.paths():
            while path != os.sep:
                path, name = os.path.split(path)
                _folders.setdefault(path, {})[name] = each
    replacements: list[tuple[object, str, Function]] = [
        *((owner, "open", _open) for owner in (builtins, io)),
        *((os, name, _stat) for name in ("stat", "lstat")),
        (os, "listdir", _list),
        (os, "scandir", _scan),
        *((owner, name, _scan if name == "scandir" else _stat) for owner, name in redirection.kept_by_glob()),
    ]
    patches.apply(
        Patch(owner, name, functools.partial(PatchedBuiltin, new)) for owner, name, new in replacements
    )
    patches.apply(Patch(owner, "load", _reader(_load)) for owner in (pickle, json))
    patches.apply_when_imported("numpy", _numpy)
    for name in ("safetensors", "safetensors.numpy", "safetensors.flax"):
        patches.apply_when_imported(name, lambda module: [Patch(module, "safe_open", _reader(Tensors))])


def _absolute(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        return ""
    text = os.fsdecode(path)
    return declarations.absolute(text, "" if os.path.isabs(text) else os.getcwd())


def _find(path: object) -> _DeclaredFiles | None:
    if isinstance(path, _File):
        return path.declared
    full = _absolute(path)
    return None if full in _folders else next((each for each in _files if each.matches(full)), None)


def _stat(original: Function, path: object, *args: object, **kwargs: object) -> object:
    if found := _find(path):
        return os.stat_result((stat.S_IFREG | 0o444, 0, 0, 1, 0, 0, found.nbytes, 0, 0, 0))
    try:
        return original(path, *args, **kwargs)
    except FileNotFoundError:
        if _absolute(path) not in _folders:
            raise
        return os.stat_result((stat.S_IFDIR | 0o755, 0, 0, 1, 0, 0, 0, 0, 0, 0))


def _list(original: Function, path: object = ".") -> list[str]:
    if (added := _folders.get(_absolute(path))) is None:
        return original(path)  # type: ignore[no-any-return]
    try:
        real = [name for name in original(path) if not _find(os.path.join(_absolute(path), name))]
    except FileNotFoundError:
        real = []
    return list(dict.fromkeys([*real, *added]))


def _scan(original: Function, path: Any = ".") -> object:
    if _absolute(path) not in _folders:
        return original(path)
    return ScandirIterator(DirEntry(os.fsdecode(path), name) for name in os.listdir(path))


def _open(original: Function, file: Any, mode: str = "r", *args: object, **kwargs: object) -> object:
    found = _find(file) if "r" in mode else None
    return _File(found, os.fspath(file), mode) if found else original(file, mode, *args, **kwargs)


class _File(io.IOBase):
    """An open declared file, to hand to a reader. It gives no bytes, as `bytes` cannot be marked made up."""

    def __init__(self, found: _DeclaredFiles, name: str, mode: str) -> None:
        self.declared = found
        self.name = name
        self.mode = mode
        self.position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.declared.nbytes)[whence]
        return self.position

    def read(self, size: object = -1) -> str:
        if isinstance(self.declared.shapes, Text) and size == -1 and "b" not in self.mode:
            return self.declared.read()  # type: ignore[no-any-return]
        self._refuse()

    def _refuse(self, *args: object) -> NoReturn:
        declared.note_use(self.declared.declaration)
        raise DeclarationError(f"{self.name} is declared, and has no bytes to read in this way.")

    readinto = readline = fileno = _refuse


def _reader(read: Function) -> Callable[[Function], Function]:
    """Return a wrapper for a function of a file, which leaves a declared file to `read`."""

    def wrap(original: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            keyword = next((name for name in ("file", "filename", "fname") if name in kwargs), "")
            file = kwargs[keyword] if keyword else next(iter(args), None)
            if (found := _find(file)) is None:
                return original(*args, **kwargs)
            kwargs.pop(keyword, None)
            return read(file if isinstance(file, _File) else _File(found, "", "rb"), *args[1:], **kwargs)

        return call

    return wrap


def _load(file: _File, *args: object, **kwargs: object) -> object:
    return file.declared.read()


class _Archive(dict[str, object]):
    """What `np.load` returns for an `.npz` file."""

    files = property(list)

    def __enter__(self) -> Self:
        return self

    def close(self, *error: object) -> None:
        pass

    __exit__ = close


def _numpy(numpy: ModuleType) -> Iterator[Patch]:
    def load(file: _File, *args: object, **kwargs: object) -> object:
        value = file.declared.read()
        return _Archive(value) if isinstance(value, dict) else value

    def fromfile(
        file: _File, dtype: object = float, count: int = -1, sep: str = "", offset: int = 0
    ) -> object:
        itemsize = numpy.dtype(dtype).itemsize
        left = (file.declared.nbytes - file.position - offset) // itemsize
        length = left if count < 0 else min(count, left)
        file.position += offset + length * itemsize
        return raw(file, dtype, (length,))

    def memmap(
        file: _File,
        dtype: object = "uint8",
        mode: str = "",
        offset: int = 0,
        shape: Any = None,
        order: str = "",
    ) -> object:
        left = (file.declared.nbytes - offset) // numpy.dtype(dtype).itemsize
        shape = (left,) if shape is None else tuple(numpy.atleast_1d(shape).tolist())
        if math.prod(shape) > left:
            raise ValueError(
                f"The shape {shape} is larger than {file.declared.declaration.name} was declared."
            )
        return raw(file, dtype, shape)

    def raw(file: _File, dtype: object, shape: tuple[int, ...]) -> object:
        declared.note_use(file.declared.declaration)
        return declared.build(Array(numpy.dtype(dtype).name, shape))

    def wrap_new(original: Function) -> object:
        return staticmethod(
            lambda cls, *args, **kwargs: _reader(memmap)(functools.partial(original, cls))(*args, **kwargs)
        )

    yield from (Patch(numpy, name, _reader(load)) for name in ("load", "loadtxt", "genfromtxt"))
    yield Patch(numpy, "fromfile", _reader(fromfile))
    yield Patch(numpy.memmap, "__new__", wrap_new)


class Tensors(_Archive):
    """What safetensors' `safe_open` returns for a declared file."""

    def __init__(self, file: _File, framework: str, *args: object, **kwargs: object) -> None:
        declared.note_use(file.declared.declaration)
        if not isinstance(file.declared.shapes, dict):
            raise DeclarationError("A safetensors file is declared as in `{name: bfloat16[4096,4096]}`.")
        super().__init__(file.declared.shapes)
        self._framework = framework

    def keys(self) -> list[str]:  # type: ignore[override]
        return list(self)

    offset_keys = keys

    def metadata(self) -> None:
        return None

    def get_tensor(self, name: str) -> object:
        return declared.build(self[name], self._framework)

    def get_tensors(self) -> dict[str, object]:
        return {name: self.get_tensor(name) for name in self}

    def get_slice(self, name: str) -> object:
        array = declared.build(self[name])
        array.get_shape = lambda: list(array.shape)
        return array
