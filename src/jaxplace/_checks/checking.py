"""The `check` statement."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxplace._checks import switch
from jaxplace._checks.inbox import inbox
from jaxplace._checks.message import Site, describe
from jaxplace._jax.checks import dispatch
from jaxplace._jax.checks.primitive import at_top_level, check_p
from jaxplace._jax.checks.record import Failure
from jaxplace._jax.types import Leaf
from jaxplace._runtime.patches import once

_install = once(lambda: dispatch.install(inbox))


def check(predicate: ArrayLike, message: str, **values: Leaf) -> None:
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
    ok: Leaf = np.asarray(predicate) if isinstance(predicate, bool | np.generic) else predicate
    if not isinstance(ok, jax.Array | np.ndarray) or ok.dtype != np.bool_:
        found = f"an array of {ok.dtype}" if hasattr(ok, "dtype") else type(ok).__name__
        raise TypeError(
            f"check takes a boolean predicate, not {found}. "
            "Write a comparison, such as `x != 0`, or use jaxplace.asserts for a pytree."
        )
    values = {name: _printable(value) for name, value in values.items()}
    site = Site(message, values, ok.shape)
    on_host, eager = isinstance(ok, np.ndarray), at_top_level()
    if on_host and ok.all():
        if eager:
            inbox().before_call(())
    elif on_host and eager and not site.arrays:
        bad = np.argwhere(~ok)
        inbox().before_call(())
        inbox().receive_failure(
            describe(Failure(site, index=tuple(bad[0].tolist()), failed=len(bad), size=ok.size))
        )
    else:
        _install()
        check_p.bind(
            ok.copy() if on_host else ok, *(values[name] for name in site.arrays), site=site, lanes=0
        )


def _printable(value: Leaf) -> Leaf:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value
