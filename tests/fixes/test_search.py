"""The search chooses by what its trials show. Here a table stands in for the dry runs."""

import pytest
from fixes.cases import GIB

from jaxplace import _fixes
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._hardware.chips import parse
from jaxplace._model.findings import Edit
from jaxplace._model.recording import Process
from jaxplace._model.verdict import Verdict
from jaxplace._search import fixing, offers
from jaxplace._source.editor import Change
from jaxplace._source.project import Project

LIMIT = 80
CRASH = None


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Search among proposals, given as `name: (variants, options)`, where `predict` gives GiB and seconds."""
    path = tmp_path / "train.py"
    path.write_text("pass\n" * 9)
    project = Project(str(path))
    project.module(str(path))

    def run(offered, predict, unsafe=False):
        proposals = []
        for line, (name, (words, options)) in enumerate(offered.items(), 1):
            edits = {word: Edit((line, 0), (line, 4), f"'{word}'") for word in words.split()}
            variants = tuple(Variant(word, (Change(str(path), (edit,)),)) for word, edit in edits.items())
            proposals.append(Proposal(name, str(path), line, 99 * GIB, variants, **{"safe": True} | options))
        seconds = {}

        def dry_run(command, files):
            prediction = predict({word.strip("'") for word in files.get(str(path), b"").decode().split()})
            peak, time = prediction or (1, 1)
            process = Process(pid=1, status=int(prediction is CRASH))
            verdict = Verdict(
                parse("h100"), "cuda", peak <= LIMIT, "", peak * GIB, LIMIT * GIB, process=process
            )
            seconds[id(verdict)] = time, verdict
            return verdict

        monkeypatch.setattr(_fixes, "propose", lambda case: proposals)
        monkeypatch.setattr(fixing.Outcome, "seconds", property(lambda self: seconds[id(self.verdict)][0]))
        found = fixing.FixSearch(dry_run([], {}), ["python", str(path)], project, dry_run, unsafe)
        found.run()
        assert path.read_text() == "pass\n" * 9
        return offers.tried(found, project, applied=False)

    return run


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

    fixes, _ = search({name: (name, {}) for name in ("crashes", "idle", "helps")}, predict)
    assert [fix.fix for fix in fixes] == ["helps"]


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
        return 60 - 10 * len(words - {"pass"}), 1.2 if "slows" in words else 1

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
