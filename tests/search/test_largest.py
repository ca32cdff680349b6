"""The search for the largest number that fits."""

import json
import random

import pytest
from search.models import GIB, Machine, training

from jaxplace._model.verdict import Verdict
from jaxplace._report import verdicts


def number_of(job):
    return int(job.candidate.command[-1])


@pytest.mark.parametrize("seed", range(30))
def test_the_search_is_right_and_quick(seed):
    draw, numbers = random.Random(seed), range(8, 513, 8)
    fixed, item, floor = draw.uniform(0, 70), draw.uniform(0.01, 1), draw.uniform(0, 40)

    def peak(number):
        return fixed + item * max(number, floor)

    machine = Machine(lambda job: training(peak(number_of(job))))
    (verdict,) = machine.answer("h100", "train.py", "{}", numbers=numbers)
    fitting = [number for number in numbers if peak(number) * GIB <= verdict.limit_bytes]
    assert verdict.search.largest == max(fitting, default=None)
    assert len(machine.jobs) <= 6


@pytest.mark.parametrize(
    ("numbers", "largest", "safe"), [((1, 500), 90, 75), ((80, 99), 90, None), ((1, 60), 59, 59)]
)
def test_a_search_gives_a_safe_number_beside_the_largest(numbers, largest, safe, monkeypatch):
    def judge(candidate, trial):
        number = int(candidate.command[-1])
        peak = 100 + 10 * number
        return Verdict(candidate.hardware, "cuda", peak <= 1000, "", peak, 1000, most_bytes=peak + 2 * number)

    machine = Machine(lambda job: training(1))
    monkeypatch.setattr(machine.runs, "_judge", judge)
    (verdict,) = machine.answer("h100", "train.py", "{}", numbers=range(*numbers))
    assert (verdict.search.largest, verdict.search.safe) == (largest, safe)


def test_only_the_winner_runs_to_its_end():
    machine = Machine(lambda job: training(number_of(job), is_cut=job.is_brief))
    (verdict,) = machine.answer("l4", "train.py", "{}", numbers=range(4, 65, 4))
    assert [number_of(job) for job in machine.jobs if not job.is_brief] == [verdict.search.largest]
    assert (verdict.fits, verdict.condition) == (True, "")


def test_a_peak_that_only_a_whole_run_reaches_decides_the_answer():
    machine = Machine(lambda job: training(number_of(job) * (1 if job.is_brief else 2), is_cut=job.is_brief))
    (verdict,) = machine.answer("l4", "train.py", "{}", numbers=range(4, 65, 4))
    assert (verdict.fits, verdict.search.largest) == (True, 8)


def test_each_trial_has_its_speed_and_the_cost_of_equal_work():
    def model(job):
        return training(number_of(job), seconds=1 + number_of(job) / 8, batch=(number_of(job), 8))

    machine = Machine(model)
    results = machine.answer("l4", "train.py", "{}", numbers=range(4, 65, 4))
    trials = {
        trial["number"]: trial for trial in json.loads(verdicts.as_json(results))["results"][0]["trials"]
    }
    assert [number for number, trial in trials.items() if trial["best"]] == [results[0].search.largest]
    for number, trial in trials.items():
        if trial["fits"]:
            assert trial["examples_per_second"] == pytest.approx(number / (1 + number / 8))
            assert trial["work_seconds"] == pytest.approx(trial["work_amount"] / trial["examples_per_second"])
        else:
            assert trial["work_cost"] is None
    assert machine.report.split()[:8] == [
        "number",
        "verdict",
        "peak",
        "limit",
        "step",
        "examples/s",
        "time",
        "cost",
    ]
