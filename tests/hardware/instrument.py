"""Runs an unchanged program, and records its memory, step time, kernels and HLO: RECORD PROGRAM [ARGS...]

The main loop is the last `for` at the top level. It is cut to a few seconds: three iterations to warm up, two
timed rounds with no profiler, and one under the profiler. The record is JSON, compressed with `lzma`.
"""

import ast
import collections
import itertools
import json
import lzma
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jax

ROUND_SECONDS = 0.5
MOST_STEPS = 250  # In a round.


def wait():
    jax.block_until_ready([array for array in jax.live_arrays() if not array.is_deleted()])


def timed(items, count):
    """Yield so many items. Return the seconds for each, once its work is done, and how many there were."""
    start, made = time.perf_counter(), 0
    for item in itertools.islice(items, count):
        yield item
        made += 1
    wait()
    return (time.perf_counter() - start) / max(made, 1), made


def measured(iterable, facts):
    """Yield the items of the main loop, and add to `facts` what its steps take."""
    items = iter(iterable)
    wait()
    note_memory(facts, "before the loop")
    facts["first_step_seconds"], _ = yield from timed(items, 1)
    note_memory(facts, "after one step")
    yield from timed(items, 1)
    rough, _ = yield from timed(items, 1)
    count = max(1, min(MOST_STEPS, int(ROUND_SECONDS / rough)))
    facts["rounds"] = [(yield from timed(items, count)), (yield from timed(items, count))]
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            facts["profiled"] = yield from timed(items, 1 if rough > 0.005 else 4)
        for path in Path(folder).glob("**/*.xplane.pb"):
            facts |= digest(jax.profiler.ProfileData.from_file(str(path)))


def note_memory(facts, moment):
    facts["memory"][moment] = jax.local_devices()[0].memory_stats()


def digest(profile):
    """Return each kernel's launches and time, and the allocator's events, from a profile."""
    kernels = collections.defaultdict(lambda: {"launches": 0, "seconds": 0.0})
    allocations = []
    for plane in profile.planes:
        on_gpu = plane.name.startswith("/device:GPU")
        lines = (line for line in plane.lines if not on_gpu or line.name.startswith("Stream"))
        for event in (event for line in lines for event in line.events):
            if on_gpu:
                stats = dict(event.stats)
                total = kernels[stats.get("hlo_module", ""), stats.get("hlo_op", ""), event.name[:100]]
                total["launches"] += 1
                total["seconds"] += event.duration_ns / 1e9
            elif sign := {"MemoryAllocation": 1, "MemoryDeallocation": -1}.get(event.name):
                stats = dict(event.stats)
                if "host" not in str(stats.get("allocator_name")):
                    nbytes = sign * int(stats["allocation_bytes"])
                    allocations.append((event.start_ns, nbytes, int(stats["bytes_allocated"])))
    return {
        "kernels": [
            {"program": p, "op": op, "kernel": name, **total} for (p, op, name), total in kernels.items()
        ],
        "steady_peak_bytes": max((in_use for *_, in_use in allocations), default=None),
        "allocations": [nbytes for _, nbytes, _ in sorted(allocations) if abs(nbytes) >= 2**20][:2000],
    }


def programs():
    """Yield the sizes and the autotuned HLO of each executable that is alive."""
    for executable in jax.local_devices()[0].client.live_executables():
        module, sizes = executable.hlo_modules()[0], executable.get_compiled_memory_stats()
        kinds = {
            kind: getattr(sizes, f"{kind}_size_in_bytes") for kind in ("argument", "output", "alias", "temp")
        }
        yield {"name": module.name, **kinds, "hlo": module.to_string()}


def main():
    record, program = Path(sys.argv[1]), Path(sys.argv[2])
    facts = {"program": program.name, "arguments": sys.argv[3:], "memory": {}, "outcome": "ran"}
    tree = ast.parse(program.read_text())
    for loop in [node for node in tree.body if isinstance(node, ast.For)][-1:]:
        loop.iter = ast.Call(ast.Name("_measured", ast.Load()), [loop.iter], [])
    sys.argv, sys.path[0] = sys.argv[2:], str(program.parent)
    names = {
        "__name__": "__main__",
        "__file__": str(program),
        "_measured": lambda items: measured(items, facts),
    }
    try:
        exec(compile(ast.fix_missing_locations(tree), str(program), "exec"), names)
        wait()
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        facts["outcome"] = (
            "out of memory" if "RESOURCE_EXHAUSTED" in text or "ut of memory" in text else "failed"
        )
        facts["error"] = text[:700]
        frames = traceback.extract_tb(error.__traceback__)
        facts["error_lines"] = [frame.lineno for frame in frames if frame.filename == str(program)]
    note_memory(facts, "at the end")
    facts |= {"programs": list(programs()), "gpu": jax.local_devices()[0].device_kind, "jax": jax.__version__}
    record.write_bytes(lzma.compress(json.dumps(facts).encode()))
    os._exit(0)  # After a failed allocation, JAX's own shutdown would raise the error again.


if __name__ == "__main__":
    main()
