"""`make gpu`: runs a table's programs on this machine's GPU, one process each, and writes a table of its own.

It needs only JAX's build for the GPU, and skips by name a program that needs more. It then times each kind of
fix, before and after. With pytest, it also runs the tests of placement there.
"""

import argparse
import importlib.util
import json
import lzma
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import table

TESTS = ["arrays", "checks", "test_budget.py", "test_on.py", "test_places.py", "test_watch.py"]
AFTER = "-after"  # Ends the name of a run with a fix.
LONGEST_RUN = 180  # Seconds. On an H200 most took ten, and the longest compile took thirty.
# Going by the device files first: libtpu, started where there is no TPU, would look for a cloud.
HAS_GPU = "import glob, jax; assert glob.glob('/dev/nvidia[0-9]*') and jax.default_backend() == 'gpu'"


def measure(run, folder, extra):
    """Run one program. Return its row, or the reason why there is none."""
    record = folder / f"{run.name}.json.xz"
    record.unlink(missing_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    command = [sys.executable, table.HERE / "instrument.py", record, *run.arguments]
    try:
        done = subprocess.run(
            command,
            env=environment | run.variables | extra,
            capture_output=True,
            text=True,
            timeout=LONGEST_RUN,
        )
    except subprocess.TimeoutExpired:
        return f"it had not ended after {LONGEST_RUN} s"
    if not record.exists():
        return f"it ended with status {done.returncode}: {done.stderr[-300:]}"
    facts = json.loads(lzma.decompress(record.read_bytes()))
    if missing := re.match(r"ModuleNotFoundError: No module named '(\w+)", facts.get("error", "")):
        return f"it needs {missing[1]}"
    return row(run, facts)


def row(run, facts):
    """Return a run with the figures of a record in place of its own."""
    at_the_end = facts["memory"]["at the end"] or {}
    rounds = [seconds for seconds, steps in facts.get("rounds", []) if steps] or [0]
    return run._replace(
        gpu=facts["gpu"],
        jax=facts["jax"],
        outcome=facts["outcome"],
        line=(facts.get("error_lines") or [0])[-1],
        peak_bytes=facts.get("steady_peak_bytes") or 0,
        highest_bytes=at_the_end.get("peak_bytes_in_use", 0),
        final_bytes=at_the_end.get("bytes_in_use", 0),
        largest_free_bytes=at_the_end.get("largest_free_block_bytes", 0),
        step_seconds=float(f"{rounds[-1]:.4g}"),
    )


def fix_pairs(options):
    """Yield a run of each program in `fixes/`, and then one of a copy that has the patch beside it."""
    for patch in sorted((table.HERE / "fixes").glob("*.patch")):
        name = f"fix-{patch.stem.replace('_', '-')}"
        if any(word in name for word in options.only):
            before = patch.with_suffix(".py")
            after = options.output.resolve() / before.name
            subprocess.run(["patch", "--quiet", "--output", after, before, patch], check=True)
            for program, suffix in ((before, ""), (after, AFTER)):
                yield table.Run(name + suffix, shlex.join([str(program), *["tiny"] * options.rehearse]))


def run_tests():
    """Run the tests that judge placement, from the checkout. Return pytest's exit status."""
    paths = [table.ROOT / "src", *([] if importlib.util.find_spec("wrapt") else [table.HERE / "substitutes"])]
    search_path = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=line", "--skip-missing"]
    command += ["-W", "ignore::pytest.PytestConfigWarning", *(f"tests/{name}" for name in TESTS)]
    return subprocess.run(command, cwd=table.ROOT, env=os.environ | {"PYTHONPATH": search_path}).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    table.add_options(parser)
    parser.add_argument("--output", type=Path, default=table.ROOT / "build/gpu", help="a folder")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script on the CPU, with a small --table"
    )
    options = parser.parse_args()
    if options.rehearse and options.table == table.H200 and table.chosen(options):
        return "The H200's programs would fill this machine's memory. Give --table one of small programs."
    if (
        not options.rehearse
        and subprocess.run([sys.executable, "-c", HAS_GPU], capture_output=True).returncode
    ):
        return "JAX finds no GPU here, so nothing was run."
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for run in [*table.chosen(options), *fix_pairs(options)]:
        measured = measure(run, options.output, {"JAX_PLATFORMS": "cpu"} if options.rehearse else {})
        if isinstance(measured, str):
            print(f"{run.name}: skipped, because {measured}", flush=True)
        else:
            print(f"{run.name}: {measured.outcome}", flush=True)
            rows.append(measured)
            table.write(options.output / "runs.csv", rows)  # So that a run that is cut short leaves it.
    seconds = {run.name: run.step_seconds for run in rows if run.step_seconds}
    for name, before in seconds.items():
        if after := seconds.get(name + AFTER):
            print(
                f"{name}: a step took {before:.3g} s, and then {after:.3g} s: a gain of {before / after:.2f}"
            )
    if rows:
        print(f'Compare with: make accuracy ARGS="--table {options.output / "runs.csv"}"', flush=True)
    return 0 if options.no_tests or not importlib.util.find_spec("pytest") else run_tests()


if __name__ == "__main__":
    sys.exit(main())
