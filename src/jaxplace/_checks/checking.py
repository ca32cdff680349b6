"""Defines `check`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxplace._checks import dispatch, switch
from jaxplace._checks.inbox import inbox
from jaxplace._checks.message import Failure, Site, describe
from jaxplace._jax.checks.primitive import check_p
from jaxplace._jax.internals import at_top_level


def check(predicate: ArrayLike, message: str, **values: object) -> None:
    """Assert that every element of `predicate` is true, without waiting for the device.

    It works eagerly and under JAX's transforms. A failure does not stop the computation: it is raised in
    this thread as `CheckError`, at a later checked call once its result has arrived, or at `flush()`.

    Args:
        predicate: A boolean, or an array of them.
        message: A `str.format` template, such as `"loss is {loss:.3f}"`. Do not use an f-string, which
            would read the array, or print a tracer.
        **values: What the message shows. An array of the predicate's shape is shown at the first bad
            index, and any other array whole, or by its type if it has over 64 elements.

    Raises:
        CheckError: An earlier check of this thread has failed.
        TypeError: The predicate is not boolean.
        ValueError: A placeholder has no value, or a format that does not suit it.

    Examples:
        >>> @jaxplace.jit
        ... def log(x):
        ...     jaxplace.check(x > 0, "cannot take the log of {x}", x=x)
        ...     return jnp.log(x)
        >>> log(-1.0), jaxplace.flush()
        Traceback (most recent call last):
        jaxplace._errors.CheckError: ... cannot take the log of -1.0...
    """
    if not switch.on:
        return
    if not isinstance(message, str):
        raise TypeError(f"check takes a message after the predicate, not {type(message).__name__}.")
    ok: object = np.asarray(predicate) if isinstance(predicate, bool | np.generic) else predicate
    if not isinstance(ok, jax.Array | np.ndarray) or ok.dtype != np.bool_:
        found = f"an array of {ok.dtype}" if hasattr(ok, "dtype") else type(ok).__name__
        raise TypeError(
            f"check takes a boolean predicate, not {found}. "
            "Write a comparison, such as `x != 0`, or use jaxplace.asserts for a pytree."
        )
    values = {name: _printable(value) for name, value in values.items()}
    site = Site(message, values, ok.shape)
    if isinstance(ok, np.ndarray):
        if ok.all():
            if at_top_level():
                inbox().before_call(())
            return
        if at_top_level() and not site.arrays:  # The host knows the whole message.
            bad = np.argwhere(~ok)
            failure = Failure(site, index=tuple(bad[0].tolist()), failed=len(bad), size=ok.size)
            inbox().before_call(())
            inbox().receive_failure(describe(failure))
            return
        ok = ok.copy()  # The caller may write to it before JAX has read it.
    dispatch.install()
    check_p.bind(ok, *(values[name] for name in site.arrays), site=site, lanes=0)


def _printable(value: object) -> object:
    """Return a PRNG key as its data, and any other value as it is."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return value
