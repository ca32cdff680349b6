"""Defines `jit`, which is `jax.jit` with a hidden output for the checks."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, cast, overload

import jax
from jax.stages import Lowered, Traced

from jaxplace._checks import dispatch
from jaxplace._checks.inbox import inbox
from jaxplace._jax.checks.programs import has_high_types
from jaxplace._jax.internals import at_top_level
from jaxplace._types import PyTree


class Jitted:
    """A function from `jaxplace.jit`. It has the methods of one from `jax.jit`."""

    def __init__(self, function: Callable[..., PyTree], options: dict[str, Any]) -> None:
        self._plain = jax.jit(function, **options)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._name = getattr(self._plain, "__name__", "a function")
        self._calls = itertools.count(1)
        if options.get("out_shardings") is not None:
            options = options | {"out_shardings": dispatch.Carried((options["out_shardings"], None))}
        with_record = dispatch.carrying(function, self._plain)
        with_record.__name__ = self._name
        self._carrying = jax.jit(with_record, **options)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        if not at_top_level():  # The checks stay as they are until the last transform is done.
            return self._plain(*args, **kwargs)
        receiver = inbox()
        receiver.before_call((args, kwargs))
        outputs, record = self._carrying(*args, **kwargs)
        call = next(self._calls)
        if record is not None:
            receiver.receive(record, self._name, call)
        return outputs

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return Jitted, (self._function, self._options)

    def __repr__(self) -> str:
        return f"<jaxplace.jit of {self._function!r}>"

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> Lowered:
        """Lower the function for these arguments. The compiled program still reports its checks."""
        traced = self.trace(*args, **kwargs)
        if has_high_types(traced):
            return cast(Lowered, traced.lower())
        return dispatch.without_record(self._carrying.lower(*args, **kwargs), self._name)

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> Traced:
        return self._plain.trace(*args, **kwargs)

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._plain.clear_cache()  # type: ignore[attr-defined]  # JAX's annotations lack it.
        self._carrying.clear_cache()  # type: ignore[attr-defined]


@overload
def jit(fun: Callable[..., PyTree], /, **options: object) -> Jitted: ...
@overload
def jit(**options: object) -> Callable[[Callable[..., PyTree]], Jitted]: ...
def jit(
    fun: Callable[..., PyTree] | None = None, /, **options: object
) -> Jitted | Callable[[Callable[..., PyTree]], Jitted]:
    """Compile `fun` as `jax.jit` does, and carry its checks out at the least cost.

    The checks become one small hidden output, so a call needs no callback and no wait, and keeps JAX's
    C++ dispatch and its persistent compilation cache. With no check inside, the program is `jax.jit`'s.

    A call first raises `CheckError` if an earlier check of this thread is known to have failed. It has
    then run nothing, and donated nothing.

    Args:
        fun: The function or method. Leave it out to get a decorator.
        **options: Any argument of `jax.jit`, such as `static_argnames`, `donate_argnums` or `out_shardings`.

    Examples:
        >>> @jaxplace.jit(donate_argnums=0)
        ... def step(weights):
        ...     jaxplace.asserts.finite(weights)
        ...     return weights / 2
        >>> step(jnp.ones(2))
        Array([0.5, 0.5], dtype=float32)
    """
    if fun is None:
        return lambda fun: Jitted(fun, options)
    return Jitted(fun, options)
