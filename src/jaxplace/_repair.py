"""`repair`: makes JAX's own spellings behave like jaxplace's, for code that cannot be edited."""

import threading
from collections.abc import Callable
from typing import Any, Self

from jaxplace._patching import Undo, patch, when_imported
from jaxplace._place import processes
from jaxplace._place.scope import Scope, current, set_until_undone

_lock = threading.Lock()
_active: list["Repair"] = []
_undos: list[Undo] = []


class Repair:
    """What `repair` returns. Call `undo()`, or use it as a context manager."""

    def undo(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
            while _undos and not _active:
                _undos.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def repair() -> Repair:
    """Make unchanged JAX code place its work as it says, in this process and its children, until undone.

    `jax.default_device` reaches threads and workers as `on` does. `jax.numpy`'s creation functions, `astype`,
    `asarray` and `array` follow `jaxplace.numpy` when they are given `device=`. No value changes, and
    `jax.devices` is left alone. A function that was imported by name before this call is not reached.
    """
    import jax.numpy as jnp

    import jaxplace.numpy as ours
    from jaxplace._jax import backends, settings
    from jaxplace._place import on
    from jaxplace.numpy import _overrides

    with _lock:
        if not _active:
            on.install()
            processes.bequeath(__name__, lambda: bool(_active) or None)
            _undos.append(settings.follow_default_device(_carry_block))
            for name in (*_overrides.CREATION, "array", "asarray", "astype"):
                _undos.append(patch(jnp, name, _diverting(getattr(ours, name))))
            for name in _overrides.FFT:
                _undos.append(patch(jnp.fft, name, _diverting(getattr(ours.fft, name))))
            _undos.append(patch(backends.ArrayImpl, "astype", _diverting(_astype_method)))
        _active.append(Repair())
        return _active[-1]


def inherit(_: object) -> None:
    when_imported("jax", lambda _: repair())


def _carry_block(device: Any) -> Undo:
    # Carrying enable_x64 and its kin, as `on` does, would change the values that threads compute.
    scope = None if device is None else Scope(device, device, carries_settings=False)
    return set_until_undone(current, scope)


def _astype_method(array: Any, dtype: Any, copy: bool | None = None, device: Any = None) -> Any:
    import jaxplace.numpy as ours

    return ours.astype(array, dtype, copy=copy, device=device)


def _diverting(replacement: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    from jaxplace._arrays.transfer import relabel
    from jaxplace._jax.arrays import staging
    from jaxplace._jax.backends import ArrayImpl

    follows_argument = replacement.__name__.endswith("_like")
    fills = follows_argument or replacement.__name__ == "full"

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def diverted(*args: Any, **kwargs: Any) -> Any:
            placed = kwargs.get("device") is not None or (
                follows_argument and args and type(args[0]) is ArrayImpl and args[0].committed
            )
            # Under jit nothing is built on the wrong device, and a program that compiled must still do so.
            if not placed or not _active or staging():
                return original(*args, **kwargs)
            result = replacement(*args, **kwargs)
            if fills and kwargs.get("device") is not None and type(result) is ArrayImpl and result.weak_type:
                return relabel(result, weak_type=False)  # JAX drops it here, which affects later promotion.
            return result

        return diverted

    return wrap
