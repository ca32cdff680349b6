"""Errors that end a program are explained, and each explanation's remedy is followed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace._findings import RULES

from support import python, run_and_report, this_line


def explanation(program):
    with pytest.raises(ValueError) as raised, jaxplace.watch() as trace:  # noqa: PT011
        program()
    (finding,) = trace.findings
    assert finding.line in [entry.lineno + 1 for entry in raised.traceback]
    return finding


@pytest.mark.parametrize("name", ["incompatible-devices", "offloaded-operand"])
def test_the_catalogues_examples(name, script):
    def run(example):
        exec(compile(example, script(example), "exec"), dict(globals()))

    assert explanation(lambda: run(RULES[name].bad)).rule == name
    with jaxplace.watch() as trace:
        run(RULES[name].good)
    assert not trace.findings


def test_incompatible_devices_says_where_each_array_was_made(host, accelerator):
    step, first = jax.jit(lambda params, batch: params["w"] @ batch), this_line()

    def program(move=lambda x: x):
        params = {"free": jnp.ones(4), "w": jax.device_put(np.ones(4), accelerator)}
        batch = jax.device_put(np.ones(4), host) * 2
        return step(params, move(batch))

    finding = explanation(program)
    assert "`params['w']` is on gpu:0, and `batch` is on cpu:0" in finding.message
    assert [related.line - first for related in finding.related] == [3, 4]
    assert program(lambda batch: jaxplace.put(batch, "accelerator")) == 8


def test_an_array_that_is_not_on_the_mesh(four_devices):
    mesh = jax.sharding.Mesh(four_devices, "x")

    def program(move=lambda x: x):
        x = move(jax.device_put(np.ones(4), four_devices[0]))
        with jax.set_mesh(mesh):
            return jax.jit(jnp.sum)(x)

    assert "the context mesh has other devices" in explanation(program).message
    assert program(lambda x: jaxplace.put(x, jax.NamedSharding(mesh, jax.P()))) == 4


def test_an_offloaded_array_is_traced_to_its_line():
    first = this_line()

    def program(use):
        other = jaxplace.put(np.ones(3), "pinned_host")
        table = jaxplace.put(np.ones((8, 4)), "pinned_host")
        return use(table), other

    finding = explanation(lambda: program(lambda table: table[jnp.arange(2)]))
    assert ([related.line - first for related in finding.related], "indexed" in finding.message) == (
        [4],
        True,
    )
    assert program(lambda table: jaxplace.put(table, "device")[jnp.arange(2)])[0].sum() == 8

    finding = explanation(lambda: program(jax.jit(lambda table: table + jnp.ones((8, 4)))))
    assert "jax.memory.Space.Device" in finding.remedy
    brought_back = jax.jit(lambda table: jax.device_put(table, jax.memory.Space.Device) + jnp.ones((8, 4)))
    assert program(brought_back)[0].shape == (8, 4)


def test_an_error_that_is_caught_or_unknown_is_no_finding(host, accelerator):
    def program():
        with pytest.raises(ValueError, match="incompatible devices"):
            jax.device_put(1, host) + jax.device_put(1, accelerator)
        raise ValueError("Unknown backend cpu")

    with pytest.raises(ValueError, match="Unknown"), jaxplace.watch() as trace:
        program()
    assert not trace.findings


@pytest.mark.parametrize(
    ("setting", "use"),
    [
        ('jax.config.update("jax_platforms", "{}")', 'jax.debug.print("{}", jax.numpy.ones(2))'),
        pytest.param(
            'import numpyro; numpyro.set_platform("{}")', 'jax.devices("cpu")', marks=pytest.mark.integration
        ),
    ],
)
def test_a_missing_cpu_backend(setting, use, script):
    def findings(platforms):
        program = script(f"import jax\n{setting.format(platforms)}\n{use}\njax.numpy.ones(2)")
        process, report = run_and_report(program, "--simulate", check=False)
        return process.returncode, report["findings"]

    status, (finding,) = findings("cuda")
    assert (status, finding["rule"], finding["line"]) == (1, "missing-cpu-backend", 3)
    assert 'numpyro.set_platform("cuda,cpu")' in finding["remedy"]
    assert findings("cuda,cpu") == (0, [])


def test_a_checkpoint_from_other_devices_is_restored_on_the_cpu_by_the_recipe(script, tmp_path):
    """In a process of its own, as a restore that fails leaves reads under way."""
    rule = RULES["absent-device"]
    saves = """
        import jax, numpy as np, orbax.checkpoint as ocp
        rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, {"w": jax.device_put(np.arange(8.0), rows), "step": 3})
    """
    restores = f"""
        import contextlib, jax, jaxplace, orbax.checkpoint as ocp
        jaxplace.simulate()
        for attempt in ({rule.bad!r}, "ocp.PyTreeCheckpointer().restore(path)"):
            with contextlib.suppress(ValueError), jaxplace.watch() as trace:
                exec(attempt)
            print(*(finding.rule for finding in trace.findings))
        exec({rule.good!r})
        print(state["w"].device in jax.local_devices(backend="cpu"), state["w"].sum(), state["step"])
    """
    path = f"\n        path = {str(tmp_path / 'checkpoint')!r}"
    python(script(path + saves), env={"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"})
    assert python(script(path + restores)).stdout == "absent-device\nabsent-device\nTrue 28.0 3\n"
    assert rule.good.splitlines()[-1] in python("-m", "jaxplace", "explain", rule.name).stdout
