"""Diverts a process's changes to files into a scratch folder, with overlayfs in a private mount namespace.

This covers native code and child processes, which Python's patches cannot reach. Whatever no overlay covers
is mounted read-only.
"""

import contextlib
import ctypes
import os
import re
import stat
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxplace._dry_run.guards.namespaces import check, libc

SHARED_MEMORY = Path("/dev/shm")  # Unlike the rest of /dev, it holds ordinary files.
# Linux's constants, which Python's `os` lacks. Those of mount(2):
_BIND = 0x1000
_MOVE = 0x2000
_RECURSIVE = 0x4000
_UNBINDABLE = 0x20000
_PRIVATE = 0x40000
# The number of mount_setattr(2), and its constants:
_MOUNT_SETATTR = 442
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_READ_ONLY = 1
# The system's services, such as that for users' names, listen here, and no socket works through an overlay.
_SOCKET_FOLDERS = [Path("/run"), Path("/var/lib/sss")]
# The extended attributes by which overlayfs marks a folder that has replaced the real one.
_REPLACED = {f"{space}.overlay.{mark}" for space in ("trusted", "user") for mark in ("opaque", "redirect")}


def enter(scratch: Path, open_folders: list[str]) -> None:
    """Put this process and its later children behind overlays. Needs `namespaces.privileges()`."""
    cwd = os.getcwd()
    view = _View(scratch / "mounts", open_folders)
    _mount("none", "/", _RECURSIVE | _PRIVATE)  # From here on, no mount reaches the rest of the system.
    view.build()
    os.chdir(view.root)
    _mount(".", "/", _MOVE)
    os.chroot(".")
    os.chdir(cwd)


def is_entered(scratch: Path) -> bool:
    """Return whether `enter` succeeded for the run that has this scratch folder."""
    return (scratch / "mounts").exists()


def covers(path: str) -> bool:
    """Return whether an overlay would take a change to `path`, in a process that has entered them."""
    existing = [one for one in (Path(path), *Path(path).parents) if os.path.exists(one)]
    if os.statvfs(existing[0]).f_flag & os.ST_RDONLY:
        return False
    for one in existing:
        status = one.stat()
        # An unprivileged overlay cannot copy a file, or a folder above it, of another user or group.
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            return _is_privileged()
        if one.is_dir() and os.path.ismount(one):
            break
    return True


def changes(scratch: Path) -> Iterator[tuple[str, str]]:
    """Yield "write" or "remove", and the path, for each change. A new folder counts as one change."""
    for layer in sorted(scratch.glob("mounts/layers/*")):
        yield from _differences(layer / "upper", (layer / "lower").readlink())


def _differences(upper: Path, real: Path) -> Iterator[tuple[str, str]]:
    """Yield the changes that an overlay's upper folder holds to the `real` folder below it."""
    for copy in sorted(upper.iterdir()):
        mode = copy.lstat().st_mode
        path = real / copy.name
        if copy.name == "__pycache__":
            continue
        if stat.S_ISCHR(mode):  # overlayfs marks a removal with a character device, a whiteout.
            yield "remove", str(path)
        elif _is_merged(copy, path):
            yield from _differences(copy, path)
        else:
            yield "write", str(path)


def _is_merged(copy: Path, real: Path) -> bool:
    """Return whether `copy` only holds changes inside the folder `real`, and does not replace it."""
    if copy.is_symlink() or not copy.is_dir() or not os.path.isdir(real) or not os.access(copy, os.R_OK):
        return False
    return _REPLACED.isdisjoint(os.listxattr(copy))


class _View:
    """A second tree of all the system's files, which becomes the process's root."""

    def __init__(self, folder: Path, open_folders: list[str]) -> None:
        self.root = str(folder / "root")
        self._layers = folder / "layers"
        self._count = 0
        self._open_folders = [Path(name) for name in open_folders if os.path.isdir(name)]
        self._mounts = [path for path in {*_mount_points(), *_SOCKET_FOLDERS} if not self._is_open(path)]
        named = [os.getcwd(), os.path.expanduser("~"), "/var/tmp"]
        named += [argument.rpartition("=")[2] for argument in sys.orig_argv[1:]]
        self._likely_written = [Path(os.path.realpath(name)) for name in named]

    def _is_open(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._open_folders))

    def build(self) -> None:
        """Mount the whole tree read-only, lay overlays over it, and then mount the open folders writable."""
        os.makedirs(self.root)
        if not _is_privileged():  # Without such attributes, an overlay mounts and then fails to remove.
            os.setxattr(self.root, "user.jaxplace", b"")
        _mount(self.root, self.root, _BIND)
        _mount("none", self.root, _UNBINDABLE)  # Or else the view would hold copies of itself.
        self._show_read_only(Path("/"))
        self._cover(Path("/"))
        # Each before those inside it, since the scratch folder may be in shared memory.
        for folder in sorted({*self._open_folders, SHARED_MEMORY}):
            if folder != SHARED_MEMORY:
                _mount(str(folder), f"{self.root}{folder}", _BIND | _RECURSIVE)
            elif folder.is_dir() and not self._mount_overlay(folder):
                raise OSError(f"{folder} cannot have an overlay")

    def _show_read_only(self, path: Path) -> None:
        target = f"{self.root}{path}"
        _mount(str(path), target, _BIND | _RECURSIVE)
        attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
        size = ctypes.c_size_t(len(attributes))
        check(libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, attributes, size))

    def _cover(self, path: Path) -> None:
        """Mount an overlay on `path` and on each mount below it, or on its subfolders if that is refused."""
        if self._is_open(path) or not os.path.isdir(path) or any(map(path.is_relative_to, _SOCKET_FOLDERS)):
            return
        is_covered = not os.statvfs(path).f_flag & os.ST_RDONLY and self._mount_overlay(path)
        below = [mount for mount in self._mounts if path in mount.parents]
        if is_covered:
            for mount in below:
                if not any(other in mount.parents for other in below) and os.path.exists(mount):
                    self._show_read_only(mount)
                    self._cover(mount)
        elif below and os.access(path, os.R_OK):
            # Only a privileged overlay may cover a folder that has mounts below it. Its parts may have none.
            for part in path.iterdir():
                if not part.is_symlink():
                    self._cover(part)

    def _mount_overlay(self, path: Path) -> bool:
        """Try to mount an overlay on `path`, and return whether the kernel allowed it."""
        self._count += 1
        layer = self._layers / str(self._count)
        (layer / "work").mkdir(parents=True)
        (layer / "lower").symlink_to(path)
        # Folders that are there from the start need no copying, so it does not matter who owns them.
        needed = {one for goal in self._likely_written for one in (goal, *goal.parents)}
        for folder in sorted({path, *(one for one in needed if path in one.parents and os.path.isdir(one))}):
            copy = layer / "upper" / folder.relative_to(path)
            copy.mkdir()
            copy.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        options = "lowerdir=lower,upperdir=upper,workdir=work,"
        options += "redirect_dir=on,metacopy=on" if _is_privileged() else "userxattr"
        os.chdir(layer)  # Short names need no escaping.
        with contextlib.suppress(OSError):
            _mount("overlay", f"{self.root}{path}", 0, options)
            return True
        return False


def _mount_points() -> set[Path]:
    """Return the system's mount points. Raise OSError if autofs manages one that a program may need."""
    points = set()
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split()
        point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped))
        if kind == b"autofs" and not point.startswith(("/proc/", "/boot", "/efi")):
            raise OSError(f"{point} is mounted on demand, which a private namespace would not see")
        points.add(Path(point))
    return points


def _is_privileged() -> bool:
    """Return whether this process is outside any user namespace, or in one that maps every user."""
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


def _mount(source: str, target: str, flags: int, options: str = "") -> None:
    kind = b"overlay" if options else None
    check(libc.mount(*map(os.fsencode, (source, target)), kind, ctypes.c_ulong(flags), options.encode()))
