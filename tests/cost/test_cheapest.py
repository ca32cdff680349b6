"""The search for the cheapest hardware, over a model program whose dry runs are written out by hand."""

import io
import math

import pytest

from jaxplace._hardware.chips import PRESETS, Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model import events
from jaxplace._model.kernels import PRODUCT, RUN, Schedule, ScheduleEntry, Work
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Failure, Process, Recording, Tally
from jaxplace._model.sites import Site
from jaxplace._model.verdict import Verdict
from jaxplace._report import text, verdicts
from jaxplace._search import cheapest, timing

GIB = 2**30
SITE = Site("train.py", 5)
PRICES = {"l4": Price(0.5), "l40s": Price(1), "a100-80": Price(1.5), "h100": Price(4), "b200": Price(12)}


class Training:
    """Its state is sharded, and each step ends in a collective. `tried` lists its dry runs."""

    def __init__(self, state, batch_grows=False, counts=range(1, 5000), most_devices=5000, extra=None):
        self.state, self.batch_grows, self.counts, self.most_devices = (
            state,
            batch_grows,
            counts,
            most_devices,
        )
        self.extra = extra or {}
        self.tried = []

    def __call__(self, hardware):
        self.tried.append(hardware.name)
        devices, limit = min(hardware.devices, self.most_devices), int(0.75 * hardware.chip.memory)
        if hardware.devices not in self.counts:
            crashed = Process(accelerators=["gpu:0"], failure=Failure("ValueError", SITE))
            return timing.add_to(
                Verdict(hardware, "cuda", None, "It crashed.", 0, limit), Recording([crashed]), PRICES
            )
        rows = 64 * (devices if self.batch_grows else 1)
        shape = 1, 2**16 * rows // devices, 2**13, 2**13, 1
        product = Work(PRODUCT, "kk", shape, "bfloat16", flops=2 * math.prod(shape))
        works = product, Work("all-reduce", read=GIB)
        entries = ScheduleEntry(RUN, 0, (0,)), ScheduleEntry(RUN, 0, (1, 0))
        program = Program(
            "step",
            SITE,
            (Argument("x", (rows, 8), "int32", parameter="x"),),
            devices=devices,
            kernels=Schedule((entries,), works, (SITE,), (tuple(range(devices)),)),
        )
        calls = Tally(events.Call(SITE, "step", "gpu:0", True, 1), 1000, first=1, last=2)
        process = Process(
            accelerators=["gpu:0"], compiler="cuda", complete=True, tallies={0: calls}, programs={1: program}
        )
        peak = self.state * GIB // devices + self.extra.get(hardware.chip.name, 0) * GIB
        verdict = Verdict(hardware, "cuda", peak <= limit, "", peak, limit, programs=[program])
        return timing.add_to(verdict, Recording([process]), PRICES)


def search(program, names=PRICES):
    return cheapest.search([PRESETS[name] for name in names], PRICES, program)


def shown(results):
    output = io.StringIO()
    text.print_blocks(verdicts.cheapest_blocks(results), output)
    return " ".join(output.getvalue().split())


def cost(verdict):
    return verdict.forecast.cost(verdict.forecast.run)


def test_it_finds_what_trying_everything_would_in_far_fewer_runs():
    program = Training(state=100)
    results = search(program)
    runs = len(program.tried)
    everything = [program(Hardware(PRESETS[name], n)) for name in PRICES for n in (1, 2, 4, 8)]
    fitting = [verdict for verdict in everything if verdict.fits]
    assert results[0].hardware == min(fitting, key=cost).hardware
    assert results[0].fits
    assert list(map(cost, results)) == sorted(map(cost, results))
    assert runs <= 8
    assert "cheapest" in shown(results)
    assert "b200x8" in [row.hardware.name for row in results if row.fits], "it is the fastest"


def test_only_a_row_with_a_dry_run_of_its_own_is_said_to_fit():
    program = Training(state=100)
    results = search(program, [name for name, chip in PRESETS.items() if chip.platform == "gpu"])
    assert all((row.fits is not None) == (row.hardware.name in program.tried) for row in results)
    assert {row.hardware.chip.name for row in results} >= set(PRICES)
    assert "should fit" in shown(results)


def test_a_projection_that_its_dry_run_refutes_gives_way_to_the_next():
    assert search(Training(state=100), ["a100-80", "b200"])[0].hardware.name == "a100-80x2"
    results = search(Training(state=100, extra={"a100-80": 20}), ["a100-80", "b200"])
    assert (results[0].hardware.name, results[0].fits) == ("a100-80x4", True)


def test_a_batch_that_grows_with_the_devices_is_compared_on_equal_work():
    results = search(Training(state=10, batch_grows=True), ["h100"])
    one, eight = results
    assert (one.hardware.devices, eight.hardware.devices) == (1, 8)
    assert eight.forecast.run == pytest.approx(one.forecast.run / 8, rel=0.02)
    assert "equal numbers of examples" in shown(results)


def test_a_count_that_could_not_be_sized_is_named():
    results = search(Training(state=10, counts=[1, 2]), ["h100"])
    assert "The search could not tell for h100x4. It crashed." in shown(results)


def test_a_program_for_one_device_or_for_one_mesh_gets_just_that():
    alone = Training(state=10, most_devices=1)
    assert [row.hardware.name for row in search(alone, ["h100"])] == ["h100x1"]
    assert alone.tried == ["h100x1", "h100x2"]
    assert [row.hardware.name for row in search(Training(state=10, counts=[16]), ["h100"])] == ["h100x16"]


@pytest.mark.parametrize(
    ("program", "status"),
    [(Training(state=4000), 0), (Training(state=4000, most_devices=1), 1), (Training(state=1, counts=[]), 2)],
    ids=["on many hosts", "never", "it crashes"],
)
def test_the_exit_status(program, status):
    results = search(program, ["l4", "h100"])
    assert cheapest.status(results) == status
    assert results[0].hardware.name in shown(results)
