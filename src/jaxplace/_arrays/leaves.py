"""Which leaves of a pytree are arrays, what they are called, and the place that each is given."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxplace._errors import PlaceError
from jaxplace._jax.types import DType, Leaf, PyTree
from jaxplace._text import printable

_NUMPY = (np.ndarray, np.generic)


class Leaves:
    """A flattened pytree. Paths are worked out only when asked for, as they cost more than the rest."""

    def __init__(self, tree: PyTree, root: str = "tree") -> None:
        self._tree, self._root = tree, root
        self.structure: Any
        self.values, self.structure = jax.tree.flatten(tree)

    @functools.cached_property
    def _key_paths(self) -> list[tuple[Any, ...]]:
        return [path for path, _ in jax.tree.leaves_with_path(self._tree)]

    def path(self, index: int) -> str:
        return keystr(self._key_paths[index])

    def name(self, index: int) -> str:
        """The leaf as an error calls it, such as `tree['w']`."""
        return self._root + printable(self.path(index))

    def rebuild(self, values: list[Leaf]) -> Any:
        return jax.tree.unflatten(self.structure, values)

    def places(self, to: PyTree) -> list[Leaf]:
        """One entry of `to` for each leaf. `to` is a place, a prefix of the tree, or a function."""
        prefix: Any
        places, prefix = jax.tree.flatten(to, is_leaf=_is_none)
        if prefix.num_nodes == prefix.num_leaves == 1:
            if not callable(to):
                return [to] * len(self.values)
            return [
                to(self.path(index), tuple(leaf.shape)) if is_array(leaf) else None
                for index, leaf in enumerate(self.values)
            ]
        try:
            subtrees = prefix.flatten_up_to(self._tree)
        except (ValueError, TypeError) as error:
            raise PlaceError(
                f"The places are not a prefix of the tree: {self._mismatch(to)}. Give one place, or a "
                "pytree with the same containers and keys, in which a place may stand for a whole subtree."
            ) from error
        return [place for place, part in zip(places, subtrees, strict=True) for _ in jax.tree.leaves(part)]

    def _mismatch(self, to: PyTree) -> str:
        given = [path for path, _ in jax.tree.leaves_with_path(to, is_leaf=_is_none)]
        covered = set(given)
        for index, path in enumerate(self._key_paths):
            if not any(path[:depth] in covered for depth in range(len(path) + 1)):
                return f"{self.name(index)} has no place"
        paths = [path for path, _ in jax.tree.leaves_with_path(self._tree, is_leaf=_is_none)]
        present = {path[:depth] for path in paths for depth in range(len(path) + 1)}
        for path in given:
            if path not in present:
                return f"there is a place for {self._root}{printable(keystr(path))}, which does not exist"
        above = self.name(0) if self.values else self._root
        return f"a container differs in type (such as a list for a tuple), at or after {above}"

    def require_data(self, index: int, verb: str, *, shape_will_do: bool = False) -> None:
        """Raise unless the array at `index` really exists."""
        leaf = self.values[index]
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                f"{self.name(index)} is being traced (by jit, grad or vmap), so there is no array to {verb} "
                "yet. Do this outside the transformation; inside one, jaxplace.numpy.asarray(x, device=...) "
                "says where a value goes."
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(
                f"{self.name(index)} has been deleted, so there is no array to {verb}. "
                "If it was donated, use the result of that call in its stead."
            )
        if isinstance(leaf, jax.ShapeDtypeStruct) and not shape_will_do:
            raise TypeError(
                f"{self.name(index)} is a ShapeDtypeStruct, so there is no data to {verb}. "
                "jaxplace.plan takes shapes, and jaxplace.create makes arrays."
            )
        if isinstance(leaf, np.ma.MaskedArray):
            raise TypeError(
                f"{self.name(index)} is a masked array, and JAX has no masks. Use its .filled() method first."
            )


def is_array(leaf: Leaf) -> bool:
    """True for JAX's arrays and shapes, and for NumPy's of a dtype that JAX has (so not strings)."""
    if is_numpy(leaf):
        return _jax_has(leaf.dtype)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_numpy(leaf: Leaf) -> bool:
    return isinstance(leaf, _NUMPY)


def is_key(leaf: Leaf) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def device_dtype(leaf: Leaf) -> Leaf:
    """The dtype that `leaf` has as a JAX array."""
    dtype = leaf.dtype
    if not is_numpy(leaf) and (isinstance(leaf, jax.Array) or is_key(leaf)):
        return dtype
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def size_of(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * int(dtype.itemsize)


def _is_none(node: Any) -> bool:
    return node is None


@functools.lru_cache(maxsize=256)
def _jax_has(dtype: DType) -> bool:
    if dtype.kind in "mMOSTU":
        return False
    try:
        jax.typeof(np.empty(0, dtype.newbyteorder("=")))
    except TypeError:
        return False
    return True
