"""`put` and `get` on trees: places, donation and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplace
from jaxplace._arrays import routes
from jaxplace._arrays.narrowing import require_fit

import support


def model():
    return {name: jnp.full(8, float(number), "f") for number, name in enumerate("abc")}


def test_other_leaves_pass_through():
    others = {
        "name": "text",
        "step": 3,
        "none": None,
        "labels": np.array(["a"]),
        "when": np.datetime64(1, "s"),
    }
    result = jaxplace.put({"x": np.ones(2), **others}, "cpu")
    assert (support.side(result["x"]), result["x"].dtype) == ("host", "float32")
    assert all(result[key] is others[key] and jaxplace.get(result)[key] is others[key] for key in others)


def test_places_may_be_a_prefix_or_a_function(split):
    tree = {"model": model(), "data": [np.ones(4), np.ones(2)], "kept": np.ones(1)}
    result = jaxplace.put(tree, {"model": split, "data": ["cpu", "accelerator"], "kept": None})
    assert {x.sharding for x in result["model"].values()} == {split}
    assert [support.side(x) for x in result["data"]] == ["host", "accelerator"]
    assert result["kept"] is tree["kept"]
    result = jaxplace.put(tree, lambda path, shape: split if "data" in path and shape == (4,) else "cpu")
    assert (result["data"][0].sharding, support.side(result["model"]["a"])) == (split, "host")


def test_what_is_in_place_is_returned_as_it_is(split):
    placed = jaxplace.put(model(), split)
    assert all(x is placed[key] for key, x in jaxplace.put(placed, split, donate=True).items())
    assert not placed["a"].is_deleted()


def test_offloading_keeps_each_sharding(either_split, accelerator):
    tree = jaxplace.put(
        [np.arange(8), np.ones(2), jax.random.key(0)], [either_split, accelerator, accelerator]
    )
    offloaded = jaxplace.put(tree, "pinned_host")
    assert [x.sharding for x in offloaded] == [x.sharding.with_memory_kind("pinned_host") for x in tree]
    back = jaxplace.put(offloaded, "device", donate=True)
    assert [x.sharding for x in back] == [x.sharding for x in tree]
    assert (back[0] + 1).tolist() == list(range(1, 9))


def test_types_survive_every_route(split, everywhere):
    with jax.enable_x64(True):
        wide = jnp.full(4, 2**40, "int64")
    for x in (wide, jnp.full(4, 1.0)):
        moved = x
        for place in (split, everywhere, "cpu", "accelerator"):
            moved = jaxplace.put(moved, place)
            assert (moved.dtype, moved.weak_type, moved.tolist()) == (x.dtype, x.weak_type, x.tolist())


def test_put_is_eager_under_jit_and_under_a_mesh(either_split):
    x, seen = jnp.ones(4), []
    jax.jit(lambda: seen.append(support.side(jaxplace.put(x, "cpu"))))()
    with jax.set_mesh(either_split.mesh):
        seen.append(support.side(jaxplace.put(jaxplace.put(x, either_split), "cpu")))
    assert seen == ["host", "host"]


def test_a_transfer_guard_takes_put_and_get_as_explicit(split):
    with jax.transfer_guard("disallow"):
        moved = np.arange(4)
        for place in (split, "cpu", "accelerator", "cpu"):
            moved = jaxplace.put(moved, place)
        assert jaxplace.get(moved).tolist() == [0, 1, 2, 3]


@pytest.fixture
def before_each_move(monkeypatch):
    def install(action):
        move = routes.move
        monkeypatch.setattr(routes, "move", lambda x, *args, **kwargs: action(x) or move(x, *args, **kwargs))

    return install


@pytest.mark.parametrize("copy", [None, True])
def test_donation_frees_each_source_before_the_next_moves(copy, before_each_move):
    tree, alive = model(), []
    before_each_move(lambda x: alive.append(sum(not x.is_deleted() for x in tree.values())))
    result = jaxplace.put(tree, "cpu", copy=copy, donate=True)
    assert alive == [3, 2, 1]
    assert [x[0] for x in result.values()] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="deleted"):
        tree["c"] + 1


def test_donation_spares_buffers_that_are_still_needed(accelerator):
    tied = jnp.ones(4)
    alias = jaxplace.put(tied, accelerator, copy=False)
    result = jaxplace.put([tied, tied, alias], ["cpu", "cpu", accelerator], donate=True)
    assert [x.sum() for x in result] == [4, 4, 4]
    result = jaxplace.put([tied, alias, tied], "cpu", donate=True)
    assert [x.sum() for x in result] == [4, 4, 4]
    assert (tied.is_deleted(), alias.is_deleted()) == (True, True)


def test_donated_replicas_are_freed_unless_a_copy_is_forbidden(four_devices, everywhere):
    x = jax.device_put(np.ones(4, "f"), everywhere)
    assert jaxplace.put(x, four_devices[0], copy=False, donate=True).sum() == 4
    assert jaxplace.put(x, four_devices[0], donate=True).sum() == 4
    assert x.is_deleted()


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize("tied", [1, 2])
def test_donation_hands_over_the_replica_that_is_in_place(number, tied, four_devices, everywhere):
    x, device = jax.device_put(np.ones(4, "f"), everywhere) + 1, four_devices[number]
    replicas = {shard.device: shard.data for shard in x.addressable_shards}
    address = replicas[device].unsafe_buffer_pointer()
    assert not jaxplace.plan(x, device).copies
    results = jaxplace.put([x] * tied, device, donate=True)
    assert [(y.unsafe_buffer_pointer(), y.sum()) for y in results] == [(address, 8)] * tied
    assert [replica.is_deleted() for replica in replicas.values()] == [tied == 1] * 4


def test_a_transfer_that_fails_part_way_loses_nothing(before_each_move):
    tree = model()

    def run_out(x):
        if x is tree["b"]:
            raise MemoryError

    before_each_move(run_out)
    with pytest.raises(MemoryError, match=r"stopped at tree\['b'\]") as caught:
        jaxplace.put(tree, "cpu", donate=True)
    rescued = caught.value.partial_result
    assert [support.side(x) for x in rescued.values()] == ["host", "accelerator", "accelerator"]
    assert [x[0] for x in rescued.values()] == [0, 1, 2]


def deleted():
    x = jnp.ones(4)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (deleted, ValueError, "has been deleted"),
        (lambda: np.ones(6), jaxplace.PlaceError, r"axis 0 of its shape \(6,\) does not divide into the 4"),
        (lambda: np.float32(1), jaxplace.PlaceError, "fewer axes"),
        (lambda: np.full(4, 2**40), ValueError, "holds 1099511627776, which does not fit the int32"),
        (lambda: jax.ShapeDtypeStruct((4,), "f"), TypeError, "ShapeDtypeStruct"),
        (lambda: np.ma.ones(4), TypeError, "masked"),
    ],
)
def test_a_bad_leaf_is_named_before_anything_is_donated(make, error, message, split):
    tree = {**model(), "z": make()}
    with pytest.raises(error, match=rf"tree\['z'\].*{message}"):
        jaxplace.put(tree, split, donate=True)
    assert not tree["a"].is_deleted()


def test_copy_false_names_each_leaf_and_its_reason():
    tree = {"fine": jaxplace.put(np.ones(1), "cpu"), "far": jnp.ones(256), "wide": np.ones(2)}
    with pytest.raises(jaxplace.CopyRequiredError) as caught:
        jaxplace.put(tree, "cpu", copy=False, donate=True)
    heading, far, wide, _ = str(caught.value).splitlines()
    assert "2 arrays" in heading
    assert far.endswith("-> cpu:0, 1.0 KiB: the host and the accelerator have separate memory")
    assert wide == "  tree['wide']: NumPy -> cpu:0, 8 B: JAX turns float64 into float32"
    assert not tree["far"].is_deleted()


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ({"a": "cpu", "b": "cpu"}, r"tree\['c'\] has no place"),
        (dict.fromkeys("abcd", "cpu"), r"a place for tree\['d'\], which does not exist"),
        ({"a": "cpu", "b": ["cpu"], "c": "cpu"}, r"tree\['b'\] has no place"),
        ({"a": "cpu", "b": "gpuu", "c": "cpu"}, r"tree\['b'\]: 'gpuu' is not a place"),
        (P("x"), r"tree\['a'\]: .* is not a place"),
    ],
)
@pytest.mark.parametrize("function", [jaxplace.put, jaxplace.plan, jaxplace.assert_on])
def test_bad_places_name_the_leaf(function, to, message):
    with pytest.raises(jaxplace.PlaceError, match=message):
        function(model(), to)


def test_other_bad_requests(mesh):
    with pytest.raises(jaxplace.PlaceError, match="differs in type"):
        jaxplace.put([np.ones(1)], ("cpu",))
    with pytest.raises(jaxplace.PlaceError, match="abstract mesh"):
        jaxplace.put(np.ones(4), NamedSharding(mesh.abstract_mesh, P()))
    with pytest.raises(TypeError, match="copy must be"):
        jaxplace.put(np.ones(1), "cpu", copy="never")


@pytest.mark.parametrize(
    ("function", "args"),
    [("put", ["cpu"]), ("plan", ["cpu"]), ("assert_on", ["cpu"]), ("get", []), ("where", [])],
)
def test_a_tracer_is_named(function, args):
    with pytest.raises(TypeError, match=r"tree\['w'\] is being traced"):
        jax.eval_shape(lambda x: getattr(jaxplace, function)({"w": x}, *args), 1.0)


def test_integers_fit_up_to_the_limits():
    require_fit(np.array([-(2**31), 2**31 - 1]), "x")
    require_fit(np.array([2**32 - 1], "uint64"), "x")
    for value in (np.array([0, 2**31]), np.int64(-(2**31) - 1), np.array([2**32], ">u8")):
        with pytest.raises(ValueError, match=r"^batch\['id'\] holds"):
            require_fit(value, "batch['id']")
    with jax.enable_x64(True):
        assert jaxplace.put(np.array([2**40]), "cpu").tolist() == [2**40]


def test_get_gives_numpy_for_every_kind_of_array(split):
    tree = jaxplace.put([np.arange(8), np.arange(4)], [split, split.with_memory_kind("pinned_host")])
    result = jaxplace.get([*tree, jax.random.key(5)])
    assert {type(x) for x in result} == {np.ndarray}
    assert [x.tolist() for x in result] == [list(range(8)), list(range(4)), [0, 5]]
    with pytest.raises(ValueError, match=r"tree\[0\] has been deleted"):
        jaxplace.get([deleted()])


def test_a_watch_blames_the_callers_staging_and_never_puts_own_work(four_devices):
    grid = Mesh(np.array(four_devices).reshape(4, 1), ("a", "b"))
    with jaxplace.watch() as clean:
        x = jaxplace.put(np.ones(2**20, "f"), NamedSharding(grid, P("b")))
        jaxplace.put(jaxplace.put(x, NamedSharding(grid, P("a"))), "pinned_host", donate=True)
        jaxplace.numpy.eye(2**10, device="cpu")
    assert not clean.findings
    with jaxplace.watch() as staged:
        jaxplace.put(jnp.zeros(2**20), "cpu")
    assert [finding.rule for finding in staged.findings] == ["staged-allocation"]


def test_a_donated_key_hands_over_its_replica_too(four_devices, everywhere):
    key = jax.jit(lambda: jax.random.key(7), out_shardings=everywhere)()
    moved = jaxplace.put(key, four_devices[1], donate=True)
    assert (moved.devices(), jax.random.key_data(moved).tolist()) == ({four_devices[1]}, [0, 7])
    assert key.is_deleted()


def test_a_mixed_tree_keeps_its_order_values_and_types(split, everywhere, host):
    """Some of these leaves go together, and some each by a route of its own."""
    leaves = [np.arange(4), jnp.full(4, 1.0), "text", jax.random.split(jax.random.key(0), 4), np.ones((4, 0))]
    leaves += [np.arange(8.0)[::2], np.arange(4, dtype=">i4"), jax.device_put(np.ones(4, "f"), everywhere)]
    expected = jaxplace.get(
        jax.tree.map(
            lambda x: x if isinstance(x, str) else jnp.asarray(x),
            [x.astype("i4") if getattr(x, "dtype", None) == np.dtype(">i4") else x for x in leaves],
        )
    )
    for place in (split, host, everywhere, "accelerator"):
        leaves = jaxplace.put(leaves, place)
        np.testing.assert_equal(jaxplace.get(leaves), expected)
        assert leaves[1].weak_type
        jaxplace.assert_on(leaves, place)
