"""Ready-made checks on arrays and pytrees.

Each is a `jaxplace.check` of every leaf, and so neither waits nor raises at once. A failure gives the leaf,
the first bad index, the values there, and how many of the leaf's elements failed.

Operands have the same structure, except that a scalar stands for a whole subtree. Leaves broadcast as in
NumPy. Numbers of any two types compare by value, except that a Python float or a NumPy float64 stands for the
nearest number that a float array beside it can hold. A NaN fails every comparison but `not_equal`.
"""

import operator
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxplace._checks import check, switch
from jaxplace._checks.comparison import Array, Operand, compare
from jaxplace._checks.dispatch import on_device_of
from jaxplace._types import HostArray, PyTree, TreeDef

__all__ = [
    "close",
    "equal",
    "finite",
    "greater",
    "greater_equal",
    "in_range",
    "less",
    "less_equal",
    "not_equal",
]

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float, complex)


_structure: Callable[[PyTree], TreeDef] = jax.tree.structure


def equal(x: PyTree, y: PyTree) -> None:
    """Check that `x == y` everywhere.

    Examples:
        >>> jaxplace.asserts.equal(jnp.arange(3) * 0, 0)
    """
    _check_leaves(lambda xp, x, y: compare(operator.eq, x, y), "expected {x} == {y}", x=x, y=y)


def not_equal(x: PyTree, y: PyTree) -> None:
    """Check that `x != y` everywhere: no element may be equal.

    Examples:
        >>> jaxplace.asserts.not_equal(jnp.arange(1, 4), 0)
    """
    _check_leaves(lambda xp, x, y: compare(operator.ne, x, y), "expected {x} != {y}", x=x, y=y)


def less(x: PyTree, y: PyTree) -> None:
    """Check that `x < y` everywhere.

    Examples:
        >>> jaxplace.asserts.less(jnp.arange(3), 3)
    """
    _check_leaves(lambda xp, x, y: compare(operator.lt, x, y), "expected {x} < {y}", x=x, y=y)


def less_equal(x: PyTree, y: PyTree) -> None:
    """Check that `x <= y` everywhere.

    Examples:
        >>> jaxplace.asserts.less_equal({"w": jnp.ones(2), "b": jnp.zeros(2)}, 1)
    """
    _check_leaves(lambda xp, x, y: compare(operator.le, x, y), "expected {x} <= {y}", x=x, y=y)


def greater(x: PyTree, y: PyTree) -> None:
    """Check that `x > y` everywhere.

    Examples:
        >>> jaxplace.asserts.greater(jnp.ones(3), 0)
    """
    _check_leaves(lambda xp, x, y: compare(operator.gt, x, y), "expected {x} > {y}", x=x, y=y)


def greater_equal(x: PyTree, y: PyTree) -> None:
    """Check that `x >= y` everywhere.

    Examples:
        >>> jaxplace.asserts.greater_equal(jnp.arange(3), 0)
    """
    _check_leaves(lambda xp, x, y: compare(operator.ge, x, y), "expected {x} >= {y}", x=x, y=y)


def close(x: PyTree, y: PyTree, *, rtol: float = 1e-5, atol: float = 1e-8) -> None:
    """Check that `abs(x - y) <= atol + rtol * abs(y)` everywhere, as `numpy.isclose` does.

    Examples:
        >>> jaxplace.asserts.close(jax.nn.softmax(jnp.arange(3.0)).sum(), 1)
    """
    _check_leaves(
        lambda xp, x, y, rtol, atol: xp.isclose(_inexact(x), _inexact(y), rtol, atol),
        "expected {x} to be close to {y} (rtol={rtol}, atol={atol})",
        x=x,
        y=y,
        rtol=rtol,
        atol=atol,
    )


def in_range(x: PyTree, low: PyTree, high: PyTree) -> None:
    """Check that `low <= x <= high` everywhere. Both ends are included, so an index takes `n - 1`.

    Examples:
        >>> jaxplace.asserts.in_range(jnp.array([0, 9]), 0, 9)
    """
    _check_leaves(
        lambda xp, x, low, high: compare(operator.ge, x, low) & compare(operator.le, x, high),
        "expected {low} <= {x} <= {high}",
        x=x,
        low=low,
        high=high,
    )


def finite(x: PyTree) -> None:
    """Check that `x` holds no NaN and no infinity. Leaves that are not numbers, such as keys, are skipped.

    Examples:
        >>> jaxplace.asserts.finite({"loss": jnp.ones(()), "gradients": [jnp.ones(8)]})
    """
    if switch.on:
        numbers = jax.tree.map(lambda leaf: leaf if _is_number(leaf) else None, x)
        _check_leaves(lambda xp, x: xp.isfinite(x), "expected a finite value, got {x}", x=numbers)


def _is_number(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", np.dtype(float))
    return isinstance(leaf, _NUMBERS) and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def _check_leaves(holds: Callable[..., Array], message: str, **trees: PyTree) -> None:
    """Check `holds(xp, *leaves)` at each leaf of the trees, where `xp` is NumPy or `jax.numpy`."""
    if not switch.on:
        return
    for path, leaves in _aligned(trees):
        arrays = [leaf for leaf in leaves.values() if isinstance(leaf, jax.Array)]
        xp = jnp if arrays else np
        with on_device_of(arrays):
            ok = holds(xp, *leaves.values())
            shown = {name: _broadcast(leaf, np.shape(ok)) for name, leaf in leaves.items()}
        leaf = f"leaf {path}: ".replace("{", "{{").replace("}", "}}") if path else ""
        check(ok, leaf + message, **shown)


def _broadcast(leaf: Operand, shape: tuple[int, ...]) -> Operand:
    """Return `leaf` in the predicate's shape, so that it is shown at the bad index."""
    if np.shape(leaf) in ((), shape):
        return leaf
    if isinstance(leaf, jax.Array):
        return jnp.broadcast_to(leaf, shape)
    return np.broadcast_to(cast(HostArray, leaf).copy(), shape)  # It stays on the host.


def _inexact(leaf: Operand) -> Operand:
    """Return integers as floats. `jnp.isclose` would first wrap them around to give them one type."""
    if isinstance(leaf, int):
        return float(leaf)
    if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer):
        return cast(Array, leaf).astype(float)
    return leaf


def _aligned(trees: dict[str, PyTree]) -> list[tuple[str, dict[str, Operand]]]:
    """Return the path of each leaf of the fullest tree, with what every tree has there."""
    fullest = max(trees, key=lambda name: _structure(trees[name]).num_nodes)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(trees[fullest])]

    def spread(name: str, leaf: object, subtree: PyTree) -> list[Operand]:
        """Repeat a leaf once for each leaf of the subtree that it stands for."""
        structure = _structure(subtree)
        if not isinstance(leaf, _NUMBERS):
            raise TypeError(f"asserts compare arrays and numbers, but {name} holds a {type(leaf).__name__}.")
        if np.ndim(leaf) and not jax.tree_util.all_leaves([subtree]):
            raise ValueError(
                f"{name} has an array where {fullest} has {structure}. "
                "Give both the same structure, or make a list of numbers into an array."
            )
        return [cast(Operand, leaf)] * structure.num_leaves

    columns = {}
    for name, tree in trees.items():
        leaves = jax.tree.leaves(tree)
        if not leaves:
            raise ValueError(f"There is nothing to check: {name} holds no array or number.")
        try:
            subtrees = _structure(tree).flatten_up_to(trees[fullest])
        except ValueError as error:
            raise ValueError(f"{name} and {fullest} must have the same structure. {error}") from None
        columns[name] = [x for pair in zip(leaves, subtrees, strict=True) for x in spread(name, *pair)]
    return [(path, {name: column[i] for name, column in columns.items()}) for i, path in enumerate(paths)]
