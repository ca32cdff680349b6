"""Finds the line that an event is charged to. Sites are numbered, as a number is cheap to hash."""

import linecache
import os
import sys
import threading
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any

from jaxplace._frames import ANONYMOUS, WORKS_FOR, Owner, file_of, installed_path, owner
from jaxplace._trace.model import Site

UNKNOWN = 0
ORIGIN = "_jaxplace_origin"  # An attribute of a thread: the site that set it to work.
_MOST = 50_000  # Generated code could bring new lines without end.
_MAINS = ("__main__", "__mp_main__")
_USER, _LIBRARY = Owner.USER, Owner.LIBRARY

table: list[Site] = [Site()]
_numbers: dict[Site, int] = {Site(): UNKNOWN}
_seen: dict[Any, tuple[int, CodeType, CodeType | None]] = {}  # Holding the code keeps its id unique.
_owners: dict[str, Owner] = {}


def here(frame: FrameType | None = None) -> int:
    """The innermost line of the user's on this thread's stack, or on that of `frame`."""
    frame, library = frame or sys._getframe(1), None
    while frame is not None:
        code = frame.f_code
        try:
            whose = _owners[code.co_filename]
        except KeyError:
            whose = owner(file_of(frame))
            if code.co_filename != ANONYMOUS:
                _owners[code.co_filename] = whose
        if whose is _USER:
            key: Any = (id(code), frame.f_lasti)
            if library is not None:
                key += (id(library.f_code), library.f_lasti)
            if (seen := _seen.get(key)) is not None:
                return seen[0]
            site = at(file_of(frame), frame.f_lineno or 0, code.co_qualname, _describe(library))
            if len(_seen) >= _MOST:
                _seen.clear()
            _seen[key] = (site, code, library and library.f_code)
            return site
        if whose is _LIBRARY and library is None:
            library = frame
        frame = frame.f_back
    if works_for := getattr(threading.current_thread(), WORKS_FOR, None):
        file, line, function = works_for
        return at(file, line, function, _describe(library))
    if origin := getattr(threading.current_thread(), ORIGIN, UNKNOWN):
        return number(table[origin]._replace(library=_describe(library), is_users=False))
    if library is None:
        return UNKNOWN
    return at(file_of(library), library.f_lineno or 0, library.f_code.co_qualname)


def callers() -> list[str]:
    """The names of the functions on this thread's stack, out to the innermost of the user's."""
    names = []
    for frame, _ in walk_stack(sys._getframe(1)):
        names.append(frame.f_code.co_name)
        if owner(file_of(frame)) is _USER:
            break
    return names


def in_traceback(traceback: TracebackType) -> int:
    lines = [(frame.f_code, line) for frame, line in walk_tb(traceback)]
    code, line = next((pair for pair in reversed(lines) if owner(pair[0].co_filename) is _USER), lines[0])
    return at(code.co_filename, line, code.co_qualname)


def at(file: str, line: int, function: str = "", library: str = "") -> int:
    source = linecache.getline(file, line).strip()[:500]
    return number(Site(_shown_name(file), line, function, source, library, owner(file) is _USER))


def number(site: Site) -> int:
    if site not in _numbers:
        if len(table) >= _MOST:
            return UNKNOWN
        table.append(site)
        _numbers[site] = table.index(site, max(0, len(table) - 64))  # Another thread may have added one.
    return _numbers[site]


def import_chain() -> list[str]:
    """The `file:line` of each import that is under way in this thread, outermost first."""
    chain: list[str] = []
    importing, frame = False, sys._getframe(1)
    while frame.f_back is not None:
        below, frame = frame, frame.f_back
        if owner(frame.f_code.co_filename) is Owner.PLUMBING:
            continue
        if (
            below.f_code.co_filename.startswith("<frozen importlib")
            or below.f_code.co_name == "import_module"
        ):
            chain.append(f"{_short_name(frame.f_code.co_filename)}:{frame.f_lineno}")
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") not in _MAINS:
            importing = importing or frame.f_globals.get("__name__") in sys.modules
    return chain[::-1] if importing else []


def _describe(library: FrameType | None) -> str:
    if library is None:
        return ""
    return f"{_short_name(file_of(library))}:{library.f_lineno} in {library.f_code.co_name}"


def _short_name(file: str) -> str:
    return installed_path(file) or os.path.basename(file)


def _shown_name(file: str) -> str:
    """A notebook cell's name as the notebook shows it, or else the file's absolute path."""
    ipython = sys.modules.get("IPython")
    shell = ipython and getattr(ipython, "get_ipython", lambda: None)()
    if shell and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    return file if file.startswith("<") else os.path.abspath(file)
