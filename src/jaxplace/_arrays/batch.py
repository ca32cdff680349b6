"""Moves the usual leaves of a tree together.

`routes` can move any array, but at several times the cost of `jax.device_put`, which matters for a tree of
many small ones. So the route is chosen once for each pair of shardings, and the transfers go in one call.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import routes, shardings
from jaxplace._arrays.planning import Step
from jaxplace._devices import shards
from jaxplace._jax import backends, internals
from jaxplace._jax.types import Leaf

# "share" is `device_put`, which keeps the buffers that are in place, and "copy" tells it to keep none.
# "exchange" is a compiled program on the same devices.
_Route = Literal["share", "copy", "through host", "exchange"]


def deliver(values: list[Leaf], steps: Sequence[Step], *, fresh: bool) -> list[Step]:
    """Replace those of `values` that can go together. Returns the steps that are left."""
    left, sent, sources, copies = [], [], [], []
    has_data, wide = not backends.choice.dry, bool(internals.config.jax_enable_x64)
    with internals.eagerly():
        for step in steps:
            leaf, target, route = values[step.leaf], step.target, None
            if type(leaf) is np.ndarray and target.is_fully_addressable:
                leaf, route = routes.for_upload(leaf, detach=fresh or routes.must_detach(step)), "share"
            elif type(leaf) is backends.ArrayImpl and has_data:
                route = _route(leaf.sharding, target, leaf.aval, fresh, wide)
            if route is None:
                left.append(step)
            elif route == "exchange":
                values[step.leaf] = routes.labelled(routes.resharder(target)(leaf), leaf, target)
            else:
                if route == "through host":
                    detach = routes.would_alias(leaf.sharding, target)
                    leaf = routes.for_upload(np.asarray(leaf), detach=detach)
                sent.append(step)
                sources.append(leaf)
                copies.append(route == "copy")
        results = internals.device_put(sources, [step.target for step in sent], copies)
    for step, result in zip(sent, results, strict=True):
        values[step.leaf] = result
    return left


@functools.lru_cache(maxsize=4096)
def _route(
    source: Sharding, target: Sharding, aval: jax.core.ShapedArray, fresh: bool, wide: bool
) -> _Route | None:
    """None if this move needs care. Unless 64-bit types are on (`wide`), `device_put` would narrow them."""
    is_narrowed = not wide and jax.dtypes.canonicalize_dtype(aval.dtype) != aval.dtype
    if is_narrowed or not aval.size or not (source.is_fully_addressable and target.is_fully_addressable):
        return None
    common = shards.overlap(source, target, aval.shape)
    same_backend = shardings.same_backend(source, target)
    if shardings.is_offloaded(source) or shardings.is_offloaded(target):
        same_parts = same_backend and source.with_memory_kind(target.memory_kind or "device") == target
        return "copy" if same_parts and not common.held else None
    if source.num_devices == target.num_devices == 1:
        return "copy" if (fresh if same_backend else routes.would_alias(source, target)) else "share"
    if same_backend and source.num_devices == 1:
        return None if fresh else "share"
    if same_backend and (common.held or common.shards_at_hand):
        return None
    if same_backend and routes.can_exchange(source, target):
        return "exchange" if internals.device_order(source) == internals.device_order(target) else None
    # NumPy has no weak types, and a whole replica is better cut where it is.
    return None if aval.weak_type or (same_backend and source.is_fully_replicated) else "through host"
