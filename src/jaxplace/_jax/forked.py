"""Makes JAX raise an error in a process that was forked after it had started, where it would hang."""

from typing import NoReturn

from jaxplace._errors import PlaceError
from jaxplace._jax import private
from jaxplace._runtime import patches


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
