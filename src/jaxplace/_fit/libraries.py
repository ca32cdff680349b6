"""Sends the files that libraries write in C, C++ or Rust through the overlay too."""

import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from jaxplace._fit.redirection import Operation, Redirection
from jaxplace._runtime.patches import Patch, apply_when_imported

_FILE_URL = "file://"


def install(files: Redirection) -> None:
    def path_argument(
        position: int, name: str, writes: Callable[..., bool]
    ) -> Callable[[Operation], Operation]:
        def wrap(original: Operation) -> Operation:
            def call(*args: object, **kwargs: object) -> object:
                is_write = writes(*args, **kwargs)
                keeps_content = is_write and _hdf5_mode(*args, **kwargs) in ("a", "r+")
                if name in kwargs:
                    kwargs[name] = files.for_library(kwargs[name], is_write, keeps_content)
                elif len(args) > position:
                    path = files.for_library(args[position], is_write, keeps_content)
                    args = (*args[:position], path, *args[position + 1 :])
                return original(*args, **kwargs)

            return call

        return wrap

    def always(*args: object, **kwargs: object) -> bool:
        return True

    def safetensors(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module, "serialize_file", path_argument(1, "filename", always))
        yield Patch(module, "safe_open", path_argument(0, "filename", lambda *args, **kwargs: False))

    def hdf5(module: ModuleType) -> Iterator[Patch]:
        yield Patch(
            module.File, "__init__", path_argument(1, "name", lambda *a, **k: _hdf5_mode(*a, **k) != "r")
        )

    apply_when_imported("safetensors", safetensors)
    apply_when_imported("h5py", hdf5)
    apply_when_imported("torch", lambda module: [Patch(module, "save", path_argument(1, "f", always))])
    apply_when_imported("tensorstore", lambda module: _tensorstore(files, module))


def _hdf5_mode(
    file: object = None, name: object = None, mode: object = "r", *args: object, **kwargs: object
) -> str:
    return mode if isinstance(mode, str) else "r"


def _tensorstore(files: Redirection, module: ModuleType) -> Iterator[Patch]:
    """Orbax writes its arrays with it."""

    def redirected(spec: Any, writes: bool) -> Any:
        if isinstance(spec, module.Spec | module.KvStore.Spec):
            return type(spec)(redirected(spec.to_json(), writes))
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
            flags = (
                spec.to_json() if isinstance(spec, module.Spec) else spec if isinstance(spec, dict) else {}
            ) | options
            writes = any(flags.get(name) for name in ("create", "write", "delete_existing"))
            return getattr(original, "__func__", original)(redirected(spec, writes), *args, **options)

        return open_store

    yield Patch(module, "open", wrap)
    yield Patch(module.KvStore, "open", lambda original: staticmethod(wrap(original)))
