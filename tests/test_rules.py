"""Findings from lists of events. None of this needs JAX."""

from jaxplace._findings import find
from jaxplace._model import events
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Frame, Site

from support import python

MIB = 2**20
HERE, THERE = Site("train.py", 7, source="x = f(x)"), Site("train.py", 9)


def found(*tallies):
    return find(Recording([Process(tallies=dict(enumerate(tallies)))]))


def test_a_repeated_upload_must_be_worth_fixing():
    (finding,) = found(Tally(events.Reupload(HERE), count=4, nbytes=4 * MIB))
    assert (finding.rule, finding.line, finding.count) == ("repeated-upload", 7, 4)
    assert not found(Tally(events.Reupload(HERE), count=3, nbytes=3 * MIB))
    assert not found(Tally(events.Reupload(HERE._replace(ignores=("*",))), count=4, nbytes=4 * MIB))


def test_an_array_that_is_used_after_its_move_was_not_staged():
    moved = events.NewArrayMoved(HERE, THERE, "gpu:0", "cpu:0")
    assert [finding.related[0].line for finding in found(Tally(moved, nbytes=8 * MIB))] == [9]
    assert not found(Tally(moved, nbytes=8 * MIB), Tally(events.MovedArrayUsed(HERE, moved), nbytes=8 * MIB))


def test_a_stalls_remedy_goes_by_the_statement_and_the_library():
    def remedy(site):
        (finding,) = found(Tally(events.WaitForLatest(site, "step", THERE, True, 1, 9), count=20))
        return finding.remedy

    assert "jaxplace.check" in remedy(HERE._replace(source="assert(x > 0)"))
    assert "jaxplace.check" not in remedy(HERE._replace(source="asserted = float(x)  # assert"))
    assert "SciPy" in remedy(HERE._replace(library=Frame("scipy\\optimize\\_optimize.py", 1, "f")))


def test_a_device_is_idle_unless_it_does_a_real_share_of_a_finished_programs_work():
    def idle(*calls, workers=(), **fields):
        def process(calls, **fields):
            tallies = [
                Tally(events.Call(HERE, "step", devices, True), count=count) for devices, count in calls
            ]
            return Process(tallies=dict(enumerate(tallies)), complete=True, **fields)

        processes = [
            process(calls, rented_devices=4, **fields),
            *(process([w], worker=True) for w in workers),
        ]
        return [finding.count for finding in find(Recording(processes)) if finding.rule == "idle-devices"]

    assert idle(("gpu:0", 1000)) == idle(("gpu:0", 1000), ("gpu:0,1,2,3", 1)) == [3]
    assert idle(("gpu:0,1", 5000), ("gpu:2", 10)) == [1]
    assert not idle(("gpu:0,1,2,3", 1000), ("gpu:0", 1000))
    assert not idle(("gpu:0,1", 1000), hosts=2)
    assert not idle(workers=[("gpu:0", 1000)] * 4)  # Each sees only its own GPU.
    assert not idle(("gpu:0", 1000), status=1)
    assert not idle(("cpu:0", 1000))


def test_finding_imports_no_jax():
    assert python("-c", "import sys, jaxplace._findings; print('jax' in sys.modules)").stdout == "False\n"
