import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplace


def test_where_lists_each_array_and_each_devices_total(capsys, accelerator):
    mesh = Mesh(np.array(jax.local_devices(backend="cpu")[:2]), ("x",))
    tied = jax.device_put(np.ones((16, 32), "f"), NamedSharding(mesh, P("x")))
    gone = jnp.ones(2)
    gone.delete()
    offloaded = jax.sharding.make_single_device_sharding(accelerator, memory_kind="pinned_host")
    jaxplace.where(
        {
            "[bold]\x1b": jnp.ones(4, "int8"),
            "gone": gone,
            "host": np.ones(3),
            "name": "text",
            "offloaded": jax.device_put(np.ones(2, "f"), offloaded),
            "tied": [tied, tied],
        }
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.replace("tpu", "gpu").splitlines()]
    assert lines == [
        "path shape bytes devices committed memory",
        r"['[bold]\x1b'] int8[4] 4 B gpu:0 no device",
        "['gone'] float32[2] 8 B deleted - -",
        "['host'] float64[3] 24 B NumPy - -",
        "['offloaded'] float32[2] 8 B gpu:0 yes pinned_host",
        f"['tied'][0] float32[16,32] 2.0 KiB cpu:0-1 {P('x')} yes device",
        f"['tied'][1] float32[16,32] 2.0 KiB cpu:0-1 {P('x')} yes device",
        "",
        "total on bytes",
        "NumPy 24 B",
        "cpu:0 1.0 KiB",
        "cpu:1 1.0 KiB",
        "gpu:0 4 B",
        "gpu:0 pinned_host 8 B",
    ]


def test_where_takes_keys_shapes_and_nothing(capsys, everywhere):
    jaxplace.where([jax.random.key(0), jax.ShapeDtypeStruct((4,), "f", sharding=everywhere)])
    jaxplace.where({"step": 1})
    printed = capsys.readouterr().out
    assert "key<fry>[]" in printed
    assert ":0-3 replicated" in printed
    assert printed.endswith("No arrays.\n")


def test_assert_on_accepts_exactly_the_places_that_an_array_is_at():
    cpus = jax.local_devices(backend="cpu")
    rows = NamedSharding(Mesh(np.array(cpus), ("x",)), P("x"))
    same = NamedSharding(Mesh(np.array(cpus).reshape(2, 2), ("a", "b")), P(("a", "b")))
    backwards = NamedSharding(Mesh(np.array(cpus[::-1]), ("x",)), P("x"))
    places = ["cpu", "cpu:1", cpus[1], "accelerator", "device", "pinned_host", rows, same, backwards]
    value = np.ones(4, "f")
    for array, accepted in [
        (value, ["cpu"]),
        (jnp.ones(4), ["accelerator", "device"]),
        (jax.device_put(value, cpus[1]), ["cpu", "cpu:1", cpus[1], "device"]),
        (jax.device_put(value, rows), ["cpu", "device", rows, same]),
        (jaxplace.put(jnp.ones(4), "pinned_host"), ["pinned_host"]),
    ]:
        for place in places:
            if place in accepted:
                jaxplace.assert_on(array, place)
            else:
                with pytest.raises(AssertionError, match="1 array is elsewhere"):
                    jaxplace.assert_on(array, place)


def test_assert_on_names_only_the_leaves_that_are_elsewhere():
    tree = {"fine": jnp.ones(1), "stray": jaxplace.put(np.ones(1), "cpu"), "step": 3}
    with pytest.raises(jaxplace.CheckError, match=r"tree\['stray'\] is on cpu:0, not accelerator") as caught:
        jaxplace.assert_on(tree, "accelerator")
    assert "fine" not in str(caught.value)
    jaxplace.assert_on(tree, {"fine": "accelerator", "stray": "cpu", "step": None})


def test_assert_on_does_not_pass_an_object_that_it_cannot_look_into():
    with pytest.raises(TypeError, match="neither an array nor a pytree"):
        jaxplace.assert_on(object(), "cpu")
