"""Tells the user's code from libraries', and finds the user's line on the stack."""

import enum
import functools
import os
import sys
import sysconfig
from types import FrameType


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    PLUMBING = enum.auto()  # JAX, NumPy, the standard library and jaxplace: never the cause.


ANONYMOUS = "<dynamic-code>"
WORKS_FOR = "_jaxplace_works_for"  # An attribute of our own threads: the `user_site` that a watch charges.
_PLUMBING_PACKAGES = {"jax", "jaxlib", "jax_plugins", "numpy", "ml_dtypes"}
_PLUMBING_FOLDERS = tuple(
    folder + os.sep for folder in (os.path.dirname(__file__), os.path.dirname(os.__file__))
)
_COMMANDS_FOLDER = sysconfig.get_path("scripts") + os.sep


def installed_path(filename: str) -> str | None:
    """The part of `filename` below the folder of installed packages, if it is in one."""
    for folder in ("site-packages", "dist-packages"):
        _, found, rest = filename.rpartition(os.sep + folder + os.sep)
        if found:
            return rest
    return None


@functools.lru_cache(maxsize=8192)
def owner(filename: str) -> Owner:
    installed = installed_path(filename)
    if installed is not None and not filename.startswith(_PLUMBING_FOLDERS[0]):
        return Owner.PLUMBING if installed.split(os.sep)[0] in _PLUMBING_PACKAGES else Owner.LIBRARY
    if filename.startswith((*_PLUMBING_FOLDERS, _COMMANDS_FOLDER, "<frozen ")):
        return Owner.PLUMBING
    # Code that a library generates with exec() has no file; notebook cells and stdin are the user's.
    if filename.startswith("<") and not filename.startswith(("<stdin>", "<ipython-", "<python-input-")):
        return Owner.LIBRARY
    return Owner.USER


def file_of(frame: FrameType) -> str:
    """cloudpickle, which takes transforms to workers, drops a function's file name but keeps its module's."""
    file = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", file)) if file == ANONYMOUS else file


def user_frame() -> FrameType | None:
    """The innermost frame of the user's own code, or else of a library's."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None:
        whose = owner(file_of(frame))
        if whose is Owner.USER:
            return frame
        if whose is Owner.LIBRARY and library is None:
            library = frame
        frame = frame.f_back
    return library


def user_site() -> tuple[str, int, str]:
    """The file, line and function of the user's code that led here."""
    frame = user_frame()
    return (file_of(frame), frame.f_lineno, frame.f_code.co_qualname) if frame else ("<unknown>", 0, "")


def user_line() -> str:
    return "{}:{}".format(*user_site())
