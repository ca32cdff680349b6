"""Says which leaves of a pytree are arrays, what they are called, and the place that each is given."""

import functools
import math
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxplace._errors import PlaceError
from jaxplace._place.places import Place
from jaxplace._text import printable
from jaxplace._types import DType, HostArray, PyTree, Shaped, TreeDef

_NUMPY = (np.ndarray, np.generic)


class Leaves:
    """A flattened pytree. Paths are worked out only when asked for, as they cost more than the rest."""

    def __init__(self, tree: PyTree, root: str = "tree") -> None:
        self._tree = tree
        self._root = root
        self.structure: TreeDef
        self.values, self.structure = jax.tree.flatten(tree)

    @functools.cached_property
    def _key_paths(self) -> list[tuple[object, ...]]:
        return [path for path, _ in jax.tree.leaves_with_path(self._tree)]

    def path(self, index: int) -> str:
        """Return a leaf's path, such as `['w']`."""
        return keystr(self._key_paths[index])

    def name(self, index: int) -> str:
        """Return what an error calls a leaf, such as `tree['w']`."""
        return self._root + printable(self.path(index))

    def rebuild(self, values: list[object]) -> PyTree:
        """Return the tree with `values` as its leaves."""
        return jax.tree.unflatten(self.structure, values)

    def places(self, to: PyTree) -> list[Place | None]:
        """Return the place of each leaf. `to` is a place, a prefix of the tree, or a function."""
        prefix: TreeDef
        places, prefix = jax.tree.flatten(to, is_leaf=_is_none)
        if prefix.num_nodes == prefix.num_leaves == 1:
            if not callable(to):
                return places * len(self.values)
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
        """Say where `to` fails to be a prefix of the tree."""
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


def is_array(leaf: object) -> TypeGuard[Shaped]:
    """Return whether `leaf` is a JAX array or shape, or a NumPy one of a dtype that JAX has (no strings)."""
    if is_numpy(leaf):
        return _jax_has(leaf.dtype)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_numpy(leaf: object) -> TypeGuard[HostArray]:
    """Return whether `leaf` is a NumPy array or scalar."""
    return isinstance(leaf, _NUMPY)


def is_key(leaf: Shaped) -> bool:
    """Return whether `leaf` is a typed PRNG key."""
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def device_dtype(leaf: Shaped) -> DType:
    """Return the dtype that `leaf` has, or would have, as a JAX array."""
    dtype = leaf.dtype
    if not is_numpy(leaf) and (isinstance(leaf, jax.Array) or is_key(leaf)):
        return dtype
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    return jax.dtypes.canonicalize_dtype(dtype)


def size_of(shape: tuple[int, ...], dtype: DType) -> int:
    """Return the bytes of an array of this shape and dtype."""
    return math.prod(shape) * int(dtype.itemsize)


def _is_none(node: object) -> bool:
    return node is None


@functools.lru_cache(maxsize=256)
def _jax_has(dtype: DType) -> bool:
    if dtype.kind in "mMOSTU":  # Times, objects and strings.
        return False
    try:
        jax.typeof(np.empty(0, dtype.newbyteorder("=")))
    except TypeError:
        return False
    return True
