"""The search chooses by what its trials show. Here a table stands in for the dry runs."""

import json
import types

import pytest
from search.models import GIB, Machine, crash, training

from jaxplace import _fixes
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._hardware.chips import PRESETS
from jaxplace._model.findings import Edit
from jaxplace._model.recording import Recording, Trial
from jaxplace._report import verdicts
from jaxplace._search import question
from jaxplace._source.editor import Change
from jaxplace._source.project import Project

CRASH = None
FOR_TIME = {"nbytes": 0, "seconds": 1}


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Search among proposals, given as `name: (variants, options)`, where `predict` gives GiB and seconds.

    It gets the variants in the source, and "whole" if the dry run is not a brief one.
    """
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "1")  # Then an H100 allows 78.6 GiB with any JAX.
    path = tmp_path / "train.py"
    path.write_text("pass\n" * 9)

    def run(offered, predict, unsafe=False, hardware="h100", cores=1, applies=False):
        proposals = []
        for line, (name, (words, options)) in enumerate(offered.items(), 1):
            edits = {word: Edit((line, 0), (line, 4), f"'{word}'") for word in words.split()}
            variants = tuple(Variant(word, (Change(str(path), (edit,)),)) for word, edit in edits.items())
            fields = {"nbytes": 99 * GIB, "safe": True} | options
            proposals.append(Proposal(name, str(path), line, variants=variants, **fields))

        def model(job):
            source = dict(job.candidate.sources).get(str(path), b"").decode()
            words = {word.strip("'") for word in source.split()} - {"pass"}
            prediction = predict(words if job.is_brief or not run.cuts else words | {"whole"})
            return training(*prediction, is_cut=job.is_brief and run.cuts) if prediction else crash()

        monkeypatch.setattr(_fixes, "_MODULES", [types.SimpleNamespace(propose=lambda case: proposals)])
        project = Project(str(path))
        project.main()
        machine = run.machine = Machine(model, cores)
        machine.answer(hardware, str(path))
        machine.rows, _ = question.patch(
            machine.runs, machine.question, machine.rows, project, [PRESETS["h100"]], unsafe, applies
        )
        (verdict,) = (row.verdict for row in machine.rows if row.verdict.patch)
        return verdict.fixes, verdict.patch

    run.cuts = False
    return run


def dropped(patch):
    return {each.fix: each.drawback for each in patch.dropped}


def chosen(fixes):
    return [fix.message for fix in fixes if fix.chosen]


def test_fixes_are_added_only_until_it_fits(search):
    offered = {"a": ("a", {}), "b": ("b", {}), "c": ("c", {})}
    fixes, patch = search(offered, lambda words: (130 - 30 * len(words & set("abc")), 1))
    assert [(fix.fix, fix.peak_bytes // GIB) for fix in fixes] == [("a", 100), ("b", 70)]
    assert (patch.fits, patch.peak_bytes, patch.original_peak_bytes) == (True, 70 * GIB, 130 * GIB)


def test_a_fix_that_crashes_or_saves_nothing_is_dropped(search):
    def predict(words):
        return CRASH if "crashes" in words else (60 if "helps" in words else 100, 1)

    fixes, patch = search({name: (name, {}) for name in ("crashes", "idle", "helps")}, predict)
    assert [fix.fix for fix in fixes] == ["helps"]
    assert dropped(patch) == {"crashes": "crash", "idle": "no-saving"}
    assert "ValueError" in search.machine.report.partition("Tried and dropped")[2]
    stored = json.loads(verdicts.as_json([search.machine.rows[0].verdict]))["results"][0]["patch"]
    assert stored["dropped"][1]["reason"].startswith("it saved no memory (100.0 GiB")


@pytest.mark.parametrize(("gentle_peak", "expected"), [(75, "gentle"), (85, "strong")])
def test_the_fastest_policy_that_fits_is_chosen(search, gentle_peak, expected):
    def predict(words):
        return (20, 1.3) if "strong" in words else (gentle_peak, 1.1) if "gentle" in words else (200, 1)

    fixes, _ = search({"checkpoint": ("gentle strong", {"first": 1})}, predict)
    assert chosen(fixes) == [expected]


def test_a_chunk_shrinks_until_it_fits(search):
    def predict(words):
        return min([300, *(int(word) for word in words if word.isdigit())]), 1

    fixes, patch = search({"chunk": ("256 128 64 32", {})}, predict)
    assert (chosen(fixes), patch.trials) == (["64"], 3)


def test_a_first_guess_that_is_far_off_is_bisected(search):
    def predict(words):
        size = min([1000, *(int(word) for word in words if word.isdigit())])
        return size / 4, 1 + 9 / size

    fixes, patch = search({"chunk": (" ".join(str(4**n) for n in range(14, -1, -1)), {})}, predict)
    assert chosen(fixes) == ["256"]
    assert patch.trials <= 6


def test_a_slow_fix_gives_way_to_a_quick_one_that_is_enough(search):
    def predict(words):
        return (40, 3) if "slow" in words else (70, 1) if "quick" in words else (100, 1)

    assert chosen(search({"slow": ("slow", {}), "quick": ("quick", {})}, predict)[0]) == ["quick"]


def test_an_early_fix_that_a_later_one_makes_needless_is_taken_back(search):
    def predict(words):
        return 120 - 10 * ("small" in words) - 70 * ("large" in words), 1 + 0.05 * ("small" in words)

    assert chosen(search({"small": ("small", {}), "large": ("large", {})}, predict)[0]) == ["large"]


@pytest.mark.parametrize("unsafe", [False, True])
def test_an_unsafe_fix_is_tried_but_chosen_only_when_allowed(search, unsafe):
    offered = {"fused": ("fused", {"safe": False})}
    (fix,), patch = search(offered, lambda words: (50 if "fused" in words else 100, 1), unsafe)
    assert (fix.tried, fix.peak_bytes) == (True, 50 * GIB)
    assert (fix.chosen, patch.fits, bool(patch.diff)) == (unsafe, unsafe, unsafe)


def test_a_program_that_fits_gets_only_what_costs_no_time(search):
    def predict(words):
        return 60 - 10 * len(words), 1.2 if "slows" in words else 1

    offered = {
        "slows": ("slows", {"costs_no_time": True}),
        "costly": ("costly", {}),
        "donate": ("donate", {"costs_no_time": True}),
    }
    assert [fix.fix for fix in search(offered, predict)[0]] == ["donate"]


def test_a_fix_that_helps_only_after_another_is_found_in_the_same_run(search):
    def predict(words):
        return (60 if "fused" not in words else 30 if "donate" in words else 40), 1

    offered = {name: (name, {"costs_no_time": True}) for name in ("donate", "fused")}
    assert chosen(search(offered, predict)[0]) == ["fused", "donate"]


def test_an_edit_that_crashes_becomes_advice(search):
    offered = {"a": ("a", {"if_dropped": "Do it by hand."})}
    (fix,), _ = search(offered, lambda words: CRASH if "a" in words else (100, 1))
    assert (fix.message, fix.diff, fix.tried) == ("Do it by hand.", "", False)


def test_if_nothing_fits_the_patch_is_the_nearest(search):
    fixes, patch = search({"a": ("a", {})}, lambda words: (90 if "a" in words else 200, 1))
    assert (chosen(fixes), patch.fits, patch.peak_bytes) == (["a"], False, 90 * GIB)


def test_with_nothing_to_edit_there_is_no_other_dry_run(search):
    _, patch = search({"for-memory": ("a", {})}, lambda words: (50, 1))
    assert (patch.trials, len(search.machine.jobs)) == (0, 1)


@pytest.mark.parametrize(
    ("gib", "seconds", "drawback"),
    [
        (50, 0.5, None),
        (50, 0.9, "within-error"),
        (50, 1, "no-gain"),
        (40, 1.1, "slower"),
        (90, 0.5, "overflows"),
    ],
)
def test_a_fix_for_time_must_gain_more_than_the_error_and_still_fit(search, gib, seconds, drawback):
    fixes, patch = search({"a": ("a", FOR_TIME)}, lambda words: (gib, seconds) if words else (50, 1))
    assert (chosen(fixes), dropped(patch).get("a")) == ([] if drawback else ["a"], drawback)


def test_a_fix_for_time_is_as_strong_as_there_is_room_for(search):
    table = {"none": (200, 0.4), "dots": (70, 0.6), "most": (60, 0.7)}
    fixes, _ = search(
        {"a": (" ".join(table), FOR_TIME)}, lambda words: table[min(words)] if words else (50, 1)
    )
    assert chosen(fixes) == ["dots"]


def test_a_program_is_made_to_fit_and_then_faster_and_sheds_what_it_no_longer_needs(search):
    def predict(words):
        gib = 100 - 25 * ("remat" in words) - 50 * ("half" in words)
        return gib, (1.3 if "remat" in words else 1) * (0.4 if "half" in words else 1)

    fixes, patch = search({"half": ("half", FOR_TIME), "remat": ("remat", {})}, predict)
    assert (chosen(fixes), dropped(patch)) == (["half"], {"remat": "needless"})
    assert patch.step_seconds == pytest.approx(0.4)


def test_each_of_unordered_variants_is_tried_and_the_fastest_that_fits_wins(search):
    table = {"a": (50, 0.7), "b": CRASH, "c": (99, 0.2), "d": (60, 0.5), "e": (40, 2)}
    offered = {"mesh": (" ".join(table), FOR_TIME | {"is_unordered": True})}
    fixes, patch = search(offered, lambda words: table[min(words)] if words else (50, 1), cores=4)
    assert (chosen(fixes), patch.dropped, len(search.machine.waves)) == (["d"], [], 3)


@pytest.mark.parametrize(("unsafe", "other"), [(False, 100), (True, 100), (True, 60)])
def test_a_last_resort_is_the_gentlest_that_fits_once_all_else_has_failed(search, unsafe, other):
    def predict(words):
        return min([other if "a" in words else 120, *(int(word) for word in words - {"a"})]), 1

    sizes = " ".join(map(str, range(110, 0, -10)))
    fixes, _ = search(
        {"batch": (sizes, {"is_last_resort": True, "safe": False}), "a": ("a", {})}, predict, unsafe
    )
    assert [(fix.message, fix.chosen) for fix in fixes] == [("a", True), ("70", unsafe)][: 1 + (other > 80)]


def test_a_fix_is_not_faster_for_making_the_batch_smaller(search):
    _, patch = search({"a": ("a", FOR_TIME)}, lambda words: (50, 0.5, (32, 8)) if words else (50, 1))
    assert dropped(patch) == {"a": "other-batch"}


def test_spare_cores_try_the_next_fix_meanwhile(search):
    offered = {name: (name, FOR_TIME) for name in "abcde"}
    answers = [
        (search(offered, lambda words: (50, 0.5 ** len(words)), cores=n), search.machine) for n in (1, 2)
    ]
    assert answers[0][0] == answers[1][0]
    assert [len(machine.waves) for _, machine in answers] == [7, 4]


def test_only_the_winner_runs_to_its_end_and_brief_runs_are_compared_with_each_other(search):
    search.cuts = True

    def predict(words):
        return 50, (2 if "whole" in words else 1) * (0.5 if "helps" in words else 1)

    fixes, patch = search({name: (name, FOR_TIME) for name in ("idle", "helps")}, predict)
    assert (chosen(fixes), patch.step_seconds) == (["helps"], pytest.approx(1))
    assert sum(not job.is_brief for job in search.machine.jobs) == 2


def test_a_winner_that_overflows_late_in_its_run_is_not_offered(search):
    search.cuts = True

    def predict(words):
        return 99 if {"whole", "hoards"} <= words else 50, 0.5 ** len(words - {"whole"})

    fixes, patch = search({name: (name, FOR_TIME) for name in ("hoards", "helps")}, predict)
    assert (chosen(fixes), patch.fits, dropped(patch)) == (["helps"], True, {"hoards": "overflows"})


def test_after_a_timeout_the_best_so_far_is_kept_with_its_brief_verdict(search, monkeypatch):
    search.cuts = True
    launch = Machine.launch

    def until_the_deadline(machine, jobs):
        if len(machine.waves) < 3:
            return launch(machine, jobs)
        return {next(jobs): Trial(Recording([]), interruption="--timeout")}

    monkeypatch.setattr(Machine, "launch", until_the_deadline)
    offered = {name: (name, FOR_TIME) for name in "ab"}
    fixes, patch = search(offered, lambda words: (50, 0.5 ** len(words - {"whole"})), applies=True)
    assert [(fix.fix, fix.applied, fix.tried) for fix in fixes] == [("a", True, True), ("b", False, False)]
    verdict = search.machine.rows[0].verdict
    assert (verdict.fits, bool(verdict.condition), patch.dropped) == (True, True, [])
    assert "stopped by --timeout" in verdict.assumptions[0].message


def test_with_several_hardware_the_patch_is_for_the_tightest_and_all_are_judged_again(search):
    search({"a": ("a", {})}, lambda words: (10 if words else 50, 1), hardware="h100,l4", applies=True)
    rows = [row.verdict for row in search.machine.rows]
    assert [(row.peak_bytes // GIB, bool(row.patch)) for row in rows] == [(10, False), (10, True)]
    assert search.machine.status == 0
