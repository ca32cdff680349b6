"""Finds the expressions that would make the host wait if their operand were on a device."""

import ast
from collections.abc import Iterator

from jaxplace._lint.values import TREE_MAPS
from jaxplace._source.module import Module
from jaxplace._source.tree import COMPREHENSIONS, LOOPS, end, last_name, start

_CONVERSIONS = {"bool", "complex", "float", "int", "jax.device_get", "numpy.array", "numpy.asarray"}
_CONVERSIONS |= {"math.isfinite", "math.isinf", "math.isnan", "numpy.isfinite", "numpy.isinf", "numpy.isnan"}
_CONVERSIONS |= {f"numpy.{name}" for name in ("all", "allclose", "any", "max", "mean", "min", "sum")}
_PRINTERS = {"format", "print", "repr", "str"}
_READERS = {"item", "tolist", *(name.rpartition(".")[2] for name in _CONVERSIONS | _PRINTERS)}


def possible_reads(module: Module) -> Iterator[tuple[ast.expr | ast.stmt, str, ast.expr]]:
    """Yield what a loop may run that would wait if its value were an array, its name, and that value."""
    regions: list[ast.AST] = list(module.all(*LOOPS, *COMPREHENSIONS))
    lines = {line for loop in regions for line in range(start(loop)[0], end(loop)[0] + 1)}
    if not lines:
        return
    for function in module.all(ast.FunctionDef):
        if any(call.lineno in lines for call in module.calls_named(function.name)):
            regions.append(function)
    lines = {line for region in regions for line in range(start(region)[0], end(region)[0] + 1)}
    nodes: list[ast.expr | ast.stmt] = module.all(ast.Assert, ast.If, ast.IfExp, ast.JoinedStr)
    nodes += [node for node in module.all(ast.BinOp) if isinstance(node.op, ast.Mod)]
    nodes += [call for name in sorted(_READERS) for call in module.calls_named(name)]
    nodes += module.calls(*TREE_MAPS)
    for node in (node for node in nodes if node.lineno in lines):
        what, values = _read_by(module, node)
        blamed = node.test if isinstance(node, ast.If | ast.IfExp) else node
        yield from ((blamed, what, value) for value in values)


def _read_by(module: Module, node: ast.AST) -> tuple[str, list[ast.expr]]:
    """Return the words for a node in a message, and the expressions that it reads to the host."""
    match node:
        case ast.Assert(test=test):
            return "`assert`", [_always_tested(test)]
        case ast.If(test=test) | ast.IfExp(test=test):
            return "`if`", [_always_tested(test)]
        case ast.JoinedStr(values=parts):
            return "Formatting", [part.value for part in parts if isinstance(part, ast.FormattedValue)]
        case ast.BinOp(left=text, op=ast.Mod(), right=right) if isinstance(module.constant(text), str):
            return "Formatting", getattr(right, "elts", [right])
        case ast.Call(func=ast.Attribute(value=value, attr="item" | "tolist" as method)):
            return f"`.{method}()`", [value]
        case ast.Call(args=[ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Dict(values=parts)]) if (
            module.callee(node) == "jax.device_get"
        ):
            return "`jax.device_get`", parts
        case ast.Call(args=[value, *_]) if module.callee(node) in _CONVERSIONS:
            return f"`{module.callee(node)}`", [value]
        case ast.Call(args=[function, tree]) if module.callee(node) in TREE_MAPS:
            name = module.qualified(function)
            if name in _CONVERSIONS:
                return f"`{name}` on each leaf", [tree]
        case ast.Call() if module.callee(node) in _PRINTERS or last_name(node.func) == "format":
            what = "Printing" if module.callee(node) == "print" else "Formatting"
            return what, [*node.args, *(keyword.value for keyword in node.keywords)]
    return "", []


def _always_tested(test: ast.expr) -> ast.expr:
    """Return the part of a test that `and` and `or` never skip."""
    while isinstance(test, ast.BoolOp | ast.UnaryOp):
        test = test.values[0] if isinstance(test, ast.BoolOp) else test.operand
    return test
