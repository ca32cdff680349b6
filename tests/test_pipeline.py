import gc
import itertools
import multiprocessing
import os
import threading
import time
import traceback

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace

import probes
from support import python, side

FEW_THREADS = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def shuffled():
    return grain.MapDataset.range(24).seed(7).shuffle().random_map(probes.jitter)


class Jitter(grain.transforms.RandomMap):
    def random_map(self, value, rng):
        return probes.jitter(value, rng)


SOURCES = {
    "MapDataset": lambda: shuffled().batch(2),
    "mix": lambda: grain.IterDataset.mix([shuffled().to_iter_dataset(FEW_THREADS)] * 2, [1, 2]).batch(2),
    "thread prefetch": lambda: grain.experimental.ThreadPrefetchIterDataset(
        shuffled().to_iter_dataset(FEW_THREADS).batch(2), prefetch_buffer_size=3
    ),
    "DataLoader": lambda: grain.DataLoader(
        data_source=range(24),
        sampler=grain.samplers.IndexSampler(24, shuffle=True, num_epochs=1, seed=3),
        operations=[Jitter(), grain.transforms.Batch(2)],
    ),
}


def with_workers(dataset, count=1):
    return dataset.to_iter_dataset(FEW_THREADS).mp_prefetch(grain.MultiprocessingOptions(count))


def values(batches):
    return [batch.tolist() for batch in batches]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("name", SOURCES)
def test_the_stream_and_its_states_are_the_bare_pipelines(name, prefetch):
    bare = iter(SOURCES[name]())
    states, expected = [bare.get_state()], []
    for batch in bare:
        expected.append(batch.tolist())
        states.append(bare.get_state())
    batches = jaxplace.pipeline(SOURCES[name](), prefetch=prefetch)
    assert values(batches) == values(batches) == expected

    iterator = iter(batches)
    assert iterator.get_state() == states[0]
    assert values(itertools.islice(iterator, 3)) == expected[:3]
    assert iterator.get_state() == states[3]
    iterator.set_state(states[1])
    assert values(iterator) == expected[1:]
    iterator.set_state(states[5])  # After the end, too.
    assert values(iterator) == expected[5:]


def test_workers_give_the_bare_stream_resume_and_end_on_break():
    dataset, others = with_workers(shuffled().batch(2), 2), set(multiprocessing.active_children())
    expected = values(dataset)
    for index, batch in enumerate(iterator := iter(jaxplace.pipeline(dataset))):
        assert batch.tolist() == expected[index]
        if index == 2:
            state = iterator.get_state()
        if index == 6:
            break
    iterator.set_state(state)
    assert next(iterator).tolist() == expected[3]
    assert len(set(multiprocessing.active_children()) - others) in (1, 2)  # One may have finished its share.
    del iterator
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("name", ["MapDataset", "DataLoader"])
def test_grains_orbax_handler_saves_and_restores(name, tmp_path):
    batches = jaxplace.pipeline(SOURCES[name]())
    saved, restored = iter(batches), iter(batches)
    next(saved), next(saved)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=grain.checkpoint.CheckpointSave(saved))
        manager.wait_until_finished()
        manager.restore(0, args=grain.checkpoint.CheckpointRestore(restored))
    assert values(restored) == values(saved) == values(batches)[2:]


def test_a_refused_state_loses_no_batch():
    iterator, expected = iter(jaxplace.pipeline(SOURCES["MapDataset"]())), values(SOURCES["MapDataset"]())
    next(iterator)
    with pytest.raises(IndexError):
        iterator.set_state({"next_index": 999})
    assert values(iterator) == expected[1:]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_stages_run_on_the_cpu_and_the_body_does_not(prefetch, accelerator):
    source = ({"x": jnp.ones(2), "made": side(jnp.ones(2))} for _ in range(3))
    for batch in jaxplace.pipeline(source, prefetch=prefetch):
        assert (batch["made"], batch["x"].device, side(jnp.ones(2))) == ("host", accelerator, "accelerator")


def test_destinations_and_other_leaves(four_devices, host):
    rows = NamedSharding(Mesh(four_devices, "x"), PartitionSpec("x"))
    names = np.array(["a", "b"])
    source = [{"x": np.ones((8, 2)), "y": jnp.ones(3), "names": names, "path": "p", "n": 2**70, "none": None}]
    (batch,) = jaxplace.pipeline(source, to=dict.fromkeys(source[0], "cpu") | {"x": rows})
    assert (batch["x"].sharding, batch["y"].device) == (rows, host)
    assert (batch["names"].tolist(), batch["path"], batch["n"], batch["none"]) == (
        ["a", "b"],
        "p",
        2**70,
        None,
    )
    (batch,) = jaxplace.pipeline(source, to=None)
    assert (type(batch["y"]), batch["x"].dtype) == (np.ndarray, np.float64)


@pytest.mark.parametrize("to", ["accelerator", "cpu", None])
def test_a_source_may_refill_its_buffer(to):
    def refilling():
        block = np.empty(2**16 + 64, np.uint8)
        buffer = block[-block.ctypes.data % 64 :][: 2**16]  # Aligned, so that JAX would share it.
        for value in range(8):
            buffer[:] = value
            yield buffer

    assert [int(batch[-1]) for batch in list(jaxplace.pipeline(refilling(), to=to))] == list(range(8))


def test_batches_are_fetched_ahead_but_only_so_far():
    fetched = []
    iterator = iter(jaxplace.pipeline((fetched.append(i) or np.ones(2) for i in range(99)), prefetch=3))
    next(iterator)
    assert eventually(lambda: len(fetched) == 4)
    time.sleep(0.1)
    assert len(fetched) == 4


def test_length():
    assert len(jaxplace.pipeline(SOURCES["MapDataset"]())) == 12
    with pytest.raises(TypeError, match="its generator has none"):
        len(jaxplace.pipeline(x for x in ()))


@pytest.mark.parametrize("how", ["break", "exception", "close", "with"])
def test_leaving_ends_the_thread_and_closes_the_source(how):
    ended, threads = [], set(threading.enumerate())

    def source():
        try:
            yield from itertools.repeat(np.ones(2))
        finally:
            ended.append(side(jnp.ones(1)))

    def consume(batches):
        for _ in batches:
            if how == "exception":
                raise KeyError
            break

    batches = jaxplace.pipeline(type("Source", (), {"__iter__": lambda _: source()})())
    if how == "exception":
        with pytest.raises(KeyError):
            consume(batches)
    elif how == "break":
        consume(batches)
    else:
        consume(held := iter(batches))
        assert not ended
        batches.close() if how == "close" else held.__exit__()
        assert list(held) == []
    assert ended == ["host"]
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_source_that_is_an_iterator_loses_nothing_between_loops(prefetch):
    ended, threads = [], set(threading.enumerate())

    def source():
        try:
            yield from np.arange(99)
        finally:
            ended.append(True)

    batches = jaxplace.pipeline(source(), prefetch=prefetch)
    assert next(iter(batches)) == 0
    assert [values(itertools.islice(batches, 2)) for _ in range(3)] == [[1, 2], [3, 4], [5, 6]]
    assert (set(threading.enumerate()) <= threads, ended) == (True, [])
    del batches
    assert ended == [True]
    batches = jaxplace.pipeline(iter(np.arange(2)), prefetch=prefetch)
    assert [values(itertools.islice(batches, 1)) for _ in range(3)] == [[0], [1], []]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_budget_around_the_loop_pays_for_the_batches(prefetch):
    iterator = iter(jaxplace.pipeline([np.ones(1024, np.uint8)] * 9, prefetch=prefetch))
    next(iterator)
    with pytest.raises(jaxplace.BudgetError, match="to_device"), jaxplace.budget(to_device="3KiB"):
        list(iterator)


@pytest.mark.parametrize("workers", [False, True])
def test_an_error_arrives_in_order_with_its_own_traceback(workers):
    dataset, seen = grain.MapDataset.range(6).map(probes.fail_at_three), []
    with pytest.raises(KeyError, match="cursed") as caught:
        seen.extend(jaxplace.pipeline(with_workers(dataset) if workers else dataset))
    assert seen == [0, 1, 2]
    assert "in fail_at_three" in "".join(traceback.format_exception(caught.value))


def test_a_killed_worker_raises():
    with pytest.raises(RuntimeError, match="terminated unexpectedly"):
        list(jaxplace.pipeline(with_workers(grain.MapDataset.range(6).map(probes.die_at_three))))


def test_an_integer_that_does_not_fit_is_an_error():
    batch = {"id": np.array([1, 2**40])}
    assert jax.device_put(batch)["id"].tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"batch\['id'\] holds 1099511627776"):
        list(jaxplace.pipeline([batch]))
    with pytest.raises(ValueError, match=r"batch\['id'\] holds 1099511627776"):
        list(jaxplace.pipeline(grain.MapDataset.source([batch])))
    with jax.enable_x64(True):
        assert next(iter(jaxplace.pipeline([batch])))["id"].tolist() == [1, 2**40]


def test_a_last_batch_that_does_not_divide(four_devices):
    rows = NamedSharding(Mesh(four_devices, "x"), PartitionSpec("x"))
    iterator = iter(jaxplace.pipeline(grain.MapDataset.range(6).map(lambda i: {"x": i}).batch(4), to=rows))
    next(iterator)
    with pytest.raises(jaxplace.PlaceError, match=r"batch\['x'\] has shape \(2,\).*drop_remainder"):
        next(iterator)


def test_bad_arguments_fail_at_the_call():
    for arguments, says in [
        ({"on": "cpu:9"}, "no cpu:9"),
        ({"to": "gpux"}, "not a place"),
        ({"prefetch": -1}, "0 or"),
    ]:
        with pytest.raises(ValueError, match=says):
            jaxplace.pipeline([], **arguments)
    with pytest.raises(TypeError, match=r"must be iterable.*Call it"):
        jaxplace.pipeline(shuffled)
    with pytest.raises(TypeError, match="A list has no state"):
        iter(jaxplace.pipeline([])).get_state()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts file descriptors in /proc")
@pytest.mark.parametrize(
    ("cycles", "workers"), [(200, False), pytest.param(8, True, marks=pytest.mark.integration)]
)
def test_abandoned_pipelines_leak_nothing(cycles, workers):
    """No count may rise at all, so one leak in any cycle fails it."""
    dataset = grain.MapDataset.range(99).batch(2)
    batches = jaxplace.pipeline(with_workers(dataset) if workers else dataset.to_iter_dataset(FEW_THREADS))

    def abandon(times):
        # Before any batch, while the buffers fill, when they are full, and once the source has ended.
        for taken in itertools.islice(itertools.cycle([1, 0, 10, 49]), times):
            assert len(list(itertools.islice(batches, taken))) == taken

    def resources():
        gc.collect()
        return (
            threading.active_count(),
            len(multiprocessing.active_children()),
            len(os.listdir("/proc/self/fd")),
        )

    abandon(1)  # Grain starts some helpers once and for all.
    time.sleep(0.2)
    before = resources()
    abandon(cycles)
    assert eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_exiting_with_a_pipeline_under_way():
    program = """
import itertools, jax.numpy as jnp, jaxplace
iterator = iter(jaxplace.pipeline(jnp.ones((300, 300)) @ jnp.ones((300, 300)) for _ in itertools.count()))
next(iterator)
"""
    assert python("-c", program).stderr == ""
