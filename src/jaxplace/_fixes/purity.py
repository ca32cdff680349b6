"""Says whether Python code means the same under a JAX transform, which changes when it is traced."""

import ast
import re
from collections.abc import Sequence

from jaxplace._source.module import Module
from jaxplace._source.tree import last_name, run_by

_MUTATING_CALLS = ("next", "pop", "popleft", "setdefault", "append", "extend")
_HARMLESS_CALL = re.compile(r"sow|_?(assert|check).*")  # Flax's transforms carry what `sow` stores.
_HOST_STATE = ("numpy.random.", "random.", "time.")


def has_effects(statements: Sequence[ast.stmt]) -> bool:
    """Return whether statements change anything but their own variables, which a transform would lose."""
    for node in run_by(statements):
        match node:
            case ast.Global() | ast.Nonlocal() | ast.Yield() | ast.YieldFrom() | ast.Await() | ast.Delete():
                return True
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return True
            case ast.AugAssign(value=ast.List() | ast.Dict() | ast.Set()):
                return True
            case ast.Call(func=function) if last_name(function) in _MUTATING_CALLS:
                return True
            # A call whose result is dropped is made for its effect.
            case ast.Expr(value=ast.Call(func=function)) if not _HARMLESS_CALL.fullmatch(last_name(function)):
                return True
    return False


def draws_on_the_host(module: Module, code: ast.AST) -> bool:
    """Return whether code takes a random number or the time from Python, so that each trace gets another."""
    for call in (node for node in ast.walk(code) if isinstance(node, ast.Call)):
        generators = module.origins(call.func.value) if isinstance(call.func, ast.Attribute) else []
        if any(module.callee(each).startswith(_HOST_STATE) for each in (call, *generators)):
            return True
    return False


def calls_back(module: Module, code: ast.AST) -> bool:
    """Return whether code prints or calls Python as it runs, which a checkpoint would have it do twice."""
    callees = (module.callee(node) for node in ast.walk(code) if isinstance(node, ast.Call))
    return any(callee.startswith("jax.debug.") or callee.endswith(".io_callback") for callee in callees)


def can_reuse_its_trace(
    module: Module, function: ast.FunctionDef, seen: frozenset[ast.AST] = frozenset()
) -> bool:
    """Return whether a function depends only on its arguments, as far as its own file shows.

    `jax.checkpoint` traces a function once for each shape, so a flag or a random key that the function takes
    from elsewhere would keep the value that it had at the first call.
    """
    if has_effects(function.body) or draws_on_the_host(module, function):
        return False
    changed = {
        last_name(node) for node in module.all(ast.Attribute) if _is_set_after_construction(module, node)
    }
    for node in (each for statement in function.body for each in ast.walk(statement)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            bindings = module.names.reaching(node.id, node)
            if bindings is None:
                return False
            outside = [each for each in bindings if each is function or not module.contains(function, each)]
            if len(outside) > 1:
                return False
            if outside and not _is_fixed(module, node, outside[0], changed, seen | {function}):
                return False
    return True


def _is_set_after_construction(module: Module, attribute: ast.Attribute) -> bool:
    return isinstance(attribute.ctx, ast.Store) and last_name(attribute.value) != "self"


def _is_fixed(
    module: Module, use: ast.Name, binding: ast.AST, changed: set[str], seen: frozenset[ast.AST]
) -> bool:
    """Return whether a name from outside a function, which is bound once, gives the same at every call."""
    parent, field = module.slot(use)
    if isinstance(binding, ast.FunctionDef):
        return binding in seen or can_reuse_its_trace(module, binding, seen)
    if isinstance(parent, ast.Attribute) and parent.attr in changed:  # As after `config.training = False`.
        return False
    if isinstance(parent, ast.Call) and field == "func" and not isinstance(binding, ast.ClassDef):
        return isinstance(binding, ast.alias) and bool(parent.args or parent.keywords)  # Not `next_key()`.
    if isinstance(binding, ast.alias | ast.ClassDef):
        return True
    is_method_call = isinstance(parent, ast.Attribute) and module.slot(parent)[1] == "func"
    is_table = isinstance(module.assigned(binding), ast.Dict | ast.List)
    is_in_loop = any(isinstance(owner, ast.For | ast.While) for owner, _ in module.around(binding))
    return not (is_method_call or is_table or is_in_loop)


def depends_on_key_order(function: ast.FunctionDef) -> bool:
    """Return whether a function may go through a dict, whose keys a transform would have sorted."""
    parameters = {parameter.arg for parameter in function.args.args}
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and node.attr in ("keys", "values", "items"):
            return True
        if isinstance(node, ast.For | ast.comprehension) and getattr(node.iter, "id", "") in parameters:
            return True
    return False
