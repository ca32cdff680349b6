"""`pipeline` sends large batches to a GPU through pinned blocks that it reuses."""

import gc

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace
from jaxplace._arrays import routes
from jaxplace._jax import arrays
from jaxplace._pipeline import staging

from support import real_accelerator, side

SHAPE = (8, 1024)


@pytest.fixture
def blocks(monkeypatch):
    """The blocks that have been made. The stand-in passes for a GPU, and small arrays for large ones."""
    made = []
    original = arrays.pinned_bytes

    def pinned_bytes(count, device):
        # The stand-in copies memory that is not aligned, as a GPU copies any.
        made.append(original(count + 8, device)[8:])
        return made[-1]

    monkeypatch.setattr(arrays, "pinned_bytes", pinned_bytes)
    monkeypatch.setattr(staging, "SMALLEST", 2**12)
    if not real_accelerator():
        monkeypatch.setattr(staging, "is_worthwhile", staging.shardings.on_accelerator)
    return made


def batch(number, shape=SHAPE):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + number


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("is_split", [False, True])
def test_a_refilled_buffer_is_copied_once_into_a_few_blocks(prefetch, is_split, blocks, monkeypatch):
    def refilling():
        image, label = batch(0), np.zeros(8, np.int32)
        for number in range(20):
            image[:], label[:] = batch(number), number
            yield {"image": image, "label": label, "name": "text"}

    monkeypatch.setattr(routes, "snapshot", None)  # The copy that a plain iterable's arrays otherwise get.
    to = NamedSharding(Mesh(jax.local_devices(), "x"), PartitionSpec("x")) if is_split else "accelerator"
    with jaxplace.watch() as trace:
        batches = list(jaxplace.pipeline(refilling(), to=to, prefetch=prefetch))
    for number, one in enumerate(batches):
        np.testing.assert_array_equal(one["image"], batch(number))
        assert (one["label"].tolist(), one["name"], side(one["image"])) == (
            [number] * 8,
            "text",
            "accelerator",
        )
        assert one["image"].committed
        assert one["image"].sharding == one["label"].sharding
    assert 1 <= len(blocks) <= prefetch + 1
    assert (trace.totals["syncs"], trace.totals["to_device_bytes"]) == (0, 20 * (batch(0).nbytes + 32))
    assert not trace.findings


def test_other_shapes_types_and_layouts_arrive_as_put_gives_them(blocks):
    values = [batch(1), batch(2, (16, 1024)), batch(3).T, batch(4, (1, 9001)), batch(5)[:, ::2]]
    values += [batch(6).astype(dtype) for dtype in ("f8", "i8", ">i4", jax.numpy.bfloat16, bool)]
    source = grain.MapDataset.source(values).to_iter_dataset(grain.ReadOptions(0, 0))
    for value, arrived in zip(values, list(jaxplace.pipeline(source)), strict=True):
        np.testing.assert_array_equal(arrived, jaxplace.put(value, "accelerator"), strict=True)
    assert blocks


def test_a_batch_may_be_donated(blocks):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    results = [step(one) for one in jaxplace.pipeline(map(batch, range(9)))]
    assert [int(result[0, 0]) for result in results] == list(range(1, 10))


def test_only_what_goes_to_the_accelerator_is_staged(blocks):
    to = {"cpu": "cpu", "numpy": None, "pinned": "pinned_host"}
    (one,) = jaxplace.pipeline([dict.fromkeys(to, batch(0))], to=to)
    assert (side(one["cpu"]), type(one["numpy"]), blocks) == ("host", np.ndarray, [])


def test_bad_batches_get_the_usual_errors(blocks, four_devices):
    with pytest.raises(ValueError, match=r"batch\['ids'\]"):
        list(jaxplace.pipeline([{"ids": np.full(SHAPE, 2**40)}]))
    split = NamedSharding(Mesh(four_devices, "x"), PartitionSpec("x"))
    with pytest.raises(jaxplace.PlaceError, match="drop_remainder"):
        list(jaxplace.pipeline([batch(0, (7, 1024))], to=split))


def test_batches_still_arrive_when_pinned_memory_is_full(blocks, monkeypatch):
    def full(count, device):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(arrays, "pinned_bytes", full)
    np.testing.assert_array_equal(*jaxplace.pipeline([batch(3)]), batch(3))


def test_a_block_is_the_memory_of_a_pinned_array_for_as_long_as_it_lives(accelerator):
    def owners():
        gc.collect()
        return [array for array in jax.live_arrays() if array.shape == (12345,)]

    view = arrays.pinned_bytes(12345, accelerator)[1:]
    view[:] = 7
    assert {(x.sharding.memory_kind, x.unsafe_buffer_pointer() + 1) for x in owners()} == {
        ("pinned_host", view.ctypes.data)
    }
    del view
    assert not owners()
