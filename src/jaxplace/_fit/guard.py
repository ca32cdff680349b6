"""Keeps a dry run's made-up values out of the user's files, and those files as they were."""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

from jaxplace._fit import libraries
from jaxplace._fit.overlay import Overlay
from jaxplace._fit.redirection import WRITING, Redirection
from jaxplace._runtime import children, patches

_SYSTEM_FOLDERS = ["/dev", "/proc", "/sys"]
# Linux's Landlock: its system calls, and every right to change a file that its third version has.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_CHANGES = 0b111_1111_1111_0010
_PR_SET_NO_NEW_PRIVS = 38
_CHANGING_EVENTS = {"os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.rename", "sqlite3.connect"}


def part(scratch: Path, trace: Path) -> children.Part:
    (temporary := scratch / "tmp").mkdir(exist_ok=True)
    variables = {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    folders = [str(scratch.resolve()), str(trace.resolve())]
    return children.Part(__name__, folders, variables=variables, passes_on=True)


def inherit(folders: list[str]) -> None:
    """Redirect what can be, and have anything else that would change a file refused."""
    open_folders = [*folders, *_SYSTEM_FOLDERS]
    files = Redirection(Overlay(folders[0]), open_folders)
    if has_landlock():
        _restrict_writes_to(open_folders)
    else:
        sys.addaudithook(lambda event, args: _audit(files, event, args))
    patches.apply(files.patches())
    libraries.install(files)


def has_landlock() -> bool:
    version = (
        ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_long(0), 1)
        if sys.platform == "linux"
        else 0
    )
    return bool(version >= 3)


def _restrict_writes_to(folders: list[str]) -> None:
    """The kernel holds this process and all its children to it, whatever language they are written in."""
    libc = ctypes.CDLL(None, use_errno=True)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", _CHANGES), ctypes.c_long(8), 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", _CHANGES, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
    # Rulesets stack only so deep. A process that is past that has inherited this one already.
    if libc.syscall(_RESTRICT_SELF, ruleset, 0) and ctypes.get_errno() != errno.E2BIG:
        print(
            f"jaxplace: files cannot be guarded: {os.strerror(ctypes.get_errno())}",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)
    os.close(ruleset)


def _audit(files: Redirection, event: str, args: tuple[object, ...]) -> None:
    is_write = event == "open" and isinstance(args[2], int) and args[2] & WRITING
    if (is_write or event in _CHANGING_EVENTS) and not files.busy and args[0] != ":memory:":
        for path in filter(None, map(files.guarded, args[: 2 if event == "os.rename" else 1])):
            raise PermissionError(
                errno.EACCES, "jaxplace fit cannot redirect this change; see --allow-writes", path
            )
