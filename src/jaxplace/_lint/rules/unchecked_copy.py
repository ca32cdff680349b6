"""Finds `copy=False` together with `device=`, which JAX neither honours nor rejects reliably."""

import ast
from collections.abc import Iterator

from jaxplace._lint.api import returns_array
from jaxplace._lint.outcomes import Match
from jaxplace._lint.values import is_repaired
from jaxplace._source.module import Module
from jaxplace._source.tree import argument
from jaxplace._source.writing import rename


def check(module: Module) -> Iterator[Match]:
    if is_repaired(module):
        return
    for name in ("asarray", "astype"):
        message = f"`{name}` with `device=` may copy despite `copy=False`, or raise without need."
        for call in module.calls_named(name):
            if not _forbids_copy(module, call):
                continue
            if module.callee(call) == f"jax.numpy.{name}":
                yield Match(call, message, rename(module, call, f"jaxplace.numpy.{name}"))
            elif isinstance(call.func, ast.Attribute) and _is_array(module, call.func.value):
                yield Match(call, message)


def _is_array(module: Module, node: ast.AST) -> bool:
    return all(returns_array(module.callee(origin)) for origin in module.origins(node))


def _forbids_copy(module: Module, call: ast.Call) -> bool:
    return argument(call, "device") is not None and module.constant(argument(call, "copy")) is False
