"""`pipeline` against the bare Grain pipeline followed by `device_put`."""

import functools
import time

import grain
import jax
import numpy as np
from absl import flags

import jaxplace

from measure import Row, interleaved, real_accelerator, show, use_accelerator


def augment(image, rng):
    cropped = image[tuple(slice(start, start + 56) for start in rng.integers(8, size=2))]
    return {"image": cropped * np.float32(rng.uniform(0.8, 1.2)), "label": rng.integers(10)}


def dataset(workers):
    images = np.random.default_rng(0).random((256, 64, 64, 3), dtype=np.float32)
    batches = grain.MapDataset.source(images).seed(0).shuffle().repeat().random_map(augment).batch(32)
    threads = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return batches.to_iter_dataset(threads).mp_prefetch(grain.MultiprocessingOptions(workers))


def throughput(workers, count=100):
    bare, ours = iter(dataset(workers)), iter(jaxplace.pipeline(dataset(workers)))

    def take(fetch):
        return lambda: [jax.block_until_ready(fetch()) and None for _ in range(count)]

    times = interleaved({"bare": take(lambda: jax.device_put(next(bare))), "ours": take(ours.__next__)}, 41)
    bare.close(), ours.close()
    detail = f"{count / times['ours']:.0f} against {count / times['bare']:.0f} batches of 1.2 MB a second"
    what = f"`pipeline` throughput / bare Grain and `device_put`, {workers or 'no'} workers"
    return Row(what, times["bare"] / times["ours"], detail, at_least=0.95)


def share_waiting(batches, steps=300):
    """The step is a 20 ms sleep: a host waiting for an accelerator leaves its cores to the loader."""
    next(batches)
    waited, begun = 0.0, time.perf_counter()
    for _ in range(steps):
        time.sleep(0.02)
        start = time.perf_counter()
        batch = next(batches)
        if not all(leaf.is_ready() for leaf in batch.values()):
            jax.block_until_ready(batch)
        waited += time.perf_counter() - start
    return 100 * waited / (time.perf_counter() - begun)


def large_batches(count=50):
    """A loop that its uploads limit. The stand-in has no uploads to speak of, so this needs a GPU."""
    batches = [np.full((128, 224, 224, 3), seed, np.float32) for seed in range(5)] * (count // 5)
    step = jax.jit(lambda total, batch: total + batch.mean())

    def train(source):
        return lambda: functools.reduce(step, source, np.float32(0)).block_until_ready()

    times = interleaved({"bare": train(batches), "ours": train(jaxplace.pipeline(batches))}, 7)
    detail = (
        f"{times['ours'] / count * 1e3:.1f} against {times['bare'] / count * 1e3:.1f} ms a batch of 77 MB"
    )
    return Row(
        "`pipeline` throughput / NumPy batches passed to `jit`",
        times["bare"] / times["ours"],
        detail,
        at_least=2,
    )


def rows():
    flags.FLAGS.mark_as_parsed()
    use_accelerator()
    yield from map(throughput, (0, 2))
    if real_accelerator():
        yield large_batches()
    bare = share_waiting(map(jax.device_put, dataset(0)))
    ours = share_waiting(iter(jaxplace.pipeline(dataset(0))))
    yield Row(
        "Consumer's wait for a faster loader, % of its time", ours, f"bare Grain: {bare:.1f}%", at_most=5
    )


if __name__ == "__main__":
    show(rows())
