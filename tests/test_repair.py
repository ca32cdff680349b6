from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace

import probes
from support import blamed_lines, marked_lines, run_and_report, side


def in_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_default_device_reaches_threads_until_undone_and_changes_no_value():
    before = jnp.zeros, jax.devices, type(jnp.ones(1)).astype
    with jaxplace.repair(), jax.default_device("cpu"), jax.enable_x64(True):
        jaxplace.repair().undo()  # Another user's undo leaves ours in force.
        assert in_pool(probes.probe)[0] == "host"
        assert in_pool(probes.settings)[0] == "float32"
        assert jax.devices is before[1]
    with jax.default_device("cpu"):
        assert in_pool(probes.probe)[0] == "accelerator"
    assert (jnp.zeros, jax.devices, type(jnp.ones(1)).astype) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda cpu: jnp.full(2**16, 3, device=cpu),
        lambda cpu: jnp.eye(256, device=cpu),
        lambda cpu: jnp.arange(2**16, device=cpu),
        lambda cpu: jnp.fft.fftfreq(2**16, device=cpu),
        lambda cpu: jnp.zeros_like(jax.device_put(np.ones(2**16), cpu)),
    ],
)
def test_creation_stays_off_the_accelerator_with_the_same_result(make, host):
    with pytest.raises(jaxplace.BudgetError), jaxplace.budget(memory="1KiB"):
        make(host)
    expected = make(host)
    with jaxplace.repair(), jaxplace.budget(memory="1KiB"):
        made = make(host)
    assert (side(made), made.dtype, made.weak_type) == ("host", expected.dtype, expected.weak_type)
    np.testing.assert_array_equal(made, expected)


def test_conversions_follow_our_rules_only_with_a_device(host, accelerator):
    committed = jax.device_put(np.ones(4, np.float32), accelerator)
    with pytest.raises(ValueError, match="incompatible devices"):
        jnp.asarray(committed, device=host)
    with jaxplace.repair():
        assert side(jnp.asarray(committed, device=host)) == side(committed.astype(int, device=host)) == "host"
        with pytest.raises(jaxplace.CopyRequiredError):
            jnp.astype(committed, np.float32, device=host, copy=False)
        assert not jnp.zeros(2).committed
        assert jax.jit(lambda x: x + jnp.ones(4, device=host))(committed).tolist() == [2] * 4


def test_the_flag_repairs_an_unchanged_program_whatever_it_imports_first(script):
    program = script("""
        import jaxplace.numpy
        import grain, jax
        from jax.numpy import full, sin
        cpu = jax.local_devices(backend="cpu")[0]
        ones = full(2**23, 1, "uint8", device=cpu)  # finding: staged-allocation
        with jax.default_device(cpu):
            sines = list(grain.MapDataset.range(4).map(lambda i: float(sin(i))))  # finding: scope-lost
        print(sines, ones.sum())
    """)
    plain, report = run_and_report(program, "--simulate")
    assert blamed_lines(report) == marked_lines(program)
    repaired, report = run_and_report(program, "--simulate", "--repair")
    assert (repaired.stdout, report["findings"]) == (plain.stdout, [])
