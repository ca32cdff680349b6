"""`repair`: makes JAX's own spellings behave like jaxplace's, for code that cannot be edited."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Self

import jax
import jax.numpy as jnp

import jaxplace.numpy as ours
from jaxplace._arrays import routes
from jaxplace._jax import internals, settings
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.types import Device, DType, Leaf
from jaxplace._place import scope
from jaxplace._runtime import children, patches
from jaxplace._runtime.context import current
from jaxplace._runtime.patches import Patch
from jaxplace.numpy import _overrides

Creation = Callable[..., jax.Array]

_lock = threading.Lock()
_active: list["Repair"] = []
_installed = ExitStack()


class Repair:
    """What `repair` returns. Call `undo()`, or use it as a context manager."""

    def undo(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
            if not _active:
                _installed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def repair() -> Repair:
    """Make unchanged JAX code place its work as it says, in this process and its children, until undone.

    `jax.default_device` reaches threads and workers as `on` does. `jax.numpy`'s creation functions, `astype`,
    `asarray` and `array` follow `jaxplace.numpy` when they are given `device=`. No value changes, and
    `jax.devices` is left alone. A function that was imported by name before this call is not reached.

    Examples:
        >>> with jaxplace.repair(), jaxplace.budget(memory="1KiB"):  # Plain JAX would use 4 MiB there.
        ...     buffer = jnp.zeros(2**20, device=jaxplace.device("cpu"))
    """
    with _lock:
        if not _active:
            scope.install()
            with ExitStack() as stack:
                stack.enter_context(settings.follow_default_device(_carry_block))
                stack.enter_context(patches.apply(_patches()))
                _installed.push(stack.pop_all())
            children.hand_down(__name__, lambda: children.REPAIR if _active else None)
        _active.append(Repair())
        return _active[-1]


def inherit(_: None) -> None:
    repair()


def _patches() -> Iterator[Patch]:
    # Looked up at each call: a child repairs as it imports JAX, which may be on behalf of `jaxplace.numpy`.
    for name in (*_overrides.CREATION, "array", "asarray", "astype"):
        yield Patch(jnp, name, _diverting(name, functools.partial(getattr, ours, name)))
    for name in _overrides.FFT:
        yield Patch(jnp.fft, name, _diverting(name, lambda name=name: getattr(ours.fft, name)))  # type: ignore[misc]
    yield Patch(ArrayImpl, "astype", _diverting("astype", lambda: _astype_method))


def _carry_block(device: Device) -> Callable[[], object]:
    # Carrying enable_x64 and its kin, as `on` does, would change the values that threads compute.
    block, context = object(), current.get()
    entered = scope.Scope(device or "accelerator", device, None, False, scope.Entry(block, context))
    current.set(context._replace(scope=entered))
    return functools.partial(scope.leave, block)


def _astype_method(
    array: jax.Array, dtype: DType, copy: bool | None = None, device: Device = None
) -> jax.Array:
    return ours.astype(array, dtype, copy=copy, device=device)


def _diverting(name: str, replacement: Callable[[], Creation]) -> Callable[[Creation], Creation]:
    follows_argument = name.endswith("_like")
    fills = follows_argument or name == "full"

    def wrap(original: Creation) -> Creation:
        def diverted(*args: Leaf, **kwargs: object) -> jax.Array:
            placed = kwargs.get("device") is not None or (
                follows_argument and args and type(args[0]) is ArrayImpl and args[0].committed
            )
            # Under jit nothing is built on the wrong device, and a program that compiled must still do so.
            if not placed or not _active or internals.staging():
                return original(*args, **kwargs)
            result = replacement()(*args, **kwargs)
            if fills and kwargs.get("device") is not None and type(result) is ArrayImpl and result.weak_type:
                return routes.relabel(result, weak_type=False)  # As JAX does, which affects promotion.
            return result

        return diverted

    return wrap
