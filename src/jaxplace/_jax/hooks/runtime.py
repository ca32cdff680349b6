"""Hooks the start of a backend, host callbacks, and the loading of a program's constants."""

import time
import weakref

from jaxplace._jax import backends, jaxprs, points, private
from jaxplace._jax.hooks.listener import array_listener, link
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime import stack
from jaxplace._runtime.patches import Patch, apply, once

_loaded: "weakref.WeakSet[Internal]" = weakref.WeakSet()
hide_frames(__file__)


def patches() -> list[Patch]:
    """Return the hook of a backend's start."""
    return [private.patch("xla_bridge", "_init_backend", _wrap_start)]


@once
def count_callbacks() -> None:
    """Permanently hook host callbacks and the constants inside programs.

    A callback is bound into its program as that is lowered, so the hook cannot wait for a watch to begin.
    """
    apply([private.patch("callback", "emit_python_callback", _wrap_callback)])
    points.hook(points.Stage.WATCH, {points.PYTHON_CALL: _wrap_first_call})


def _wrap_first_call(original: Wrapped) -> Wrapped:
    """Report the constants that are built into a program, the first time that it runs."""

    def call_in_python(*args: object, **params: Internal) -> Internal:
        result = original(*args, **params)
        _, compiled, _, passed_as_arguments = result
        if compiled is not None and (execute := compiled.unsafe_call) not in _loaded:
            _loaded.add(execute)
            listener = array_listener()
            if (
                listener
                and not passed_as_arguments
                and (constants := list(jaxprs.constants(params["jaxpr"])))
            ):
                listener.embedded(constants, execute._local_devices, execute)
        return result

    return call_in_python


def _wrap_callback(original: Wrapped) -> Wrapped:
    """Make each host callback that is lowered for an accelerator report the bytes that it passes."""

    def emit_python_callback(context: Internal, callback: Wrapped, *args: object, **kwargs: object) -> object:
        backend = context.module_context.get_backend(optional=True)
        if backend is None or backend is backends.clients().get("cpu"):
            return original(context, callback, *args, **kwargs)
        site = stack.here()

        def counted(*operands: object) -> object:
            results = callback(*operands)
            if link.host is not None:
                sent = sum(getattr(x, "nbytes", 0) for x in operands)
                returned = sum(getattr(x, "nbytes", 0) for x in results)
                link.host.called_back(site, sent, returned)
            return results

        return original(context, counted, *args, **kwargs)

    return emit_python_callback


def _wrap_start(original: Wrapped) -> Wrapped:
    """Report each backend that opens, and how long that took."""

    def init_backend(platform: str) -> Internal:
        begun = time.perf_counter()
        client = original(platform)
        if link.host is not None:
            seconds = time.perf_counter() - begun
            link.host.started(client.local_device_count(), backends.public_name(platform), seconds)
        return client

    return init_backend
