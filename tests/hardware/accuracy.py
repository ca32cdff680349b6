"""`make accuracy`: puts `jaxplace fit` beside a table of real runs. It needs XLA's GPU compiler."""

import argparse
import importlib.metadata
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxplace._cost import margins
from jaxplace._hardware import chips
from jaxplace._trace import folder

import table

GIB = 2**30


class Pair(NamedTuple):
    """A real run, and the result that `fit --format json` gave for it."""

    run: table.Run
    result: dict
    largest_free: int = 0  # In the replay of the allocator.

    @property
    def ran(self):
        return self.run.outcome == "ran"

    @property
    def peak_is_close(self):
        return abs(self.result["peak_bytes"] - self.run.peak_bytes) <= max(
            0.03 * self.run.peak_bytes, 100 * 2**20
        )

    @property
    def peak_is_inside(self):
        slack = 2**20  # The allocator rounds each array up.
        return self.result["least_bytes"] - slack <= self.run.peak_bytes <= self.result["most_bytes"] + slack

    @property
    def is_timed(self):
        return self.ran and self.run.step_seconds > 0 and "untimed" not in self.run.tags

    @property
    def time_ratio(self):
        return (self.result["step_seconds"] or 0) / self.run.step_seconds

    @property
    def time_error(self):
        return max(self.time_ratio, 1 / self.time_ratio) - 1 if self.time_ratio else math.inf

    @property
    def time_is_inside(self):
        low, high = self.result["time_range"] or (1, 1)
        return low * self.time_ratio <= 1 <= high * self.time_ratio


def predict(run, traces):
    hardware = chips.of_kind(run.gpu, 1)
    if hardware is None:
        sys.exit(
            f"No preset is a {run.gpu or 'GPU with no name'}, so there is nothing to predict {run.name} for."
        )
    command = [sys.executable, "-m", "jaxplace", "fit", "--as", hardware.name, "--format", "json"]
    command += ["--output", str(traces / run.name)]
    # The reader's own settings of the allocator are no part of the run.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    done = subprocess.run(
        [*command, *run.arguments], env=environment | run.variables, capture_output=True, text=True
    )
    if not done.stdout:
        sys.exit(f"`fit` gave no answer for {run.name}:\n{done.stderr}")
    (result,) = json.loads(done.stdout)["results"]
    if result["compiler"] != "cuda":
        sys.exit(f"{run.name} was not sized by XLA's GPU compiler. See `jaxplace hardware`.")
    return Pair(run, result, largest_free(run, hardware, folder.load(traces / run.name)))


def largest_free(run, hardware, recording):
    """Return the replay's largest free block, when it last had as much in use as the real run ended with."""
    allocations = margins.measure(hardware, recording).use.allocations(outside=0)
    arena = allocations.arena
    moments = [(arena.in_use, arena.largest_free) for _ in allocations.steps()]
    moments.append((arena.in_use, arena.largest_free))
    return min(reversed(moments), key=lambda moment: abs(moment[0] - run.final_bytes))[1]


def describe(pair):
    run, result, _ = pair
    verdict = {True: "fits", False: "does not fit", None: "could not tell"}[result["fits"]]
    text = f"{run.name:26}{run.outcome:15}{'probably ' * result['near'] + verdict:23}"
    text += f"{result['peak_bytes'] / GIB:8.2f}"
    if run.peak_bytes:
        error = result["peak_bytes"] / run.peak_bytes - 1
        text += f"{run.peak_bytes / GIB:8.2f}{error:+8.1%}{' ' if pair.peak_is_close else '!'}"
    if pair.is_timed:
        text = (
            f"{text:89}{1000 * run.step_seconds:11.3f}{pair.time_ratio:7.2f}{' !'[not pair.time_is_inside]}"
        )
    return text.rstrip()


def memory_summary(pairs):
    """Return what the verdicts and peaks come to, and whether that is good enough."""
    failed = [pair for pair in pairs if not pair.ran]
    ran = [pair for pair in pairs if pair.ran]
    wrong = [pair.run.name for pair in failed if pair.result["fits"]]
    refused = [pair.run.name for pair in ran if not pair.result["fits"]]
    sized = [pair for pair in ran if pair.run.peak_bytes]
    close = sum(pair.peak_is_close for pair in sized)
    inside = sum(pair.peak_is_inside for pair in sized)
    alike = sum(abs(pair.largest_free - pair.run.largest_free_bytes) <= 100 * 2**20 for pair in ran)
    text = (
        f"Said to fit, of {len(failed)} runs that failed: {', '.join(wrong) or 'none'}.\n"
        f"Not said to fit, of {len(ran)} that ran: {', '.join(refused) or 'none'}.\n"
        f'{sum(pair.result["near"] for pair in pairs)} of {len(pairs)} verdicts say "probably".\n'
        f"{close} of {len(sized)} peaks are within 3% or 100 MiB, and {inside} are inside their range.\n"
        f"The largest free block is within 100 MiB of the GPU's for {alike} of the {len(ran)} that ran."
    )
    return text, not wrong and len(refused) <= 1 and close >= 0.9 * len(sized)


def time_summary(pairs):
    """Return what the step times come to."""
    timed = [pair for pair in pairs if pair.is_timed]
    errors = [pair.time_error for pair in timed] or [0]
    return (
        f"Of {len(timed)} step times, the median error is {statistics.median(errors):.0%}. "
        f"{sum(pair.time_error <= 0.1 for pair in timed)} are within 10%, "
        f"{sum(error > 0.5 for error in errors)} are off by over 1.5 times, "
        f"and {sum(pair.time_is_inside for pair in timed)} are inside their range."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    table.add_options(parser)
    parser.add_argument("--traces", type=Path, help="a folder in which to keep each dry run's trace")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    runs = table.chosen(options)
    if not runs:
        return f"No run in {options.table} matches {' or '.join(options.only)}."
    installed = importlib.metadata.version("jax")
    for gpu, jax in sorted({(run.gpu, run.jax) for run in runs}):
        print(
            f"Measured on one {gpu} with JAX {jax}. Predicted with JAX {installed}. A miss is marked with !."
        )
    print(f"{'':26}{'On the GPU':15}{'fit':23}{'GiB':>8}{'real':>8}{'':9}{'real ms':>11}{'ratio':>7}")
    pairs = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        for pair in threads.map(lambda run: predict(run, options.traces or Path(scratch)), runs):
            print(describe(pair), flush=True)
            pairs.append(pair)
    text, is_good = memory_summary(pairs)
    print(f"\n{text}\n{time_summary(pairs)}")
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
