"""Turns PyTorch's tensors into arrays that share their memory, where they can."""

import sys
from typing import Protocol, Self, SupportsInt

import jax
import numpy as np

from jaxplace._arrays.narrowing import require_fit
from jaxplace._errors import PlaceError
from jaxplace._jax import backends, internals
from jaxplace._types import HostArray


class _Device(Protocol):
    type: str


class Tensor(Protocol):
    """The part of `torch.Tensor` that is used here. PyTorch is not a dependency."""

    is_meta: bool
    is_nested: bool
    layout: object
    dtype: object
    device: _Device

    def detach(self) -> Self: ...
    def cpu(self) -> Self: ...
    def view(self, dtype: object) -> Self: ...
    def numpy(self, *, force: bool = False) -> HostArray: ...
    def numel(self) -> int: ...
    def aminmax(self) -> tuple[SupportsInt, SupportsInt]: ...
    def resolve_conj(self) -> Self: ...
    def resolve_neg(self) -> Self: ...
    def is_contiguous(self) -> bool: ...
    def storage_offset(self) -> int: ...
    def clone(self, *, memory_format: object) -> Self: ...


def as_array(tensor: Tensor, name: str) -> jax.Array | HostArray:
    """Return a tensor on JAX's GPU as a JAX array, and any other as a NumPy array. Errors call it `name`."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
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


def _by_dlpack(tensor: Tensor, name: str) -> jax.Array:
    if tensor.dtype == sys.modules["torch"].int64 and tensor.numel() and not internals.config.jax_enable_x64:
        require_fit(np.array([int(extreme) for extreme in tensor.aminmax()]), name)
    tensor = tensor.resolve_conj().resolve_neg()
    # XLA takes neither gaps between elements nor a start that is not aligned.
    if not tensor.is_contiguous() or tensor.storage_offset():
        tensor = tensor.clone(memory_format=sys.modules["torch"].contiguous_format)
    array: jax.Array = jax.dlpack.from_dlpack(tensor)
    return array
