"""Runs a creation function as one cached computation whose output is the target."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from jaxplace._arrays import offloading, routes, shardings
from jaxplace._arrays.leaves import Leaves
from jaxplace._arrays.put_get import put_leaves
from jaxplace._errors import PlaceError
from jaxplace._jax import internals
from jaxplace._place.places import Place

OutSharding: TypeAlias = NamedSharding | PartitionSpec | None
ShapeLike: TypeAlias = ArrayLike | Sequence[ArrayLike]  # A size, or a sequence or an array of sizes.
_Pair: TypeAlias = tuple[jax.Array, jax.Array | None]  # An array, and what else is returned with it.
Recipe: TypeAlias = Callable[..., jax.Array | _Pair]


def target_of(device: Place | None) -> Sharding:
    """Return the sharding for a `device=` that is not `left_to_jax`."""
    assert device is not None
    return shardings.sharding_at(device)


def left_to_jax(device: Place | None, out_sharding: OutSharding = None) -> bool:
    """Return whether a call names no devices, so that JAX's own function is the right one."""
    if device is not None and out_sharding is not None:
        raise ValueError("Give device= or out_sharding=, not both: each says where the result goes.")
    return device is None or shardings.is_abstract(device)


def build(
    name: str,
    recipe: Recipe,
    target: Sharding,
    static: Sequence[object],
    operands: Sequence[object] = (),
) -> jax.Array:
    """Return `recipe(*static, *operands)`, computed at `target`. Errors call it `name`.

    If the recipe returns a pair, so does this, with the second replicated on the same devices.
    """
    transformed = internals.staging() or any(isinstance(value, jax.core.Tracer) for value in operands)
    cpu = None if transformed else offloading.cpu_for(target)
    key = (name, recipe, target, cpu, transformed, *map(_frozen, static))
    try:
        program = _program(*key)
    except TypeError:  # Something unhashable, such as a tracer for a size. JAX's error explains it best.
        program = _program.__wrapped__(*key)
    own_mesh = getattr(target, "mesh", None) if transformed else None
    with internals.without_mesh(unless=own_mesh), internals.with_jit():
        array, extra = program(*[_within_reach(name, x, cpu or target, transformed) for x in operands])
    if isinstance(array, offloading.Parts):
        array = array.deliver()
        if extra is not None:
            extra = routes.move(extra, shardings.replicated(target))
    else:
        array = routes.with_true_sharding(array, target)
    return array if extra is None else cast(jax.Array, (array, extra))


@functools.lru_cache(maxsize=1024, typed=True)
def _program(
    name: str, recipe: Recipe, target: Sharding, cpu: Sharding | None, transformed: bool, *static: object
) -> Callable[..., tuple[jax.Array | offloading.Parts, jax.Array | None]]:
    """Return the jitted function of a recipe's operands. Given a `cpu`, it runs there and returns parts."""

    def compute(*operands: object) -> _Pair:
        result = recipe(*static, *operands)
        array, extra = result if isinstance(result, tuple) else (result, None)
        if problem := shardings.misfit(target, array.shape):
            raise PlaceError(f"Cannot place the result of {name}: {problem}.")
        return array, extra

    def in_parts(*operands: object) -> tuple[offloading.Parts, jax.Array | None]:
        array, extra = compute(*operands)
        return offloading.Parts.of(array, target), extra

    compute.__name__ = in_parts.__name__ = name
    if cpu:
        return jax.jit(in_parts, out_shardings=cpu)
    if transformed and isinstance(target, NamedSharding):
        return jax.jit(_constrained(compute, target))
    return jax.jit(compute, out_shardings=(target, shardings.replicated(target)))


def _constrained(compute: Callable[..., _Pair], target: NamedSharding) -> Callable[..., _Pair]:
    """Return `compute` with its result sharded from inside.

    `grad`, and the types on an Explicit mesh, do not follow `out_shardings`.
    """
    explicit = set(target.mesh.explicit_axes)
    axes = [entry if isinstance(entry, tuple) else (entry,) for entry in target.spec]
    typed = PartitionSpec(*(tuple(name for name in entry if name in explicit) or None for entry in axes))

    def pinned(constraint: NamedSharding | PartitionSpec, *operands: object) -> _Pair:
        array, extra = compute(*operands)
        return jax.lax.with_sharding_constraint(array, constraint), extra

    @functools.wraps(compute)
    def constrained(*operands: object) -> _Pair:
        if not explicit:
            return pinned(target, *operands)
        constraint: NamedSharding | PartitionSpec = target.spec
        if jax.sharding.get_abstract_mesh().empty:  # Nothing else would tell jit which devices to use.
            constraint = target.update(mesh=shardings.automatic(target.mesh))
        types = (NamedSharding(target.mesh, typed), NamedSharding(target.mesh, PartitionSpec()))
        automatic = jax.sharding.auto_axes(functools.partial(pinned, constraint), out_sharding=types)
        return cast(_Pair, automatic(*operands))

    return constrained


def _within_reach(name: str, value: object, target: Sharding, transformed: bool) -> object:
    """Return an operand on the target's devices. Committed elsewhere, it would pull the work there."""
    traced = isinstance(value, jax.core.Tracer)
    if traced and internals.staging():
        return value
    if not traced and not (isinstance(value, jax.Array) and value.committed):
        return value
    everywhere = shardings.replicated(target)
    if transformed and isinstance(target, NamedSharding):
        everywhere = NamedSharding(target.mesh, PartitionSpec())
    if traced:
        return jax.device_put(value, everywhere)
    return put_leaves(Leaves(value, f"an argument of {name}"), everywhere, copy=None)


def _frozen(value: object) -> object:
    """Return a shape or a scalar in a form that can be a cache key."""
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.weak_type and not value.ndim else np.asarray(value)
    if isinstance(value, np.ndarray):
        return value[()] if not value.ndim else tuple(value.tolist())
    if not isinstance(value, list | tuple):
        return value
    sizes = [size if type(size) is int else _frozen(size) for size in value]
    # (2.0,) equals (2,), so as a key it would find a program where JAX refuses it.
    return tuple(sizes) if all(isinstance(size, int | np.integer) for size in sizes) else sizes
