"""Patches Python's file functions to use the `Overlay`, for paths that the kernel's overlays do not cover."""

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
from typing import TYPE_CHECKING, Self, cast

from jaxplace._dry_run.guards import mounts
from jaxplace._dry_run.guards.overlay import Overlay, os_error
from jaxplace._model.recording import FileChange
from jaxplace._runtime import stack
from jaxplace._runtime.patches import Patch

if TYPE_CHECKING:
    from typing_extensions import Buffer

Operation = Callable[..., object]  # One of the many file functions, whose arguments are passed through.
_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_READERS = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "statvfs")
_MODIFIERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
# These act on a link itself, and not on its target.
_ON_LINKS = {"lstat", "readlink", "mkdir", "mkfifo", "rmdir", "remove", "unlink", "rmtree"}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SHARED_MEMORY = f"{mounts.SHARED_MEMORY}{os.sep}"
_SMALLEST_HOLE = 2**16  # Bytes. Fewer zeros than this are really written.


class Redirection(threading.local):
    """The patches of Python's file functions. Each thread can switch them off for itself.

    A handler for a function of one path takes the original function, the resolved path, the path as it was
    given, and then the caller's other arguments.
    """

    is_off = False  # Set while this thread does the overlay's own file operations.

    def __init__(self, overlay: Overlay, open_folders: list[str], has_mounts: bool) -> None:
        self.overlay = overlay
        self._open_folders = [folder + os.sep for folder in open_folders]
        self._has_mounts = has_mounts

    @contextlib.contextmanager
    def switched_off(self, off: bool = True) -> Iterator[None]:
        """Let this thread's file operations reach the real files, or with `off=False` redirect them again."""
        before = self.is_off
        self.is_off = off
        try:
            yield
        finally:
            self.is_off = before

    def _resolve(self, path: object, follows: bool) -> str | None:
        """Return `path` as an absolute path without links, or None for a descriptor, URL or open folder."""
        if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
            return None
        # A link such as /dev/stdout must not be followed to the file behind it.
        if "://" in text or (
            os.pardir not in text and text.startswith(("/dev/", "/proc/")) and self._is_open(text)
        ):
            return None
        with self.switched_off():
            if not os.path.isabs(text):
                text = os.path.join(os.getcwd(), text)
            full = self.overlay.resolve(text.rstrip(os.sep), follows)
        return None if self._is_open(full) else full

    def _is_open(self, path: str) -> bool:
        """Return whether `path` is in an open folder. Shared memory is not open, though /dev is."""
        holders = (one for one in (*self._open_folders, _SHARED_MEMORY) if (path + os.sep).startswith(one))
        return max(holders, key=len, default=_SHARED_MEMORY) != _SHARED_MEMORY

    def guarded(self, path: object, follows: bool = True) -> str | None:
        """Return the resolved `path` if it has to be redirected, and otherwise None."""
        full = self._resolve(path, follows)
        with self.switched_off():
            if full and self._has_mounts and mounts.covers(full):
                return None
        return full

    def record(self, action: str, path: str) -> None:
        """Log a change to a file, with the line of the program that is making it."""
        site = stack.here()
        self.overlay.log(FileChange(action, path, site.file, site.line))

    def _note_line(self, given: object, follows: bool = False) -> None:
        """Log which line changes a path that is left to the kernel."""
        if self._has_mounts and (path := self._resolve(given, follows)):
            self.record("write", path)

    def for_library(self, path: object, writes: bool, keeps_content: bool = False) -> object:
        """Return the path to give to native code in place of `path`, so that it uses the overlay."""
        with self.switched_off():
            if (full := self.guarded(path)) is None:
                if writes:
                    self._note_line(path, follows=True)
                return path
            if not writes:
                return self.overlay.for_reading(full)
            self.record("write", full)
            return self.overlay.for_writing(full, keeps_content)

    def patches(self) -> Iterator[Patch]:
        """Yield the patches of `open`, `os`, `shutil` and `glob`."""
        handlers: dict[str, Operation] = dict.fromkeys(_READERS, self._read)
        handlers |= dict.fromkeys(_MODIFIERS, self._modify)
        handlers |= {"open": self._open_descriptor, "listdir": self._list, "scandir": self._scan}
        handlers |= {"mkdir": self._create, "mkfifo": self._create, "rmdir": self._remove_folder}
        handlers |= {"remove": self._remove_file, "unlink": self._remove_file, "chdir": self._read}
        for name, handler in handlers.items():
            if hasattr(os, name):
                yield Patch(os, name, self._one_path(name, handler))
        yield Patch(os, "getcwd", lambda original: PatchedBuiltin(self._working_folder, original))
        yield Patch(shutil, "rmtree", self._one_path("rmtree", self._remove_tree))
        for owner in (builtins, io):
            yield Patch(owner, "open", lambda original: PatchedBuiltin(self._open, original))
        yield from (Patch(os, name, self._two_paths(self._move)) for name in ("rename", "replace"))
        yield Patch(os, "link", self._two_paths(self._hard_link))
        yield Patch(os, "symlink", self._two_paths(self._link))
        yield from (
            Patch(owner, name, self._one_path(name, handlers[name])) for owner, name in kept_by_glob()
        )

    def _one_path(self, name: str, handler: Operation) -> Callable[[Operation], Operation]:
        """Return a wrapper for a function of one path, which calls `handler` if that path is guarded."""
        changes = name not in (*_READERS, "chdir", "listdir", "scandir")

        def operation(original: Operation, *args: object, **kwargs: object) -> object:
            if self.is_off or kwargs.get("dir_fd") is not None:
                return original(*args, **kwargs)
            given, *rest = args or [kwargs.pop("path", ".")]
            follows = name not in _ON_LINKS and bool(kwargs.get("follow_symlinks", True))
            with self.switched_off():
                try:
                    if path := self.guarded(given, follows):
                        return handler(original, path, given, *rest, **kwargs)
                    result = original(given, *rest, **kwargs)
                except OSError as error:
                    if error.filename and isinstance(given, str | os.PathLike):
                        error.filename = os.fspath(given)
                    raise
                has_written = changes
                if name == "open":
                    flags = cast(int, rest[0] if rest else kwargs["flags"])
                    has_written = bool(flags & WRITING)
                if has_written:
                    self._note_line(given, follows)
                return result

        return lambda original: PatchedBuiltin(operation, original)

    def _two_paths(self, handler: Operation) -> Callable[[Operation], Operation]:
        """Return a wrapper for a function of a source and a destination, such as `os.rename`."""

        def operation(original: Operation, src: str, dst: str, *args: object, **kwargs: object) -> object:
            if self.is_off or any(kwargs.get(name) for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
                return original(src, dst, *args, **kwargs)
            with self.switched_off():
                return handler(original, src, dst)

        return lambda original: PatchedBuiltin(operation, original)

    def _working_folder(self, original: Callable[[], str]) -> str:
        return self.overlay.original_of(original())

    def _read(self, original: Operation, path: str, given: object, *args: object, **kwargs: object) -> object:
        return original(self.overlay.for_reading(path), *args, **kwargs)

    def _modify(
        self, original: Operation, path: str, given: object, *args: object, **kwargs: object
    ) -> object:
        return original(self.overlay.for_writing(path, keeps_content=True), *args, **kwargs)

    def _open(
        self, original: Operation, file: _Path | int, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        """Stand in for the builtin `open`. It goes through the patched `os.open`, and writes sparse files."""
        if self.is_off or isinstance(file, int):
            return original(file, mode, *args, **kwargs)
        callers_opener = cast("Callable[[str, int], int] | None", kwargs.pop("opener", None))

        def opener(path: str, flags: int) -> int:
            with self.switched_off(False):
                return int(callers_opener(path, flags)) if callers_opener else os.open(path, flags, 0o666)

        is_plain = not (args or kwargs or callers_opener) and not _is_special(file)
        with self.switched_off():
            if is_plain and set(mode) in ({"w", "b"}, {"w", "b", "+"}):
                raw = _SparseFile(os.fspath(file), "w+", opener=opener)
                raw.mode = "rb+" if "+" in mode else "wb"
                return io.BufferedRandom(raw)  # NumPy would go past a `BufferedWriter`, to its descriptor.
            return original(file, mode, *args, **kwargs, opener=opener)

    def _open_descriptor(
        self, original: Operation, path: str, given: object, flags: int, *args: object, **kwargs: object
    ) -> object:
        if not flags & WRITING or _is_special(path):
            return self._read(original, path, given, flags, *args, **kwargs)
        copy = self.overlay.for_writing(path, keeps_content=not flags & os.O_TRUNC)
        if not os.path.isdir(copy):  # A folder is opened to make a file with no name in it.
            self.record("write", path)
        return original(copy, flags, *args, **kwargs)

    def _list(self, original: Callable[[str], list[str]], path: str, given: object) -> object:
        names = original(path) if self.overlay.is_untouched(path) else self.overlay.names(path)
        return list(map(os.fsencode, names)) if isinstance(given, bytes) else names

    def _scan(self, original: Operation, path: str, given: str) -> object:
        if self.overlay.is_untouched(path) and os.path.realpath(given) == path and os.path.isdir(given):
            return original(given)
        return ScandirIterator(DirEntry(os.fsdecode(given), name) for name in self.overlay.names(path))

    def _create(self, original: Operation, path: str, given: object, *args: object, **kwargs: object) -> None:
        if os.path.lexists(self.overlay.for_reading(path)):
            raise os_error(errno.EEXIST, path)
        original(self.overlay.for_creating(path), *args, **kwargs)
        self.record("write", path)

    def _remove_file(self, original: Operation, path: str, given: object, **kwargs: object) -> None:
        if stat.S_ISDIR(os.lstat(self.overlay.for_reading(path)).st_mode):
            raise os_error(errno.EISDIR, path)
        self._remove(path)

    def _remove_folder(self, original: Operation, path: str, given: object, **kwargs: object) -> None:
        if self.overlay.names(path):
            raise os_error(errno.ENOTEMPTY, path)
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
        """Stand in for `os.rename` and `os.replace`, where either path may be guarded."""
        source = self.guarded(src, follows=False)
        target = self.guarded(dst, follows=False)
        if source and source == target:
            return
        if target and os.path.isdir(self.overlay.for_reading(target)) and self.overlay.names(target):
            raise os_error(errno.ENOTEMPTY, target)
        start = self.overlay.gather(source) if source else src
        end = self.overlay.for_creating(target) if target else dst
        if source and not target:  # The links that stand for moved files must not leave the overlay.
            copy = shutil.copytree if os.path.isdir(start) else shutil.copy2
            copy(start, end)
            self.overlay.remove(source)
        else:
            self._rename(original, start, end)
        for action, path, given in (("remove", source, src), ("write", target, dst)):
            if path:
                self.overlay.hide(path)
                self.record(action, path)
            else:
                self._note_line(given)

    def _rename(self, original: Operation, start: str, end: str) -> None:
        """Rename a path, or move it by copying if the kernel's overlays keep it from being renamed."""
        try:
            original(start, end)
        except OSError as error:
            # Each overlay is a file system of its own, and an unprivileged one cannot rename a real folder.
            if error.errno != errno.EXDEV or not self._has_mounts:
                raise
            if os.path.isdir(end) and not os.path.islink(end):
                os.rmdir(end)
            elif os.path.lexists(end):
                os.remove(end)
            shutil.move(start, end)

    def _hard_link(self, original: Operation, src: str, dst: str) -> None:
        # A copy, since what is written to a hard link reaches the real file.
        self._link(shutil.copyfile, self.for_library(src, writes=False), dst)

    def _link(self, make: Operation, source: object, dst: str) -> None:
        """Create `dst` by calling `make(source, path)`, in the overlay if `dst` is guarded."""
        if target := self.guarded(dst, follows=False):
            self._create(lambda copy: make(source, copy), target, dst)
        elif os.path.lexists(dst):
            raise os_error(errno.EEXIST, dst)
        else:
            make(source, dst)
            self._note_line(dst)


def kept_by_glob() -> Iterator[tuple[type, str]]:
    """Yield the references to functions of `os` that Python 3.13's `Path.glob` took before any patch."""
    globber: type = getattr(glob, "_StringGlobber", object)
    for name in ("lstat", "scandir"):
        if inspect.isbuiltin(inspect.unwrap(getattr(globber, name, object))):
            yield globber, name


class PatchedBuiltin:
    """A replacement for a builtin function. Like one, it does not become a method inside a class."""

    def __init__(self, operation: Operation, original: Operation) -> None:
        self._operation = operation
        self.__wrapped__ = original

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._operation(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_builtin, (self.__wrapped__.__name__, self is builtins.open or self is io.open)


def _unpickle_builtin(name: str, is_open: bool) -> object:
    if is_open:
        return builtins.open
    return shutil.rmtree if name == "rmtree" else getattr(os, name)


def _is_special(path: _Path) -> bool:
    """Return whether `path` is a pipe, a terminal or the like, which has no content to lose."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


class _SparseFile(io.FileIO):
    """A file that leaves a hole where zeros are appended. A dry run's checkpoint is nearly all zeros."""

    mode = ""  # The one that the program asked for. `gzip` goes by it.

    def write(self, data: "Buffer", /) -> int:
        view = memoryview(data).cast("B")[: 2**24]
        is_at_end = len(view) >= _SMALLEST_HOLE and self.tell() >= os.fstat(self.fileno()).st_size
        if not is_at_end or view.tobytes() != bytes(len(view)):
            return super().write(view)
        self.truncate(self.seek(len(view), os.SEEK_CUR))
        return len(view)


class DirEntry:
    """An `os.DirEntry` for a folder that the overlay has changed. The real class cannot be instantiated."""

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


class ScandirIterator:
    """What `os.scandir` returns for a folder that the overlay has changed."""

    def __init__(self, entries: Iterator[DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close
