"""The search for the cheapest hardware, over a model program whose dry runs are written out by hand."""

import math

import pytest
from search.models import GIB, PRICES, SITE, Machine, crash, training

from jaxplace._hardware.chips import PRESETS
from jaxplace._model.kernels import PRODUCT, RUN, Schedule, ScheduleEntry, Work
from jaxplace._report import verdicts
from jaxplace._search import cheapest
from jaxplace._trace import answers


def sharded(state, batch_grows=False, counts=range(1, 5000), most_devices=5000, extra=None, cores=1, **run):
    """Return a machine with a program whose state is sharded, and whose steps end in a collective."""

    def model(job):
        hardware = job.candidate.hardware
        if hardware.devices not in counts:
            return crash()
        devices = min(hardware.devices, most_devices)
        rows = 64 * (devices if batch_grows else 1)
        shape = 1, 2**16 * rows // devices, 2**13, 2**13, 1
        product = Work(PRODUCT, "kk", shape, "bfloat16", flops=2 * math.prod(shape))
        works = product, Work("all-reduce", read=GIB)
        entries = ScheduleEntry(RUN, 0, (0,)), ScheduleEntry(RUN, 0, (1, 0))
        kernels = Schedule((entries,), works, (SITE,), (tuple(range(devices)),))
        peak = state / devices + (extra or {}).get(hardware.chip.name, 0)
        return training(peak, batch=(rows, 8), devices=devices, kernels=kernels, **run)

    return Machine(model, cores)


def search(machine, names=PRICES):
    return machine.answer(",".join(names), "train.py", is_cheapest=True)


def tried(machine):
    return [job.candidate.hardware.name for job in machine.jobs]


def shown(machine):
    return " ".join(machine.report.split())


def cost(verdict):
    return verdict.forecast.cost(verdict.forecast.run)


def test_it_finds_what_trying_everything_would_in_far_fewer_runs():
    machine = sharded(state=100)
    results = search(machine)
    everything = sharded(state=100).answer(
        ",".join(f"{c}x{n}" for c in PRICES for n in (1, 2, 4, 8)), "train.py"
    )
    assert results[0].hardware == min((verdict for verdict in everything if verdict.fits), key=cost).hardware
    assert (results[0].fits, results[0].is_best) == (True, True)
    assert list(map(cost, results)) == sorted(map(cost, results))
    assert len(machine.jobs) <= 8
    assert "cheapest" in shown(machine)
    assert [row.hardware.name for row in results if row.is_fastest] == ["b200x8"]


def test_more_cores_give_the_same_answer_in_fewer_rounds():
    one, four = sharded(state=100), sharded(state=100, cores=4)
    assert verdicts.as_json(search(one)) == verdicts.as_json(search(four))
    assert len(four.waves) <= len(one.waves) / 2


def test_only_a_row_with_a_dry_run_of_its_own_is_said_to_fit():
    machine = sharded(state=100)
    results = search(machine, [name for name, chip in PRESETS.items() if chip.platform == "gpu"])
    assert all((row.fits is not None) == (row.hardware.name in tried(machine)) for row in results)
    assert {row.hardware.chip.name for row in results} >= set(PRICES)
    assert "should fit" in shown(machine)


def test_a_chip_that_was_ruled_out_is_kept_with_the_stored_answer(tmp_path):
    machine = sharded(state=50, most_devices=1)
    results = search(machine, ["l4", "h100"])
    assert "l4x1" not in tried(machine)
    answers.save(tmp_path, verdicts.as_json(results), [tmp_path], is_choice=True)
    stored = [(each.hardware, each.fits, each.ruled_out, each.is_cheapest) for each in answers.load(tmp_path)]
    assert stored == [("h100x1", True, False, True), ("l4x1", None, True, False)]


def test_a_projection_that_its_dry_run_refutes_gives_way_to_the_next():
    assert search(sharded(state=100), ["a100-80", "b200"])[0].hardware.name == "a100-80x2"
    results = search(sharded(state=100, extra={"a100-80": 30}), ["a100-80", "b200"])
    assert (results[0].hardware.name, results[0].fits) == ("a100-80x4", True)


def test_a_batch_that_grows_with_the_devices_is_compared_on_equal_work():
    machine = sharded(state=10, batch_grows=True)
    one, eight = search(machine, ["h100"])
    assert (one.hardware.devices, eight.hardware.devices) == (1, 8)
    assert eight.forecast.run == pytest.approx(one.forecast.run / 8, rel=0.02)
    assert "equal work: 64,000 examples" in shown(machine)


def test_a_count_that_could_not_be_sized_is_named():
    machine = sharded(state=10, counts=[1, 2])
    search(machine, ["h100"])
    assert "The search could not tell for h100x4. The program raised ValueError" in shown(machine)


def test_a_program_for_one_device_or_for_one_mesh_gets_just_that():
    alone = sharded(state=10, most_devices=1)
    assert [row.hardware.name for row in search(alone, ["h100"])] == ["h100x1"]
    assert tried(alone) == ["h100x1", "h100x2"]
    assert [row.hardware.name for row in search(sharded(state=10, counts=[16]), ["h100"])] == ["h100x16"]


@pytest.mark.parametrize(
    ("options", "status"),
    [({}, 0), ({"most_devices": 1}, 1), ({"counts": []}, 2)],
    ids=["on many hosts", "never", "it crashes"],
)
def test_the_exit_status(options, status):
    machine = sharded(state=4000, **options)
    results = search(machine, ["l4", "h100"])
    assert machine.status == status
    assert results[0].hardware.name in shown(machine)


@pytest.mark.parametrize(("price", "expected"), [(1, "a100-80x2"), (1.3, "")])
def test_other_hardware_is_called_cheaper_only_beyond_the_error(monkeypatch, price, expected):
    machine = sharded(state=100)
    here, there = machine.answer("h100x2,a100-80x2", "train.py")
    break_even = PRICES["h100"].dollars * here.forecast.run / there.forecast.run
    monkeypatch.setitem(PRICES, "a100-80", PRICES["h100"]._replace(dollars=0.75 * price * break_even))
    machine = sharded(state=100)
    machine.answer("h100x2", "train.py")
    found = cheapest.cheaper(machine.runs, machine.rows[0], [PRESETS["a100-80"]], at_any_count=False)
    assert found[0] == expected
    assert tried(machine) == ["h100x2", "a100-80x2"]


def test_a_brief_run_is_never_the_proof_that_a_program_fits():
    machine = sharded(state=100, is_cut=True)
    fitting = {row.hardware for row in search(machine) if row.fits}
    assert fitting
    assert fitting <= {job.candidate.hardware for job in machine.jobs if not job.is_brief}
