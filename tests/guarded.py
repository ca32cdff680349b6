"""Runs a program behind a dry run's guards alone, as each kind of system would set them up."""

import pytest

from jaxplace._dry_run.guards import guard, mounts

from support import python

KERNEL = ["privileged", "unprivileged"]  # These allow namespaces.
SYSTEMS = [*KERNEL, "landlock", "python"]

_LAUNCHER = """
import ctypes, os, sys
from pathlib import Path
from jaxplace._dry_run.guards import guard, namespaces, network
from jaxplace._runtime import children

system, scratch, program = sys.argv[1:]
if system == "unprivileged" and os.geteuid() == 0:  # Become an ordinary user who owns root's files.
    libc = ctypes.CDLL(None)
    if libc.unshare(0x10000000):
        sys.exit()
    for name, text in {"setgroups": "deny", "uid_map": "1234 0 1", "gid_map": "1234 0 1"}.items():
        Path("/proc/self", name).write_text(text)
    libc.capset(bytes.fromhex("2205082000000000"), bytes(24))
if system in ("landlock", "python"):
    namespaces.allows = lambda step: False
if system == "python":
    guard.has_landlock = lambda: False
    network._MACHINES.clear()
children.take_up([guard.part(Path(scratch))])
exec(compile(Path(program).read_text(), program, "exec"), {"__name__": "__main__"})
"""


def run_behind_guards(system, program, scratch):
    """Run `program` in its own folder, and return what it printed. It must succeed."""
    if system == "landlock" and not guard.has_landlock():
        pytest.skip("This system has no Landlock")
    scratch.mkdir()
    process = python("-c", _LAUNCHER, system, scratch, program, cwd=program.parent, check=False)
    if system in KERNEL and not mounts.is_entered(scratch):
        pytest.skip("This system allows no overlays in a private namespace")
    assert process.returncode == 0, process.stderr
    return process.stdout
