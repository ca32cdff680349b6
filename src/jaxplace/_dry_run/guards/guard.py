"""Installs the guards on files and the network, in each of the program's processes as it starts.

The kernel's overlays take every change to a file that they can. Python's patches redirect the rest, and
whatever gets past both is refused.
"""

import ctypes
import importlib
import os
import struct
import sys
from pathlib import Path

from jaxplace._dry_run.guards import (
    audit,
    libraries,
    mounts,
    namespaces,
    network,
    refusals,
    shared_memory,
    trackers,
)
from jaxplace._dry_run.guards.namespaces import libc
from jaxplace._dry_run.guards.overlay import Overlay
from jaxplace._dry_run.guards.redirection import WRITING, Redirection
from jaxplace._runtime import children, patches

_SYSTEM_FOLDERS = ["/dev", "/proc", "/sys"]
# Landlock lets a Linux process give up its rights to files. These are its system calls, which libc lacks.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_CHANGES = 0b111_1111_1111_0010  # Every right to change a file that Landlock's third version has.
# Python's audit events that change a file, and which of their arguments are such files.
_CHANGING_EVENTS = {
    **dict.fromkeys(["open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"], slice(0, 1)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime"], slice(0, 1)),
    **dict.fromkeys(["os.link", "os.symlink"], slice(1, 2)),
    "os.rename": slice(0, 2),
}


def part(scratch: Path, *open_folders: Path, allows_network: bool = False) -> children.Inheritance:
    """Return the setting that makes a child process install the guards.

    `open_folders` stay writable. They must exist, and be jaxplace's own.
    """
    # Loaders put sockets here. A socket's path has 103 bytes on macOS, whose own temporary folder takes 48.
    temporary = scratch / "t"
    temporary.mkdir(exist_ok=True)
    shared_memory.note_what_is_there(scratch)
    variables = {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    if not allows_network:
        variables |= trackers.OFFLINE
    folders = [str(folder.resolve()) for folder in (scratch, *open_folders)]
    return children.Inheritance(__name__, (folders, not allows_network), variables=variables, passes_on=True)


def inherit(setting: tuple[list[str], bool]) -> None:
    """Install the guards in this process, or exit. It is called as a child starts, before the program."""
    folders, is_offline = setting
    scratch = Path(folders[0])
    open_folders = [*folders, *_SYSTEM_FOLDERS]
    try:
        if not (started := scratch / "started").exists():  # Later processes inherit what the first sets up.
            started.touch()
            _confine(scratch, open_folders, is_offline)
        _guard_files(scratch, open_folders)
        if is_offline:
            network.install(scratch)
            trackers.install(scratch)
        refusals.record_crashes(is_offline)
    except Exception as error:  # Python would print this, and then run the program with no guard.
        print(f"jaxplace: the guards failed: {error}. See --allow-writes.", file=sys.stderr, flush=True)
        os._exit(2)


def _confine(scratch: Path, open_folders: list[str], is_offline: bool) -> None:
    """Have the kernel guard this process and all its later children, as far as the system allows."""
    can_isolate = is_offline and namespaces.allows(network.isolate)
    can_mount = namespaces.allows(lambda: mounts.enter(scratch / "rehearsal", open_folders))
    if can_isolate or can_mount:
        with namespaces.privileges():
            if can_isolate:
                network.isolate(scratch)
            if can_mount:
                mounts.enter(scratch, open_folders)
    if not can_mount and has_landlock():
        _restrict_writes_to(open_folders)


def _guard_files(scratch: Path, open_folders: list[str]) -> None:
    files = Redirection(Overlay(str(scratch)), open_folders, mounts.is_entered(scratch))
    audit.listen(_CHANGING_EVENTS, lambda event, args: _audit(files, event, args))
    patches.apply(files.patches())
    libraries.install(files)
    if not mounts.is_entered(scratch):
        shared_memory.install(scratch)
    # Weights are mapped only behind the guard, as a program that rewrote a mapped file would lose the data.
    # Importing NumPy now would freeze its environment variables before the program has set them.
    for name in ("numpy", "safetensors"):
        patches.when_imported(name, _patch_weight_loaders)


def _patch_weight_loaders(module: object) -> None:
    # Importing `weights` may be what imports NumPy, which then calls this again.
    if install := getattr(importlib.import_module("jaxplace._dry_run.data.weights"), "install", None):
        install()


def has_landlock() -> bool:
    """Return whether the kernel has Landlock 3 or later. Earlier versions cannot forbid truncation."""
    if sys.platform != "linux":
        return False
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_long(0), 1)  # 1 asks for the version.
    return bool(version >= 3)


def _restrict_writes_to(folders: list[str]) -> None:
    """Have the kernel refuse writes outside `folders`, by this process and all its children."""
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", _CHANGES), ctypes.c_long(8), 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", _CHANGES, descriptor), 0)
        os.close(descriptor)
    namespaces.forbid_new_privileges()
    namespaces.check(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _audit(files: Redirection, event: str, args: tuple[object, ...]) -> None:
    """Refuse a change to a file that the patches did not redirect. This is a Python audit hook."""
    if files.is_off:
        return
    if event == "open" and not (isinstance(args[2], int) and args[2] & WRITING):
        return
    follows = event in ("open", "os.truncate", "os.chmod", "os.chown", "os.utime")
    for given in args[_CHANGING_EVENTS[event]]:
        if path := files.guarded(given, follows):
            refusals.RefusedWrite.refuse(path)
