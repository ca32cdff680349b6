"""Refuses every connection that would leave the run, so that no made-up value is sent anywhere.

Where Linux allows it, the run has a network namespace with nothing in it but its own loopback. Otherwise a
seccomp filter keeps native code from making a socket for the internet. On any system, an audit hook refuses
Python's connections first, so that the error and the report can name the address.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import ipaddress
import os
import platform
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast

from jaxplace._dry_run.guards import audit, namespaces
from jaxplace._dry_run.guards.namespaces import libc
from jaxplace._dry_run.guards.refusals import RefusedConnection, RefusedLookup
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch


class _Machine(NamedTuple):
    """The numbers by which Linux knows an architecture and two of its system calls."""

    architecture: int
    socket: int
    seccomp: int


_Address = tuple[str | bytes, int]  # A host and a port. A lookup may lack the port, and more may follow.

_MACHINES = {"x86_64": _Machine(0xC000003E, 41, 317), "aarch64": _Machine(0xC00000B7, 198, 277)}
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_SENDING_EVENTS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUP_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
# In the scratch folder. The first exists if the run has its own namespace. Otherwise the second has an empty
# file for each port that the run has bound.
_ISOLATED = "isolated"
_PORTS = "ports"
_SIOCSIFFLAGS = 0x8914  # These two are from netdevice(7), and bring an interface up.
_IFF_UP = 1
# A filter sees no address, so it has to refuse the socket. Python's own sockets pass "jaxp" in an argument
# that the kernel ignores, and are let through: they can listen, and the hook refuses them by address.
_FROM_PYTHON = 0x6A617870
# The arguments of seccomp(2).
_SET_FILTER = 1
_ON_ALL_THREADS = 1
# The BPF instructions that the filter uses, and its two results.
_LOAD = 0x20
_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000


def isolate(scratch: Path | None = None) -> None:
    """Give this process and its later children a network of their own. Needs `namespaces.privileges()`."""
    namespaces.leave_network()
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if scratch:
        (scratch / _ISOLATED).touch()


def install(scratch: Path) -> None:
    """From now on, refuse this process's connections to anything but the run's own servers."""
    is_open: Callable[[int, int], bool] = _is_open_in_namespace
    if not (scratch / _ISOLATED).exists():
        is_open = _follow_ports(scratch / _PORTS)
        machine = _MACHINES.get(platform.machine())
        if sys.platform == "linux" and machine and sys.maxsize > 2**32:
            patches.apply([Patch(socket.socket, "__init__", lambda init: _past_the_filter(init, machine))])
            _filter_sockets(machine)
    patches.apply([Patch(socket.socket, "connect_ex", _returning_the_code)])
    audit.listen([*_SENDING_EVENTS, *_LOOKUP_EVENTS], functools.partial(_audit, is_open))


def _is_open_in_namespace(kind: int, port: int) -> bool:
    """Return whether any socket of this kind has `port`. All that the namespace has are the run's own."""
    tables = Path("/proc/net").glob("tcp*" if kind == socket.SOCK_STREAM else "udp*")
    rows = (row for table in tables for row in table.read_text().splitlines()[1:])
    return any(row.split()[1].endswith(f":{port:04X}") for row in rows)


def _follow_ports(folder: Path) -> Callable[[int, int], bool]:
    """Note each port that Python binds, and return a function that says whether the run has bound one."""
    folder.mkdir(exist_ok=True)

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def bind(self: socket.socket, address: object) -> None:
            original(self, address)
            if self.family in _INTERNET:
                (folder / f"{self.type:d}-{self.getsockname()[1]}").touch()

        return bind

    patches.apply([Patch(socket.socket, "bind", wrap)])
    return lambda kind, port: (folder / f"{kind:d}-{port}").exists()


def _returning_the_code(original: Callable[..., int]) -> Callable[..., int]:
    """Wrap `socket.connect_ex`, with which programs probe for a free port, and which must not raise."""

    def connect_ex(self: socket.socket, address: object) -> int:
        with contextlib.suppress(RefusedConnection):
            return original(self, address)
        return RefusedConnection.code

    return connect_ex


def _audit(is_open: Callable[[int, int], bool], event: str, args: tuple[object, ...]) -> None:
    """Refuse to send to an address outside the run, or to ask a name server. This is a Python audit hook."""
    if event in _SENDING_EVENTS:
        sender, address = cast("tuple[socket.socket, _Address | None]", args)
        if sender.family in _INTERNET and address is not None:
            host, port = address[:2]
            if not (_is_this_machine(host) and is_open(sender.type, port)):
                RefusedConnection.refuse(_spell(host, port))
    else:
        address = cast(_Address, args)
        is_only_parsed = event != "socket.gethostbyaddr" and _as_number(address[0]) is not None
        if not is_only_parsed and not _is_this_machine(address[0]):
            RefusedLookup.refuse(_spell(*address[:2]))


def _as_number(host: str | bytes | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the address that `host` spells out, or None if it is a name."""
    try:
        number = ipaddress.ip_address(os.fsdecode(host or ""))
    except ValueError:
        return None
    return getattr(number, "ipv4_mapped", None) or number


def _is_this_machine(host: str | bytes | None) -> bool:
    if (number := _as_number(host)) is not None:
        return number.is_loopback or number.is_unspecified
    return os.fsdecode(host or "") in ("", "localhost", socket.gethostname())


def _spell(host: str | bytes, port: object = None) -> str:
    return f"{os.fsdecode(host)}:{port}" if port else os.fsdecode(host)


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
            fileno = libc.syscall(*map(ctypes.c_long, numbers))
            namespaces.check(fileno == -1)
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
    namespaces.forbid_new_privileges()
    libc.syscall(*map(ctypes.c_long, (machine.seccomp, _SET_FILTER, _ON_ALL_THREADS)), program)
