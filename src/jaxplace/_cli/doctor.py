"""`jaxplace doctor`: versions, devices, settings, and a trial of each hook on the installed JAX."""

import argparse
import importlib.metadata
import multiprocessing
import os
import platform
import re
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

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
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    passed = [_trial("Devices", simulated=False), _trial("Hooks, on the stand-in", simulated=True)]
    return 0 if all(passed) else 1


def _trial(title: str, simulated: bool) -> bool:
    """Run the trials and print them under `title`. Return whether all passed."""
    # It has a process to itself, so that a crash in JAX is a result and not the end.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            lines, passed = pool.submit(_run_trials, simulated).result()
        except Exception as error:
            lines = [f"FAILED  {type(error).__name__}: {error}"]
            passed = False
    _section(title, lines)
    return passed


def _run_trials(simulated: bool) -> tuple[list[str], bool]:
    from jaxplace._cli import trials  # It imports JAX, which only the child process may do.

    return trials.run(simulated)


def _section(title: str, lines: Iterable[str]) -> None:
    print(title, *(f"  {printable(line)}" for line in lines), sep="\n", flush=True)
