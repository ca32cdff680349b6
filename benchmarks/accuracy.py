"""Prints `fit` beside published figures, for docs/accuracy.md. It needs XLA's GPU compiler, and no GPU."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
MIB, GIB = 2**20, 2**30
PUBLISHED = "tests/hardware/programs/published.py"
OFFLOADING = "tests/hardware/programs/offloading.py"
GUIDE = "[JAX's guide](https://docs.jax.dev/en/latest/notebooks/host-offloading.html)"


def report(repository, number):
    return f"[{repository.partition('/')[2]} {number}](https://github.com/{repository}/issues/{number})"


def jax_report(number):
    return report("jax-ml/jax", number)


def peak(result):
    return result["peak_bytes"]


def temporaries(result):
    return max(program["temporary_bytes"] for program in result["programs"])


def largest_result(result):
    return max(program["output_bytes"] for program in result["programs"])


def arguments_and_temporaries(result):
    return max(program["argument_bytes"] + program["temporary_bytes"] for program in result["programs"])


def total(result):
    program = max(result["programs"], key=lambda program: program["temporary_bytes"])
    parts = (program[f"{part}_bytes"] for part in ("argument", "output", "temporary"))
    return sum(parts) - program["aliased_bytes"]


class Figure(NamedTuple):
    what: str
    command: str
    read: object
    published: float
    source: str
    jax: str = "not given"
    hardware: str = "h100"


FIGURES = [
    Figure(
        "Gradient of ten scanned layers",
        f"{OFFLOADING} scanned nothing",
        arguments_and_temporaries,
        37.5 * MIB,
        GUIDE,
    ),
    Figure(
        "The same, activations offloaded",
        f"{OFFLOADING} scanned activations",
        arguments_and_temporaries,
        26.75 * MIB,
        GUIDE,
    ),
    Figure(
        "The same, parameters too",
        f"{OFFLOADING} scanned parameters",
        arguments_and_temporaries,
        5 * MIB,
        GUIDE,
    ),
    Figure("Adam on four wide layers", f"{OFFLOADING} adam nothing", total, 4.59 * GIB, GUIDE),
    Figure("The same, moments offloaded", f"{OFFLOADING} adam moments", total, 2.87 * GIB, GUIDE),
    Figure(
        "Ten convolutions, jitted",
        f"{PUBLISHED} convolutions jitted",
        peak,
        8 * GIB,
        jax_report(1273),
        "of 2019",
    ),
    Figure(
        "The same, one by one", f"{PUBLISHED} convolutions eager", peak, 4 * GIB, jax_report(1273), "of 2019"
    ),
    Figure(
        "Sixteen scans with stacked outputs",
        f"{PUBLISHED} stacked_scans",
        temporaries,
        102_432_004_352,
        report("openxla/xla", 27322),
        "of May 2025",
        "gh200",
    ),
    Figure(
        "Long real FFTs in float64",
        f"{PUBLISHED} long_transforms",
        temporaries,
        8_000_000_160,
        report("HajimeKawahara/exojax", 277),
        "of 2022",
    ),
    Figure(
        "Hessian of pairwise distances",
        f"{PUBLISHED} hessian",
        largest_result,
        551_102_853_132,
        jax_report(787),
        "of 2019",
    ),
    Figure(
        "A sharded initialiser",
        f"{PUBLISHED} sharded_initialiser",
        temporaries,
        103_079_216_656,
        jax_report(19893),
        "0.4.20",
        "h100x8",
    ),
    Figure(
        "A mapped initialiser",
        f"{PUBLISHED} mapped_initialiser",
        temporaries,
        250_000_256,
        jax_report(12575),
        "of 2022",
        "a40",
    ),
    Figure(
        "A concatenation",
        f"{PUBLISHED} concatenation",
        peak,
        12 * MIB,
        jax_report(13428),
        "of 2022",
    ),
]


def fit(hardware, command):
    arguments = [
        sys.executable,
        "-m",
        "jaxplace",
        "fit",
        "--as",
        hardware,
        "--format",
        "json",
        *command.split(),
    ]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True)
    result = json.loads(done.stdout)["results"][0]
    if result["compiler"] != "cuda":
        sys.exit(f"{command} was not sized by XLA's GPU compiler. See `jaxplace hardware`.")
    return result


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    row("Program", "Figure", "Source", "Its JAX", "Published, MiB", "`fit`, MiB", "Difference")
    row(*["---"] * 7)
    for figure in FIGURES:
        ours = figure.read(fit(figure.hardware, figure.command))
        sizes = (f"{size / MIB:,.1f}" for size in (figure.published, ours))
        kind = figure.read.__name__.replace("_", " ").capitalize()
        row(figure.what, kind, figure.source, figure.jax, *sizes, f"{ours / figure.published - 1:+.0%}")


if __name__ == "__main__":
    main()
