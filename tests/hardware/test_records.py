"""`make gpu` and `make accuracy`, as far as they can be tried with no GPU."""

import importlib
from pathlib import Path

import jax
import pytest

from support import python, real_accelerator

HERE = Path(__file__).parent
GIB = 2**30
PROFILE = """
planes { name: "/host:CPU"
  lines { events { metadata_id: 1 offset_ps: 1000 stats { metadata_id: 1 int64_value: 4194304 }
                   stats { metadata_id: 2 int64_value: 9000000 } }
          events { metadata_id: 2 offset_ps: 9000 stats { metadata_id: 1 int64_value: 4194304 }
                   stats { metadata_id: 2 int64_value: 4805696 } } }
  event_metadata { key: 1 value { id: 1 name: "MemoryAllocation" } }
  event_metadata { key: 2 value { id: 2 name: "MemoryDeallocation" } }
  stat_metadata { key: 1 value { id: 1 name: "allocation_bytes" } }
  stat_metadata { key: 2 value { id: 2 name: "bytes_allocated" } } }
planes { name: "/device:GPU:0"
  lines { name: "Stream #1" events { metadata_id: 1 duration_ps: 2000000 }
          events { metadata_id: 1 duration_ps: 1000000 } }
  lines { name: "XLA Ops" events { metadata_id: 1 duration_ps: 3000000 } }
  event_metadata { key: 1 value { id: 1 name: "fusion" } } }
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module


def test_every_row_has_its_program_and_every_program_a_row(load):
    table = load("table")
    programs = {Path(run.arguments[0]) for run in table.read(table.H200)}
    assert all(program.is_file() for program in programs)
    assert programs >= set((table.HERE / "measured").glob("*.py"))


def test_what_fails_the_comparison(load):
    accuracy, table = load("accuracy"), load("table")

    def pair(outcome, fits, peak=10 * GIB):
        run = table.Run("run", "", outcome=outcome, peak_bytes=10 * GIB * (outcome == "ran"))
        return accuracy.Pair(
            run, {"fits": fits, "near": False, "peak_bytes": peak, "least_bytes": 0, "most_bytes": peak}
        )

    def passes(*pairs):
        return accuracy.memory_summary([*pairs, *[pair("ran", True)] * 8])[1]

    assert passes(pair("out of memory", False), pair("ran", False), pair("ran", True, 11 * GIB))
    assert not passes(pair("failed", True))
    assert not passes(pair("ran", False), pair("ran", None))
    assert not passes(pair("ran", True, 11 * GIB), pair("ran", True, 9 * GIB))


def test_a_profile_gives_the_peak_the_allocations_and_the_kernels(load):
    found = load("instrument").digest(jax.profiler.ProfileData.from_text_proto(PROFILE))
    assert (found["steady_peak_bytes"], found["allocations"]) == (9_000_000, [2**22, -(2**22)])
    assert [(k["kernel"], k["launches"], round(k["seconds"], 9)) for k in found["kernels"]] == [
        ("fusion", 2, 3e-6)
    ]


@pytest.mark.skipif(real_accelerator(), reason="there is one")
def test_without_a_gpu_it_runs_nothing():
    result = python(HERE / "record.py", check=False)
    assert (result.returncode, "no GPU" in result.stderr) == (1, True)


@pytest.mark.integration
def test_a_rehearsal_on_the_cpu(load, script, tmp_path):
    table = load("table")
    sources = {
        "endless": "import jax.numpy as jnp\nx = jnp.ones(8)\nfor _ in range(10**12):\n    x += 1",
        "full": "import os\nassert os.environ['SIZE'] == '1'\nraise RuntimeError('RESOURCE_EXHAUSTED')",
        "needy": "import absent_package",
    }
    runs = [table.Run(name, str(script(source, f"{name}.py")), "SIZE=1") for name, source in sources.items()]
    table.write(tmp_path / "given.csv", runs)
    flags = ["--rehearse", "--no-tests", "--table", tmp_path / "given.csv", "--output", tmp_path / "out"]
    printed = python(HERE / "record.py", *flags, "--only", *sources, "fix-jit").stdout
    assert "needy: skipped, because it needs absent_package" in printed
    assert "fix-jit: a step took" in printed
    assert "@jax.jit" in (tmp_path / "out/jit.py").read_text()
    endless, full, _, _ = table.read(tmp_path / "out/runs.csv")
    assert (endless.outcome, endless.gpu, endless.step_seconds > 0) == ("ran", "cpu", True)
    assert (full.outcome, full.line) == ("out of memory", 3)
