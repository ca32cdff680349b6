"""Holds the one switch that turns every check off."""

import os

import jax

_SPELLINGS = {"": True, "1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _from_environment() -> bool:
    value = os.environ.get("JAXPLACE_CHECKS", "")
    if value.strip().lower() not in _SPELLINGS:
        raise ValueError(f"JAXPLACE_CHECKS is {value!r}. Set it to 0 to turn checks off, or to 1.")
    return _SPELLINGS[value.strip().lower()]


on = _from_environment()


def enable_checks(enabled: bool = True) -> None:
    """Turn `check` and `jaxplace.asserts` on or off, for every thread of this process.

    Checks are on unless the environment variable `JAXPLACE_CHECKS` is `0`. While they are off, a compiled
    program holds no trace of them. Failures from before stay pending.

    A change clears JAX's caches, so that functions compiled already obey it: each compiles again on its
    next call. A program from `.lower().compile()` cannot be changed, and its checks are ignored while off.

    Examples:
        >>> jaxplace.enable_checks(False)
        >>> jaxplace.asserts.finite(jnp.array(jnp.nan))
        >>> jaxplace.flush()
        >>> jaxplace.enable_checks()
    """
    global on
    if not isinstance(enabled, bool):
        raise TypeError(f"enable_checks takes True or False, not {enabled!r}.")
    if enabled != on:
        on = enabled
        jax.clear_caches()
