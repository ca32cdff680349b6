import ast
from collections.abc import Iterator

from jaxplace._lint.arrays import is_repaired
from jaxplace._lint.edits import rename
from jaxplace._lint.findings import Match
from jaxplace._lint.module import Module
from jaxplace._lint.tree import argument


def check(module: Module) -> Iterator[Match]:
    if is_repaired(module):
        return
    for name in ("asarray", "astype"):
        for call in module.calls(f"jax.numpy.{name}"):
            if _forbids_copy(module, call):
                yield Match(
                    call,
                    f"`{name}` with `device=` may copy despite `copy=False`, or raise without need.",
                    rename(module, call, f"jaxplace.numpy.{name}"),
                )


def _forbids_copy(module: Module, call: ast.Call) -> bool:
    return argument(call, "device") is not None and module.constant(argument(call, "copy")) is False
