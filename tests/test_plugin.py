import re

import pytest

from support import python

SUITE = """
import jax.numpy as jnp, pytest, jaxplace
import conftest

@pytest.mark.jaxplace_budget(syncs=1)
def test_within(): float(jnp.ones(()))

@pytest.mark.jaxplace_budget(syncs=1)
def test_over(): float(jnp.ones(())), float(jnp.ones(()))

def test_trace(jaxplace_trace):
    float(jnp.ones(()))
    assert jaxplace_trace.totals.syncs == 1 and len(jaxplace.devices("gpu")) == 2

def test_leaves_a_check(): jaxplace.check(jnp.zeros(()) > 1, "left behind")

def test_skips_after_a_check(): jaxplace.check(jnp.zeros(()) > 1, "hidden"), pytest.skip()

def test_raises_after_a_check(): jaxplace.check(jnp.zeros(()) > 1, "the first cause"), 1 / 0

def test_the_next_one_is_innocent():
    jaxplace.check(jnp.zeros(()) < 1, "fine")
    jaxplace.flush()
"""


def outcomes(folder, *flags):
    result = python("-m", "pytest", "-rA", *flags, cwd=folder, check=False, env={"JAX_PLATFORMS": "cpu"})
    return {
        name: how for how, name in re.findall(r"^(PASSED|FAILED|ERROR) \S+::test_(\w+)", result.stdout, re.M)
    }, result


@pytest.mark.parametrize("flags", [["--jaxplace-devices=2"], ["-n", "1", "-o", "jaxplace_devices=2"]])
def test_the_marker_the_fixture_and_checks(script, flags):
    script("import jax.numpy as jnp\nTABLE = jnp.ones(2)", "conftest.py")
    script("[pytest]\njaxplace_simulate = true\nfilterwarnings = error::pytest.PytestWarning", "pytest.ini")
    seen, result = outcomes(script(SUITE, "test_it.py").parent, *flags)
    assert seen == {
        **dict.fromkeys(["within", "trace", "the_next_one_is_innocent"], "PASSED"),
        **dict.fromkeys(["over", "leaves_a_check", "skips_after_a_check", "raises_after_a_check"], "FAILED"),
    }
    assert "syncs is 2, and the limit is 1" in result.stdout
    assert re.search("A check had also failed: .*the first cause", result.stdout)
    assert "left behind" in result.stdout


def test_it_is_inert_unless_asked_and_a_budget_then_fails(script):
    suite = """
        import sys, pytest
        def test_inert(): assert "jax" not in sys.modules and "jaxplace._runtime" not in sys.modules
        @pytest.mark.jaxplace_budget(syncs=0)
        def test_budget(): pass
    """
    folder = script(suite, "test_it.py").parent
    seen, result = outcomes(folder, "-p", "no:jaxtyping")
    assert seen == {"inert": "PASSED", "budget": "FAILED"}
    assert "no accelerator to watch" in result.stdout
    assert outcomes(folder, "--jaxplace-simulate")[0] == {"inert": "FAILED", "budget": "PASSED"}
    assert "not a size" in outcomes(folder, "--jaxplace-memory=lots")[1].stderr
