"""Holds predicted times to what an H200 took, from the real HLO in benchmarks/calibration/h200.

The constants were fitted to these records, so this guards against a change that breaks a model or leaves
rates.toml behind. docs/time.md has the errors with programs left out of the fit.
"""

import importlib.util
import statistics
from pathlib import Path

import pytest

from jaxplace._compile import hlo
from jaxplace._cost import compiling, ranges, schedule, timing
from jaxplace._hardware.chips import parse

H200 = parse("h200")
_spec = importlib.util.spec_from_file_location(
    "records", Path(__file__).parents[2] / "benchmarks/calibration/records.py"
)
records = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(records)


@pytest.fixture(scope="module")
def loaded():
    return records.load()


def error(predicted, measured):
    return max(predicted / measured, measured / predicted) - 1


@pytest.mark.parametrize(
    ("names", "median", "worst"),
    [
        ("product", 0.1, 1),
        ("convolution", 0.2, 2),
        ("attention", 0.06, 0.2),
        ("elementwise random", 0.12, 0.4),
        ("sum softmax argmax standardize cumsum", 0.2, 1.2),
        ("transpose", 0.3, 1),
        ("gather", 0.2, 0.6),
        ("scatter", 0.3, 2),
        ("sort argsort top", 0.12, 0.35),
        ("fft", 0.1, 0.2),
        ("cholesky lu qr eigh svd triangular", 0.12, 0.7),
    ],
)
def test_single_operations(loaded, names, median, worst):
    record = loaded[records.SINGLES]
    programs = {program["name"]: program["hlo"] for program in record["programs"]}
    errors = {}
    for case in record["cases"]:
        name = f"jit_case{case['index']}"
        if case["name"].split()[0] in names.split() and "seconds" in case:
            # A short one waits for the host, so only the profiler saw its time.
            on_device = sum(kernel["seconds"] for kernel in record["kernels"] if kernel["program"] == name)
            measured = case["seconds"] if case["seconds"] > records.TIMED_WHOLE else on_device
            errors[case["name"]] = error(timing.seconds(hlo.read(programs[name]), H200), measured)
    assert statistics.median(errors.values()) < median, errors
    assert max(errors.values()) < worst, errors


def test_loops_of_tiny_kernels_wait_for_the_host(loaded):
    steps = list(records.steps(loaded[records.SINGLES]))
    assert len(steps) == 5
    assert max(error(timing.predict(found, H200).seconds, seconds) for found, seconds in steps) < 0.35


def test_whole_steps_and_their_compiles(loaded):
    errors, compiles, inside = {}, [], []
    for name, record in loaded.items():
        for found, seconds in records.steps(record) if name != records.SINGLES else ():
            predicted = timing.predict(found, H200)
            errors[name] = error(predicted.seconds, seconds)
            low, high = ranges.of(predicted.parts, H200.chip, False)
            inside.append(low <= seconds / predicted.seconds <= high)
            compiles.append(error(compiling.seconds(found), record["first_step_seconds"]))
    assert len(errors) >= 25
    assert statistics.median(errors.values()) < 0.05, errors
    assert max(errors.values()) < 0.25, errors
    assert statistics.mean(inside) >= 0.9
    assert statistics.median(compiles) < 0.5


def test_a_kernel_is_not_timed_by_its_name(loaded):
    text = loaded["kmeans"]["programs"][0]["hlo"]
    renamed = text.replace("input_reduce_fusion", "a").replace("%fused_", "%b").replace("%loop_", "%c")
    assert renamed != text
    assert schedule.of(hlo.read(renamed)) == schedule.of(hlo.read(text))


@pytest.mark.parametrize(
    "pair", ["deep_nnx deep_nnx_fixed", "wave_solver wave_solver_fixed", "llama_scan llama_scan-dots"]
)
def test_an_edit_changes_the_time_by_the_ratio_that_was_measured(loaded, pair):
    predicted, measured = [], []
    for record in map(loaded.get, pair.split()):
        predicted.append(max(timing.predict(s, H200).seconds for s in records.schedules(record).values()))
        measured.append([seconds for seconds, count in record["rounds"] if count][-1])
    assert predicted[1] / predicted[0] == pytest.approx(measured[1] / measured[0], rel=0.1)
