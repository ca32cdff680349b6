"""Whole dry runs that fail with room to spare. Each is run again with the remedy that it printed."""

import re

import pytest

from support import ROOT, command, fit

MEASURED = ROOT / "tests/hardware/measured"
FIXED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.75"}
HEAD = """
import sys, jax, jax.numpy as jnp
project = jax.jit(lambda x, head: x @ head)
shapes = jax.ShapeDtypeStruct((512, 2**14), "float32"), jax.ShapeDtypeStruct((2**14, 2**19), "float32")
if "first" in sys.argv:
    project.lower(*shapes).compile()
x, head = (jnp.ones(each.shape) for each in shapes)
project(x, head)
"""


@pytest.mark.parametrize(
    ("words", "environment", "kind"),
    [
        (["cast_then_cache.py", "30"], {}, "fragmentation"),
        pytest.param(
            ["pinned.py"],
            {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "4"},
            "pinned-memory",
            marks=pytest.mark.integration,
        ),
        pytest.param(
            ["regions.py"],
            {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            "fragmentation",
            marks=pytest.mark.integration,
        ),
    ],
)
@pytest.mark.integration
def test_the_setting_that_is_advised_makes_it_fit(words, environment, kind):
    arguments = MEASURED / words[0], *words[1:]
    _, result = fit(*arguments, env=FIXED | environment)
    assert (result["fits"], result["near"], result["bottleneck"]["kind"]) == (False, False, kind)
    assert kind in [cause["cause"] for cause in result["causes"]]
    assert sum(cause["bytes"] for cause in result["causes"]) == result["peak_bytes"] > result["limit_bytes"]
    advised = dict(re.findall(r"(XLA_\w+)=([\w.]+)", result["fixes"][0]["message"]))
    assert fit(*arguments, env=FIXED | environment | advised)[1]["fits"]


@pytest.mark.integration
def test_weights_that_fill_the_pool_fit_if_the_call_is_compiled_first(script, tmp_path):
    program = script(HEAD)
    _, result = fit(program, flags=["--output", tmp_path / "trace"], env=FIXED)
    assert (result["fits"], result["line"], result["fixes"][0]["fix"]) == (False, 7, "compile-first")
    assert ("autotuning", 2) in [(cause["cause"], cause["line"]) for cause in result["causes"]]
    page = command(
        "report", tmp_path / "trace", "--format", "html", "--output", tmp_path / "page.html", check=False
    )
    assert "while it compiles" in (tmp_path / "page.html").read_text(), page.stderr
    _, result = fit(program, "first", env=FIXED)
    assert (result["fits"], result["needed_bytes"] < 34 * 2**30) == (True, True)


@pytest.mark.compilers
def test_which_kernels_are_timed(script):
    def is_timed(expression, **environment):
        source = f"import jax, jax.numpy as jnp\njax.jit(lambda x: {expression})(jnp.ones((2**17, 2**15)))"
        bottleneck = fit(script(source), env=FIXED | environment)[1]["bottleneck"]
        return bottleneck is not None and bottleneck["kind"] == "autotuning"

    assert is_timed("x.T")
    assert is_timed("x @ x[:256].T")
    assert not is_timed("x @ x[:256].T", XLA_FLAGS="--xla_gpu_autotune_level=0")
    assert not is_timed("jnp.tanh(x)")
