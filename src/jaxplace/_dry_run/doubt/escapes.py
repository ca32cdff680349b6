"""Notices when a made-up value comes back from where its doubt could not follow it.

That is a file, a serialised form, another process, or another library's array. The value may then decide a
shape or a branch unseen, so the verdict says that it rests on that.
"""

import dis
import functools
import os
import sys
import threading
import time
from pathlib import PurePath
from types import CodeType

import jax
import numpy as np

from jaxplace._dry_run.doubt import uses
from jaxplace._dry_run.guards import audit
from jaxplace._dry_run.state import DOUBTFUL_KINDS, dry_run
from jaxplace._model.reasons import DoubtLost
from jaxplace._model.sites import Line, Site, installed_path
from jaxplace._runtime import stack

_NO_DATA = ("/dev/", "/proc/", "/sys/")
_CODE = (".py", ".pyc", ".so")
_ENDS = 64  # Bytes of each end of a serialised value, by which it is known again.
_FILE_CLOCK_TICK = 0.01  # Seconds. A file's time may be so much behind.
_FOLLOWED = (jax.Array, np.ndarray, np.generic)
_GUARDS = os.path.dirname(audit.__file__)


class _Seen:
    def __init__(self) -> None:
        self.source: Site | None = None  # Of the first made-up value.
        self.since = 0.0  # When that was read.
        self.writers: set[Line] = set()  # A line that saves may also look at what it saved before.
        self.serialised: set[int] = set()


_seen = _Seen()


def note_read(source: Site) -> None:
    """Note a made-up value. Any file that is written from now on may hold it."""
    if _seen.source is None:
        _seen.source, _seen.since = source, time.time() - _FILE_CLOCK_TICK
        audit.listen(["open"], _note_open)
    note_pickled(source)


def note_pickled(source: Site) -> None:
    """Note a made-up value that may be on its way to another process."""
    frame = next(uses.callers())
    if frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        dry_run.record(DoubtLost(stack.here(), source))


def written_at(path: object) -> float | None:
    """Return when a file or folder was written, if it may hold a made-up value."""
    # Another kind of path may download its file when it is asked for its name.
    if _seen.source is None or not isinstance(path, str | PurePath):
        return None
    try:
        written = os.stat(path).st_mtime
    except (OSError, ValueError):  # Most text is no path.
        return None
    is_data = not (str(path).startswith(_NO_DATA) or str(path).endswith(_CODE))
    return written if is_data and written >= _seen.since else None


def note_result(result: object, source: Site) -> None:
    """Note what a call made of a doubtful value."""
    if type(result) is bytes:
        _seen.serialised.add(_fingerprint(result))
    elif hasattr(type(result), "__array__") and not isinstance(result, (*_FOLLOWED, *DOUBTFUL_KINDS)):
        _lose(source)


def note_call(args: tuple[object, ...], result: object, written: float | None) -> None:
    """Note a call that may have loaded something. `written` is from `written_at`, before the call."""
    if _seen.source is None or result is None:
        return
    has_read_a_file = written is not None and written_at(args[0]) == written and os.path.isfile(str(args[0]))
    if has_read_a_file or any(
        type(each) is bytes and _fingerprint(each) in _seen.serialised for each in args
    ):
        _lose(_seen.source)


def _fingerprint(data: bytes) -> int:
    return hash((len(data), data[:_ENDS], data[-_ENDS:]))


def _lose(source: Site) -> None:
    """Record the call that is returning, if it is the user's and its result is used."""
    frame = next(uses.callers())
    is_users = stack.owner(frame.f_code.co_filename) is stack.Owner.USER
    if is_users and not _is_discarded(frame.f_code, frame.f_lasti):
        dry_run.record(DoubtLost(stack.here(), source))


@functools.lru_cache(maxsize=1024)
def _is_discarded(code: CodeType, offset: int) -> bool:
    return next(each for each in dis.get_instructions(code) if each.offset > offset).opname == "POP_TOP"


def _note_open(event: str, args: tuple[object, ...]) -> None:
    """Note a file that Python opens. This is an audit hook."""
    path, _, flags = args
    is_writing = isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY)
    if _seen.source is None or not (is_writing or written_at(path)):
        return
    files = (frame.f_code.co_filename for frame in stack.frames(*stack.Owner))
    opener = next((file for file in files if file != __file__ and not _is_go_between(file)), __file__)
    if stack.is_ours(opener):
        return
    site = stack.here()
    if stack.owner(site.file) is not stack.Owner.USER:  # Orbax restores in threads of its own.
        site = stack.here(sys._current_frames().get(threading.main_thread().ident or 0))
    if is_writing:
        _seen.writers.add(site.location)
    elif site.location not in _seen.writers:
        dry_run.record(DoubtLost(site, _seen.source))


def _is_go_between(file: str) -> bool:
    """Return whether a file's code opens files only for others, as the standard library and the guards do."""
    if stack.is_ours(file):
        return file.startswith(_GUARDS)
    return stack.owner(file) is stack.Owner.PLUMBING and installed_path(file) is None
