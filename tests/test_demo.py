import re
import shutil

import pytest

from support import ROOT, command, run_and_report

pytestmark = pytest.mark.integration


def test_the_demo_finds_each_fault_its_twin_has_none_and_a_diff_names_each_fix(tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    plain, report = run_and_report(examples / "train_plain.py", "--simulate")
    assert [(finding["rule"], finding["source"].split("(")[0]) for finding in report["findings"]] == [
        ("worker-opened-accelerator", "key = jax.random.key"),
        ("scope-lost", "key = jax.random.key"),
        ("sync-in-loop", "assert jnp.isfinite"),
        ("staged-allocation", "history = jnp.zeros"),
    ]
    (examples / "trace").rename(examples / "plain")

    placed, report = run_and_report(examples / "train_placed.py", "--simulate", "--strict")
    assert [process["accelerators"] for process in report["processes"] if process["worker"]] == [[], []]
    assert placed.stdout == plain.stdout
    assert float(re.search(r"accuracy ([\d.]+)%", placed.stdout)[1]) > 90

    fixed = command("diff", "plain", "trace", cwd=examples).stdout
    assert sorted(re.findall(r"^fixed .* (\S+)$", fixed, re.MULTILINE)) == [
        "scope-lost",
        "staged-allocation",
        "sync-in-loop",
        "worker-opened-accelerator",
    ]
    assert command("diff", "trace", "plain", cwd=examples, check=False).returncode == 1
