"""A copy-on-write view of the file system, in Python, for where the kernel's overlays are not available.

All its state is in a scratch folder, so the processes of one run share it. Its methods use the real file
functions, so callers switch their patches off first.
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxplace._dry_run.guards import mounts
from jaxplace._model.recording import FileChange

# A moved file is not copied: a link stands for it. This prefix of the target tells it from the user's links.
_MOVED = "/././"
_MOST_LINKS = 40  # As Linux follows, by path_resolution(7).


def os_error(code: int, path: str) -> OSError:
    """Return the exception that the system would raise for an error code and a path."""
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Maps each absolute path to the real file or, once the program has changed it, to a private copy."""

    def __init__(self, scratch: str) -> None:
        self._scratch = Path(scratch)
        self._files = os.path.join(scratch, "files")
        self._removed = os.path.join(scratch, "removed")
        self._log = Path(scratch, "changes.jsonl")

    def copy_of(self, path: str) -> str:
        """Return where the private copy of `path` is, or would be."""
        return self._files + path

    def original_of(self, path: str) -> str:
        """Return the path that a private copy stands for. Any other path is returned as it is."""
        return path.removeprefix(self._files) if path.startswith(self._files + os.sep) else path

    def resolve(self, path: str, follows_last: bool) -> str:
        """Return the absolute `path` without links or "..", as the program's own changes have left them."""
        resolved = os.sep
        pending = path.split(os.sep)[::-1]
        links = 0
        while pending:
            step = os.path.normpath(os.path.join(resolved, pending.pop()))
            target = self._link_target(step) if pending or follows_last else None
            if target is None:
                resolved = step
                continue
            links += 1
            if links > _MOST_LINKS:
                raise os_error(errno.ELOOP, path)
            if os.path.isabs(target):
                resolved = os.sep
            pending += target.split(os.sep)[::-1]
        return resolved

    def _link_target(self, path: str) -> str | None:
        """Return the target of a symbolic link, or None if the program does not see one at `path`."""
        with contextlib.suppress(OSError):
            target = os.readlink(self.for_reading(path))
            if not target.startswith(_MOVED):
                return target
        return None

    def _removal_marks(self, folder: str) -> str:
        """Return the folder that has an empty file for each real entry of `folder` that was removed."""
        return os.path.join(self._removed, hashlib.sha256(os.fsencode(folder)).hexdigest()[:32])

    def _is_hidden(self, path: str) -> bool:
        """Return whether the program has removed the real `path`, or a folder above it."""
        if not os.path.exists(self._removed):
            return False
        ancestry = (Path(path), *Path(path).parents[:-1])
        return any(
            os.path.exists(os.path.join(self._removal_marks(str(one.parent)), one.name)) for one in ancestry
        )

    def _has_real(self, path: str) -> bool:
        return os.path.lexists(path) and not self._is_hidden(path)

    def for_reading(self, path: str) -> str:
        """Return the path to open to see `path` as the program has left it."""
        copy = self.copy_of(path)
        changed = os.path.lexists(copy) and not os.path.isdir(copy)  # A folder may only hold what changed.
        return path if not changed and self._has_real(path) else copy

    def for_creating(self, path: str) -> str:
        """Return the path at which to create `path`, having made the private folders above it."""
        if not os.path.isdir(self.for_reading(os.path.dirname(path))):
            raise os_error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(self.copy_of(path)), exist_ok=True)
        return self.copy_of(path)

    def for_writing(self, path: str, keeps_content: bool) -> str:
        """Return the path of a private copy to write to, which is empty unless `keeps_content` is set."""
        present = self.for_reading(path)
        copy = self.for_creating(path)
        if os.path.isdir(present):
            os.makedirs(copy, exist_ok=True)
        elif present != copy or os.path.islink(copy):  # Nothing may be written through a link.
            source = os.path.realpath(present)
            Path(copy).unlink(missing_ok=True)
            if os.path.isfile(source) and keeps_content:
                shutil.copy2(source, copy)
            elif os.path.isfile(source):
                Path(copy).touch()
        return copy

    def is_untouched(self, folder: str) -> bool:
        """Return whether the real listing of a folder is still the one that the program should see."""
        changed = os.path.exists(self.copy_of(folder)) or os.path.exists(self._removal_marks(folder))
        return not changed and not self._is_hidden(folder)

    def names(self, folder: str) -> list[str]:
        """List a folder, with what the program has added and without what it has removed."""
        names = set(os.listdir(self.for_reading(folder)))
        if self.for_reading(folder) == folder:
            with contextlib.suppress(FileNotFoundError):
                names -= set(os.listdir(self._removal_marks(folder)))
            with contextlib.suppress(FileNotFoundError):
                names |= set(os.listdir(self.copy_of(folder)))
        return sorted(names)

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        os.lstat(self.for_reading(path))
        self.hide(path)
        copy = self.copy_of(path)
        if os.path.isdir(copy) and not os.path.islink(copy):
            shutil.rmtree(copy)
        else:
            Path(copy).unlink(missing_ok=True)

    def gather(self, path: str) -> str:
        """Return the private copy of `path`, completed with links to real files so that it can be moved."""
        present = self.for_reading(path)
        os.lstat(present)
        if present == path:
            copy = self.for_creating(path)
            if os.path.isdir(path) and not os.path.islink(path):
                os.makedirs(copy, exist_ok=True)
                for name in self.names(path):
                    self.gather(os.path.join(path, name))
            elif os.path.islink(path):
                os.symlink(os.readlink(path), copy)
            else:
                os.symlink(_MOVED + path, copy)
        return self.copy_of(path)

    def hide(self, path: str) -> None:
        """Hide the real `path`, if there is one, behind whatever copy comes to be there."""
        if self._has_real(path):
            marks = self._removal_marks(os.path.dirname(path))
            os.makedirs(marks, exist_ok=True)
            Path(marks, os.path.basename(path)).touch()

    def log(self, change: FileChange) -> None:
        with self._log.open("a") as file:
            file.write(json.dumps(change) + "\n")

    def _still_stands(self, change: FileChange) -> bool:
        """Return whether the program has left a change as it was, and not undone it later."""
        if change.action == "write":
            return os.path.lexists(self.copy_of(change.path))
        return os.path.lexists(change.path) and self._is_hidden(change.path)

    def changes(self) -> Iterator[FileChange]:
        """Yield what the run would have left changed. A folder that was written or removed counts as one."""
        lines = self._log.read_text().splitlines(keepends=True) if self._log.exists() else []
        # A process that was killed may have left half a line.
        logged = [FileChange(*json.loads(line)) for line in lines if line.endswith("\n")]
        latest = {change.path: change for change in logged}
        lasting = {path: change for path, change in latest.items() if self._still_stands(change)}
        for path, change in lasting.items():
            if not any(str(parent) in lasting for parent in Path(path).parents):
                yield change
        # The kernel does not know which line made a change. The log may, for the path or for one below it.
        by_folder = {str(folder): one for path, one in latest.items() for folder in Path(path).parents}
        for action, path in mounts.changes(self._scratch):
            known = latest.get(path) or by_folder.get(path)
            if known:
                yield FileChange(action, path, known.file, known.line)
            # Leave out a loader's own segments and semaphores, which an early end leaves behind.
            elif Path(path).parent != mounts.SHARED_MEMORY or os.path.lexists(path):
                yield FileChange(action, path, "", 0)
