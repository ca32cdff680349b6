"""Takes one batch from the loader to its destination."""

import sys
from collections.abc import Container, Iterator
from typing import cast

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import planning, routes
from jaxplace._arrays.leaves import Leaves, is_array, is_key, is_numpy
from jaxplace._arrays.narrowing import require_fit
from jaxplace._arrays.put_get import checksum, get, put_leaves
from jaxplace._arrays.shardings import misfit
from jaxplace._errors import PlaceError
from jaxplace._jax.internals import device_order
from jaxplace._pipeline import staging, tensors
from jaxplace._place import places, spelling
from jaxplace._types import PyTree, Shaped


class Delivery:
    """Puts batches at `to`. With `copy`, the loader may overwrite a batch as soon as it is delivered."""

    def __init__(self, to: PyTree, *, copy: bool) -> None:
        self._to = to
        self._copy = copy
        targets = [] if callable(to) else jax.tree.leaves(to)
        resolved = [places.resolve(target) for target in targets if not spelling.memory_kind(target)]
        spanning = [t for t in targets if isinstance(t, Sharding) and not t.is_fully_addressable]
        devices = [device for target in spanning for device in device_order(target)]
        self.processes = sorted({device.process_index for device in devices})  # Those that share a batch.
        is_one_local_place = resolved and targets[0] is to and not spanning
        self._only_target = resolved[0] if is_one_local_place and not copy else None
        self._splits = callable(to) or any(isinstance(target, Sharding) for target in targets)
        self.blocks = staging.Blocks()

    def prepare(self, batch: PyTree) -> Leaves:
        """Return the batch's leaves, with PyTorch's tensors as arrays that share their memory."""
        leaves = Leaves(batch, "batch")
        if torch := sys.modules.get("torch"):
            leaves.values = [
                tensors.as_array(leaf, leaves.name(index)) if isinstance(leaf, torch.Tensor) else leaf
                for index, leaf in enumerate(leaves.values)
            ]
        return leaves

    def describe(self, leaves: Leaves) -> str:
        """Return what all processes' batches must have in common: shapes, and any replicated values."""
        parts = []
        for index, (leaf, target) in enumerate(zip(leaves.values, leaves.places(self._to), strict=True)):
            if is_array(leaf):
                parts.append(f"{leaves.name(index)} {leaf.dtype}{list(leaf.shape)}")
                if isinstance(target, Sharding) and target.is_fully_replicated and _is_share(leaf, target):
                    parts[-1] += f" (replicated, with checksum {checksum(get(leaf)):x})"
        return ", ".join(parts)

    def deliver(self, leaves: Leaves) -> tuple[PyTree, list[staging.Upload]]:
        """Return the batch at its destination, and the uploads to give `blocks.finish` before it is used."""
        if self._to is None:
            return leaves.rebuild([self._to_numpy(leaf) for leaf in leaves.values]), []
        uploads = list(self._stage(leaves))
        for upload in uploads:
            leaves.values[upload.leaf] = upload.array
        return self._put(leaves, done={upload.leaf for upload in uploads}), uploads

    def _stage(self, leaves: Leaves) -> Iterator[staging.Upload]:
        """Start to upload the large NumPy arrays that go to a GPU."""
        large = [
            index
            for index, leaf in enumerate(leaves.values)
            if type(leaf) in (np.ndarray, np.memmap) and leaf.nbytes >= staging.SMALLEST and is_array(leaf)
        ]
        places = leaves.places(self._to) if large else []
        for index in large:
            if (place := places[index]) is None:
                continue
            target = planning.target_for(leaves, index, place)
            if not staging.is_worthwhile(target):
                continue
            require_fit(leaves.values[index], leaves.name(index))
            if filled := self.blocks.fill(index, leaves.values[index], target):
                block, copy = filled
                array = self._split(copy, target, leaves.name(index), is_ours=True)
                if not isinstance(array, jax.Array):
                    array = routes.upload(copy, target, detach=False)
                yield staging.Upload(index, block, array)

    def _put(self, leaves: Leaves, done: Container[int]) -> PyTree:
        """Return the batch, with the leaves that are not `done` at their destination too."""
        if self._splits:
            for index, target in enumerate(leaves.places(self._to)):
                if isinstance(target, Sharding) and is_array(leaves.values[index]):
                    leaves.values[index] = self._split(leaves.values[index], target, leaves.name(index))
        if self._only_target is not None and not any(isinstance(leaf, jax.Array) for leaf in leaves.values):
            return self._upload(leaves)
        copy = True if self._copy and not self.processes else None
        return put_leaves(leaves, self._to, copy=copy, done=done)

    def _upload(self, leaves: Leaves) -> PyTree:
        """Upload the usual batch, of NumPy arrays that nobody will write to, without `put`'s overhead."""
        arrays = {
            index: leaf for index, leaf in enumerate(leaves.values) if is_array(leaf) and is_numpy(leaf)
        }
        for index, leaf in arrays.items():
            if leaf.dtype.itemsize == 8:
                require_fit(leaf, leaves.name(index))
        try:
            uploaded = jax.device_put(arrays, self._only_target)
        except (TypeError, ValueError):  # `put` either copes, or names the leaf.
            return put_leaves(leaves, self._to, copy=None)
        return leaves.rebuild([uploaded.get(index, leaf) for index, leaf in enumerate(leaves.values)])

    def _to_numpy(self, leaf: object) -> object:
        if isinstance(leaf, jax.Array) and not is_key(leaf):
            return get(leaf)
        return leaf.copy() if self._copy and isinstance(leaf, np.ndarray) else leaf

    def _split(self, leaf: Shaped, target: Sharding, name: str, is_ours: bool = False) -> Shaped:
        """Check that `leaf` divides. If it is this process's share of a global array, make that array.

        `is_ours` says that the source cannot write to it.
        """
        if leaf.ndim < len(getattr(target, "spec", ())):
            raise PlaceError(f"Cannot place {name}: {misfit(target, leaf.shape)}.")
        is_share = _is_share(leaf, target)
        if is_share and is_numpy(leaf):
            require_fit(leaf, name)
        try:
            if is_share:
                share = leaf if is_ours else self._to_numpy(leaf)
                return cast(jax.Array, jax.make_array_from_process_local_data(target, share))
            target.shard_shape(leaf.shape)
        except ValueError as error:
            spec = getattr(target, "spec", target)
            raise PlaceError(
                f"{name} has shape {leaf.shape}, which does not divide over {spec} on "
                f"{len(target.addressable_devices)} local devices. If this is the last, short batch, use "
                "drop_remainder=True (drop_last=True in PyTorch) or pad it. Otherwise change the batch size."
            ) from error
        return leaf


def _is_share(leaf: object, target: Sharding) -> bool:
    """Return whether `leaf` is this process's share of an array that spans processes."""
    return not target.is_fully_addressable and getattr(leaf, "is_fully_addressable", True)
