import dataclasses
import json

import jax

from jaxplace._model import times
from jaxplace._report import baseline, changes
from jaxplace._trace import comparison, folder, summary

from support import command

TRAIN = """
import sys
import jax, jax.numpy as jnp
mesh = jax.sharding.Mesh(jax.devices(), "x")
rows, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())

@jax.jit
def step(x, w):
    y = jnp.tanh(x @ w)
    return jax.lax.with_sharding_constraint(y, rows)

x, w = jnp.ones((16384, 8192), sys.argv[1], device=rows), jnp.ones((8192, 8192), sys.argv[1], device=whole)
for _ in range(6):
    x = step(x, w)
"""


def test_a_drop_to_float32_fails_a_diff_and_an_old_baseline_still_opens(script, tmp_path):
    program = script(TRAIN)
    for dtype in ("bfloat16", "float32"):
        command("fit", "--as", "a100-80x2", "--output", tmp_path / dtype, program, dtype)
    saved = tmp_path / "baseline.json"
    saved.write_text(baseline.render(folder.load(tmp_path / "bfloat16")))
    old, new = summary.read(saved), baseline.summarise(folder.load(tmp_path / "float32"))
    assert comparison.compare(old, baseline.summarise(folder.load(tmp_path / "bfloat16"))).status == 0

    result = comparison.compare(old, new)
    (time,) = [figure for figure in result.figures if figure.name == "step_seconds"]
    assert (result.status, time.verdict) == (1, "worse")
    assert 1.5 < time.new / time.old < 2.5
    assert "jnp.tanh" in time.lines[0].entry.code
    assert "predicted time a step" in changes.as_text(result)

    content = json.loads(saved.read_text())
    assert (content["time_model"], content["compiler"].partition(", JAX ")[2]) == (
        times.MODEL,
        jax.__version__,
    )
    del content["figures"]["step_seconds"]
    saved.write_text(json.dumps(content))
    assert "the old run has none" in changes.as_text(comparison.compare(summary.read(saved), new))


def test_another_model_or_compiler_is_no_regression():
    rates = dict.fromkeys(summary.RATES, 0)
    figures = rates | {summary.PEAK: 2**30, "step_seconds": 1.0}
    hardware = "simulated h100x1, sized by the cuda compiler"
    old = summary.Summary(hardware, [], 20, figures, [], [], compiler="cuda, JAX 0.11.2", time_model=2)

    def worse(before, **changes):
        doubled = figures | {summary.PEAK: 2**31, "step_seconds": 2.0, "syncs": 1}
        result = comparison.compare(before, dataclasses.replace(old, figures=doubled, **changes))
        return {figure.name for figure in result.figures if figure.verdict == "worse"}, " ".join(
            result.warnings
        )

    assert worse(old) == ({summary.PEAK, "step_seconds", "syncs"}, "")
    names, warning = worse(old, time_model=3)
    assert (names, "time model 2" in warning) == ({summary.PEAK, "syncs"}, True)
    names, warning = worse(old, compiler="cuda, JAX 0.12.1")
    assert (names, "JAX 0.12.1" in warning) == ({"syncs"}, True)
    assert worse(old, hardware=hardware.replace("cuda", "cpu"))[0] == {"syncs"}
    released = summary.Summary(hardware, [], 20, figures, [], [])
    assert worse(released)[0] == {"syncs"}
