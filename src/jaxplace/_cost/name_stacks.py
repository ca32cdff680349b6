"""Reads JAX's name stacks, such as `jit(step)/transpose(jvp(Model))/Block_0/Dense_1/dot_general`.

XLA keeps one as each instruction's `op_name`. Transformations wrap the scope that follows them, and the last
part is the primitive.
"""

import functools
import re

_JITTED = re.compile(r"\bp?jit\([^()]*\)")
_TRANSFORMATION = re.compile(r"\w+\(|\)")
_CONTROL_FLOW = re.compile(
    r"while|body(_pred)?|cond|branch_\d+_fun|scan|closed_call|core_call|checkpoint|remat2?"
    r"|rematted_computation|shard_map|custom_[jv][vj]p_call\w*|jaxplace_\w+|.*->.*|"
)


def is_differentiated(operation: str) -> bool:
    """Return whether an operation is inside a derivative, in either pass."""
    return "jvp(" in operation or "transpose(" in operation


def is_backward(operation: str) -> bool:
    """Return whether an operation computes a cotangent. What `jax.checkpoint` computes again does not."""
    return "transpose(" in operation and "rematted_computation" not in operation


def is_mapped(operation: str) -> bool:
    """Return whether an operation is under a `vmap` that no derivative encloses.

    Only then does mapping in chunks shrink its arrays, since a gradient keeps those of every chunk.
    """
    outside, found, _ = operation.partition("vmap(")
    return bool(found) and not is_differentiated(outside)


def primitive(operation: str) -> str:
    """Return the name of the JAX primitive, such as `dot_general`."""
    return operation.rpartition("/")[2]


@functools.lru_cache(maxsize=4096)
def layer(operation: str) -> str:
    """Return the scopes that a model named, such as `Model/Block_0/Dense_1`."""
    scopes = _TRANSFORMATION.sub("", _JITTED.sub("", operation)).split("/")[:-1]
    # `jax.checkpoint` repeats the scopes that enclose it.
    return "/".join(dict.fromkeys(scope for scope in scopes if not _CONTROL_FLOW.fullmatch(scope)))
