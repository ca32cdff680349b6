"""A step's and a run's time, from recordings that are written out by hand."""

import dataclasses

import pytest

from jaxplace._cost import runs
from jaxplace._hardware.chips import parse
from jaxplace._hardware.prices import Price
from jaxplace._model import events
from jaxplace._model.findings import Finding
from jaxplace._model.kernels import COPY, RUN, WHILE_LOOP, Schedule, ScheduleEntry, Work
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Process, Tally
from jaxplace._model.sites import Site
from jaxplace._model.times import Forecast, TimeShare, Timing
from jaxplace._report import times
from jaxplace._report.overheads import priced

H100 = parse("h100x2")


def at(line):
    return Site("train.py", line)


def taking(seconds, size, arguments=()):
    """A program that is known to take that long."""
    timing = Timing(seconds, 0, 0, (TimeShare("memory", at(1), seconds, work="copy"),), (), (), False)
    return Program("f", at(1), arguments, argument_bytes=size, timing=timing)


def copying(nbytes, *loop):
    """A program that is one copy, perhaps in a loop."""
    blocks = [(ScheduleEntry(RUN, 0, (0,)),), *([loop] if loop else [])]
    schedule = Schedule(tuple(blocks), (Work(COPY, read=nbytes, written=nbytes),), (at(1),))
    return Program("f", at(1), argument_bytes=nbytes, kernels=schedule)


def call(line, name, program, count, during=(10, 20), kind=events.Call):
    return Tally(kind(at(line), name, "gpu:0,1", True, program), count, first=during[0], last=during[1])


def recorded(*more, step=0.5, length=1000):
    """Ten steps of a longer loop, after a set-up of two seconds."""
    arguments = (
        Argument("state", (4096, 4096), "float32", nbytes=2**26, reused=True, parameter="state"),
        Argument("tokens", (64, 2048), "int32", parameter="tokens"),
        Argument("key", (2,), "uint32", parameter="key"),
    )
    tallies = [
        call(2, "init", 2, 1, during=(1, 1)),
        call(5, "step", 1, 10),
        call(5, "step", 1, 990, kind=events.SkippedCall),
        Tally(events.ShortenedLoop(at(4), length, 10)),
        *more,
    ]
    programs = {1: taking(step, 10**9, arguments), 2: taking(2, 1), 3: taking(0.1, 1)}
    return Process(
        accelerators=["gpu:0", "gpu:1"], compiler="cuda", tallies=dict(enumerate(tallies)), programs=programs
    )


def test_a_run_counts_the_steps_that_were_skipped_and_costs_its_device_hours():
    found = runs.forecast(recorded(), H100, Price(3.6))
    assert (found.step, found.steps, found.run) == (pytest.approx(0.5), 1000, pytest.approx(502))
    assert (found.examples, found.examples_from) == (64, "tokens")
    described = times.as_json(found)
    assert (described["run_cost"], described["examples_per_second"]) == pytest.approx((1.004, 128))


def test_an_endless_run_has_a_step_but_no_time_or_cost():
    described = times.as_json(runs.forecast(recorded(length=None), H100, Price(3.6)))
    assert described["step_seconds"] == pytest.approx(0.5)
    assert (described["run_seconds"], described["run_cost"], described["run_steps"]) == (None, None, None)


def test_a_step_has_its_other_programs_but_not_a_rare_evaluation():
    metrics = call(6, "metrics", 3, 10), call(6, "metrics", 3, 990, kind=events.SkippedCall)
    evaluation = call(8, "evaluate", 2, 2), call(8, "evaluate", 2, 8, kind=events.SkippedCall)
    found = runs.forecast(recorded(*metrics, *evaluation), H100)
    assert (found.step, found.run) == pytest.approx((0.6, 600 + 2 + 10 * 2))
    assert {stage.function: (stage.calls, stage.in_step) for stage in found.stages}["evaluate"] == (10, False)


def test_a_download_at_some_steps_counts_for_those_that_were_skipped_too():
    download = Tally(events.Read(at(6), "gpu:0", "host"), 2, 2 * round(2.1e9), syncs=2, first=11, last=19)
    found = runs.forecast(recorded(download), H100)  # A second, at two steps in ten.
    assert (found.step, found.run) == pytest.approx((0.5, 502 + 200), rel=0.001)


def test_an_upload_is_hidden_until_it_is_the_slower_or_the_host_waits():
    def step_with(seconds, *more, during=(10, 20)):
        nbytes = round(10 * seconds * 7.5e9)  # NumPy's uploads reached 7.5 GB/s on the H200's host.
        upload = Tally(events.Upload(at(5), "host", "gpu:0,1"), 10, nbytes, first=during[0], last=during[1])
        return runs.forecast(recorded(upload, *more), H100).step

    read = Tally(events.Read(at(6), "gpu:0", "host"), 10, 40, syncs=10, first=10, last=21)
    assert step_with(0.2) == pytest.approx(0.5)
    assert step_with(0.8) == pytest.approx(0.8, rel=0.001)
    assert step_with(0.2, read) == pytest.approx(0.7, rel=0.001)
    assert step_with(0.8, during=(2, 3)) == pytest.approx(0.5), "that was the weights, before the loop"


def test_python_between_calls_is_hidden_until_it_is_the_slower_or_the_host_waits():
    def with_python(seconds, *more):
        early = Tally(
            events.PythonWork(at(5), "step", 3), seconds=9.0, count=1
        )  # Fewer samples are less true.
        later = Tally(events.PythonWork(at(5), "step", 8), seconds=seconds, count=1)
        found = runs.forecast(recorded(early, later, *more), H100)
        return found.step, found.python_seconds

    read = Tally(events.Read(at(6), "gpu:0", "host"), 10, 40, syncs=10, first=10, last=21)
    assert with_python(0.2) == pytest.approx((0.5, 0))
    assert with_python(0.8) == pytest.approx((0.8, 0.3), rel=0.001)
    assert with_python(0.2, read) == pytest.approx((0.7, 0.2), rel=0.001)


def test_the_same_recording_is_timed_for_another_chip():
    process = recorded()
    process.programs[1] = copying(10**10)
    slow, fast = (runs.forecast(process, parse(name)) for name in ("l4x2", "h200x2"))
    assert slow.step / fast.step == pytest.approx(4800 / 300, rel=0.01)
    assert slow.spread[0] < fast.spread[0] < 1 < fast.spread[1] < slow.spread[1], (
        "nothing was measured on an L4"
    )


def test_a_loop_of_eager_operations_has_a_step():
    def eager(line, name, count, during=(10, 20)):
        return Tally(events.Call(at(line), name, "gpu:0"), count, first=during[0], last=during[1])

    setting_up = eager(1, "zeros", 7, during=(1, 2))
    tallies = [
        setting_up,
        eager(3, "dot", 500),
        eager(3, "add", 1500),
        eager(4, "mean", 500),
        eager(6, "max", 5),
    ]
    found = runs.forecast(Process(accelerators=["gpu:0"], tallies=dict(enumerate(tallies))), H100)
    # An eager addition took 100 µs on the H200's host.
    assert (found.steps, found.step, found.run) == pytest.approx((500, 5e-4, 0.2512))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.7214, "0.72 s"),
        (0.00953, "9.5 ms"),
        (4.2e-5, "42 us"),
        (34.9, "35 s"),
        (502, "8.4 min"),
        (7.2e4, "20 h"),
        (1e7, "120 days"),
    ],
)
def test_a_prediction_is_rounded(seconds, text):
    assert times.duration(seconds) == text


def test_findings_are_ranked_by_their_share_of_a_step_and_the_negligible_left_out():
    def finding(rule, line):
        return Finding(rule, "train.py", line, "It happened.", "", "")

    forecast = Forecast(
        1.0,
        None,
        None,
        (1, 1),
        False,
        overheads={("train.py", 1): 1e-4, ("train.py", 2): 0.05, ("train.py", 3): 0.3},
    )
    found = [
        finding("sync-in-loop", 1),
        finding("eager-loop", 2),
        finding("repeated-upload", 3),
        finding("missing-donation", 4),
    ]
    ranked = priced(found, forecast)
    assert [each.line for each in ranked] == [3, 2, 4]
    assert ranked[0].message == "It happened. Here that costs up to 0.30 s a step, or 30% of it."


@pytest.mark.parametrize(("calls", "is_known"), [(1, True), (100, False)])
def test_a_loop_of_unknown_length_outside_the_step_leaves_the_run_unknown_if_it_matters(calls, is_known):
    process = recorded(call(9, "generate", 4, calls, during=(30, 31)))
    process.programs[4] = copying(15 * 10**10, ScheduleEntry(WHILE_LOOP, 0, (0,), None))
    process.programs[4] = dataclasses.replace(process.programs[4], argument_bytes=1)  # It is not the step.
    described = times.as_json(runs.forecast(process, H100))
    assert (described["step_seconds"], described["run_seconds"] is not None) == (pytest.approx(0.5), is_known)
    assert "its length is not known" in described["untimed"][0]["message"]
