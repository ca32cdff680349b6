"""PyTorch's tensors as arrays that share their memory, where they can."""

import sys
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxplace._arrays.narrowing import require_fit
from jaxplace._errors import PlaceError
from jaxplace._jax import backends, internals
from jaxplace._jax.types import Leaf

Tensor: TypeAlias = Any  # PyTorch is no dependency.


def as_array(tensor: Tensor, name: str) -> Leaf:
    torch, tensor = sys.modules["torch"], tensor.detach()
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise PlaceError(
            f"{name} is a meta, nested or sparse tensor, which no array can hold. Have the loader give a "
            "dense tensor with data."
        )
    if tensor.device.type == "cuda" and not backends.simulated() and jax.default_backend() == "gpu":
        return _by_dlpack(tensor, name)
    tensor = tensor.cpu()  # From a device that JAX does not have.
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own.
        return tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16)
    return tensor.numpy(force=True)


def _by_dlpack(tensor: Tensor, name: str) -> Leaf:
    if tensor.dtype == sys.modules["torch"].int64 and tensor.numel() and not internals.config.jax_enable_x64:
        require_fit(np.array([int(extreme) for extreme in tensor.aminmax()]), name)
    tensor = tensor.resolve_conj().resolve_neg()
    # XLA takes neither gaps between elements nor a start that is not aligned.
    if not tensor.is_contiguous() or tensor.storage_offset():
        tensor = tensor.clone(memory_format=sys.modules["torch"].contiguous_format)
    return jax.dlpack.from_dlpack(tensor)
