"""The report says when a run's length follows its data, and `--total-steps` gives the real one."""

import pytest

from support import fit

START = """import jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda w: w @ w)
w = jnp.ones((4096, 4096))
"""


@pytest.mark.parametrize(
    ("loop", "line"),
    [
        ("for batch in rows:", 4),
        ("for epoch in range(2):\n for batch in iter(rows):", 5),
        ("for start in range(0, len(rows), 2):", 4),
        ("steps = 3 * each\nfor i in range(steps):", 5),
        ("for i in range(10):", None),
        ("for i, batch in zip(range(3), rows):", None),
        ("for rate in [0.1, 0.2]:", None),
        ("while not seen:\n for batch in rows:", None),
        ("for batch in rows:\n  if seen: break", None),
    ],
)
def test_a_length_that_comes_of_data_is_noticed(rewritten, loop, line):
    _, variables = rewritten(
        "from jaxplace._dry_run.loops.data_sizes import loop_over_data\n"
        f"rows = np.ones((8, 4)); each = rows.shape[0] // 2; seen = list()\n"
        f"{loop}\n  seen.append(loop_over_data())"
    )
    assert {site and site.line for site in variables["seen"]} == {line}


@pytest.mark.integration
def test_a_stand_in_is_named_and_the_real_length_scales_the_run(script):
    program = script(START + "for batch in np.ones((16, 32)):\n    w = step(w)")
    _, short = fit(program)
    assert (short["run_steps"], short["run_steps_from"], short["condition"]) == (16, "data", None)
    _, real = fit(program, flags=["--total-steps", "6e5"])
    assert (real["run_steps"], real["run_steps_from"]) == (600_000, "total-steps")
    assert real["run_seconds"] == pytest.approx(600_000 * short["step_seconds"], rel=0.01)
    assert real["condition"] == "if the other 599,984 steps are like these 16"


@pytest.mark.integration
def test_memory_that_grows_too_fast_for_the_real_length_is_no_fit(script):
    program = script(START + "kept = []\nfor i in range(40):\n    kept.append(step(w))")
    assert fit(program, flags=["--total-steps", "100"])[1]["fits"] is True
    _, result = fit(program, flags=["--total-steps", "10000"])
    assert result["fits"] is None
    assert "64.0 MiB more at each step" in result["reason"]
