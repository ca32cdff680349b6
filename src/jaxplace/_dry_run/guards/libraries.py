"""Redirects the paths that libraries pass to C, C++ or Rust, where the patches of Python do not apply."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, cast

from jaxplace._dry_run.guards import mappings
from jaxplace._dry_run.guards.redirection import Operation, Redirection
from jaxplace._runtime.patches import Patch, apply_when_imported, when_imported

if TYPE_CHECKING:  # Importing it would import NumPy before the program does.
    from jaxplace._types import Shaped

_FILE_URL = "file://"
_TOO_LARGE_TO_COPY = 2**26


def install(files: Redirection) -> None:
    """Patch each such library as soon as the program imports it."""

    def path_argument(position: int, name: str, mode: Callable[..., str]) -> Callable[[Operation], Operation]:
        """Redirect an argument. `mode` says how a call opens it: "r", "w", or "a" to keep its content."""

        def wrap(original: Operation) -> Operation:
            def call(*args: object, **kwargs: object) -> object:
                how = mode(*args, **kwargs)

                def redirect(path: object) -> object:
                    return files.for_library(path, writes=how != "r", keeps_content=how in ("a", "r+"))

                if name in kwargs:
                    kwargs[name] = redirect(kwargs[name])
                elif len(args) > position:
                    args = (*args[:position], redirect(args[position]), *args[position + 1 :])
                return original(*args, **kwargs)

            return call

        return wrap

    def reads(*args: object, **kwargs: object) -> str:
        return "r"

    def writes(*args: object, **kwargs: object) -> str:
        return "w"

    def safetensors(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module, "serialize_file", path_argument(1, "filename", writes))
        yield Patch(module, "safe_open", path_argument(0, "filename", reads))

    def hdf5(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module.File, "__init__", path_argument(1, "name", _hdf5_mode))

    def array_record(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module.ArrayRecordWriter, "__init__", path_argument(1, "path", writes))
        yield Patch(module.ArrayRecordReader, "__init__", path_argument(1, "path", reads))

    def parquet(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module.ParquetWriter, "__init__", path_argument(1, "where", writes))
        yield Patch(module.ParquetFile, "__init__", path_argument(1, "source", reads))
        yield Patch(module.ParquetDataset, "__init__", path_argument(1, "path_or_paths", reads))

    def sqlite(module: ModuleType) -> Iterator[Patch]:
        def wrap(original: Operation) -> Operation:
            def connect(database: str | bytes | os.PathLike[str], *args: object, **kwargs: object) -> object:
                name = os.fsdecode(database)
                target: object = database
                if name.startswith("file:"):
                    path, mark, query = name.removeprefix("file:").removeprefix("//").partition("?")
                    if path != ":memory:" and "mode=memory" not in query:
                        path = str(files.for_library(path, writes="mode=ro" not in query, keeps_content=True))
                        target = f"file:{path}{mark}{query}"
                elif name != ":memory:":
                    target = files.for_library(database, writes=True, keeps_content=True)
                return original(target, *args, **kwargs)

            return connect

        yield from (Patch(owner, "connect", wrap) for owner in (module, module.dbapi2))

    apply_when_imported("safetensors", safetensors)
    apply_when_imported("h5py", hdf5)
    apply_when_imported("array_record.python.array_record_module", array_record)
    apply_when_imported("pyarrow.parquet", parquet)
    apply_when_imported("sqlite3", sqlite)
    apply_when_imported("torch", lambda module: [Patch(module, "save", path_argument(1, "f", writes))])
    apply_when_imported("tensorstore", lambda module: _tensorstore(files, module))
    apply_when_imported("numpy", _memory_maps)
    when_imported("tempfile", _renew_unlink)


def _renew_unlink(tempfile: ModuleType) -> None:
    """Give `tempfile` the patched `os.unlink`. It keeps the one that it saw as it was imported."""
    for method in vars(tempfile._TemporaryFileCloser).values():
        if defaults := getattr(method, "__defaults__", None):
            original = inspect.unwrap(os.unlink)
            method.__defaults__ = tuple(os.unlink if value is original else value for value in defaults)


def _memory_maps(numpy: ModuleType) -> Iterator[Patch]:
    """Yield a patch that has `np.memmap` map a large file copy-on-write.

    It opens a file for writing unless told not to, and an overlay would then copy all of it.
    """

    def wrap(original: Operation) -> object:
        def new(
            cls: type,
            filename: object,
            dtype: object = numpy.uint8,
            mode: str = "r+",
            offset: int = 0,
            shape: object = None,
            order: str = "C",
        ) -> object:
            if (
                mode in ("r+", "readwrite")
                and isinstance(filename, str | os.PathLike)
                and _is_large(filename)
            ):
                # NumPy raises ValueError if the file has to grow first. Then it is copied after all.
                with contextlib.suppress(ValueError), open(filename, "rb") as file:
                    like = cast("Shaped", original(cls, filename, dtype, "r", offset, shape, order))
                    pages = mappings.copy_on_write(file.fileno())
                    array = numpy.ndarray.__new__(cls, like.shape, dtype, pages, offset, order=order)
                    vars(array).update(vars(like), _mmap=pages, mode="r+")
                    return array
            return original(cls, filename, dtype, mode, offset, shape, order)

        return staticmethod(new)

    yield Patch(numpy.memmap, "__new__", wrap)


def _is_large(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) >= _TOO_LARGE_TO_COPY


def _hdf5_mode(
    file: object = None, name: object = None, mode: object = "r", *args: object, **kwargs: object
) -> str:
    """Return the mode among the arguments of `h5py.File.__init__`."""
    return mode if isinstance(mode, str) else "r"


def _tensorstore(files: Redirection, module: ModuleType) -> Iterator[Patch]:
    """Yield patches that redirect the paths in TensorStore's specs. Orbax writes its arrays with it."""

    def redirected(spec: object, writes: bool) -> object:
        for kind in (module.Spec, module.KvStore.Spec):
            if isinstance(spec, kind):
                return kind(redirected(spec.to_json(), writes))
        if isinstance(spec, str) and spec.startswith(_FILE_URL):
            return _FILE_URL + folder(spec.removeprefix(_FILE_URL), writes)
        if isinstance(spec, list):
            return [redirected(item, writes) for item in spec]
        if not isinstance(spec, dict):
            return spec
        inner = {key: redirected(value, writes) for key, value in spec.items()}
        if spec.get("driver") == "file":
            inner["path"] = folder(spec.get("path") or ".", writes)
        return inner

    def folder(path: str, writes: bool) -> str:
        if (full := files.guarded(path)) is None:
            return path
        with files.switched_off():
            if writes:
                files.record("write", full)
            place = files.overlay.copy_of(full) if writes else files.overlay.for_reading(full)
        return place + os.sep * path.endswith("/")

    def wrap(original: Operation) -> Operation:
        def open_store(spec: object, *args: object, **options: object) -> object:
            flags = dict(options)
            if isinstance(spec, module.Spec):
                flags = spec.to_json() | flags
            elif isinstance(spec, dict):
                flags = spec | flags
            writes = any(flags.get(name) for name in ("create", "write", "delete_existing"))
            return getattr(original, "__func__", original)(redirected(spec, writes), *args, **options)

        return open_store

    yield Patch(module, "open", wrap)
    yield Patch(module.KvStore, "open", lambda original: staticmethod(wrap(original)))
