"""Refuses new network connections, so that what follows a shortened loop cannot upload made-up values.

An audit hook refuses Python's connections by name. On Linux a seccomp filter also keeps native code, in every
thread and later child, from making a socket for the internet.
"""

import ctypes
import errno
import ipaddress
import os
import platform
import socket
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

from jaxplace._runtime import children, patches


class _Machine(NamedTuple):
    """The numbers by which Linux knows an architecture and two of its system calls."""

    architecture: int
    socket: int
    seccomp: int


_Address = tuple[str | bytes, object]  # A host and a port. A lookup may lack the port, and more may follow.

_MACHINES = {"x86_64": _Machine(0xC000003E, 41, 317), "aarch64": _Machine(0xC00000B7, 198, 277)}
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_SENDING_EVENTS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUP_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
# A filter sees no address, so it has to refuse the socket. Python's own sockets carry this in an argument
# that the kernel ignores, and are let through: they can still listen, and the hook refuses them by address.
_FROM_PYTHON = 0x6A617870
_PR_SET_NO_NEW_PRIVS = 38
# The arguments of seccomp(2).
_SET_FILTER = 1
_ON_ALL_THREADS = 1
# The BPF instructions that the filter uses, and its two results.
_LOAD = 0x20
_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000

_reports: list[Callable[[str], object]] = []


def refuse_new_connections(report: Callable[[str], object]) -> None:
    """From now on, refuse connections by this process and by later children. Existing ones keep working.

    `report` is called with the address of each one that Python code in this process attempts.
    """
    _reports[:] = [report]
    _install()


def inherit(_: None) -> None:
    """Refuse connections in a child process that starts after its parent has begun to refuse them."""
    _install()


def hint(error: str) -> str:
    """Return a sentence to follow a crash's `error`, if a refusal by the kernel may have caused it."""
    signs = ("not permitted", "resol", "connect", "urlerror", "calledprocesserror")
    if "--allow-writes" in error or not any(sign in error.lower() for sign in signs):
        return ""
    return " jaxplace may have refused a network connection; --allow-writes allows them."


@patches.once
def _install() -> None:
    sys.addaudithook(_audit)
    children.hand_down(__name__, lambda: children.Part(__name__, None))
    machine = _MACHINES.get(platform.machine())
    if sys.platform == "linux" and machine and sys.maxsize > 2**32:
        patches.apply(
            [patches.Patch(socket.socket, "__init__", lambda init: _past_the_filter(init, machine))]
        )
        _filter_sockets(machine)


def _audit(event: str, args: tuple[object, ...]) -> None:
    """Refuse to send to an internet address, or to look one up. This is a Python audit hook."""
    if event in _SENDING_EVENTS:
        sender, address = cast("tuple[socket.socket, _Address | None]", args)
        if sender.family in _INTERNET and address is not None:
            _refuse(*address[:2])
    elif event in _LOOKUP_EVENTS:
        address = cast(_Address, args)
        if not _needs_no_server(address[0], event):
            _refuse(*address[:2])


def _needs_no_server(host: str | bytes | None, event: str) -> bool:
    """Return whether a lookup can be answered without asking a name server."""
    name = os.fsdecode(host or "")
    try:
        return ipaddress.ip_address(name).is_loopback or event != "socket.gethostbyaddr"
    except ValueError:
        return name in ("", "localhost", socket.gethostname())


def _refuse(host: str | bytes, port: object = None) -> None:
    address = os.fsdecode(host)
    if port:
        address += f":{port}"
    for report in _reports:
        report(address)
    raise PermissionError(
        errno.EPERM,
        f"jaxplace fit refused a connection to {address}, because the program's values may be made up since "
        "a loop was shortened. --allow-writes allows it",
    )


def _past_the_filter(original: Callable[..., None], machine: _Machine) -> Callable[..., None]:
    """Wrap `socket.__init__` so that its system call carries the mark that the filter lets through."""

    def init(
        self: object, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None
    ) -> None:
        if fileno is None and family in (-1, *_INTERNET):
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            proto = max(proto, 0)
            numbers = (machine.socket, family, type | socket.SOCK_CLOEXEC, proto, _FROM_PYTHON)
            fileno = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, numbers))
            if fileno == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        original(self, family, type, proto, fileno)

    return init


def _filter_sockets(machine: _Machine) -> None:
    """Install the seccomp filter. If the system does not allow one, only the audit hook applies."""
    # Each instruction has a code, how many others to skip if equal and if not, and an operand.
    instructions = [
        (_LOAD, 0, 0, 4),  # The architecture.
        (_IF_EQUAL, 0, 8, machine.architecture),
        (_LOAD, 0, 0, 0),  # The system call.
        (_IF_EQUAL, 0, 6, machine.socket),
        (_LOAD, 0, 0, 40),  # Its fourth argument.
        (_IF_EQUAL, 4, 0, _FROM_PYTHON),
        (_LOAD, 0, 0, 16),  # Its first: the family.
        (_IF_EQUAL, 1, 0, socket.AF_INET),
        (_IF_EQUAL, 0, 1, socket.AF_INET6),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *one) for one in instructions))
    program = struct.pack("@HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
    libc.syscall(*map(ctypes.c_long, (machine.seccomp, _SET_FILTER, _ON_ALL_THREADS)), program)
