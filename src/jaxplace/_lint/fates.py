"""What a program does with a value once it has read it from the device."""

import ast
import re
from enum import Enum, auto

from jaxplace._lint.module import Module, remembered
from jaxplace._lint.tree import FUNCTIONS, last_name

_LOGGER = re.compile(
    r"(^|_)(log|logs|logger|logging|print|info|debug|warn|warning|write|writer|scalars?|record|report|note|"
    r"metrics?|postfix|description|format|repr|str|track)($|_)"
)
_ARITHMETIC = {"abs", "bool", "dict", "float", "int", "item", "max", "mean", "min", "round", "sum", "tolist"}
_CARRIERS = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.List, ast.Dict, ast.keyword)
_CARRIERS += (ast.Attribute, ast.Starred)  # type: ignore[assignment]


class Fate(Enum):
    LOGGED = auto()  # Shown, summed or asserted. It could have waited.
    STORED = auto()
    NEEDED = auto()  # The host decides something by it, or hands it to code that we do not know.


def callers(module: Module, function: ast.AST) -> list[ast.Call]:
    named = module.calls_named(function.name) if isinstance(function, FUNCTIONS) else []
    return [call for call in named if module.origin(call.func) is function]


@remembered(unknown=frozenset([Fate.NEEDED]))
def of(module: Module, node: ast.AST) -> frozenset[Fate]:
    if isinstance(node, ast.Assert | ast.JoinedStr) or _is_logging(node):
        return frozenset([Fate.LOGGED])
    return frozenset(fate for use in module.uses(node) for fate in _of_use(module, use))


def _of_use(module: Module, use: ast.AST) -> frozenset[Fate]:
    owner, field = module.slot(use)
    match owner:
        case ast.Expr() | ast.FormattedValue() | ast.Assert() | ast.AugAssign(op=ast.Add()):
            return frozenset([Fate.LOGGED])
        case ast.If(body=[*shown, last], orelse=[]) if field == "test" and all(
            isinstance(s, ast.Raise) or _is_logging(getattr(s, "value", s)) for s in (*shown, last)
        ):
            return frozenset([Fate.LOGGED])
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
    if isinstance(owner, _CARRIERS) or (isinstance(owner, ast.Subscript) and field == "value"):
        return of(module, owner)
    return frozenset([Fate.NEEDED])


def _is_logging(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    is_mathematics = last_name(getattr(node.func, "value", node)) in ("np", "numpy", "jnp", "math")
    return not is_mathematics and bool(_LOGGER.search(last_name(node.func).lower()))
