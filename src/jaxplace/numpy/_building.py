"""Runs a creation function as one cached computation whose output is the target."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxplace._arrays import routes, shardings
from jaxplace._arrays.leaves import Leaves
from jaxplace._arrays.put_get import put_leaves
from jaxplace._errors import PlaceError
from jaxplace._jax import internals
from jaxplace._jax.types import Leaf, OutSharding, PyTree
from jaxplace._place.places import Place


def target_of(device: Place) -> Sharding:
    """Where a new array goes. A kind of memory alone is the default device's."""
    return shardings.sharding_at(device)


def left_to_jax(device: Place | None, out_sharding: OutSharding = None) -> bool:
    """Whether a call names no devices, so that JAX's own function is the right one."""
    if device is not None and out_sharding is not None:
        raise ValueError("Give device= or out_sharding=, not both: each says where the result goes.")
    return device is None or shardings.is_abstract(device)


def build(
    name: str,
    recipe: Callable[..., PyTree],
    target: Sharding,
    static: Sequence[Leaf],
    operands: Sequence[Leaf] = (),
) -> jax.Array:
    """`recipe(*static, *operands)` at `target`. If that is a pair, the second is replicated beside it."""
    transformed = internals.staging() or any(isinstance(value, jax.core.Tracer) for value in operands)
    key = (name, recipe, target, transformed, *map(_frozen, static))
    try:
        program = _program(*key)
    except TypeError:  # Something unhashable, such as a tracer for a size. JAX's error explains it best.
        program = _program.__wrapped__(*key)
    with (
        internals.without_mesh(unless=getattr(target, "mesh", None) if transformed else None),
        internals.with_jit(),
    ):
        array, extra = program(*[_within_reach(name, value, target, transformed) for value in operands])
    array = routes.with_true_sharding(array, target)
    return cast(jax.Array, array if extra is None else (array, extra))


@functools.lru_cache(maxsize=1024, typed=True)
def _program(
    name: str, recipe: Callable[..., PyTree], target: Sharding, transformed: bool, *static: Any
) -> Callable[..., PyTree]:
    def compute(*operands: Leaf) -> tuple[jax.Array, Any]:
        result = recipe(*static, *operands)
        array, extra = result if isinstance(result, tuple) else (result, None)
        if problem := shardings.misfit(target, array.shape):
            raise PlaceError(f"Cannot place the result of {name}: {problem}.")
        return array, extra

    compute.__name__ = name
    if transformed and isinstance(target, NamedSharding):
        return jax.jit(_constrained(compute, target))
    return jax.jit(compute, out_shardings=(target, shardings.replicated(target)))


def _constrained(compute: Callable[..., PyTree], target: NamedSharding) -> Callable[..., PyTree]:
    """Shards the result from inside: `grad` and an Explicit mesh's types do not follow `out_shardings`."""
    explicit = set(target.mesh.explicit_axes)
    axes = [entry if isinstance(entry, tuple) else (entry,) for entry in target.spec]
    typed = PartitionSpec(*(tuple(name for name in entry if name in explicit) or None for entry in axes))

    def pinned(constraint: Any, *operands: Leaf) -> tuple[jax.Array, Any]:
        array, extra = compute(*operands)
        return jax.lax.with_sharding_constraint(array, constraint), extra

    @functools.wraps(compute)
    def constrained(*operands: Leaf) -> Leaf:
        if not explicit:
            return pinned(target, *operands)
        if jax.sharding.get_abstract_mesh().empty:  # Nothing else would tell jit which devices to use.
            constraint: Any = target.update(mesh=shardings.automatic(target.mesh))
        else:
            constraint = target.spec
        types = (NamedSharding(target.mesh, typed), NamedSharding(target.mesh, PartitionSpec()))
        return jax.sharding.auto_axes(functools.partial(pinned, constraint), out_sharding=types)(*operands)

    return constrained


def _within_reach(name: str, value: Leaf, target: Sharding, transformed: bool) -> Leaf:
    """An operand that is committed elsewhere would pull the computation there, or be refused."""
    traced = isinstance(value, jax.core.Tracer)
    if internals.staging() if traced else not (isinstance(value, jax.Array) and value.committed):
        return value
    everywhere = shardings.replicated(target)
    if transformed and isinstance(target, NamedSharding):
        everywhere = NamedSharding(target.mesh, PartitionSpec())
    if traced:
        return jax.device_put(value, everywhere)
    return put_leaves(Leaves(value, f"an argument of {name}"), everywhere, copy=None)


def _frozen(value: Leaf) -> Leaf:
    """A shape or a scalar in a form that can be a cache key."""
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.weak_type and not value.ndim else np.asarray(value)
    if isinstance(value, np.ndarray):
        return value[()] if not value.ndim else tuple(value.tolist())
    if not isinstance(value, list | tuple):
        return value
    sizes = [size if type(size) is int else _frozen(size) for size in value]
    # (2.0,) equals (2,), so as a key it would find a program where JAX refuses it.
    return tuple(sizes) if all(isinstance(size, int | np.integer) for size in sizes) else sizes
