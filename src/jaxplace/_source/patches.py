"""Combines edits, shows them as a diff, and writes them."""

import difflib
import io
import os
import stat
import sys
import tempfile
from bisect import bisect_left, insort
from contextlib import suppress
from pathlib import Path

from jaxplace._model.findings import Edit, Fix
from jaxplace._source.source import SourceError
from jaxplace._text import printable


def compatible(fixes: list[Fix]) -> list[Edit]:
    """Return the edits of as many whole fixes as do not overlap. Fixes may share an import."""
    taken: list[Edit] = []

    def neighbours(edit: Edit) -> list[Edit]:
        index = bisect_left(taken, edit)
        return taken[max(index - 1, 0) : index + 1]

    for fix in fixes:
        new = [edit for edit in fix.edits if edit not in neighbours(edit)]
        if not any(edit.start < old.end and old.start < edit.end for edit in new for old in neighbours(edit)):
            for edit in new:
                insort(taken, edit)
    return taken


def unified_diff(before: bytes, after: bytes, old_name: str, new_name: str) -> bytes:
    """Return the difference between two versions of a file, in the file's own encoding and line ends."""
    old = io.BytesIO(before).readlines()
    new = io.BytesIO(after).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, os.fsencode(old_name), os.fsencode(new_name))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def show(patch: bytes) -> None:
    """Print a patch: escaped for a terminal, and otherwise byte for byte."""
    if sys.stdout.isatty():
        for line in patch.splitlines():
            print(printable(line.decode(errors="backslashreplace")))
    else:  # A patch applies only if its bytes are the file's own.
        sys.stdout.buffer.write(patch)
        sys.stdout.flush()


def replace(path: Path, original: bytes, content: bytes) -> None:
    """Replace a file's content atomically, unless it is no longer `original`."""
    path = path.resolve()  # A link stays a link.
    if not os.access(path, os.W_OK):
        raise SourceError("it is read-only.")
    status = path.stat()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".jaxplace-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with suppress(OSError, AttributeError):  # Only root may give a file away, and Windows cannot.
            os.chown(temporary, status.st_uid, status.st_gid)
        os.chmod(temporary, stat.S_IMODE(status.st_mode))
        if path.read_bytes() != original:
            raise SourceError("it changed while it was being checked. Run the command again.")
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
