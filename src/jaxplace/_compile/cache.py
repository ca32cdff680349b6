"""Keeps compilers' answers on disk, so that a second `fit` compiles no large program.

The dry run may read the user's cache and not change it. It leaves new entries in its scratch folder,
and the command moves them afterwards.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxplace._compile.calls import Plan
from jaxplace._runtime import children

MOST_BYTES = 512 * 2**20
_ENTRY = re.compile(r"[0-9a-f]{64}\.plan")
_FORMAT = b"7"  # Raise it when a plan's fields, or the way that they are worked out, change.
_USED = "used"  # The suffix of an empty file, by which a dry run says that it read that entry.

_folders: list[Path] = []  # Only in a dry run of `fit`: the user's cache, and where new entries go.


def folder() -> Path:
    """Return the user's cache of plans, which need not exist yet."""
    if chosen := os.environ.get("JAXPLACE_CACHE_DIR"):
        return Path(chosen).absolute() / "plans"
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "jaxplace", "plans")


def key(parts: Iterable[bytes]) -> str:
    """Return the name of the entry for all that an answer depends on."""
    digests = (hashlib.sha256(part).digest() for part in (_FORMAT, *parts))
    return hashlib.sha256(b"".join(digests)).hexdigest() + ".plan"


def load(name: str) -> Plan | None:
    """Return a stored plan, or None. zlib's checksum makes a damaged entry count as missing."""
    for place in _folders:
        try:
            plan = Plan(**json.loads(zlib.decompress((place / name).read_bytes())))
        except (OSError, ValueError, TypeError, zlib.error):
            continue
        with contextlib.suppress(OSError):
            (_folders[-1] / f"{name}.{_USED}").touch()
        return plan
    return None


def store(name: str, plan: Plan) -> None:
    """Store a plan if that can be done. A cache that cannot be written only makes the next run slower."""
    if _folders:
        with contextlib.suppress(OSError), _replacing(_folders[-1] / name) as draft:
            draft.write_bytes(zlib.compress(json.dumps(dataclasses.asdict(plan)).encode(), 1))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, and then replace `path` with it atomically, as other runs may be reading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def trim(place: Path, most_bytes: int = MOST_BYTES) -> None:
    """Remove the entries that were used longest ago, until the rest take at most `most_bytes`."""
    with contextlib.suppress(OSError):
        entries = [(path.stat(), path) for path in place.iterdir() if _ENTRY.fullmatch(path.name)]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            most_bytes -= status.st_size
            if most_bytes < 0:
                path.unlink()


def part(scratch: Path) -> children.Inheritance:
    """Have a dry run, and its children, leave their new entries in `scratch`."""
    (scratch / "plans").mkdir(exist_ok=True)
    return children.Inheritance(__name__, [str(folder()), str(scratch.resolve() / "plans")], passes_on=True)


def inherit(folders: list[str]) -> None:
    """Use these folders in this process. `part` made the list in its parent."""
    _folders[:] = map(Path, folders)


def collect(scratch: Path) -> None:
    """Move a finished dry run's new entries to the user's cache."""
    place = folder()
    for path in scratch.glob("plans/*"):
        with contextlib.suppress(OSError):
            if path.suffix == f".{_USED}" and _ENTRY.fullmatch(path.stem):
                os.utime(place / path.stem)
            elif _ENTRY.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                with _replacing(place / path.name) as draft:
                    shutil.copyfile(path, draft)
    trim(place)
