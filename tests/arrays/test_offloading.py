"""Arrays for `pinned_host` are built without the accelerator, which would first hold the whole of each."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxplace
from jaxplace import numpy as xp

import support


@pytest.fixture
def compiled_for(monkeypatch):
    """The backends that JAX has compiled for since the test began."""
    from jax._src import compiler

    backends = []
    original = compiler.compile_or_get_cached
    monkeypatch.setattr(
        compiler, "compile_or_get_cached", lambda *args: backends.append(args[0]) or original(*args)
    )
    return backends


@pytest.mark.parametrize(
    "make",
    [
        lambda module, **place: module.zeros((8, 3), **place),
        lambda module, **place: module.full((8, 3), 2.5, **place),
        lambda module, **place: module.eye(8, **place),
        lambda module, **place: module.ones((8, 0), **place),
        lambda module, **place: module.linspace(0, 7, 8, retstep=True, **place)[0],
    ],
    ids=["zeros", "weak", "eye", "empty", "pair"],
)
def test_creation_functions(make, either_split, host, compiled_for):
    pinned = either_split.with_memory_kind("pinned_host")
    array = make(xp, device=pinned)
    assert set(compiled_for) == {host.client}
    expected = make(jnp)
    assert (array.sharding, array.committed, array.weak_type) == (pinned, True, expected.weak_type)
    for shard in array.addressable_shards:
        assert shard.data.sharding.memory_kind == "pinned_host"
        np.testing.assert_allclose(shard.data, np.asarray(expected)[shard.index], rtol=1e-6)


def test_create(either_split, host, compiled_for):
    pinned = either_split.with_memory_kind("pinned_host")
    params = jax.device_put(np.ones(8, "f"), either_split)

    def make(params):
        return optax.adam(0.1).init(params)[0].mu, params * 2, jax.random.split(jax.random.key(1), 8)

    moment, doubled, keys = jaxplace.create(make, params, to=pinned)
    assert set(compiled_for) == {host.client}
    assert [x.sharding for x in (moment, doubled, keys)] == [pinned] * 3
    expected = jaxplace.get(make(params))
    jax.tree.map(np.testing.assert_array_equal, jaxplace.get((moment, doubled, keys)), expected)


@pytest.mark.parametrize("names", ["devices", "axes"])
def test_a_function_that_needs_the_accelerators_still_runs_there(names, split):
    pinned = split.with_memory_kind("pinned_host")
    constraint = split if names == "devices" else P("x")
    with jax.set_mesh(split.mesh) if names == "axes" else contextlib.nullcontext():
        array = jaxplace.create(
            lambda: jax.lax.with_sharding_constraint(jnp.arange(8), constraint), to=pinned
        )
    assert (array.sharding, jaxplace.get(array).tolist()) == (pinned, list(range(8)))


def test_it_is_no_finding():
    with jaxplace.watch() as trace:
        xp.zeros(2**20, device="pinned_host")
        jaxplace.create(lambda: jnp.ones(2**20), to="pinned_host")
    assert not trace.findings
    assert trace.totals["to_device_bytes"] == trace.totals["to_host_bytes"] == trace.totals["syncs"] == 0


@pytest.mark.compilers
@pytest.mark.parametrize(
    ("source", "gib"),
    [
        ("jaxplace.numpy.zeros(2**28, device=pinned)", 0),
        ("jaxplace.create(lambda: jnp.zeros(2**28), to=pinned)", 0),
        ("jax.jit(lambda: jnp.zeros(2**28), out_shardings=pinned)()", 1),
    ],
    ids=["zeros", "create", "jit"],
)
def test_the_gpus_compiler_plans_no_room_for_it(source, gib, script):
    program = script(f"""
        import jax, jax.numpy as jnp, jaxplace
        weights = jax.jit(lambda x: x + 1)(jnp.ones(2**20))
        pinned = weights.sharding.with_memory_kind("pinned_host")
        state = {source}
    """)
    _, result = support.fit(program)
    assert (result["fits"], result["compiler"], result["peak_bytes"] // 2**30) == (True, "cuda", gib)
