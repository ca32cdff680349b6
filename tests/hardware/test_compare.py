"""`make gpu`'s own logic, on the stand-in."""

import importlib.metadata
import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from support import python, real_accelerator

COMPARE = Path(__file__).with_name("compare.py")
BARE = "jax jaxlib numpy scipy ml_dtypes opt_einsum pytest pluggy iniconfig packaging pygments"


def test_what_counts_as_a_difference():
    program = f"""
import runpy
differences = runpy.run_path({str(COMPARE)!r})["differences"]
real = {{"device": 100, "ledger": 100, "findings": ["a"], "check": 1.0, "error": "x"}}
print(*differences(real, real | {{"device": 109, "ledger": 111, "findings": [], "check": 9.0}}), sep="\\n")
"""
    assert [line.split(": ")[1] for line in python("-c", program).stdout.splitlines()] == [
        "ledger",
        "findings",
        "error",
    ]


@pytest.mark.skipif(real_accelerator(), reason="there is one")
def test_without_an_accelerator_it_runs_nothing():
    result = python(COMPARE, check=False)
    assert (result.returncode, "no GPU or TPU" in result.stderr) == (1, True)


@pytest.mark.integration
@pytest.mark.timeout(700)
def test_a_rehearsal_with_only_jax_numpy_and_pytest(tmp_path):
    venv.create(tmp_path / "bare")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "bare"}))
    for found in map(importlib.metadata.distribution, BARE.split()):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(found.locate_file(top))
    output = tmp_path / "hardware.json"
    command = [tmp_path / "bare/bin/python", COMPARE, "--rehearse", "--output", output]
    env = {name: os.environ[name] for name in ("XLA_FLAGS", "PYTHONPATH") if name in os.environ}
    # Every test of `make gpu` is collected with these few packages. The rest of the suite runs the slow ones.
    env |= {"PATH": "/usr/bin:/bin", "PYTEST_ADDOPTS": "-k 'test_on.py or test_budget.py or test_put.py'"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    report = json.loads(output.read_text())
    assert (result.returncode, report["differences"]) == (0, []), (result.stderr, report.get("tests"))
    assert [name for name, sides in report["experiments"].items() if "error" in sides["stand-in"]] == []
    seen = {name: sides["stand-in"] for name, sides in report["experiments"].items()}
    assert "rehearsal" in report["accelerator"]
    assert seen["catalogue"]["sync-in-loop, bad"]["findings"] == ["sync-in-loop"]
    assert seen["out of memory by temporary"] == {"failed": True, "findings": ["out-of-memory at fill.py:16"]}
    assert seen["a worker opens the accelerator"] == {"plain": True, "in a scope": False}
    assert seen["peak bytes, scanned nothing"]["device"] > 40 * 2**20
    assert seen["estimate of the allocator's limit"]["device"] > 10 * 2**30  # Workspaces need the plugin.
    assert seen["train_plain.py"] == {"skipped": "needs flax, grain, optax, sklearn"}
    assert any("needs hypothesis" in line for line in report["tests"]["output"])
