"""Makes a dry run host 0 of a job whose other hosts are not there.

Their devices are truly remote, so JAX's own rules for several hosts hold. Whatever would wait for those
hosts is answered here, as if each had done just what this one did.
"""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxplace._devices import processes
from jaxplace._jax import backends, distributed
from jaxplace._jax.hooks.listener import note, note_unsized
from jaxplace._jax.internals import hide_frames
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch
from jaxplace._sizes import format_size
from jaxplace._types import HostArray, PyTree

Function = Callable[..., object]

_WORTH_LISTING = 64 * 2**20
hide_frames(__file__)


def install(real_hosts: int) -> None:
    """Answer for the absent hosts from now on.

    `real_hosts` is how many the hardware has. The program may see fewer: `backends.choice.hosts`.
    """
    patches.apply(distributed.replace_initialize(_initialize))
    patches.apply_when_imported("jax.experimental.multihost_utils", _multihost_patches)
    if backends.choice.hosts < real_hosts:
        patches.apply([patches.before(jax, "make_array_from_process_local_data", _note_local_data)])


def _initialize(
    coordinator_address: object = None,
    num_processes: object = None,
    process_id: object = None,
    local_device_ids: int | Sequence[int] | None = None,
    *args: object,
    **kwargs: object,
) -> None:
    """Take the place of `jax.distributed.initialize`, and connect to nothing."""
    choice = backends.choice
    if local_device_ids is not None and choice.devices and not backends.started():
        # Each host runs several processes, as with one for each GPU.
        each = np.size(local_device_ids)
        if each and choice.devices % each == 0:
            choice.hosts *= choice.devices // each
            choice.devices = each
    if choice.hosts > 1:
        processes.be_first_of(choice.hosts)
    else:
        note("jax.distributed.initialize() did nothing: this one process has every device of the job.")


def _multihost_patches(module: ModuleType) -> Iterator[Patch]:
    yield Patch(module, "broadcast_one_to_all", _when_alone(_broadcast))
    yield Patch(module, "assert_equal", _when_alone(_assert_equal))
    yield distributed.patch_allgather(module, _wrap_gather)


def _when_alone(answer: Function) -> Callable[[Function], Function]:
    """Return a wrapper that calls `answer` in place of a function that would wait for other hosts."""

    def wrap(original: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            if jax.process_count() > 1:
                return answer(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrap


def _on_host(value: ArrayLike) -> HostArray:
    """Return what a value is after a trip through the devices, which narrows 64-bit types."""
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _broadcast(in_tree: PyTree, is_source: bool | None = None) -> PyTree:
    return jax.tree.map(_on_host, in_tree)


def _assert_equal(in_tree: PyTree, fail_message: str = "") -> None:
    """Pass, and note the memory that JAX's own comparison would take.

    `jax.device_put` calls this for each host array that it spreads over all hosts.
    """
    largest = max((getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(in_tree)), default=0)
    gathered = largest * (jax.process_count() + 1)
    if gathered >= _WORTH_LISTING:
        note_unsized(
            f"To check that all {jax.process_count()} hosts gave the same array, JAX gathers their copies, "
            f"which takes {format_size(gathered)} on each device for a moment. That is not counted. "
            "Make the array with jax.make_array_from_callback, or in a jit with out_shardings.",
            decisive=gathered > (backends.choice.capacity or gathered),
        )


def _wrap_gather(original: Function) -> Function:
    """Gather as if every other host had given the same value as this one."""

    def gather(value: ArrayLike, tiled: bool) -> object:
        if jax.process_count() == 1 or not getattr(value, "is_fully_addressable", True):
            return original(value, tiled)
        ours = _on_host(value)
        copies = [ours] * jax.process_count()
        if tiled and ours.ndim:
            return np.concatenate(copies)
        return np.stack(copies)

    return gather


def _note_local_data(sharding: object, local_data: PyTree, global_shape: object = None) -> None:
    """Say that the run cannot be sized if one process's data is taken for the whole array."""
    if global_shape is None:
        message = "This is one host's share of an array, which in one process was taken for the whole."
        note_unsized(message, decisive=True)
