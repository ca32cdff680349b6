"""What a replayed call costs under `fit`, and how that grows with the number of steps."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import Row, show

# `fit` replaces the other clocks with the predicted one.
PROGRAM = """\
import json, resource, sys, time
import jax, jax.numpy as jnp

leaves, steps, size = map(int, sys.argv[1:])
step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
state = {f"w{n}": jnp.ones(size) for n in range(leaves)}
for count in (2_000, steps):  # The first calls go the whole way.
    begun = time.process_time()
    for _ in range(count):
        state = step(state)
seconds = time.process_time() - begun
print("measured", json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]), file=sys.stderr)
"""
FIT = ["-m", "jaxplace", "fit", "--as", "h100"]
LARGE = 2**24  # Elements of a leaf under `fit`. Plain JAX gets one, so that only its dispatch counts.


def measured(launcher, leaves, steps):
    """Return the processor's seconds for the steps, and the process's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program.py")
        program.write_text(PROGRAM)
        command = [sys.executable, *launcher, program, *map(str, (leaves, steps, LARGE if launcher else 1))]
        env = os.environ | {"JAXPLACE_EFFORT": "100", "JAX_PLATFORMS": "" if launcher else "cpu"}
        run = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert ", if " not in run.stdout, "A loop was cut short"
    (line,) = (line for line in run.stderr.splitlines() if line.startswith("measured"))
    return json.loads(line.removeprefix("measured"))


def rows():
    for leaves, steps, goal in ((1, 200_000, 20), (300, 20_000, 150)):
        replayed, plain = (1e6 * measured(launcher, leaves, steps)[0] / steps for launcher in (FIT, []))
        what = f"A replayed call that donates {leaves} {'leaf' if leaves == 1 else 'leaves'}, µs"
        yield Row(what, replayed, f"plain JAX on one element: {plain:.0f} µs", at_most=goal)
    (short, less), (long, more) = (measured(FIT, 1, steps) for steps in (100_000, 1_000_000))
    yield Row("Time for ten times the steps", long / short, f"{long:.1f} s for a million", at_most=10)
    yield Row("Memory for ten times the steps", more / less, at_most=1.01)


if __name__ == "__main__":
    show(rows())
