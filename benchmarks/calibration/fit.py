"""Fits the time model's constants, and writes src/jaxplace/_hardware/rates.toml. It needs SciPy, and no JAX.

    python benchmarks/calibration/fit.py TABLES [--traces FOLDER]

TABLES is the folder of the public tables. With the traces that `make accuracy ARGS="--traces FOLDER"` keeps,
it also fits again without each program in turn, and prints that program's predicted step beside the real one.
"""

import argparse
import collections
import copy
import math
import random
import re
import statistics
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import records
import tables
from scipy.optimize import least_squares

from jaxplace._cost import compiling, runs, timing
from jaxplace._cost import kernels as models
from jaxplace._cost.kernels import products
from jaxplace._hardware import chips, rates
from jaxplace._trace import folder

sys.path.append(str(Path(__file__).parents[2] / "tests/hardware"))
import table

START = Path(__file__).with_name("start.toml").read_text()
STARTS = tomllib.loads(START)
H200 = chips.parse("h200")
# The tables that are fitted together, in this order, and the kinds of measurement that bear on them.
STAGES = {
    "fusion|operations|scatter": "elementwise reduction transpose copy scatter",
    "product (types|tuned|wide|h200)": "product",
    "convolution": "convolution",
    "attention .*": "attention",
    "sort": "sort",
    "fft": "fft",
    "solver .*": "solver",
    "launch": "step",
    "compile": "compile",
}
TABLE_WEIGHT = 200  # Of all of a table's rows together, where a program has 1.
ROWS = 1500  # Of each chip's products, which is plenty for a dozen constants.
PULL = 0.1  # Of each constant towards its start.
OUTLYING = 0.05  # Beyond this, an error counts by its size and not by its square.


class Sample(NamedTuple):
    """A measured time, and how to predict it."""

    kind: str
    source: str  # The program that it is from.
    predict: Callable[[], float]
    seconds: float
    weight: float

    @property
    def error(self):
        return math.log(self.predict() / self.seconds)


def program_of(script):
    """Return the name under which a program's runs are left out together, with those of its edited form."""
    return Path(script).stem.removesuffix("_fixed")


def samples_of_records():
    """Yield the H200's kernels, its steps and its compiles."""
    loaded = records.load()
    runs_of = collections.Counter(program_of(record.get("program", name)) for name, record in loaded.items())
    for name, record in loaded.items():
        source = program_of(record.get("program", name))
        is_single = name == records.SINGLES
        weight = 1 / runs_of[source]  # A single operation counts as much as a program.
        for each in records.measurements(name, record):
            if each.share >= 0.002:
                yield _of_kernels(each, source, weight * each.share**0.9)
        for schedule, seconds in records.steps(record):
            yield Sample("step", source, lambda s=schedule: timing.predict(s, H200).seconds, seconds, weight)
        if not is_single:
            found = list(records.schedules(record).values())
            seconds = record["first_step_seconds"]
            yield Sample("compile", source, lambda s=found: sum(map(compiling.seconds, s)), seconds, weight)
    for each in records.UNPROFILED:
        yield _of_kernels(each, each.record, 1)


def _of_kernels(measurement, source, weight):
    def predict():
        return sum(
            n * sum(models.time(work, H200.chip, measurement.footprint)[:2])
            for work, n in measurement.works.items()
        )

    main = max(measurement.works, key=lambda work: measurement.works[work] * (work.flops + work.read))
    return Sample(main.kind, source, predict, measurement.seconds, weight)


def start_of(name):
    return STARTS.get(name) or STARTS[re.sub(r"^(NVLink|PCIe)", "LINK", name.split()[0]) + " CHIP"]


def fit(names, samples):
    """Set the constants of these tables to those that best predict the samples."""
    keys = [(name, key) for name in names for key in start_of(name)]
    start = np.log([start_of(name)[key] for name, key in keys])
    weights = np.sqrt([sample.weight for sample in samples])

    def residuals(logarithms):
        for (name, key), value in zip(keys, np.exp(logarithms), strict=True):
            rates.TABLES[name][key] = float(value)
        errors = np.array([sample.error for sample in samples])
        return np.r_[weights * errors / (1 + (errors / OUTLYING) ** 2) ** 0.25, PULL * (logarithms - start)]

    residuals(least_squares(residuals, start, x_scale=0.3, max_nfev=25, ftol=1e-4).x)


def fit_records(samples, only=None):
    """Fit all that the H200's runs bear on, or `only` the stages with one of these kinds."""
    for pattern, kinds in STAGES.items():
        if only is None or only & {*kinds.split()}:
            chosen = [sample for sample in samples if sample.kind in kinds.split()]
            fit([name for name in rates.TABLES if re.fullmatch(pattern, name)], chosen)
    by_kind = collections.defaultdict(list)
    for sample in samples:
        if sample.source:
            by_kind["other" if sample.kind == "step" else sample.kind].append(sample)
    for kind in rates.TABLES["error"].keys() & by_kind.keys():
        rates.TABLES["error"][kind] = math.exp(quantile(by_kind[kind], 0.9))


def quantile(samples, share):
    """Return the size of error that this share of the samples' weight is within."""
    errors, weights = np.array(sorted((abs(sample.error), sample.weight) for sample in samples)).T
    return float(errors[np.searchsorted(np.cumsum(weights), share * weights.sum())])


def fit_tables(rows):
    """Fit each chip's tables. Return the H200's samples, which are fitted together with its runs."""
    by_table = collections.defaultdict(list)
    for row in rows:
        if not row.is_left_out:
            by_table[row.table].append(row)
    rates.TABLES.update({name: dict(start_of(name)) for name in by_table})
    samples = {}
    for name, found in by_table.items():
        found = random.Random(0).sample(found, min(len(found), ROWS))
        samples[name] = [
            Sample(row.work.kind, "", row.predicted, row.seconds, TABLE_WEIGHT / len(found)) for row in found
        ]
    for name in sorted(samples, key=lambda name: not name.startswith("product")):
        fit([name], samples[name])
    for kind in {name.rpartition(" ")[0] for name in samples if name.startswith("PCIe")}:
        hosts = [rates.TABLES[name] for name in samples if name.startswith(kind)]
        rates.TABLES[kind] = {key: statistics.geometric_mean(each[key] for each in hosts) for key in hosts[0]}
    linked = [sample for name, found in samples.items() if name.startswith("NVLink") for sample in found]
    rates.TABLES["error"]["collectives"] = math.exp(quantile(linked, 0.9))
    return [sample._replace(weight=sample.weight / 5) for sample in samples["product h200"]]


def fit_corrections(rows):
    """Fit each chip's grid of corrections to what the model of products leaves, by its median."""
    for chip in sorted({row.chip for row in rows if row.table.startswith("product")}):
        found = [row for row in rows if row.table == f"product {chip}" and not row.is_left_out][::4]
        errors = np.array([100 * math.log(row.seconds / row.predicted()) for row in found])
        basis = np.zeros((len(found), products.GRID**3))
        for number, row in enumerate(found):
            for point, weight in products.grid_weights(row.work):
                basis[number, point] = weight
        weights = np.ones(len(found))
        for _ in range(5):
            weighted = basis.T * weights
            grid = np.linalg.solve(weighted @ basis + 3 * np.eye(len(weighted)), weighted @ errors)
            weights = 1 / np.maximum(abs(basis @ grid - errors) / 2, 1)
        rates.CORRECTIONS[chip] = [round(percent) for percent in grid]


def write():
    """Write the constants, under the comments of start.toml."""
    text = "# The constants of the time model. benchmarks/calibration/fit.py writes this file.\n"
    for section in START.split("\n\n")[1:]:
        title = re.match(r'\["?([^]"]+)', section)
        if title is None:
            text += f"\n{section}\n"
            continue
        pattern = title[1].replace("LINK ", "(NVLink|PCIe) ").replace("CHIP", "(?!types|tuned|wide).*")
        for number, name in enumerate(sorted(name for name in rates.TABLES if re.fullmatch(pattern, name))):
            heading, *lines = section.strip().split("\n")
            text += f"\n{heading.replace(title[1], name)}\n"
            for line in lines:
                key, _, rest = line.partition(" = ")
                comment = "" if number else "".join(rest.partition("  #")[1:])
                value = rates.TABLES[name][key.strip('"')]
                text += f"{key} = {value:.4g}{comment}\n"
    text += (
        "\n# What is left of each GPU's 16-bit products, in percent, on a grid of shapes.\n\n[corrections]\n"
    )
    text += "".join(f"{chip} = {grid}\n" for chip, grid in rates.CORRECTIONS.items())
    Path(rates.__file__).with_name("rates.toml").write_text(text)


def judge_tables(rows):
    """Print the median error on the rows that were left out."""
    errors = collections.defaultdict(list)
    for row in rows:
        if row.is_left_out:
            ratio = row.predicted() / row.seconds
            kind = row.work.kind if row.devices > 1 else row.table.split()[0]
            errors[kind, row.chip].append(max(ratio, 1 / ratio) - 1)
            errors[kind, "all"].append(errors[kind, row.chip][-1])
    for (kind, chip), found in sorted(errors.items()):
        print(f"{kind:16}{chip:12}{len(found):7,} rows left out, median error {statistics.median(found):.1%}")


def judge_programs(samples, traces):
    """Print each run's predicted step, from constants that were fitted without its program."""
    fitted = copy.deepcopy(rates.TABLES)
    timed = [run for run in table.read(table.H200) if run.step_seconds and "untimed" not in run.tags]
    forecasts = {}
    for source in dict.fromkeys(program_of(run.arguments[0]) for run in timed):
        kinds = {sample.kind for sample in samples if sample.source == source}
        fit_records([sample for sample in samples if sample.source != source], kinds - {"compile"})
        for run in (run for run in timed if program_of(run.arguments[0]) == source):
            process = max(folder.load(traces / run.name).processes, key=lambda each: len(each.programs))
            forecasts[run.name] = source, run.step_seconds, runs.forecast(process, H200)
        rates.TABLES.update(copy.deepcopy(fitted))
    # The speed of the host's Python rests on the programs that it holds up, so each gets that of the others.
    speeds = [
        (source, 1 + (real - forecast.step) / forecast.python_seconds)
        for source, real, forecast in forecasts.values()
        if forecast.python_seconds > forecast.step / 4
    ]
    errors, inside = [], 0
    for name, (source, real, forecast) in forecasts.items():
        speed = statistics.median([speed for other, speed in speeds if other != source] or [1])
        ratio = (forecast.step + (speed - 1) * forecast.python_seconds) / real
        low, high = forecast.spread
        errors.append(max(ratio, 1 / ratio) - 1)
        inside += low * ratio <= 1 <= high * ratio
        print(f"{name:26}{1000 * real:10.3f} ms, predicted x {ratio:.2f} ({low:.2f} to {high:.2f})")
    print(f"The median error is {statistics.median(errors):.1%}, and the worst {max(errors):.0%}.")
    print(f"{inside} of {len(errors)} are inside their range.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--traces", type=Path)
    options = parser.parse_args()
    rates.TABLES.clear()
    rates.CORRECTIONS.clear()
    rates.TABLES.update({name: dict(each) for name, each in STARTS.items() if "CHIP" not in name})
    rows = list(tables.read(options.tables))
    samples = [*fit_tables(rows), *samples_of_records()]
    fit_records(samples)
    fit_corrections(rows)
    write()
    judge_tables(rows)
    if options.traces:
        judge_programs(samples, options.traces)


if __name__ == "__main__":
    main()
