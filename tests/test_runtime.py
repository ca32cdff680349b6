"""The patch registry, and the names that sites have across runs."""

import itertools
import runpy
import types

import pytest

from jaxplace._runtime import stack
from jaxplace._runtime.patches import Patch, apply


def adding(letter):
    return lambda original: lambda: original() + letter


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_come_off_in_any_order(order):
    owner = types.SimpleNamespace(function=str)
    applied = {letter: apply([Patch(owner, "function", adding(letter))]) for letter in "abc"}
    for letter in order:
        applied.pop(letter).close()
        assert owner.function() == "".join(applied)
    assert owner.function is str


def test_a_failure_half_way_leaves_nothing_patched():
    owner, table = types.SimpleNamespace(function=str), {"rule": str}
    with pytest.raises(AttributeError):
        apply(
            [
                Patch(owner, "function", adding("a")),
                Patch(table, "rule", adding("b")),
                Patch(owner, "gone", id),
            ]
        )
    assert (owner.function, table) == (str, {"rule": str})


def test_someone_elses_patch_on_top_is_kept():
    owner = types.SimpleNamespace(function=str)
    applied = apply([Patch(owner, "function", adding("a"))])
    ours, owner.function = owner.function, adding("!")(owner.function)
    applied.close()
    assert owner.function().endswith("!")
    owner.function = ours
    apply([Patch(owner, "function", adding("b"))]).close()
    assert owner.function is str


def test_a_sites_key_survives_a_moved_checkout_and_an_inserted_line(script):
    def keys(folder, above, comment):
        script("", f"{folder}/pyproject.toml")
        source = f"{above}def train():\n    note(here()){comment}\n    note(here())\ntrain()"
        found = []
        runpy.run_path(script(source, f"{folder}/src/train.py"), {"note": found.append, "here": stack.here})
        return [site.key for site in found], [site.line for site in found]

    (before, lines), (after, moved) = keys("a", "", ""), keys("b/c", "import os\n", "  # New.")
    assert before == after
    assert lines != moved
    assert len(set(before)) == 2
    assert before[0].startswith("src/train.py::train::")
