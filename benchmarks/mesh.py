"""Whether the search for a mesh finds the split that trying all of them finds, and how long it takes.

It needs XLA's GPU compiler, and no GPU. Trying all of them takes about twelve minutes of one core.
"""

import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Row, show

DECODER = Path(__file__).parent.parent / "examples/decoder.py"
MESH = '(1, -1, 1)), ("data", "fsdp", "tensor"))'
AXES = ("data", "fsdp", "tensor")
DEVICES = 64
MOST_COPIES = 4  # Along `data`. Eight copies of the state would be 100 GiB on each device.
ARGUMENTS = ["--size", "70b", "--batch", "64"]


def every_split():
    """Yield each way to give the devices to the axes, in every order of the axes that have more than one."""
    seen = set()
    for sizes in itertools.product([2**power for power in range(7)], repeat=len(AXES)):
        for split in itertools.permutations(zip(AXES, sizes, strict=True)):
            layout = tuple(pair for pair in split if pair[1] > 1)
            if math.prod(sizes) == DEVICES and sizes[0] <= MOST_COPIES and layout not in seen:
                seen.add(layout)
                yield dict(split)


def fit(mesh, *flags, cache, arguments=()):
    """Return the results of `fit` on the decoder with this mesh, its seconds, and its seconds of CPU."""
    source = DECODER.read_text()
    assert MESH in source, f"examples/decoder.py no longer has {MESH!r}"
    script = cache / "decoder.py"
    script.write_text(
        source.replace(MESH, mesh).replace("flags = ", 'options.add_argument("--mesh")\nflags = ')
    )
    command = [sys.executable, "-m", "jaxplace", "fit", "--as", f"h100x{DEVICES}", "--format", "json", *flags]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    begun = time.perf_counter()
    process = subprocess.run(
        [*command, script, *ARGUMENTS, *arguments],
        env=os.environ | {"JAXPLACE_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert process.returncode in (0, 1), process.stderr
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return json.loads(process.stdout)["results"], time.perf_counter() - begun, cpu


def rows():
    from jaxplace._runtime import plugins

    if missing := plugins.why_not("gpu"):
        print(f"The search for a mesh is not measured, because {missing}.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        # It starts from a poor split, in which the layers are split across hosts.
        (result,), seconds, cpu = fit('(8, 8, 1)), ("tensor", "fsdp", "data"))', "--diff", cache=Path(folder))
        splits = ",".join(map(json.dumps, every_split()))
        mesh = "[*eval(flags.mesh).values()]), [*eval(flags.mesh)])"
        flags = ["--vary", f"mesh={splits}", "--steps", "3"]
        results, _, _ = fit(mesh, *flags, cache=Path(folder), arguments=["--mesh", "{mesh}"])
    patch = result["patch"]
    (best,) = (each for each in results if each["best"])
    chosen = " ".join(fix["message"] for fix in result["fixes"] if fix["chosen"])
    detail = f"{result['step_seconds']:.2f} to {patch['step_seconds']:.2f} s a step. {chosen}"
    what = f"The mesh that the search finds / the best of all {len(results)}, a step of 70B on `h100x64`"
    yield Row(
        what,
        patch["step_seconds"] / best["step_seconds"],
        f"{detail} The best is {best['variant']['mesh']}",
        at_most=1.01,
    )
    yield Row("That search, seconds of CPU", cpu, f"{patch['trials']} trials, {seconds:.0f} s", at_most=600)


if __name__ == "__main__":
    show(rows())
