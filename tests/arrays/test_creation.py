"""The creation functions of `jaxplace.numpy`, held against `jax.numpy`'s."""

import inspect
import json
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplace
from jaxplace import numpy as xp
from jaxplace.numpy import _overrides

import support

ARGUMENTS = {  # Each makes an array whose first axis is 8 long.
    **dict.fromkeys(["zeros", "ones", "empty"], ((8, 2),)),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], (np.ones((8, 2), "f"),)),
    **dict.fromkeys(["eye", "identity", "tri", "arange", "fft.fftfreq"], (8,)),
    **dict.fromkeys(["linspace", "logspace", "geomspace"], (1.0, 2.0, 8)),
    "full": ((8, 2), np.array([1, 2])),
    "full_like": (np.ones((8, 2), "f"), 3),
    "fft.rfftfreq": (14,),
}
CREATION = sorted(ARGUMENTS)


def function(module, name):
    return operator.attrgetter(name)(module)


def assert_same(ours, theirs, name=""):
    assert (ours.shape, ours.dtype, ours.weak_type) == (theirs.shape, theirs.dtype, theirs.weak_type)
    if not name.startswith("empty"):
        np.testing.assert_array_equal(np.asarray(ours).astype(complex), np.asarray(theirs).astype(complex))


def parameters(candidate):
    try:
        return inspect.signature(candidate).parameters
    except (TypeError, ValueError):
        return {}


def test_every_function_of_jax_that_takes_a_device_is_covered():
    found = {
        prefix + name
        for prefix, module in [("", jnp), ("fft.", jnp.fft), ("linalg.", jnp.linalg)]
        for name in dir(module)
        if "device" in parameters(getattr(module, name))
    }
    listed = {*_overrides.CREATION, *_overrides.CONVERSION, *(f"fft.{name}" for name in _overrides.FFT)}
    assert {"zeros", "fft.fftfreq"} < found <= listed == {*CREATION, *_overrides.CONVERSION}
    for name in listed:
        ours, theirs = parameters(function(xp, name)), parameters(function(jnp, name))
        assert function(xp, name).__module__.startswith("jaxplace")
        named = [p for p in theirs if theirs[p].kind is not inspect.Parameter.VAR_POSITIONAL]
        assert [p for p in ours if p in theirs] == named, name
        assert "device" in ours


def test_every_other_name_is_jaxs_own():
    import jaxplace.numpy.linalg

    assert {n for n in dir(jnp) if n[0].isalpha()} == {n for n in dir(xp) if n[0].isalpha()}
    assert (xp.sum, xp.float32, xp.fft.fft) == (jnp.sum, jnp.float32, jnp.fft.fft)
    assert jaxplace.numpy.linalg.norm is jnp.linalg.norm
    assert xp.__array_api_version__ == jnp.__array_api_version__
    with pytest.raises(AttributeError, match="no_such"):
        xp.no_such  # noqa: B018


def test_jaxs_functions_are_not_looked_up_at_call_time(monkeypatch):
    for name in (*_overrides.CREATION, *_overrides.CONVERSION):
        monkeypatch.setattr(jnp, name, None)
    assert xp.full((13,), 2, "int8", device="cpu").sum() == 26
    assert xp.astype(xp.asarray([1.5] * 13, device="cpu"), int, device="accelerator").sum() == 13


sizes = st.integers(0, 3).map(lambda n: 4 * n)
shapes = st.tuples(sizes) | st.tuples(sizes, st.just(3)).map(list) | sizes
dtypes = st.sampled_from([None, None, float, "int32", np.uint8, jnp.bfloat16, jnp.float16, bool, "complex64"])
floats = st.sampled_from([None, jnp.float32, jnp.bfloat16, jnp.float16])
reals = st.integers(1, 10**6).map(lambda n: n / 9973)
fills = st.one_of(st.integers(0, 100), reals, st.booleans(), reals.map(np.float64), reals.map(jnp.asarray))
prototypes = st.sampled_from([1, 2.5, np.ones(2, "int8"), np.ones(2), jax.ShapeDtypeStruct((2,), "float16")])
prototypes |= st.builds(lambda: jnp.full(2, 1.0))
bounds = st.tuples(reals | st.integers(1, 9), reals, sizes, st.booleans())
VALUES = {
    **dict.fromkeys(["zeros", "ones", "empty"], st.tuples(shapes, dtypes)),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], st.tuples(prototypes, dtypes, shapes)),
    **dict.fromkeys(["eye", "tri"], st.tuples(sizes, st.none() | sizes, st.integers(-3, 3), dtypes)),
    **dict.fromkeys(["fft.fftfreq", "fft.rfftfreq"], st.tuples(st.sampled_from([7, 76, 78]), reals)),
    "full": st.tuples(shapes, fills, dtypes),
    "full_like": st.tuples(prototypes, fills, dtypes, shapes),
    "identity": st.tuples(sizes, dtypes),
    "arange": st.tuples(sizes)
    | st.tuples(reals, st.just(120), st.none() | reals.map(lambda x: 0.3 + x / 50), floats),
    "linspace": st.tuples(bounds, floats).map(lambda pair: (*pair[0], False, pair[1])),
    "logspace": bounds.map(lambda b: (b[0] / 50, b[1] / 50, *b[2:])),
    "geomspace": bounds,
}


@pytest.mark.parametrize("name", CREATION)
@settings(max_examples=8)
@given(data=st.data())
def test_values_dtypes_and_weak_types_are_jaxs(name, data, split):
    args = data.draw(VALUES[name])
    expected = function(jnp, name)(*args)
    sharded = len(expected) % 4 == 0 and data.draw(st.booleans())
    result = function(xp, name)(*args, device=split if sharded else next(iter(expected.devices())))
    assert result.committed
    if sharded and name.endswith(("space", "freq")):  # XLA rounds the ends of a shard in its own way.
        assert (result.dtype, result.weak_type) == (expected.dtype, expected.weak_type)
        rtol = 8 * float(jnp.finfo(expected.dtype).eps)
        np.testing.assert_allclose(np.asarray(result, float), np.asarray(expected, float), rtol=rtol)
    else:
        assert_same(result, expected, name)


@pytest.mark.parametrize("name", CREATION)
def test_the_result_has_the_sharding_asked_for(name, either_split):
    result = function(xp, name)(*ARGUMENTS[name], device=either_split)
    assert result.sharding == either_split
    assert_same(result, function(jnp, name)(*ARGUMENTS[name]), name)


@pytest.mark.parametrize("name", CREATION)
def test_without_a_device_it_is_jaxs_function(name):
    result = function(xp, name)(*ARGUMENTS[name])
    assert not result.committed
    assert_same(result, function(jnp, name)(*ARGUMENTS[name]), name)


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**32 - 1, "uint32"), (2**40, "float32"), (np.array([2**40, 1]), "float32")]
)
def test_a_fill_value_is_not_narrowed_on_the_way(value, dtype):
    assert_same(xp.full(2, value, dtype, device="cpu"), jnp.full(2, value, dtype))


def test_equal_arguments_of_different_types_are_not_confused():
    assert [xp.arange(n, device="cpu").dtype for n in (5, 5.0, np.int8(5))] == ["int32", "float32", "int8"]
    assert xp.zeros((2,), device="cpu").shape == xp.zeros(jnp.array([2]), device="cpu").shape == (2,)
    with pytest.raises(TypeError, match="integer"):
        xp.zeros((2.0,), device="cpu")
    with jax.enable_x64(True):
        assert xp.zeros((2,), device="cpu").dtype == "float64"


def test_nothing_is_built_outside_the_target(script):
    program = script("""
        import json, operator
        import jax, jax.numpy as jnp, numpy as np
        from jax._src.interpreters import pxla
        import jaxplace
        from jaxplace import numpy as xp

        jaxplace.simulate(devices=2)
        host, second = jax.local_devices(backend="cpu")[0], jax.devices()[1]
        made = []

        def noting(function):
            def noted(*args, **kwargs):
                result = function(*args, **kwargs)
                made.extend((x.devices(), x.size) for x in jax.tree.leaves(result))
                return result
            return noted

        # After clear_caches, every computation passes through the first and every upload through the second.
        pxla.ExecuteReplicated.__call__ = noting(pxla.ExecuteReplicated.__call__)
        pxla.batched_device_put = noting(pxla.batched_device_put)
        like = jax.device_put(np.ones(64, "f"), host)
        calls = {
            **dict.fromkeys(["zeros", "ones", "empty", "eye", "tri", "arange"], (64,)),
            **dict.fromkeys(["fft.fftfreq", "fft.rfftfreq"], (64, 0.5)),
            **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], (like,)),
            **dict.fromkeys(["linspace", "logspace", "geomspace"], (1, 2)),
            "identity": (65,), "full": (64, 3, "int8"), "full_like": (like, 3), "array": ([1, 2, 3],),
            "asarray": (np.ones(64), "int8"), "astype": (np.ones(64), "int8"),
        }

        def stray(module, name, target, **where):
            made.clear()
            result = operator.attrgetter(name)(module)(*calls[name], **where)
            assert result.devices() == {target} and made, name
            return max((size for devices, size in made if devices != {target}), default=0)

        plain = {name: stray(jnp, name, host, device=host) for name in ("full", "eye", "arange")}
        jax.clear_caches()
        ours = {name: stray(xp, name, host, device="cpu") for name in calls}
        ours["full, second"] = stray(xp, "full", second, device="gpu:1")
        jax.clear_caches()
        ours["like"] = stray(xp, "zeros_like", host)
        plain["like"] = stray(jnp, "zeros_like", host)
        print(json.dumps([plain, ours]))
    """)
    plain, ours = json.loads(support.python(program).stdout)
    assert min(plain.values()) >= 64
    assert {name: size for name, size in ours.items() if size > 1} == {}


@pytest.mark.parametrize("name", ["eye", "tri", "arange", "linspace", "geomspace", "fft.fftfreq"])
def test_each_device_builds_only_its_own_part(name, split):
    args = {"eye": (256,), "tri": (256,), "linspace": (1.0, 2.0, 2**16), "geomspace": (1.0, 2.0, 2**16)}
    args = args.get(name, (2**16,))

    def scratch(make):
        return jax.jit(make, out_shardings=split).lower().compile().memory_analysis().temp_size_in_bytes

    whole = 4 * 2**16
    assert scratch(lambda: function(xp, name)(*args, device=split)) < whole / 8
    if name == "linspace":
        traced = jax.jit(lambda start: jnp.linspace(start, *args[1:]), out_shardings=split)
        assert traced.lower(1.0).compile().memory_analysis().temp_size_in_bytes >= whole


def test_another_fill_value_compiles_nothing(compilations, split):
    def fill(value):
        xp.full((4, 5), value, device="cpu")
        xp.full((4, 5), value, "int8", device=split)
        return xp.full_like(np.ones((4, 5), "f"), value, device="cpu")

    fill(1)
    assert compilations
    compilations.clear()
    assert np.asarray(fill(2))[0, 0] == 2
    assert not compilations


@pytest.mark.parametrize("name", ["zeros_like", "ones_like", "empty_like"])
def test_like_stays_with_its_argument(name, host, either_split):
    like = function(xp, name)
    for sharding in (either_split, either_split.with_memory_kind("pinned_host")):
        assert like(jax.device_put(np.ones(8, "f"), sharding)).sharding == sharding
    sharded = jax.device_put(np.ones(8, "f"), either_split)
    assert like(sharded, shape=(4, 3)).sharding == either_split
    assert like(sharded, shape=3).sharding == NamedSharding(either_split.mesh, P())
    assert like(sharded, device="pinned_host").sharding == either_split.with_memory_kind("pinned_host")
    with jax.default_device(host):
        loose = jnp.ones(3)
    assert (like(loose).devices(), like(loose).committed) == ({host}, False)
    assert like(jax.device_put(1.0, host)).devices() == {host}


def test_like_takes_keys_and_leaves_a_jitted_step_where_it_runs(host, accelerator):
    keys = jax.device_put(jax.random.split(jax.random.key(0)), host)
    assert (xp.zeros_like(keys).dtype, xp.zeros_like(keys).devices()) == (keys.dtype, {host})
    constant = jax.device_put(np.ones(3, "f"), host)
    x = jax.device_put(np.ones(3, "f"), accelerator)
    assert jax.jit(lambda x: x + xp.ones_like(constant))(x).devices() == {accelerator}


def test_operands_may_be_on_any_device(accelerator, host, split):
    two = jax.device_put(np.float32(2), accelerator)
    for place in (host, split):
        assert xp.full(4, two, device=place).tolist() == [2] * 4
        assert xp.eye(4, k=two.astype(int), device=place).sum() == 2
        assert xp.fft.fftfreq(4, two, device=place).tolist() == [0, 0.125, -0.25, -0.125]
        values, step = xp.linspace(two, 5, 4, retstep=True, device=place)
        assert (values.tolist(), step, step.devices()) == ([2, 3, 4, 5], 1, values.devices())


def test_under_jit_vmap_and_grad(accelerator, host, either_split):
    x = jax.device_put(np.arange(3, dtype="f"), accelerator)
    for place, devices in ((host, {host}), (either_split, either_split.device_set)):

        def fill(value, place=place):
            return xp.full((4,), value, device=place) + xp.linspace(0, value, 4, device=place)

        jitted = jax.jit(fill)(3.0)
        assert (jitted.tolist(), jitted.devices()) == ([3, 4, 5, 6], devices)
        batched = jax.vmap(fill)(x)
        assert (np.asarray(batched)[:, -1].tolist(), batched.devices()) == ([0, 2, 4], devices)
        with jax.set_mesh(either_split.mesh if place is either_split else None):
            assert jax.grad(lambda value: fill(value).sum())(1.0).item() == pytest.approx(6)
    assert jax.grad(lambda d: xp.fft.rfftfreq(4, d, device="cpu").sum())(1.0) == -0.75


def test_under_a_mesh_any_place_still_works(either_split, host):
    with jax.set_mesh(either_split.mesh):
        assert xp.full(3, 1, "int8", device="cpu").devices() == {host}
        assert xp.eye(4, device=either_split).sharding == either_split
        assert jax.jit(lambda: xp.arange(4, device=either_split))().sharding == either_split
        assert jax.vmap(lambda v: xp.full(3, v, device="cpu"))(np.ones(2, "f")).devices() == {host}


def test_disabling_jit_does_not_disable_placement(host, split, everywhere):
    with jax.disable_jit():
        assert (
            xp.ones(4, device="cpu").devices() == jaxplace.create(jnp.ones, 4, to="cpu").devices() == {host}
        )
        assert jaxplace.put(xp.eye(4, device=split), everywhere).addressable_shards[0].data.shape == (4, 4)


def test_bad_requests_say_what_is_wrong(split):
    with pytest.raises(jaxplace.PlaceError, match=r"result of zeros: axis 0 of its shape \(6,\) does not"):
        xp.zeros(6, device=split)
    with pytest.raises(jaxplace.PlaceError, match="Did you mean 'cpu'"):
        xp.ones(2, device="cpuu")
    with pytest.raises(ValueError, match="not both"):
        xp.zeros(4, device="cpu", out_sharding=split)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda n: xp.zeros(n, device="cpu"))(3)
