"""`plan` and the three `copy` modes, judged by buffer pointers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jaxplace
from jaxplace._jax import backends

import support

VALUE = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)
SPECS = [P(), P("a"), P("b"), P(None, "a"), P("a", "b"), P("b", "a"), P(("a", "b")), P(("b", "a"))]
ORDERS = [(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0), (1, 0, 2, 3)]


@st.composite
def placements(draw, devices):
    on_host = draw(st.integers(0, 7)) == 7
    pool = jax.local_devices(backend="cpu") if on_host else devices
    pool = [pool[i] for i in draw(st.sampled_from(ORDERS))]
    kind = draw(st.sampled_from(["device"] * 5 + ["pinned_host"]))
    grid = draw(st.sampled_from([(2, 2), (4, 1), (1, 4), (2, 1), (1, 1), None]))
    if grid is None:
        return make_single_device_sharding(pool[0], memory_kind=kind)
    types = (draw(st.sampled_from([AxisType.Auto, AxisType.Explicit])),) * 2
    mesh = Mesh(np.array(pool[: grid[0] * grid[1]]).reshape(grid), ("a", "b"), axis_types=types)
    return NamedSharding(mesh, draw(st.sampled_from(SPECS)), memory_kind=kind)


def inside(array, source):
    """The shards of `array` whose memory lies within a buffer of `source`."""
    spans = [(s.data.unsafe_buffer_pointer(), s.data.nbytes) for s in source.addressable_shards]
    return [
        shard
        for shard in array.addressable_shards
        if any(start <= shard.data.unsafe_buffer_pointer() < start + size for start, size in spans)
    ]


def assert_arrived(array, target):
    assert array.sharding == target
    assert array.committed
    for shard in array.addressable_shards:
        assert shard.data.sharding.memory_kind == target.memory_kind
        np.testing.assert_array_equal(shard.data, VALUE[shard.index])


@settings(max_examples=200)
@given(data=st.data())
def test_plan_and_every_copy_mode_agree_with_buffer_pointers(four_devices, data):
    source, target = data.draw(placements(four_devices)), data.draw(placements(four_devices))
    x = jax.make_array_from_callback(VALUE.shape, source, lambda index: VALUE[index].copy())
    plan = jaxplace.plan(x, target)

    moved = jaxplace.put(x, target)
    assert_arrived(moved, target)
    shared = inside(moved, x)
    held = [
        (shard.device, shard.data.sharding.memory_kind, VALUE[shard.index].tolist())
        for shard in x.addressable_shards
    ]
    assert {shard.device for shard in shared} == {
        shard.device
        for shard in moved.addressable_shards
        if (shard.device, target.memory_kind, VALUE[shard.index].tolist()) in held
    }
    fresh = len(moved.addressable_shards) - len(shared)
    assert plan.copies == (fresh > 0)
    assert plan.nbytes == fresh * moved.addressable_shards[0].data.nbytes

    if plan.copies:
        with pytest.raises(jaxplace.CopyRequiredError):
            jaxplace.put(x, target, copy=False)
    else:
        same = jaxplace.put(x, target, copy=False)
        assert_arrived(same, target)
        assert len(inside(same, x)) == len(same.addressable_shards)

    copied = jaxplace.put(x, target, copy=True)
    assert_arrived(copied, target)
    assert not inside(copied, x)

    donated = jaxplace.put(x, target, donate=True)
    assert x.is_deleted() or len(inside(x, donated)) == len(x.addressable_shards)
    assert_arrived(donated, target)


def test_replicas_in_another_order_are_shared_where_jax_copies(four_devices, everywhere, pointers):
    x = jax.device_put(jnp.arange(8.0), everywhere)
    backwards = NamedSharding(Mesh(np.array(four_devices[::-1]), ("y",)), P())
    assert pointers(jaxplace.put(x, backwards, copy=False)) == pointers(x)
    assert pointers(jax.device_put(x, backwards)) != pointers(x)


def test_the_host_and_the_accelerator_never_share(host, accelerator, aligned, pointers):
    value = aligned(64)
    there = jaxplace.put(value, "accelerator")
    back = jaxplace.put(there, "cpu")
    again = jaxplace.put(back, "accelerator")
    assert [support.side(x) for x in (there, back, again)] == ["accelerator", "host", "accelerator"]
    addresses = {value.ctypes.data, pointers(there)[accelerator], pointers(back)[host]}
    assert len(addresses | {pointers(again)[accelerator]}) == 4
    for source, place in [(value, "accelerator"), (there, "cpu"), (back, "accelerator")]:
        assert jaxplace.plan(source, place).nbytes == 256


@pytest.mark.parametrize("copy", [None, True])
def test_a_gpus_pinned_memory_is_copied_to_the_cpu(copy, host, monkeypatch):
    # NumPy views the stand-in's pinned memory as it does a GPU's, so `put` need only take it for a real one.
    monkeypatch.setattr(backends, "has_host_memory", lambda device: device.client is host.client)
    pinned = jaxplace.put(jnp.ones(2**14), "pinned_host")
    assert jaxplace.plan(pinned, "cpu").copies
    assert not inside(jaxplace.put(pinned, "cpu", copy=copy), pinned)
    assert inside(jax.device_put(np.asarray(pinned), host), pinned)


@pytest.mark.parametrize("place", ["cpu", "accelerator"])
def test_numpy_may_be_overwritten_after_copy_true(place, aligned):
    value = aligned(2**18)
    result = jaxplace.put(value, place, copy=True)
    value[:] = -1
    np.testing.assert_array_equal(result, np.arange(2**18))


def test_plain_jax_shows_a_later_write_to_numpy(host, aligned):
    value = aligned(64)
    result = jax.device_put(value, host, may_alias=False).block_until_ready()
    value[:] = -1
    assert result[5] == -1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda aligned: aligned(64), None),
        (lambda aligned: aligned(()), None),
        (lambda aligned: aligned(64, jnp.bfloat16), None),
        (lambda aligned: aligned(64, offset=16), "not aligned"),
        (lambda aligned: aligned((8, 8)).T, "not contiguous"),
        (lambda aligned: aligned(64, np.float64), "float64 into float32"),
        (lambda aligned: aligned(64, ">f4"), ">f4 into float32"),
        (lambda aligned: aligned(4, jnp.int4), "packs"),
        (lambda aligned: np.float32(3), "scalar"),
    ],
)
def test_numpy_is_shared_with_the_cpu_exactly_when_planned(make, reason, aligned, host, pointers):
    value = make(aligned)
    result = jaxplace.put(value, "cpu")
    np.testing.assert_array_equal(result, value)
    assert (pointers(result)[host] == np.asarray(value).ctypes.data) == (reason is None)
    assert jaxplace.plan(value, "cpu").copies == (reason is not None)
    if reason:
        with pytest.raises(jaxplace.CopyRequiredError, match=reason):
            jaxplace.put(value, "cpu", copy=False)


def test_numpy_rows_are_shared_between_cpu_devices_and_columns_are_not(aligned, pointers):
    mesh = Mesh(np.array(jax.local_devices(backend="cpu")), ("x",))
    value = aligned((4, 16))
    rows = jaxplace.put(value, NamedSharding(mesh, P("x")), copy=False)
    assert sorted(pointers(rows).values()) == [row.ctypes.data for row in value]
    assert jaxplace.plan(value, NamedSharding(mesh, P(None, "x"))).nbytes == value.nbytes


def test_an_uncommitted_array_is_committed_without_a_copy(pointers):
    x = jnp.arange(4.0)
    result = jaxplace.put(x, "accelerator", copy=False)
    assert (result.committed, x.committed) == (True, False)
    assert pointers(result) == pointers(x)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_move_and_share_like_arrays(impl, four_devices, either_split, everywhere, pointers):
    keys = jax.random.split(jax.random.key(7, impl=impl), 4)
    data = np.asarray(jax.random.key_data(keys))
    for target in (either_split, "cpu"):
        moved = jaxplace.put(keys, target)
        assert moved.dtype == keys.dtype
        np.testing.assert_array_equal(jax.random.key_data(moved), data)
        assert pointers(jaxplace.put(moved, target, copy=False)) == pointers(moved)
    assert jaxplace.put(keys, either_split).sharding.is_equivalent_to(either_split, 1)
    assert jaxplace.plan(keys, either_split).nbytes == data.nbytes
    replicas = jaxplace.put(keys, everywhere)
    one = jaxplace.put(replicas, four_devices[2], copy=False)
    assert pointers(one).items() < pointers(replicas).items()


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_empty_array_goes_anywhere_without_a_copy(xp, split):
    for target in (split, "cpu"):
        assert not jaxplace.plan(xp.zeros((4, 0)), target).copies
    assert jaxplace.put(xp.zeros((4, 0)), split, copy=False).sharding == split
    assert support.side(jaxplace.put(xp.zeros(0), "cpu", copy=False, donate=True)) == "host"


def test_shapes_can_be_planned_at_any_size(split, everywhere):
    unplaced = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    placed = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32, sharding=split)
    assert jaxplace.plan(unplaced, split).nbytes == 2**42
    assert jaxplace.plan(placed, split).nbytes == 0
    assert jaxplace.plan(placed, everywhere).nbytes == 4 * 2**42


def test_a_plan_says_from_where_to_where_and_why(accelerator, host):
    tree = {"here": jax.device_put(np.ones(4, "f"), host), "there": jnp.ones(256), "name": "text"}
    plan = jaxplace.plan(tree, "cpu")
    here, there = plan.moves
    assert (here.path, here.source, here.target, here.copies) == ("['here']", "cpu:0", "cpu:0", False)
    assert (there.path, there.target, there.nbytes) == ("['there']", "cpu:0", 1024)
    assert there.source in ("gpu:0", "tpu:0")
    assert "separate memory" in there.reason
    assert "['there']" in str(plan)
    assert "1 of 2 arrays would be copied: 1.0 KiB" in str(plan)
    assert str(jaxplace.plan(tree["here"], "cpu")) == "No copy is needed for 1 array."
