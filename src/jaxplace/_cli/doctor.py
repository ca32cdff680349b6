"""`jaxplace doctor`: versions, devices, settings, and a trial of each hook on the installed JAX."""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable

from jaxplace._text import printable

_PACKAGES = r"jax|jaxlib|jaxplace|jax[-_](cuda|rocm).*|libtpu|numpy|grain|torch|datasets"
_VARIABLES = r"JAX_.*|JAXPLACE_.*|XLA_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|TPU_VISIBLE_.*"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 1 if a hook does not work. Opens the accelerator, without reserving its memory."
    )


def execute(args: argparse.Namespace) -> int:
    installed = {found.name: found.version for found in importlib.metadata.distributions() if found.name}
    versions = [f"{name} {installed[name]}" for name in sorted(installed) if re.fullmatch(_PACKAGES, name)]
    _section("Versions", [f"Python {platform.python_version()}", *versions])
    settings = [f"{name}={os.environ[name]}" for name in sorted(os.environ) if re.fullmatch(_VARIABLES, name)]
    _section("Settings that affect placement", settings or ["none set"])
    # Each trial has a process to itself, so that a crash in JAX is a result and not the end.
    results = [
        _trial(title, mode) for title, mode in (("Devices", "real"), ("Hooks, on the stand-in", "stand-in"))
    ]
    return 0 if all(results) else 1


def _trial(title: str, mode: str) -> bool:
    command = [sys.executable, "-P", "-m", "jaxplace._cli.trials", mode]
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    lines = result.stdout.splitlines()
    if result.returncode and not any(line.startswith("FAILED") for line in lines):
        causes = [line for line in result.stderr.splitlines() if "Error" in line] or ["no message"]
        lines.append(f"FAILED  exit status {result.returncode}: {causes[-1]}")
    _section(title, lines)
    return result.returncode == 0


def _section(title: str, lines: Iterable[str]) -> None:
    print(title, *(f"  {printable(line)}" for line in lines), sep="\n", flush=True)
