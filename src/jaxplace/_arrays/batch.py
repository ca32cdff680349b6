"""Moves the usual leaves of a tree together.

`routes` can move any array, but at several times the cost of `jax.device_put`, which matters for a tree of
many small ones. So the leaves whose routes have a shortcut go in one call.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import route_choice, routes
from jaxplace._arrays.planning import Step
from jaxplace._jax import backends, internals
from jaxplace._types import HostArray


def deliver(values: list[object], steps: Sequence[Step], *, fresh: bool) -> list[Step]:
    """Replace each of `values` that can take a shortcut with its moved array. Return the other steps."""
    left = []
    sent = []
    sources: list[jax.Array | HostArray] = []
    copies = []
    has_data = not backends.choice.dry
    x64 = bool(internals.config.jax_enable_x64)
    with internals.eagerly():
        for step in steps:
            leaf = values[step.leaf]
            target = step.target
            if type(leaf) is np.ndarray and target.is_fully_addressable:
                sent.append(step)
                sources.append(routes.for_upload(leaf, detach=fresh or routes.must_detach(step)))
                copies.append(False)
            elif type(leaf) is backends.ArrayImpl and has_data:
                shortcut = route_choice.shortcut(leaf.sharding, target, leaf.aval, fresh, x64)
                if shortcut is None:
                    left.append(step)
                elif shortcut == "reshard":
                    values[step.leaf] = routes.labelled(routes.resharder(target)(leaf), leaf, target)
                else:
                    source = _on_host(leaf, target) if shortcut == "through host" else leaf
                    sent.append(step)
                    sources.append(source)
                    copies.append(shortcut == "copy")
            else:
                left.append(step)
        results = internals.device_put(sources, [step.target for step in sent], copies)
    for step, result in zip(sent, results, strict=True):
        values[step.leaf] = result
    return left


def _on_host(array: jax.Array, target: Sharding) -> HostArray:
    """Download an array, in memory that `target` may adopt."""
    return routes.for_upload(np.asarray(array), detach=route_choice.would_alias(array.sharding, target))
