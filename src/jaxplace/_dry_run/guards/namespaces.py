"""Moves a process into Linux namespaces of its own, as root or by way of a user namespace."""

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# The constants of unshare(2), which Python 3.11's `os` lacks, and that of capset(2).
_NEW_MOUNTS = 0x20000
_NEW_USERS = 0x10000000
_NEW_NETWORK = 0x40000000
_CAPABILITY_VERSION = 0x20080522
_PR_SET_NO_NEW_PRIVS = 38  # Of prctl(2).

libc = ctypes.CDLL(None, use_errno=True)


def allows(step: Callable[[], object]) -> bool:
    """Return whether `step` would succeed inside `privileges()`.

    A namespace cannot be left again, and systems refuse at different stages. So a fork tries it.
    """
    # Other threads, which a `.pth` file may have started, would stay outside.
    if sys.platform != "linux" or len(os.listdir("/proc/self/task")) > 1:
        return False
    if (pid := os.fork()) == 0:
        try:
            with privileges():
                step()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@contextlib.contextmanager
def privileges() -> Iterator[None]:
    """Enter a mount namespace permanently, and hold the right to set namespaces up until the block ends."""
    needs_user_namespace = libc.unshare(_NEW_MOUNTS) != 0
    if needs_user_namespace:
        user = os.geteuid()
        group = os.getegid()
        check(libc.unshare(_NEW_MOUNTS | _NEW_USERS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    yield
    if needs_user_namespace:  # It came with every capability, which would override the modes of files.
        check(libc.capset(struct.pack("=Ii", _CAPABILITY_VERSION, 0), bytes(24)))


def leave_network() -> None:
    """Enter a network namespace, in which there is only a new loopback interface. Needs `privileges()`."""
    check(libc.unshare(_NEW_NETWORK))


def forbid_new_privileges() -> None:
    """Give up gaining privileges by `execve`, which Landlock and seccomp require of an ordinary user."""
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))


def check(result: int) -> None:
    """Raise OSError if a call of the C library has failed."""
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
