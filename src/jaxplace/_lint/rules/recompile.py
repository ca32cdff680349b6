"""Finds a function that is made and jitted anew in every pass of a loop."""

import ast
from collections.abc import Iterator

from jaxplace._lint.outcomes import Match
from jaxplace._source.module import Module
from jaxplace._source.tree import FUNCTIONS, LOOPS, last_name

_JITS = ("jax.jit", "jax.pmap", "jaxplace.jit", "flax.nnx.jit")
_MAKERS = ("functools.partial", "jax.grad", "jax.value_and_grad", "jax.vmap", "jax.checkpoint")
_FEWEST_PASSES = 8  # Fewer are a sweep.
_MESSAGE = "This jits a new function at each pass of the loop, so each pass compiles."


def check(module: Module) -> Iterator[Match]:
    for call in module.calls(*_JITS):
        is_called_at_once = isinstance(module.parent(call), ast.Call) and module.slot(call)[1] == "func"
        if call.args and (loop := _long_loop(module, call)) and _is_new(module, call.args[0], loop):
            uses = [call] if is_called_at_once else module.uses(call)
            if uses and all(_is_called_once_a_pass(module, use, loop) for use in uses):
                yield Match(call, _MESSAGE)


def _long_loop(module: Module, node: ast.AST) -> ast.AST | None:
    """Return the innermost loop that runs `node` in every pass, unless it is over only a few things."""
    for owner, field in module.around(node):
        if isinstance(owner, LOOPS) and field == "body":
            return owner if isinstance(owner, ast.While) or _is_long(module, owner.iter) else None
        if isinstance(owner, ast.If | ast.IfExp | ast.ExceptHandler):
            return None
    return None


def _is_long(module: Module, items: ast.AST) -> bool:
    """Return whether an iterable is evidently long: a count of steps, or a source of batches."""
    if isinstance(module.origin(items), ast.Call):
        items = module.origin(items)
    name = last_name(getattr(items, "func", items)).lower()
    if isinstance(items, ast.Call) and name in ("enumerate", "tqdm") and items.args:
        return _is_long(module, items.args[0])
    if isinstance(items, ast.Call) and name in ("range", "trange") and items.args:
        stop = items.args[min(1, len(items.args) - 1)]
        count = module.number(stop)
        if count is None:
            return _names_any(ast.unparse(stop), "step", "iter", "epoch")
        return count >= _FEWEST_PASSES
    return _names_any(name, "loader", "batches", "dataset", "pipeline")


def _names_any(text: str, *words: str) -> bool:
    return any(word in text.lower() for word in words)


def _is_new(module: Module, function: ast.AST, loop: ast.AST) -> bool:
    """Return whether a function object is created inside the loop, so that `jit`'s cache misses it."""

    def is_made_in_loop(origin: ast.AST) -> bool:
        makes = isinstance(origin, (ast.Lambda, *FUNCTIONS)) or module.callee(origin) in _MAKERS
        return makes and module.contains(loop, origin)

    return all(map(is_made_in_loop, module.origins(function)))


def _is_called_once_a_pass(module: Module, use: ast.AST, loop: ast.AST) -> bool:
    """Return whether a use of a jitted function is one call in each pass of `loop`.

    One that is stored, or called in a loop of its own, is worth its compilation.
    """
    loops = (owner for owner, _ in module.around(use) if isinstance(owner, LOOPS))
    return module.slot(use)[1] == "func" and next(loops, None) is loop
