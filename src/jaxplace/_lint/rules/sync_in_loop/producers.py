"""Traces a value back to the call that computed it on the device."""

import ast

from jaxplace._lint import api
from jaxplace._lint.rules.sync_in_loop import fates
from jaxplace._lint.values import is_jitted, names_cpu
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import start

_METADATA = {"device", "dtype", "itemsize", "nbytes", "ndim", "shape", "sharding", "size", "weak_type"}
_ARRAY_METHODS = {"all", "any", "argmax", "argmin", "astype", "flatten", "max", "mean", "min", "ravel"}
_ARRAY_METHODS |= {"reshape", "round", "squeeze", "std", "sum", "var"}
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def unknown_producer(module: Module, node: ast.AST, value: ast.expr) -> ast.AST | None:
    """Return the unknown call whose result is given to `device_get`, and so is on the device."""
    if module.callee(node) != "jax.device_get":
        return None
    origin = module.origin(value)
    if isinstance(origin, ast.Name) and isinstance(origin.ctx, ast.Store):  # One of several results.
        origin = getattr(module.statement(origin), "value", origin)
    return origin if isinstance(origin, ast.Call) and not module.callee(origin) else None


@remembered(unknown=None)
def producer_of(module: Module, node: ast.AST) -> ast.AST | None:
    """Return a call whose result, still on the device, `node` is computed from in every case."""
    if (origins := module.origins(node)) != [node]:
        producers = [producer_of(module, origin) for origin in origins]
        return max(filter(None, producers), key=start) if all(producers) else None
    parts: list[ast.AST] = []
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()):
            owner = module.parent(node)
            if isinstance(owner, ast.Tuple | ast.List):
                parts = [owner]
            elif isinstance(owner, ast.Assign | ast.AugAssign):
                parts = [owner.value]
            elif isinstance(owner, ast.For | ast.comprehension):
                parts = list(filter(None, [fates.leaves_source(module, owner.iter)]))
            if _is_key(module, node):
                parts = []
        case ast.arg() if isinstance(function := module.parent(module.parent(node)), ast.Lambda):
            parts = list(filter(None, [fates.mapped_tree(module, function)]))
        case ast.Call() if api.returns_array(module.callee(node)) or is_jitted(module, node.func):
            given = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            return None if any(names_cpu(module, value) for value in given) else node
        case ast.Call(func=ast.Attribute(value=value, attr=method)) if method in _ARRAY_METHODS:
            parts = [value]
        case ast.Call(args=[value]) if module.callee(node) == "abs":
            parts = [value]
        case ast.Attribute(value=value, attr=name) if name not in _METADATA | _ARRAY_METHODS:
            parts = [value]
        case ast.Subscript(value=value) | ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=value):
            parts = [value]
        case ast.BinOp(left=left, right=right) if not isinstance(module.constant(left), str):
            parts = [left, right]
        case ast.Compare(left=left, ops=[op, *_], comparators=[right, *_]) if isinstance(op, _COMPARISONS):
            parts = [left, right]
    return max(filter(None, (producer_of(module, part) for part in parts)), key=start, default=None)


def _is_key(module: Module, target: ast.AST) -> bool:
    """Return whether this is the `name` of `for name, value in metrics.items()`."""
    pair = module.parent(target)
    is_first = isinstance(pair, ast.Tuple) and pair.elts[0] is target
    return is_first and isinstance(module.parent(pair), ast.For | ast.comprehension)
