"""Hooks transfers to a device, and arrays that share a buffer or give it up."""

import sys
from collections.abc import Sequence

from jaxplace._jax import points, private
from jaxplace._jax.arrays import layout_key, physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import Arrival, array_listener, quietly, thread
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import Device

_ALWAYS_COPY = private.lookup("dispatch", "ArrayCopySemantics.ALWAYS_COPY")
_default_device = private.lookup("interpreters.pxla", "get_default_device")
hide_frames(__file__)


def stages() -> dict[points.Point, points.Wrap]:
    """Return the watch's stages for transfers."""
    return {points.SHARD_ARGUMENTS: _wrap_shard_args, points.PUT_SHARDS: _wrap_shards_put}


def patches() -> list[Patch]:
    """Return the hooks that only the ledger needs, and that so have no stages."""
    return [
        private.patch("dispatch", "_batched_device_put_impl", _wrap_device_put),
        private.patch("interpreters.pxla", "InputsHandler.__call__", _wrap_inputs),
        private.patch("array", "ArrayImpl.__init__", _wrap_constructor),
        private.patch("array", "ArrayImpl.addressable_data", _wrap_data),
        private.patch("array", "ArrayImpl.addressable_shards", _wrap_shards),
        private.patch("array", "ArrayImpl.delete", _wrap_delete),
        private.patch("lib", "_jax.dlpack_managed_tensor_to_buffer", _wrap_dlpack),
    ]


def _changed(sources: Sequence[Internal], results: Sequence[Internal]) -> list[Arrival]:
    """Pair each result with its source, leaving out those that were in place already."""
    pairs = zip(map(physical, sources), map(physical, results), strict=True)
    return [
        (source, result)
        for source, result in pairs
        if type(result) is ArrayImpl
        and (type(source) is not ArrayImpl or layout_key(source)[1] != layout_key(result)[1])
    ]


def _wrap_device_put(original: Wrapped) -> Wrapped:
    """Report the arrays that `jax.device_put` moves."""

    def device_put(*sources: Internal, devices: Sequence[Device], **kwargs: Internal) -> Internal:
        listener = array_listener()
        if listener is None:
            return original(*sources, devices=devices, **kwargs)
        if listener.limited:
            targets = [
                getattr(target, "sharding", target) or getattr(source, "sharding", None) or _default_device()
                for source, target in zip(sources, devices, strict=True)
            ]
            listener.expect_moves(sources, targets)
        results = quietly(original, *sources, devices=devices, **kwargs)
        pairs = zip(map(physical, sources), map(physical, results), strict=True)
        arrivals = [(old, new) for old, new in pairs if new is not old and type(new) is ArrayImpl]
        if arrivals:
            listener.moved(arrivals, _ALWAYS_COPY in kwargs.get("copy_semantics", ()))
        return results

    return device_put


def _wrap_inputs(original: Wrapped) -> Wrapped:
    """Collect the inputs that a call from Python moves, to be reported with that call."""

    def handle_inputs(self: Internal, inputs: Sequence[Internal]) -> Internal:
        listener = array_listener()
        if listener is None:
            return original(self, inputs)
        if listener.limited:
            listener.expect_moves(inputs, self.in_shardings)
        results = quietly(original, self, inputs)
        thread.arrivals += _changed(inputs, results)
        return results

    return handle_inputs


def _wrap_shard_args(original: Wrapped) -> Wrapped:
    """Report the values that JAX brings to their shardings, other than by the two ways above."""

    def shard_args(
        shardings: Internal,
        layouts: Internal,
        copies: Internal,
        args: Internal,
        *rest: object,
        **kwargs: object,
    ) -> Internal:
        listener = array_listener()
        if listener is None:
            return original(shardings, layouts, copies, args, *rest, **kwargs)
        if listener.limited:
            listener.expect_moves(args, shardings)
        results = quietly(original, shardings, layouts, copies, args, *rest, **kwargs)
        arrivals = _changed(args, results)
        if sys._getframe(1).f_code.co_name == "cc_shard_arg":  # A warm call asking Python for help.
            thread.arrivals += arrivals
        elif arrivals:
            listener.moved(arrivals, False)
        return results

    return shard_args


def _wrap_shards_put(original: Wrapped) -> Wrapped:
    """Report each array that JAX assembles from shards."""

    def batched_device_put(
        aval: Internal, sharding: Internal, xs: Internal, devices: Internal, *rest: object, **kwargs: object
    ) -> Internal:
        listener = array_listener()
        if listener is None:
            return original(aval, sharding, xs, devices, *rest, **kwargs)
        if listener.limited:
            listener.expect_moves(xs, devices)
        result = quietly(original, aval, sharding, xs, devices, *rest, **kwargs)
        listener.assembled(xs, devices, result)
        return result

    return batched_device_put


def _wrap_constructor(original: Wrapped) -> Wrapped:
    """Report an array that is built on others' buffers, as by `make_array_from_single_device_arrays`."""

    def init(
        self: Internal, aval: Internal, sharding: Internal, arrays: Internal, *rest: object, **kwargs: object
    ) -> None:
        original(self, aval, sharding, arrays, *rest, **kwargs)
        if listener := array_listener():
            listener.aliased(arrays, [self])

    return init


def _wrap_data(original: Wrapped) -> Wrapped:
    """Report the array that `addressable_data` returns as a view."""

    def addressable_data(self: Internal, index: int) -> Internal:
        shard = original(self, index)
        if listener := array_listener():
            listener.aliased([self], [shard])
        return shard

    return addressable_data


def _wrap_shards(original: Internal) -> property:
    """Report the arrays in `addressable_shards` as views."""

    def addressable_shards(self: Internal) -> Internal:
        shards = original.__get__(self)
        if listener := array_listener():
            listener.aliased([self], [shard.data for shard in shards])
        return shards

    return property(addressable_shards, doc=original.__doc__)


def _wrap_delete(original: Wrapped) -> Wrapped:
    """Report each `delete`, which frees an array's buffers while its object lives on."""

    def delete(self: Internal) -> None:
        original(self)
        if listener := array_listener():
            listener.deleted(self)

    return delete


def _wrap_dlpack(original: Wrapped) -> Wrapped:
    """Report each array that is imported through DLPack."""

    def from_dlpack(*args: object, **kwargs: object) -> Internal:
        array = original(*args, **kwargs)
        if listener := array_listener():
            listener.imported(array)
        return array

    return from_dlpack
