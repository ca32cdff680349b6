import json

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
    y = jnp.tanh(x.astype(sys.argv[1]) @ w.astype(sys.argv[1])).astype(x.dtype)
    return jax.lax.with_sharding_constraint(y, rows)

x, w = jnp.ones((16384, 8192), "bfloat16", device=rows), jnp.ones((8192, 8192), "bfloat16", device=whole)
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
    del content["figures"]["step_seconds"]
    saved.write_text(json.dumps(content))
    assert "the old run has none" in changes.as_text(comparison.compare(summary.read(saved), new))
