"""Uploads large NumPy arrays to a GPU by way of pinned memory that is used again and again.

XLA copies ordinary memory into pinned memory with one thread, and only then sends it: on an H200 that reached
7.5 GB/s, where pinned memory reached 48. Here several threads make that copy, and XLA sends it as it lies. It
is also the only copy needed of an array that its source may refill.
"""

import collections
import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import shardings
from jaxplace._arrays.leaves import device_dtype, size_of
from jaxplace._jax import arrays
from jaxplace._types import HostArray

SMALLEST = 2**22  # Bytes. Each copying thread gets at least this much, too.
_LARGEST = 2**30  # XLA's own limit for staging, as pinning that much is slow.
_MOST_THREADS = 8


class Upload(NamedTuple):
    """An array that is on its way from a block of pinned memory."""

    leaf: int  # Its position in the batch.
    block: HostArray
    array: jax.Array


def is_worthwhile(target: Sharding) -> bool:
    """Return whether `target` is the own memory of real GPUs. A CPU would adopt a block, and keep it."""
    is_gpu = shardings.first_device(target).platform == "gpu" and not shardings.has_host_memory(target)
    return is_gpu and shardings.on_accelerator(target)


class Blocks:
    """One pipeline's pinned memory. Each leaf has a block for every batch that is on its way."""

    def __init__(self) -> None:
        self._free: dict[int, list[HostArray]] = collections.defaultdict(list)

    def fill(self, leaf: int, value: HostArray, target: Sharding) -> tuple[HostArray, HostArray] | None:
        """Return a block, and a copy of `value` in it with JAX's dtype. Return None if there is no block."""
        dtype = device_dtype(value)
        nbytes = size_of(value.shape, dtype)
        try:
            block: HostArray | None = self._free[leaf].pop()
        except IndexError:
            block = None
        if block is None or block.size < nbytes:
            if nbytes >= _LARGEST:
                return None
            try:
                block = arrays.pinned_bytes(nbytes, next(iter(target.addressable_devices)))
            except jax.errors.JaxRuntimeError:  # Pinned memory has a limit.
                return None
        copy = block[:nbytes].view(dtype).reshape(value.shape)
        _copy_in_threads(copy, value)
        return block, copy

    def finish(self, uploads: Iterable[Upload]) -> None:
        """Wait for these uploads, and free their blocks.

        The consumer does this, which also keeps it from running ahead of the uploads. XLA starts one only
        after the steps that were launched before it, so it overlaps a step only if it is issued first.
        """
        for leaf, block, array in uploads:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is raised where the array is used.
                arrays.unwatched_wait(array)
                self._free[leaf].append(block)


def _copy_in_threads(copy: HostArray, value: HostArray) -> None:
    """Copy an array in parts, side by side. NumPy releases the GIL as it copies."""
    if value.flags.c_contiguous:  # Its first axis may be too short to split.
        copy = copy.reshape(-1)
        value = value.reshape(-1)
    count = max(1, min(_MOST_THREADS, os.cpu_count() or 1, value.nbytes // SMALLEST))
    first, *others = zip(np.array_split(copy, count), np.array_split(value, count), strict=True)
    with ThreadPoolExecutor(count, "jaxplace-staging") as pool:
        tasks = [pool.submit(np.copyto, *part, casting="unsafe") for part in others]
        np.copyto(*first, casting="unsafe")
    for task in tasks:
        task.result()
