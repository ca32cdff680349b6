"""Names for what JAX leaves untyped."""

from typing import Any, TypeAlias

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

PyTree: TypeAlias = Any
Leaf: TypeAlias = Any  # Of a pytree: any kind of array, a shape, a number, or anything else.
Device: TypeAlias = Any  # jax.Device is a C++ class that type checkers cannot use as a type.
DType: TypeAlias = Any  # NumPy's, or an extended one such as a PRNG key's.
HostArray: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = Any  # What `jax.numpy` takes for one: a size, or a sequence or array of them.
OutSharding: TypeAlias = NamedSharding | PartitionSpec | None
