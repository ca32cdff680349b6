"""`jax.pmap` calls a jitted function of its own with flat arguments. The user's call is further up."""

import contextlib
import inspect
from typing import NamedTuple

from jaxplace._jax.types import PyTree
from jaxplace._runtime import stack

MODULE = "jax._src.pmap"


class Call(NamedTuple):
    name: str
    signature: inspect.Signature | None
    static_positions: tuple[int, ...]
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


def current_call() -> Call | None:
    for frame in stack.frames(stack.Owner.PLUMBING):
        if frame.f_code.co_name == "wrapped" and frame.f_globals.get("__name__") == MODULE:
            variables = stack.variables(frame)
            known = inspect.getclosurevars(variables["infer_params"]).nonlocals
            function, signature = known["wrapped_fun"].f, None
            with contextlib.suppress(TypeError, ValueError):
                signature = inspect.signature(function)
            name = getattr(getattr(function, "func", function), "__name__", "a function")
            return Call(
                name, signature, known["static_broadcasted_tuple"], variables["args"], variables["kwargs"]
            )
    return None
