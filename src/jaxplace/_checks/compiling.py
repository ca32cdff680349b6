"""`jit`: `jax.jit` with a hidden output for the checks."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, overload

import jax

from jaxplace._checks.inbox import inbox
from jaxplace._jax.checks import dispatch
from jaxplace._jax.checks.primitive import at_top_level
from jaxplace._jax.types import Option, PyTree


class Jitted:
    """A function from `jaxplace.jit`. It has the methods of one from `jax.jit`."""

    def __init__(self, function: Callable[..., PyTree], options: dict[str, Any]) -> None:
        self._plain: Any = jax.jit(function, **options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._name = getattr(self._plain, "__name__", "a function")
        self._calls = itertools.count(1)
        if options.get("out_shardings") is not None:
            options = options | {"out_shardings": dispatch.Carried((options["out_shardings"], None))}
        with_record = dispatch.carrying(function, self._plain)
        with_record.__name__ = self._name
        self._carrying: Any = jax.jit(with_record, **options)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._function, self._options)

    def __repr__(self) -> str:
        return f"<jaxplace.jit of {self._function!r}>"

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Lower the function for these arguments. Once compiled, it reports its checks as ever."""
        traced = self.trace(*args, **kwargs)
        if dispatch.has_high_types(traced):
            return traced.lower()
        return dispatch.without_record(self._carrying.lower(*args, **kwargs), self._name, inbox)

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._plain.trace(*args, **kwargs)

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        self._carrying.clear_cache()


@overload
def jit(fun: Callable[..., PyTree], /, **options: Option) -> Jitted: ...
@overload
def jit(**options: Option) -> Callable[[Callable[..., PyTree]], Jitted]: ...
def jit(fun: Callable[..., PyTree] | None = None, /, **options: Option) -> Any:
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
