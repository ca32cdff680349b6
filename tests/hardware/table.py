"""Reads and writes a table of what programs did on a real GPU, one run a row."""

import csv
import shlex
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
H200 = HERE / "h200.csv"


class Run(NamedTuple):
    """One run of one program, alone on the GPU. A figure that was not measured is 0."""

    name: str
    command: str  # A program in `measured/`, or one by its path from the root, and its arguments.
    environment: str = ""  # As `NAME=value NAME=value`.
    tags: str = ""  # `quick` is for CI. `untimed` is a program too short or too odd to judge times by.
    gpu: str = ""  # As `device_kind` has it.
    jax: str = ""
    outcome: str = ""  # `ran`, `out of memory`, or `failed`.
    line: int = 0  # At which the program got the error. That may be a later read of the array that failed.
    peak_bytes: int = 0  # The most in use during a step, once all was compiled.
    highest_bytes: int = 0  # The most in use at any time, which includes the autotuner's buffers.
    final_bytes: int = 0  # In use at the end.
    largest_free_bytes: int = 0  # The largest free block then.
    step_seconds: float = 0.0  # In the later of two rounds, since a chip slows under sustained load.

    @property
    def arguments(self):
        program, *rest = shlex.split(self.command)
        return [str(ROOT / program if "/" in program else HERE / "measured" / program), *rest]

    @property
    def variables(self):
        return dict(word.split("=", 1) for word in shlex.split(self.environment))


def read(path):
    with open(path, newline="") as file:
        return [
            Run(**{name: Run.__annotations__[name](text) for name, text in row.items() if text})
            for row in csv.DictReader(file)
        ]


def write(path, runs):
    with open(path, "w", newline="") as file:
        rows = ([value or "" for value in run] for run in runs)
        csv.writer(file, lineterminator="\n").writerows([Run._fields, *rows])


def add_options(parser):
    parser.add_argument("--table", type=Path, default=H200, help="by default, the H200's")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the runs whose names or tags have any of these"
    )


def chosen(options):
    runs = read(options.table)
    return [run for run in runs if any(word in f"{run.name} {run.tags}" for word in options.only)]
