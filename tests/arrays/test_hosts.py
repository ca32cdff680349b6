"""Arrays that span two real processes, each with two simulated devices."""

import support

PROGRAM = """
    import jax, numpy as np, pytest
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    import jaxplace
    from jaxplace import numpy as jnp

    devices, me = np.array(jax.devices()), jax.process_index()
    mesh = Mesh(devices, ("x",))
    rows, columns, everywhere = (NamedSharding(mesh, spec) for spec in (P("x"), P(None, "x"), P()))
    value = np.arange(32, dtype="f").reshape(8, 4)

    def pointers(array):
        return {s.device: s.data.unsafe_buffer_pointer() for s in array.addressable_shards}

    def check(array, sharding):
        assert array.sharding == sharding and array.addressable_shards
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, value[shard.index])

    x = jaxplace.put(value, rows)
    check(x, rows)
    check(jaxplace.create(lambda: jnp.arange(32.0).reshape(8, 4), to=columns), columns)
    check(jnp.astype(jnp.asarray(value, "int8", device=rows), "f", device=columns), columns)
    check(jnp.full((8, 4), value, device=rows), rows)
    pinned = rows.with_memory_kind("pinned_host")
    check(jnp.full((8, 4), value, device=pinned), pinned)
    check(jaxplace.create(jnp.copy, x, to="pinned_host"), pinned)
    assert jaxplace.get(jnp.full(4, 2, "int8", device=rows)).tolist() == [2] * 4

    with pytest.raises(RuntimeError, match="non-addressable"):
        jax.device_get(x)
    np.testing.assert_array_equal(jaxplace.get(x), value)
    key = jaxplace.put(jax.random.key(1), "accelerator")
    bits = jaxplace.create(jax.random.bits, key, (8,), to=rows)
    assert jaxplace.get(bits).tolist() == jax.random.bits(key, (8,)).tolist()

    same = NamedSharding(Mesh(devices.reshape(2, 2), ("a", "b")), P(("a", "b")))
    assert pointers(jaxplace.put(x, same, copy=False)) == pointers(x)
    assert not set(pointers(jaxplace.put(x, same, copy=True)).values()) & set(pointers(x).values())
    crossed = NamedSharding(Mesh(devices[[0, 2, 1, 3]], ("x",)), P("x"))
    assert jaxplace.plan(x, crossed).nbytes == value.nbytes // 2
    assert len(pointers(jaxplace.put(x, crossed)).items() & pointers(x).items()) == 1
    with pytest.raises(jaxplace.CopyRequiredError):
        jaxplace.put(x, crossed, copy=False)

    local = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    for target in (crossed, columns.with_memory_kind("pinned_host"), rows, local, everywhere):
        source, x = x, jaxplace.put(x, target, donate=True)
        check(x, target)
        assert source.is_deleted()
    assert pointers(jaxplace.put(x, "accelerator", copy=False)).items() < pointers(x).items()
    jaxplace.assert_on(x, "accelerator")
    jaxplace.where(x)

    with pytest.raises(ValueError, match=r"tree\\['batch'\\] differs between processes"):
        jaxplace.put({"batch": value + me}, rows)
    remote = next(device for device in devices if device.process_index != me)
    for place in (remote, jax.sharding.make_single_device_sharding(remote)):
        with pytest.raises(jaxplace.PlaceError, match=r"tree\\['w'\\].* belongs to another process"):
            jaxplace.put({"w": value}, place)
    print("finished")
"""


def test_create_put_plan_and_get_across_hosts(script):
    run = support.python("-m", "jaxplace", "run", "--processes", 2, "--devices", 2, script(PROGRAM))
    for process in ("[0] ", "[1] "):
        assert f"{process}finished" in run.stdout
    assert "gpu:0-1 + 2 remote replicated" in run.stdout
