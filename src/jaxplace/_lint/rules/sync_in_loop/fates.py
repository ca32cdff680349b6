"""Works out what a program does with a value once it has read it from the device."""

import ast
import re
from enum import Enum, auto

from jaxplace._lint.values import TREE_MAPS
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import COMPREHENSIONS, FUNCTIONS, last_name

_LOGGER = re.compile(
    r"(^|_)(log|logs|logger|logging|print|info|debug|warn|warning|write|writer|scalars?|record|report|note|"
    r"metrics?|postfix|description|format|repr|str|track)($|_)"
)
_TREE_LEAVES = ("jax.tree.leaves", "jax.tree_util.tree_leaves")
_ARITHMETIC = {"abs", "bool", "dict", "float", "int", "item", "max", "mean", "min", "round", "sum", "tolist"}
# A value in one of these shares the fate of the whole.
_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Attribute)
_CONTAINERS = (ast.Tuple, ast.List, ast.Dict, ast.keyword, ast.Starred)


class Fate(Enum):
    """One thing that happens to a value on the host."""

    LOGGED = auto()  # Shown, summed or asserted. It could have waited.
    STORED = auto()
    NEEDED = auto()  # The host decides something by it, or hands it to code that we do not know.


def callers(module: Module, function: ast.AST) -> list[ast.Call]:
    """Return the calls in a module of one of its functions."""
    named = module.calls_named(function.name) if isinstance(function, FUNCTIONS) else []
    return [call for call in named if module.origin(call.func) is function]


def leaves_source(module: Module, items: ast.AST) -> ast.AST | None:
    """Return the `metrics` of `metrics.items()`, `metrics.values()` or `jax.tree.leaves(metrics)`."""
    match items:
        case ast.Call(args=[inner]) if module.callee(items) in ("sorted", "list"):
            return leaves_source(module, inner)
        case ast.Call(func=ast.Attribute(value=tree, attr="items" | "values"), args=[]):
            return tree
        case ast.Call(args=[tree]) if module.callee(items) in _TREE_LEAVES:
            return tree
    return None


def is_over_leaves(module: Module, loop: ast.AST) -> bool:
    """Return whether a loop or a comprehension goes over the values of a dict or a pytree."""
    clause = loop.generators[0] if isinstance(loop, COMPREHENSIONS) else loop
    return leaves_source(module, getattr(clause, "iter", loop)) is not None


def mapped_tree(module: Module, function: ast.AST) -> ast.AST | None:
    """Return the tree to whose leaves `jax.tree.map` applies `function`, if that is where it stands."""
    call = module.parent(function)
    if isinstance(call, ast.Call) and module.callee(call) in TREE_MAPS and call.args[:1] == [function]:
        return call.args[1] if len(call.args) > 1 else None
    return None


@remembered(unknown=frozenset([Fate.NEEDED]))
def of(module: Module, node: ast.AST) -> frozenset[Fate]:
    """Return everything that happens to the value of `node`."""
    if isinstance(node, ast.Assert | ast.JoinedStr) or _is_logging(node):
        return frozenset([Fate.LOGGED])
    uses = module.uses(node)
    if _is_running_mean(module, node):  # To feed it back into itself, or to return it, is still to log it.
        own = module.statement(node)
        uses = [use for use in uses if module.statement(use) is not own]
        uses = [use for use in uses if not isinstance(module.statement(use), ast.Return)]
    return frozenset(fate for use in uses for fate in _of_use(module, use))


def _is_running_mean(module: Module, node: ast.AST) -> bool:
    """Return whether this is the right side of `mean = 0.99 * mean + 0.01 * value`, or of its like."""
    match module.parent(node):
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(op=ast.Add() | ast.Div())):
            return any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))
    return False


def _of_use(module: Module, use: ast.AST) -> frozenset[Fate]:
    """Return what happens to a value at one place where it is used."""
    owner, field = module.slot(use)
    match owner:
        case ast.AugAssign(op=ast.Add(), value=ast.List() | ast.Tuple() | ast.ListComp()):
            return frozenset([Fate.STORED])
        case ast.Expr() | ast.FormattedValue() | ast.Assert() | ast.AugAssign(op=ast.Add()):
            return frozenset([Fate.LOGGED])
        case ast.If(body=[*shown, last], orelse=[]) if field == "test" and all(
            isinstance(s, ast.Raise) or _is_logging(getattr(s, "value", s)) for s in (*shown, last)
        ):
            return frozenset([Fate.LOGGED])
        case ast.DictComp() | ast.ListComp() if is_over_leaves(module, owner):
            return of(module, owner)
        case ast.Lambda() if tree := mapped_tree(module, owner):
            return of(module, module.parent(tree))
        case ast.Assign() | ast.ListComp() | ast.DictComp():
            return frozenset([Fate.STORED])
        case ast.Return():
            calls = callers(module, module.function(owner))
            return frozenset(fate for call in calls for fate in of(module, call)) or frozenset([Fate.NEEDED])
        case ast.Call(func=function) if last_name(function) in ("append", "extend") and field != "func":
            return frozenset([Fate.STORED])
        case ast.Call(func=function) if (
            _is_logging(owner)
            or last_name(function) in _ARITHMETIC
            or module.callee(owner).startswith("math.")
        ) or last_name(function).startswith(("isnan", "isfinite", "isinf")):
            return of(module, owner)
    if isinstance(owner, _OPERATIONS + _CONTAINERS) or (
        isinstance(owner, ast.Subscript) and field == "value"
    ):
        return of(module, owner)
    return frozenset([Fate.NEEDED])


def _is_logging(node: ast.AST) -> bool:
    """Return whether a node calls a function whose name suggests logging. `np.log` does not count."""
    if not isinstance(node, ast.Call):
        return False
    is_mathematics = last_name(getattr(node.func, "value", node)) in ("np", "numpy", "jnp", "math")
    return not is_mathematics and bool(_LOGGER.search(last_name(node.func).lower()))
