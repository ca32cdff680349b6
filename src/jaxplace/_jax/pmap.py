"""`jax.pmap` calls a jitted function of its own with flat arguments. The user's call is further up."""

import contextlib
import inspect
from typing import NamedTuple

from jaxplace._errors import UnsupportedJaxError
from jaxplace._jax import private
from jaxplace._jax.types import Internal, PyTree
from jaxplace._runtime import stack

MODULE = "jax._src.pmap"
_NAMELESS = "a function"


class Call(NamedTuple):
    name: str
    signature: inspect.Signature | None
    static_positions: tuple[int, ...]
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


def current_call() -> Call | None:
    for frame in stack.frames(stack.Owner.PLUMBING):
        if frame.f_code.co_name == "wrapped" and frame.f_globals.get("__name__") == MODULE:
            try:
                return _describe(stack.variables(frame))
            except KeyError as error:
                raise private.missing(f"variable {error} in {MODULE}") from error
    return None


def current_name() -> str:
    """Never raises, as it runs inside the user's call. A watch reports the error of `current_call`."""
    with contextlib.suppress(UnsupportedJaxError):
        if call := current_call():
            return call.name
    return _NAMELESS


def _describe(variables: dict[str, Internal]) -> Call:
    known = inspect.getclosurevars(variables["infer_params"]).nonlocals
    function = known["wrapped_fun"].f if "wrapped_fun" in known else known["fun"]  # Bare from JAX 0.12.2.
    signature = None
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
    name = getattr(getattr(function, "func", function), "__name__", _NAMELESS)
    return Call(name, signature, known["static_broadcasted_tuple"], variables["args"], variables["kwargs"])
