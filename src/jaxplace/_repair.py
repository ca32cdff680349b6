"""Defines `repair`, which makes unchanged JAX code place its work as jaxplace would."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxplace.numpy as ours
from jaxplace._arrays import routes
from jaxplace._jax import internals, settings
from jaxplace._jax.backends import ArrayImpl
from jaxplace._place import scope
from jaxplace._place.placement import Entry
from jaxplace._place.places import Place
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
        """End this repair. JAX's own functions come back once every repair has ended."""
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
    """Repair JAX in a child of a process that has done so."""
    repair()


def _patches() -> Iterator[Patch]:
    # Looked up at each call: a child repairs as it imports JAX, which may be on behalf of `jaxplace.numpy`.
    for name in (*_overrides.CREATION, "array", "asarray", "astype"):
        yield Patch(jnp, name, _diverting(name, functools.partial(getattr, ours, name)))
    for name in _overrides.FFT:
        yield Patch(jnp.fft, name, _diverting(name, lambda name=name: getattr(ours.fft, name)))  # type: ignore[misc]
    yield Patch(ArrayImpl, "astype", _diverting("astype", lambda: _astype_method))


def _carry_block(device: settings.DefaultDevice) -> Callable[[], object]:
    """Enter a scope for a `jax.default_device` block that has begun. Return what leaves it."""
    # Carrying enable_x64 and its kin, as `on` does, would change the values that threads compute.
    block = object()
    context = current.get()
    entered = scope.Scope(device or "accelerator", device, None, False, Entry(block, context))
    current.set(context._replace(scope=entered))
    return functools.partial(scope.leave, block)


def _astype_method(
    array: jax.Array, dtype: DTypeLike | None, copy: bool | None = None, device: Place | None = None
) -> jax.Array:
    return ours.astype(array, dtype, copy=copy, device=device)


def _diverting(name: str, replacement: Callable[[], Creation]) -> Callable[[Creation], Creation]:
    """Return a wrapper that sends a call of this function to `replacement()` if it names a place."""
    follows_argument = name.endswith("_like")
    fills = follows_argument or name == "full"

    def wrap(original: Creation) -> Creation:
        def diverted(*args: object, **kwargs: object) -> jax.Array:
            has_device = kwargs.get("device") is not None
            placed = has_device or (follows_argument and args and _is_committed(args[0]))
            # Under jit nothing is built on the wrong device, and a program that compiled must still do so.
            if not placed or not _active or internals.staging():
                return original(*args, **kwargs)
            result = replacement()(*args, **kwargs)
            if fills and has_device and type(result) is ArrayImpl and result.weak_type:
                return routes.relabel(result, weak_type=False)  # As JAX does, which affects promotion.
            return result

        return diverted

    return wrap


def _is_committed(value: object) -> bool:
    return type(value) is ArrayImpl and value.committed
