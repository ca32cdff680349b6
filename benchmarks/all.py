"""Runs every benchmark, each in a process of its own, and prints one Markdown table."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from measure import real_accelerator

BENCHMARKS = ("pipelines", "scopes", "arrays", "checks", "watching", "lint", "replay", "fit", "fixes", "mesh")


def main(names):
    accelerator = "a real accelerator" if real_accelerator() else "the CPU stand-in, not a GPU"
    print(
        f"Python {platform.python_version()}, JAX {version('jax')}, {os.cpu_count()} cores, {accelerator}.\n"
    )
    print("| What | Figure | Goal | Measured |\n|---|---|---|---|", flush=True)
    return max(subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py")]) for name in names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or BENCHMARKS))
