"""Programs written for other people's libraries run unchanged, and their peaks agree with arithmetic.

These are the small forms of the programs in examples/libraries, which docs/programs.md lists.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python

pytestmark = [pytest.mark.outside, pytest.mark.timeout(900)]

FLOAT = INDEX = 4  # Bytes.
DEVICES = 8
VOCABULARY, WIDTH, HEADS, HEAD_WIDTH, FEED_FORWARD = 256_000, 3072, 16, 256, 24_576
TOKENS = 2 * 512
GEMMA_LAYER = 4 * WIDTH * HEADS * HEAD_WIDTH + 3 * WIDTH * FEED_FORWARD
GEMMA_WEIGHTS = (VOCABULARY * WIDTH + GEMMA_LAYER) * FLOAT // DEVICES


def fit_offline(hardware, program, *arguments, fits=True):
    """Return the result and the output of a dry run that has no network but loopback."""
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("These libraries are only run with no network, which needs `unshare --net`.")
    # NumPyro drops its progress bar, and so its loop, where either of these is set.
    offline += ["env", "-u", "CI", "-u", "PYTEST_XDIST_WORKER"]
    fit = [sys.executable, "-m", "jaxplace", "fit", "--as", hardware, "--timeout", "800", "--format", "json"]
    # `python` starts a process that inherits nothing of this one's simulator.
    become = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")
    folder = ROOT / "examples/libraries"
    process = python(*become, *offline, *fit, program, *arguments, cwd=folder, check=False, timeout=850)
    assert process.stdout, process.stderr
    result = json.loads(process.stdout)["results"][0]
    assert (result["fits"], result["compiler"]) == (fits, "cuda"), result["reason"] + process.stderr
    return result, process.stderr


def loop_lengths(result):
    return [loop["length"] for loop in result["loops"]]


def rules(result):
    return {finding["rule"] for finding in result["findings"]}


def test_gemma_is_sized_through_every_epoch_and_its_validation():
    result, output = fit_offline("h100x8", "gemma.py", "fit", "--size", "small")
    state = 3 * GEMMA_WEIGHTS  # With AdamW's two moments.
    logits = TOKENS * VOCABULARY * FLOAT // DEVICES
    assert state + logits < result["peak_bytes"] < state + GEMMA_WEIGHTS + 2 * logits
    counts = {function["name"]: function["count"] for function in result["calls"]}
    assert (counts["train_step"], counts["test_step"]) == (3 * 1000, 3 * 200)
    assert {"train_step", "test_step"} <= {program["name"] for program in result["programs"]}
    assert "Validated 3 times" in output
    assert (rules(result), result["unsized"]) == (set(), [])


def test_gemma_generates():
    result, output = fit_offline("h100x8", "gemma.py", "generate", "--size", "small")
    assert GEMMA_WEIGHTS < result["peak_bytes"] < 2 * GEMMA_WEIGHTS
    assert "Generated (2, 512)" in output
    assert (rules(result), result["unsized"]) == (set(), [])


def test_nuts_passes_its_validation_and_goes_on_to_predict():
    rows, features = 2_000_000, 256
    result, output = fit_offline("h100", "nuts.py", "--rows", str(rows))
    data = rows * features * FLOAT
    assert data < result["peak_bytes"] < data + 32 * rows * FLOAT
    assert loop_lengths(result) == [1000 + 2000]
    assert "Predicted (2000, 10000)" in output
    assert (rules(result), result["unsized"]) == ({"sync-in-loop"}, [])  # The progress bar reads each sample.


def test_a_neighbour_list_gets_its_real_size():
    particles = 20**3
    result, output = fit_offline("h100", "dynamics.py", "--side", "20", "--no-reallocation")
    # On this lattice, 80 particles are within the cut-off and its skin. Each pair is kept once.
    pairs = int(1.25 * particles * 80 / 2)
    assert f"Neighbours (2, {pairs})" in output
    candidates = particles * 27 * 33 * INDEX
    assert result["peak_bytes"] == pytest.approx(5 * candidates, rel=0.05)  # While they are pruned.
    assert loop_lengths(result) == [1000]
    assert (rules(result), result["unsized"]) == ({"import-time-array"}, [])


def test_a_reallocation_that_may_be_needed_leaves_the_verdict_open():
    result, _ = fit_offline("h100", "dynamics.py", "--side", "20", fits=None)
    (gap,) = result["unsized"]
    assert "did_buffer_overflow" in Path(gap["file"]).read_text().splitlines()[gap["line"] - 1]
    assert "did not run" in gap["message"]
