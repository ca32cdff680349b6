"""One command makes each kind of program fit, and its small form, run for real, prints what it did before."""

import shutil
from pathlib import Path

import pytest

from support import fit, python

FOLDER = Path(__file__).with_name("programs")
PROGRAMS = {
    "deep_equinox": ("l4", "checkpoint"),
    "heat_equation": ("l4", "checkpoint"),
    "nearest_neighbours": ("l4", "chunk"),
    "written_attention": ("l4", "fused-attention"),
    "replicated_state": ("l4x8", "shard"),
}
ONE_POOL = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.75"}
EIGHT_DEVICES = {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}


@pytest.mark.compilers
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fixed_program_fits_and_gives_the_same_result(name, tmp_path):
    hardware, kind = PROGRAMS[name]
    path = Path(shutil.copy(FOLDER / f"{name}.py", tmp_path))
    process, result = fit(path, flags=["--fix", "--unsafe-fixes"], hardware=hardware, env=ONE_POOL)
    assert (process.returncode, result["fits"]) == (0, True)
    assert result["patch"]["original_peak_bytes"] > result["limit_bytes"]
    assert result["patch"]["trials"] <= 10
    written = {fix["fix"]: fix["safe"] for fix in result["fixes"] if fix["applied"]}
    assert set(written) - {"donate", "precision"} == {kind}
    before, after = (
        float(python(each, "tiny", env=EIGHT_DEVICES).stdout) for each in (FOLDER / path.name, path)
    )
    assert after == pytest.approx(before, rel=1e-5 if all(written.values()) else 1e-2)


SLOW = FOLDER.parents[1] / "hardware/fixes"
FOR_TIME = ["jit", "unroll", "prefetch", "read_less", "precision", "less_checkpoint", "fused_attention"]


@pytest.mark.compilers
@pytest.mark.parametrize("name", FOR_TIME)
def test_a_slow_program_gets_the_patch_that_make_gpu_times(name, tmp_path):
    path = Path(shutil.copy(SLOW / f"{name}.py", tmp_path))
    _, result = fit(path, flags=["--steps", "20", "--fix", "--unsafe-fixes"], hardware="h200")
    (fix,) = (fix for fix in result["fixes"] if fix["applied"])
    assert fix["fix"] == name.replace("_", "-")
    assert result["patch"]["diff"].splitlines()[2:] == (SLOW / f"{name}.patch").read_text().splitlines()[2:]
    before, after = (float(python(each, "tiny").stdout) for each in (SLOW / path.name, path))
    assert after == pytest.approx(before, rel=1e-5 if fix["safe"] else 1e-2)


@pytest.mark.integration
@pytest.mark.parametrize("name", FOR_TIME[:5])
def test_plain_fit_lists_a_fix_for_time_with_what_its_cause_costs(name):
    _, result = fit(SLOW / f"{name}.py", flags=["--steps", "20"], hardware="h200")
    (fix,) = (fix for fix in result["fixes"] if fix["fix"] == name.replace("_", "-"))
    assert not fix["tried"]
    assert 0.2 * result["step_seconds"] < fix["cause_seconds"] < 1.01 * result["step_seconds"]


INITIALISED_EAGERLY = """
import jax, jax.numpy as jnp
def model(x):
    for _ in range(8):
        x = jnp.tanh(x @ x)
    return x
model(jnp.ones((8, 8)))
step = jax.jit(model)
for i in range(20):
    x = step(jnp.full((8192, 8192), i) / 2 + 1 - i)
"""


@pytest.mark.integration
def test_a_jitted_step_is_not_called_eager_for_having_been_initialised_so(script):
    _, result = fit(script(INITIALISED_EAGERLY))
    eager = sum(fix["cause_seconds"] for fix in result["fixes"] if fix["fix"] == "jit")
    assert eager < 0.2 * result["step_seconds"]
