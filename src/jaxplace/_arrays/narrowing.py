"""Keeps 64-bit integers from wrapping round when JAX narrows them to 32 bits."""

import jax
import numpy as np

from jaxplace._types import HostArray


def require_fit(array: HostArray | np.generic, leaf_name: str) -> None:
    """Raise `ValueError` if JAX would change an integer in `array` by narrowing it."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8 or not array.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if narrow.itemsize == array.dtype.itemsize:
        return
    limits = np.iinfo(narrow)
    for extreme in (int(array.max()), int(array.min())):
        if not limits.min <= extreme <= limits.max:
            raise ValueError(
                f"{leaf_name} holds {extreme}, which does not fit the {narrow} that JAX would turn its "
                f"{array.dtype.name} into. Turn on 64-bit types with "
                "jax.config.update('jax_enable_x64', True), or convert it to a type that fits."
            )
