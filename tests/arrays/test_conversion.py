"""`astype`, `asarray`, `array` and `from_dlpack`."""

import array as stdlib_array

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplace
from jaxplace import numpy as xp
from jaxplace.numpy import _conversion

import support

DTYPES = ["bool", "uint8", "int16", "bfloat16", "int32", "float32"]


def assert_same(ours, theirs):
    assert jax.typeof(ours).weak_type == jax.typeof(theirs).weak_type
    np.testing.assert_array_equal(ours, theirs, strict=True)


class Foreign:
    """Another library's array, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # NumPy warns for JAX too.
@settings(max_examples=40)
@given(data=st.data())
def test_any_array_goes_to_any_place_with_any_dtype(data, host, accelerator, split):
    single = jax.sharding.make_single_device_sharding
    places = [single(host), single(accelerator), split, split.with_memory_kind("pinned_host")]
    source, target = data.draw(st.sampled_from([None, *places])), data.draw(st.sampled_from(places))
    before, after = (jnp.dtype(data.draw(st.sampled_from(DTYPES))) for _ in range(2))
    name = data.draw(st.sampled_from(["astype", "asarray", "array"]))
    value = np.array([0, 1.5, 100, -300.25]).astype("int32" if before.kind in "iu" else "f").astype(before)
    result = getattr(xp, name)(
        value if source is None else jax.device_put(value, source), after, device=target
    )
    assert (result.sharding, result.committed) == (target, True)
    assert_same(result, getattr(jnp, name)(value if source is None else jnp.asarray(value), after))


@pytest.mark.parametrize(
    "source",
    [
        1,
        2.5,
        True,
        1j,
        [1, 2.5],
        [[1], [2]],
        (),
        np.float64(1),
        np.arange(3),
        stdlib_array.array("h", [1, 2]),
    ],
    ids=repr,
)
def test_host_values_get_jaxs_types(source):
    for options in ({}, {"dtype": "complex64"}, {"ndmin": 3}):
        result = xp.array(source, **options, device="cpu")
        assert support.side(result) == "host"
        assert_same(result, jnp.array(source, **options))
        assert_same(xp.array(source, **options), result)
    if np.isscalar(source):
        assert_same(xp.astype(source, bool, device="cpu"), jnp.astype(source, bool))


@pytest.mark.parametrize(
    ("source", "dtype"), [([None], "f"), (np.array(["a"]), None), (np.ma.ones(2), "int8")]
)
def test_what_jax_refuses_is_refused(source, dtype):
    with pytest.raises((TypeError, ValueError), match=r"None is not|no arrays of|masked"):
        xp.asarray(source, dtype, device="cpu")


def test_weak_types_ndmin_and_lists_of_arrays(host, accelerator, split):
    weak = jnp.full(4, 1.0)
    assert_same(xp.asarray(weak, device="cpu"), weak)
    assert_same(xp.astype(weak, "float32", device="cpu"), jnp.astype(weak, "float32"))
    assert_same(xp.array(weak, ndmin=2, device="cpu"), jnp.array(weak, ndmin=2))
    parts = [jax.device_put(np.int32(1), host), jax.device_put(np.int32(2), accelerator), 3, 4.5]
    stacked = xp.array(parts, device=split)
    assert (stacked.sharding, stacked.tolist()) == (split, [1, 2, 3, 4.5])
    key = xp.asarray(jax.random.key(1), device="cpu")
    assert (support.side(key), jax.random.key_data(key).tolist()) == ("host", [0, 1])


@pytest.mark.parametrize(
    ("source", "target", "dtype", "cast_on"),
    [
        ("cpu", "accelerator", "int8", "host"),
        ("cpu", "accelerator", "int32", "accelerator"),
        ("numpy", "accelerator", "int8", "host"),
        ("numpy", "accelerator", "int32", "accelerator"),
        ("accelerator", "cpu", "int8", "host"),
        ("accelerator", "cpu", "int32", "host"),
        ("accelerator", "pinned_host", "int8", "host"),
    ],
)
def test_the_cast_is_on_the_side_that_sends_less_but_spares_the_accelerator(
    source, target, dtype, cast_on, monkeypatch
):
    sides, cast = [], _conversion._cast_program
    monkeypatch.setattr(
        _conversion, "_cast_program", lambda x, *a: sides.append(support.side(x)) or cast(x, *a)
    )
    value = np.arange(4, dtype="int16")
    result = xp.astype(value if source == "numpy" else jaxplace.put(value, source), dtype, device=target)
    assert (sides, result.dtype) == ([cast_on], dtype)


def test_copy_false_shares_or_raises_where_jax_does_neither(four_devices, everywhere, pointers):
    replicas = jax.device_put(np.ones(4, "f"), everywhere)
    loose = jnp.ones(4)
    for convert in (xp.asarray, xp.astype, xp.array):
        one = convert(replicas, "float32", device=four_devices[1], copy=False)
        assert pointers(one).items() < pointers(replicas).items()
        with pytest.raises(jaxplace.CopyRequiredError, match="separate memory"):
            convert(loose, "float32", device="cpu", copy=False)
    with pytest.raises(ValueError, match="incompatible devices"):
        jnp.astype(replicas, "float32", device=four_devices[1], copy=False)
    copied = jnp.astype(loose, "float32", device=jax.local_devices(backend="cpu")[0], copy=False)
    assert pointers(copied) != pointers(loose)


def test_a_new_dtype_under_copy_false_follows_the_array_api():
    x = jnp.ones(2)
    assert xp.astype(x, "int8", copy=False).dtype == "int8"
    assert xp.astype(x, x.dtype, copy=False) is x
    assert xp.asarray(x, copy=False) is x
    for source, dtype in [(x, "int8"), (np.ones(2, "f"), "int8"), ([1.0], None), (1, None)]:
        for device in (None, "cpu"):
            with pytest.raises(jaxplace.CopyRequiredError):
                xp.asarray(source, dtype, copy=False, device=device)


@pytest.mark.parametrize("device", [None, "cpu", "accelerator"])
def test_copy_true_shares_nothing(device, aligned, pointers):
    for convert in (xp.array, xp.asarray, xp.astype):
        value = aligned(64)
        first = convert(value, "float32", copy=True, device=device)
        value[:] = -1
        second = convert(first, "float32", copy=True, device=device)
        assert first[5] == second[5] == 5
        assert pointers(first) != pointers(second)
        assert second.committed == (device is not None)


def test_offloaded_arrays_stay_offloaded(split):
    offloaded = xp.asarray(jax.device_put(np.ones(4, "f"), split), device="pinned_host")
    for result in (xp.array(offloaded), xp.astype(offloaded, "f", copy=True), xp.astype(offloaded, "int8")):
        assert result.sharding == split.with_memory_kind("pinned_host")


def test_a_large_integer_is_never_wrapped_by_narrowing():
    big = np.array([2**40])
    for convert in (xp.asarray, xp.from_dlpack, lambda x, device: xp.astype(x, "int32", device=device)):
        with pytest.raises(ValueError, match="1099511627776"):
            convert(big, device="cpu")
    with pytest.raises(ValueError, match="1099511627776"):
        xp.array([big, big], device="cpu")
    assert xp.asarray(big, "float32", device="cpu") == 2.0**40


def test_conversion_under_transformations(host, accelerator, split):
    x = jax.device_put(np.arange(4, dtype="f"), accelerator)
    assert jax.grad(lambda x: xp.astype(x, "bfloat16", device="cpu").sum().astype("f"))(x).tolist() == [1] * 4
    assert jax.jit(lambda: xp.asarray(np.ones(2), device="cpu"))().devices() == {host}
    batched = jax.vmap(lambda row: xp.asarray(row, device=split))(np.ones((3, 4), "f"))
    assert batched.addressable_shards[0].data.shape == (3, 1)


def test_from_dlpack_shares_copies_and_refuses_as_told(aligned, host, split, pointers):
    value = aligned(64)
    assert pointers(xp.from_dlpack(Foreign(value), copy=False)) == {host: value.ctypes.data}
    assert pointers(xp.from_dlpack(Foreign(value), copy=True))[host] != value.ctypes.data
    assert xp.from_dlpack(Foreign(value), device=split).sharding == split
    for source, device in [(aligned(4, "f8"), None), (aligned(4, offset=4), None), (value, "accelerator")]:
        with pytest.raises(jaxplace.CopyRequiredError):
            xp.from_dlpack(Foreign(source), device=device, copy=False)
    with pytest.raises(TypeError, match="__dlpack__"):
        xp.from_dlpack([1, 2])


def test_from_dlpack_keeps_a_jax_arrays_device_and_takes_bfloat16(host, pointers):
    x = jax.device_put(np.ones(4, "f"), jax.local_devices(backend="cpu")[2])
    assert pointers(xp.from_dlpack(x)) == pointers(x)
    half = jax.device_put(np.ones(64, jnp.bfloat16), host)
    assert pointers(xp.from_dlpack(Foreign(half), copy=False)) == pointers(half)
    assert pointers(xp.from_dlpack(Foreign(half), copy=True)) != pointers(half)


class Exporter:
    """Another library's array, as far as DLPack is concerned."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_type_that_numpy_lacks_comes_by_dlpack_without_a_copy(host):
    source = jax.device_put(np.ones(64, jax.numpy.bfloat16), host) + 1
    result = jaxplace.numpy.from_dlpack(Exporter(source), copy=False)
    assert (result.dtype, result.unsafe_buffer_pointer()) == (source.dtype, source.unsafe_buffer_pointer())


def test_a_kind_of_memory_applies_under_jit():
    traced = jax.jit(lambda x: jaxplace.numpy.asarray(x, device="pinned_host")).trace(np.ones(2))
    assert traced.jaxpr.out_avals[0].memory_space == jax.memory.Space.Host


def test_the_callers_own_64_bit_integers_do_not_wrap():
    with pytest.raises(ValueError, match="does not fit"), pytest.warns(UserWarning, match="int64"):
        jaxplace.numpy.asarray(np.array([2**40], "uint64"), "int64", device="cpu")
