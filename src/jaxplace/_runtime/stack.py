"""Tells the user's code from libraries', and finds the line that an event is charged to."""

import ctypes
import enum
import functools
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType, TracebackType

from jaxplace._model.sites import UNKNOWN, Frame, Line, Site, installed_path, tokens_of
from jaxplace._model.suppressions import Suppressions
from jaxplace._runtime.context import current


class Owner(enum.Enum):
    """Whose code a frame is running."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    PLUMBING = enum.auto()  # JAX, NumPy, the standard library and jaxplace: never the cause.


_USER = Owner.USER
_LIBRARY = Owner.LIBRARY
_ANONYMOUS = "<dynamic-code>"
_MAINS = ("__main__", "__mp_main__")
_MOST_SITES = 50_000  # Generated code could bring new lines without end.
_PLUMBING_PACKAGES = {"jax", "jaxlib", "jax_plugins", "numpy", "ml_dtypes", "wrapt"}
_OURS = str(Path(__file__).parents[1]) + os.sep
_PLUMBING_FOLDERS = (_OURS, os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep)

# By the ids of code objects, which hash slowly. Holding the code keeps its id unique.
_sites: dict[tuple[int, ...], tuple[Site, CodeType, CodeType | None]] = {}
# For a saved notebook that runs as one program: from a line of that program to the line of its cell.
notebooks: dict[str, Callable[[str, int], Line]] = {}


@functools.lru_cache(maxsize=8192)
def owner(filename: str) -> Owner:
    """Return whose code is in this file."""
    installed = installed_path(filename)
    if installed is not None and not filename.startswith(_OURS):
        return Owner.PLUMBING if installed.split(os.sep)[0] in _PLUMBING_PACKAGES else Owner.LIBRARY
    if filename.startswith((*_PLUMBING_FOLDERS, "<frozen ")):
        return Owner.PLUMBING
    # Code that a library generates with exec() has no file; notebook cells and stdin are the user's.
    if filename.startswith("<") and not filename.startswith(("<stdin>", "<ipython-", "<python-input-")):
        return Owner.LIBRARY
    return Owner.USER


def is_ours(filename: str) -> bool:
    """Return whether a file is jaxplace's own."""
    return filename.startswith(_OURS)


def file_of(frame: FrameType) -> str:
    """Return the file of a frame's code.

    cloudpickle, which takes functions to workers, drops a function's file name but keeps its module's.
    """
    file = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", file)) if file == _ANONYMOUS else file


def frames(*owners: Owner) -> Iterator[FrameType]:
    """Yield the frames on this thread's stack that these own, innermost first."""
    return (frame for frame, _ in walk_stack(sys._getframe(1)) if owner(file_of(frame)) in owners)


def variables(frame: FrameType) -> dict[str, object]:
    """Return a copy of a frame's locals.

    Before Python 3.13, reading them leaves a snapshot on the frame, which would keep their arrays alive. So
    that is cleared.
    """
    snapshot = frame.f_locals
    found = dict(snapshot)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(snapshot, dict):
        snapshot.clear()
        # This changes no variable. It tells Python not to take the snapshot again for a profiler.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return found


def visible(frame: FrameType) -> dict[str, object]:
    """Return the variables that a frame's code can see, but for the builtins."""
    return frame.f_globals | variables(frame)


def here(frame: FrameType | None = None) -> Site:
    """Return the innermost line of the user's on this thread's stack, or on that of `frame`.

    Every dispatch comes this way, so it stops at the first frame of the user's and caches the rest.
    """
    frame = frame or sys._getframe(1)
    library = None
    while frame is not None:
        code = frame.f_code
        file = code.co_filename
        if file == _ANONYMOUS:  # Only then is `file_of` worth a call.
            file = file_of(frame)
        whose = owner(file)
        if whose is _USER:
            key: tuple[int, ...] = (id(code), frame.f_lasti)
            if library is not None:
                key += (id(library.f_code), library.f_lasti)
            if (seen := _sites.get(key)) is None:
                if len(_sites) >= _MOST_SITES:
                    _sites.clear()
                site = site_of(frame)._replace(library=_describe(library))
                seen = _sites[key] = site, code, library and library.f_code
            return seen[0]
        if whose is _LIBRARY and library is None:
            library = frame
        frame = frame.f_back
    if (assignment := current.get().assignment) and assignment.site.file:
        return assignment.site._replace(library=_describe(library))
    return UNKNOWN if library is None else site_of(library)


def entrance(site: Site) -> Site | None:
    """Return the outermost call on this stack of the library that `site` is in, which may call back."""
    if site.library is None:
        return None
    package = _package(site.library.file)
    inside = [frame for frame in frames(_LIBRARY) if _package(_short_name(file_of(frame))) == package]
    return here(inside[-1]) if inside else None


def _package(short_name: str) -> str:
    return short_name.partition(os.sep)[0]


def user_line() -> str:
    """Return the user's current line as `file:line`, for an error message."""
    site = here()
    return f"{site.file or '<unknown>'}:{site.line}"


def in_traceback(traceback: TracebackType) -> Site:
    """Return the innermost line of the user's in a traceback, or else its outermost line."""
    lines = list(walk_tb(traceback))
    return site_of(*next((pair for pair in reversed(lines) if owner(file_of(pair[0])) is _USER), lines[0]))


def site_of(frame: FrameType, line: int | None = None) -> Site:
    """Return the site of a frame's current line, or of another `line` of its function."""
    code = frame.f_code
    return at(file_of(frame), line or frame.f_lineno or 0, code.co_qualname, code.co_firstlineno)


def at(file: str, line: int, function: str = "", first_line: int = 1) -> Site:
    """Return the site of a line of a file, in the function that starts at `first_line`."""
    if file in notebooks:
        function_lines = line - first_line
        file, line = notebooks[file](file, line)
        first_line = max(line - function_lines, 1)
    lines = linecache.getlines(file)
    shown = _shown_name(file)
    text = lines[line - 1].strip() if 0 < line <= len(lines) else ""
    code = text.partition("#")[0].rstrip()
    # Lines of this function with the same tokens are told apart by how many come before them.
    similar = (other.strip() for other in lines[first_line - 1 : line - 1] if code and code in other)
    return Site(
        shown,
        line,
        function,
        text[:500],
        is_users=owner(file) is _USER,
        path=installed_path(file) or _project_path(shown),
        occurrence=sum(tokens_of(other) == tokens_of(text) for other in similar),
        ignores=_suppressions(tuple(lines)).at(line, line),
    )


def callers() -> list[str]:
    """Return the names of the functions on this thread's stack, out to the innermost of the user's."""
    names = []
    for frame in frames(*Owner):
        names.append(frame.f_code.co_name)
        if owner(file_of(frame)) is _USER:
            break
    return names


def import_chain() -> tuple[str, ...]:
    """Return the `file:line` of each import that is under way in this thread, outermost first."""
    chain = []
    importing = False
    called_import = False
    for frame in frames(*Owner):
        code = frame.f_code
        module = frame.f_globals.get("__name__")
        if owner(code.co_filename) is not Owner.PLUMBING:
            if called_import:
                chain.append(f"{_short_name(code.co_filename)}:{frame.f_lineno}")
            importing |= code.co_name == "<module>" and module not in _MAINS and module in sys.modules
        called_import = code.co_filename.startswith("<frozen importlib") or code.co_name == "import_module"
    return tuple(reversed(chain)) if importing else ()


@functools.lru_cache(maxsize=64)
def _suppressions(lines: tuple[str, ...]) -> Suppressions:
    return Suppressions("".join(lines))


@functools.lru_cache(maxsize=1024)
def _project_path(file: str) -> str:
    """Return `file` relative to the nearest checkout or `pyproject.toml`, or else the script's folder."""
    path = Path(file)
    if not path.is_absolute():
        return file
    roots = (f for f in path.parents if any(os.path.exists(f / name) for name in (".git", "pyproject.toml")))
    script_folder = Path(os.path.abspath(next(iter(sys.path), "")))
    fallback = script_folder if path.is_relative_to(script_folder) else path.parent
    root = next(roots, fallback)
    return path.relative_to(root).as_posix()


def _describe(library: FrameType | None) -> Frame | None:
    if library is None:
        return None
    return Frame(_short_name(file_of(library)), library.f_lineno or 0, library.f_code.co_name)


def _short_name(file: str) -> str:
    return installed_path(file) or os.path.basename(file)


def _shown_name(file: str) -> str:
    """Return a notebook cell's name as the notebook shows it, or else the file's absolute path."""
    ipython = sys.modules.get("IPython")
    shell = ipython and getattr(ipython, "get_ipython", lambda: None)()
    if shell and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    return file if file.startswith("<") else os.path.abspath(file)
