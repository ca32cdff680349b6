"""Detects a process that was forked after JAX had started, where JAX would hang, and makes it raise."""

import contextlib
from pathlib import Path
from typing import NoReturn

from jaxplace._errors import PlaceError
from jaxplace._jax import private
from jaxplace._runtime import patches


def threads_are_gone() -> bool:
    """Return whether none of XLA's threads is in this process, or False if the system cannot say."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append(path.read_bytes())
    return bool(names) and not any(name.startswith(b"tf_") for name in names)  # XLA's pools' prefix.


def refuse_work(reason: str) -> None:
    """Make every later computation and transfer raise `PlaceError(reason)`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise PlaceError(reason)

    entry_points = [
        ("compiler", "compile_or_get_cached"),
        ("dispatch", "_batched_device_put_impl"),
        ("interpreters.pxla", "batched_device_put"),
        ("interpreters.pxla", "ExecuteReplicated.__call__"),
    ]
    patches.apply(private.patch(module, path, lambda _: refuse) for module, path in entry_points)
    # A new entry in every call's cache key sends warm calls back through Python, and frees nothing.
    private.lookup("config", "config_ext.Config")("jaxplace_forked", True, include_in_jit_key=True)
