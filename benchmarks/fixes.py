"""How many dry runs the search for fixes makes, and how long it takes, with an empty cache of plans.

It needs XLA's GPU compiler, and no GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Row, show

ROOT = Path(__file__).parent.parent
PROGRAMS = [
    ("tests/fixes/programs/deep_equinox.py", "l4"),
    ("tests/fixes/programs/heat_equation.py", "l4"),
    ("tests/fixes/programs/nearest_neighbours.py", "l4"),
    ("tests/fixes/programs/replicated_state.py", "l4x8"),
    ("tests/fixes/programs/written_attention.py", "l4"),
]


def searched(program, hardware):
    """Return the result of a search, and the seconds that the whole command took."""
    command = [sys.executable, "-m", "jaxplace", "fit", "--as", hardware, "--diff", "--unsafe-fixes"]
    with tempfile.TemporaryDirectory() as cache:
        begun = time.perf_counter()
        process = subprocess.run(
            [*command, "--format", "json", ROOT / program],
            env=os.environ | {"JAXPLACE_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - begun
    assert process.returncode == 1, process.stderr
    return json.loads(process.stdout)["results"][0], seconds


def rows():
    from jaxplace._runtime import plugins

    if missing := plugins.why_not("gpu"):
        print(f"The search for fixes is not measured, because {missing}.", file=sys.stderr)
        return
    for program, hardware in PROGRAMS:
        result, seconds = searched(program, hardware)
        patch = result["patch"]
        assert patch["fits"], program
        peaks = f"{result['peak_bytes'] / 2**30:.1f} to {patch['peak_bytes'] / 2**30:.1f} GiB"
        fixes = ", ".join(f"`{fix['fix']}`" for fix in result["fixes"] if fix["chosen"])
        what = f"Trials to fit `{program.split('/', 1)[1].removeprefix('fixes/programs/')}` on `{hardware}`"
        yield Row(what, patch["trials"], f"{seconds:.0f} s; {peaks}, by {fixes}", at_most=10)


if __name__ == "__main__":
    show(rows())
