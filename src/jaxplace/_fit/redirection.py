"""Sends Python's own file operations through the overlay."""

import builtins
import contextlib
import errno
import glob
import inspect
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from jaxplace._fit.overlay import Change, Overlay, refusal
from jaxplace._runtime import stack
from jaxplace._runtime.patches import Patch

Operation = Callable[..., Any]

_READERS = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "chdir", "statvfs")
_ADJUSTERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WORTH_SKIPPING = 2**16  # Bytes of zeros.


class Redirection(threading.local):
    busy = False  # Then this thread's operations are the overlay's own, and go where they say.

    def __init__(self, overlay: Overlay, open_folders: list[str]) -> None:
        self.overlay = overlay
        self._open_folders = tuple(folder + os.sep for folder in open_folders)

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def guarded(self, path: object) -> str | None:
        """`path` in full, unless it is a descriptor, a URL, or in a folder that stays open."""
        if (
            not isinstance(path, str | bytes | os.PathLike)
            or not (text := os.fsdecode(path))
            or "://" in text
        ):
            return None
        with self.switched_off():
            folder, name = os.path.split(os.path.abspath(text))
            full = os.path.join(os.path.realpath(folder), name)
        return None if (full + os.sep).startswith(self._open_folders) else full

    def record(self, action: str, path: str) -> None:
        site = stack.here()
        self.overlay.log(Change(action, path, site.file, site.line))

    def for_library(self, path: object, writes: bool, keeps_content: bool = False) -> object:
        """The path to give to code that Python's patches do not reach."""
        if (full := self.guarded(path)) is None:
            return path
        with self.switched_off():
            if not writes:
                return self.overlay.for_reading(full)
            self.record("write", full)
            return self.overlay.for_writing(full, keeps_content)

    def patches(self) -> Iterator[Patch]:
        handlers: dict[str, Operation] = dict.fromkeys(_READERS, self._read)
        handlers |= dict.fromkeys(_ADJUSTERS, self._adjust)
        handlers |= {"open": self._open_descriptor, "listdir": self._list, "scandir": self._scan}
        handlers |= {"mkdir": self._create, "mkfifo": self._create, "rmdir": self._remove_folder}
        handlers |= {"remove": self._remove_file, "unlink": self._remove_file}
        for name, handler in handlers.items():
            if hasattr(os, name):
                yield Patch(os, name, self._one_path(handler))
        yield Patch(shutil, "rmtree", self._one_path(self._remove_tree))
        yield from (Patch(owner, "open", self._one_path(self._open)) for owner in (builtins, io))
        yield from (Patch(os, name, self._two_paths(self._move)) for name in ("rename", "replace"))
        yield Patch(os, "link", self._two_paths(self._hard_link))
        yield Patch(os, "symlink", self._two_paths(self._soft_link))
        # Python 3.13's `Path.glob` keeps its own references to these, from before any patch.
        globber = getattr(glob, "_StringGlobber", None)
        for name in ("lstat", "scandir"):
            if inspect.isbuiltin(getattr(globber, name, None)):
                yield Patch(globber, name, self._one_path(handlers[name]))

    def _one_path(self, handler: Operation) -> Callable[[Operation], Operation]:
        def operation(original: Operation, *args: object, **kwargs: object) -> object:
            if self.busy or kwargs.get("dir_fd") is not None:
                return original(*args, **kwargs)
            given, *rest = args or [kwargs.pop("path", None) or kwargs.pop("file", ".")]
            path = self.guarded(given)
            with self.switched_off():
                try:
                    return (
                        handler(original, path, given, *rest, **kwargs)
                        if path
                        else original(given, *rest, **kwargs)
                    )
                except OSError as error:
                    if error.filename and isinstance(given, str | os.PathLike):
                        error.filename = os.fspath(given)
                    raise

        return lambda original: _Builtin(operation, original)

    def _two_paths(self, handler: Operation) -> Callable[[Operation], Operation]:
        def operation(original: Operation, src: str, dst: str, *args: object, **kwargs: object) -> object:
            if self.busy:
                return original(src, dst, *args, **kwargs)
            with self.switched_off():
                return handler(original, src, dst)

        return lambda original: _Builtin(operation, original)

    def _read(self, original: Operation, path: str, given: object, *args: object, **kwargs: object) -> object:
        present = self.overlay.for_reading(path)
        return original(given if present == path else present, *args, **kwargs)

    def _adjust(
        self, original: Operation, path: str, given: object, *args: object, **kwargs: object
    ) -> object:
        return original(self.overlay.for_writing(path, keeps_content=True), *args, **kwargs)

    def _open(
        self, original: Operation, path: str, given: object, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        if not set(mode) & set("wxa+") or _is_special(path):
            return self._read(original, path, given, mode, *args, **kwargs)
        copy = self.overlay.for_writing(path, keeps_content="w" not in mode)
        self.record("write", path)
        if set(mode) in ({"w", "b"}, {"w", "b", "+"}) and not args and not kwargs:
            return io.BufferedRandom(_Sparse(copy, "w+"))
        return original(copy, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Operation, path: str, given: object, flags: int, *args: object, **kwargs: object
    ) -> object:
        if not flags & WRITING or _is_special(path):
            return self._read(original, path, given, flags, *args, **kwargs)
        self.record("write", path)
        return original(
            self.overlay.for_writing(path, keeps_content=not flags & os.O_TRUNC), flags, *args, **kwargs
        )

    def _list(self, original: Operation, path: str, given: object) -> object:
        if self.overlay.is_untouched(path):
            return original(given)
        names = self.overlay.names(path)
        return list(map(os.fsencode, names)) if isinstance(given, bytes) else names

    def _scan(self, original: Operation, path: str, given: str) -> object:
        if self.overlay.is_untouched(path):
            return original(given)
        return _Scan(_Entry(os.fsdecode(given), name) for name in self.overlay.names(path))

    def _create(self, original: Operation, path: str, given: object, *args: object, **kwargs: object) -> None:
        if os.path.lexists(self.overlay.for_reading(path)):
            raise refusal(errno.EEXIST, path)
        original(self.overlay.for_creating(path), *args, **kwargs)
        self.record("write", path)

    def _remove_file(self, original: Operation, path: str, given: object, **kwargs: object) -> None:
        if stat.S_ISDIR(os.lstat(self.overlay.for_reading(path)).st_mode):
            raise refusal(errno.EISDIR, path)
        self._remove(path)

    def _remove_folder(self, original: Operation, path: str, given: object, **kwargs: object) -> None:
        if self.overlay.names(path):
            raise refusal(errno.ENOTEMPTY, path)
        self._remove(path)

    def _remove_tree(
        self, original: Operation, path: str, given: object, *args: object, **kwargs: object
    ) -> None:
        if os.path.isdir(self.overlay.for_reading(path)):
            self._remove(path)
        else:  # It fails, or ignores the failure, as the caller has asked.
            original(self.overlay.copy_of(path), *args, **kwargs)

    def _remove(self, path: str) -> None:
        self.overlay.remove(path)
        self.record("remove", path)

    def _move(self, original: Operation, src: str, dst: str) -> None:
        source, target = self.guarded(src), self.guarded(dst)
        if source and source == target:
            return
        if target and os.path.isdir(self.overlay.for_reading(target)) and self.overlay.names(target):
            raise refusal(errno.ENOTEMPTY, target)
        original(
            self.overlay.gather(source) if source else src,
            self.overlay.for_creating(target) if target else dst,
        )
        for action, path in (("remove", source), ("write", target)):
            if path:
                self.overlay.hide(path)
                self.record(action, path)

    def _hard_link(self, original: Operation, src: str, dst: str) -> None:
        # A copy, since what is written to a hard link reaches the real file.
        self._link(shutil.copyfile, self.for_library(src, writes=False), dst)

    def _soft_link(self, original: Operation, src: str, dst: str) -> None:
        self._link(original, self.for_library(os.path.join(os.path.dirname(dst), src), writes=False), dst)

    def _link(self, make: Operation, source: object, dst: str) -> None:
        if target := self.guarded(dst):
            self._create(lambda copy: make(source, copy), target, dst)
        else:
            make(source, dst)


class _Builtin:
    """Like what it replaces, and unlike a Python function, it does not bind as a class's attribute."""

    def __init__(self, operation: Operation, original: Operation) -> None:
        self._operation = operation
        self.__wrapped__ = original

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._operation(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.__wrapped__.__name__, self is builtins.open or self is io.open)


def _find(name: str, is_open: bool) -> object:
    return builtins.open if is_open else getattr(shutil if name == "rmtree" else os, name)


def _is_special(path: str) -> bool:
    """Such as a pipe, or a link to a terminal. It has no content to lose."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


class _Sparse(io.FileIO):
    """A checkpoint of made-up values is nearly all zeros, which need no room on the disk."""

    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")[: 2**24]
        is_at_end = len(view) >= _WORTH_SKIPPING and self.tell() >= os.fstat(self.fileno()).st_size
        if not is_at_end or view.tobytes() != bytes(len(view)):
            return super().write(view)
        self.truncate(self.seek(len(view), os.SEEK_CUR))
        return len(view)


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, folder: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Scan:
    """As what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close
