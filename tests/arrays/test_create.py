import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P

import jaxplace

import support


def arrays(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def assert_same_values(ours, theirs):
    for a, b in zip(arrays(ours), arrays(theirs), strict=True):
        # Fused in one program, a value near zero can differ by a rounding error of its larger terms.
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_random_arrays_keep_their_stream_wherever_the_key_is(either_split, accelerator):
    key = jax.device_put(jax.random.key(3), accelerator)
    sharded = jaxplace.create(jax.random.bits, key, (8, 2), to=either_split)
    on_host = jaxplace.create(jax.random.bits, key, (8, 2), to="cpu")
    assert (sharded.sharding, support.side(on_host), on_host.committed) == (either_split, "host", True)
    assert sharded.tolist() == on_host.tolist() == jax.random.bits(key, (8, 2)).tolist()


def nnx_layer(key):
    nnx = support.flax_nnx()
    return nnx.Linear(8, 4, rngs=nnx.Rngs(key))


@pytest.mark.parametrize(
    "make",
    [
        lambda key: linen.Dense(4).init(key, jnp.ones(8)),
        nnx_layer,
        lambda key: eqx.nn.MLP(8, 4, 4, 0, key=key),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_models(make, split, everywhere):
    key = jax.random.key(0)
    model = jaxplace.create(make, key, to=lambda path, shape: split if len(shape) == 2 else everywhere)
    assert {(x.ndim, x.sharding) for x in arrays(model)} == {(2, split), (1, everywhere)}
    plain = make(key)
    assert type(model) is type(plain)
    assert_same_values(model, plain)
    if callable(model):
        assert model(jnp.ones(8)).shape == (4,)
        # A model that holds places is a prefix, although it can be called.
        places = jax.tree.map(lambda leaf: "cpu", model)
        assert {support.side(x) for x in arrays(jaxplace.put(model, places))} == {"host"}


def test_an_optimisers_state_is_made_without_moving_the_parameters(either_split, monkeypatch):
    params = {"w": jax.device_put(np.ones(8, "f"), either_split)}
    monkeypatch.setattr("jaxplace._arrays.routes.move", None)
    state = jaxplace.create(optax.adam(0.1).init, params, to="cpu")
    assert [(support.side(x), x.shape) for x in arrays(state)] == [
        ("host", ()),
        ("host", (8,)),
        ("host", (8,)),
    ]


def test_leaves_go_to_different_devices_from_one_trace(split, accelerator):
    calls = []

    def make(scale, label):
        calls.append(label)
        return {
            "a": scale * jnp.ones(4),
            "b": [jnp.arange(4), label, 7],
            "c": jnp.ones(2),
            "d": jnp.ones((4, 0)),
        }

    result = jaxplace.create(
        make, np.float32(2), "x", to={"a": "cpu", "b": split, "c": "pinned_host", "d": split}
    )
    assert (support.side(result["a"]), result["a"].tolist()) == ("host", [2] * 4)
    assert (result["b"][0].sharding, result["b"][1:]) == (split, ["x", 7])
    assert (result["c"].devices(), result["c"].sharding.memory_kind) == ({accelerator}, "pinned_host")
    assert np.asarray(result["d"]).shape == (4, 0)
    assert calls == ["x"]


def test_the_whole_array_is_never_made():
    made = []

    def make():
        made.append(jnp.ones(2**20))
        return made[-1]

    assert support.side(jaxplace.create(make, to="cpu")) == "host"
    assert [isinstance(x, jax.core.Tracer) for x in made] == [True]


def test_a_second_call_compiles_nothing_and_the_function_is_not_kept(compilations):
    def make(value, size):
        return jnp.full(3, size) * value

    assert jaxplace.create(make, np.int32(1), 2, to="cpu").dtype == "int32"
    compilations.clear()
    assert jaxplace.create(make, np.int32(2), 2, to="cpu").tolist() == [4] * 3
    assert not compilations
    assert jaxplace.create(make, np.int32(2), 2.0, to="cpu").dtype == "float32"
    reference = weakref.ref(make)
    del make
    gc.collect()
    assert reference() is None


def test_unhashable_arguments_and_functions():
    class Unhashable:
        __hash__ = None

        def __call__(self, sizes):
            return jnp.ones(len(sizes))

    assert [jaxplace.create(Unhashable(), s, to="cpu").size for s in ({1}, {1, 2})] == [1, 2]


def test_the_function_sees_the_mesh_that_is_set(either_split):
    def make():
        explicit = either_split.mesh.explicit_axes
        return (jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint)(jnp.ones(4), P("x"))

    with jax.set_mesh(either_split.mesh):
        assert jaxplace.create(make, to=either_split).sharding == either_split
        assert support.side(jaxplace.create(jnp.ones, 3, to="cpu")) == "host"


def test_bad_requests_name_the_leaf(split):
    def make():
        return {"w": jnp.ones(4), "b": jnp.ones(3)}

    with pytest.raises(jaxplace.PlaceError, match=r"result\['b'\]: axis 0 of its shape \(3,\)"):
        jaxplace.create(make, to=split)
    with pytest.raises(jaxplace.PlaceError, match=r"result\['b'\] has no place"):
        jaxplace.create(make, to={"w": split})
    with pytest.raises(ValueError, match=r"args\[0\] holds"):
        jaxplace.create(jnp.negative, np.array(2**40), to="cpu")
    with pytest.raises(TypeError, match="needs a function"):
        jaxplace.create(make(), to="cpu")
