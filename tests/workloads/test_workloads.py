"""Programs built on other people's libraries: the same results, and just the marked findings."""

import shutil
from pathlib import Path

import pytest

from support import blamed_lines, flax_nnx, marked_lines, python, run_and_report

pytestmark = pytest.mark.integration

# Each program, and words that the remedies for its findings must contain.
WORKLOADS = {
    "numpyro_inference": "progress_bar=False validate",
    "keras_fit": "steps_per_execution",
    "nnx_orbax": "",
    "diffrax_solves": "filter_jit",
    "torch_loader": "jaxplace.pipeline",
    "linen_grain": "optax.lbfgs",
}


def results(process):
    return [line for line in process.stdout.splitlines() if line.startswith("result")]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_unchanged_and_its_findings_are_the_marked_ones(name, tmp_path, monkeypatch):
    for variable in ("CI", "PYTEST_XDIST_WORKER"):  # NumPyro turns its progress bar off if it sees one.
        monkeypatch.delenv(variable, raising=False)
    if "torch" in name:
        pytest.importorskip("torch")
    if "nnx" in name:
        flax_nnx()
    program = Path(shutil.copy(Path(__file__).with_name(f"{name}.py"), tmp_path))
    # NumPyro sums over a set of names, so its last digits follow the hash seed.
    env = {"PYTHONHASHSEED": "0", "KERAS_HOME": str(tmp_path)}
    expected = results(python(program, env=env | {"JAX_PLATFORMS": "cpu"}))
    assert expected

    marked = marked_lines(program)
    repaired = {line for line in marked if line[2] == "scope-lost"}
    runs = [(["--repair"], marked - repaired)]
    if repaired:  # Otherwise that run has shown every finding.
        runs.append(([], marked))
    for flags, findings in runs:
        process, report = run_and_report(program, "--simulate", *flags, env=env)
        assert results(process) == expected
        assert blamed_lines(report) == findings
        assert (report["problems"], report["complete"]) == ([], True)
        remedies = " ".join(finding["remedy"] for finding in report["findings"])
        assert [word for word in WORKLOADS[name].split() if word not in remedies] == []
