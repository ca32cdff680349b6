"""Reads the loop around a step for branches that would need an argument's old value.

A run shows only the branches that it takes. It may never roll back after a NaN, and a dry run, whose losses
are made up, may never find a new best one.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator, Mapping

from jaxplace._model.sites import Site

_BRANCHES = (ast.If, ast.IfExp, ast.ExceptHandler, ast.match_case)
_KEEPING_METHODS = ("append", "appendleft", "add", "insert", "put", "extend", "update", "setdefault")


def needed_in_a_branch(site: Site, positions: Mapping[str, int | None]) -> set[str]:
    """Return the parameters, given with their positions, whose arguments some branch keeps or reads later."""
    try:
        tree = ast.parse("".join(linecache.getlines(site.file)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    around = [node for node in ast.walk(tree) if _spans(node, site.line)]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    if not loops:
        return set()
    # `ast.walk` goes breadth first, so the last is the innermost.
    statement = [node for node in around if isinstance(node, ast.stmt)][-1]
    calls = [node for node in around if isinstance(node, ast.Call)]
    loop = _Loop(loops[-1], statement)
    return {
        parameter
        for parameter, position in positions.items()
        if any(map(loop.needs, _variables(_passed(calls, parameter, position))))
    }


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _passed(calls: Iterable[ast.Call], parameter: str, position: int | None) -> Iterator[ast.expr]:
    """Yield the expressions that these calls may be passing for a parameter."""
    for call in calls:
        yield from (keyword.value for keyword in call.keywords if keyword.arg in (parameter, None))
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            yield from call.args
        elif position is not None:
            yield from call.args[position : position + 1]


def _variables(expressions: Iterable[ast.expr | None]) -> Iterator[str]:
    """Yield the variables whose own arrays the expressions evaluate to, as `w` in `{"best": w}`."""
    for expression in expressions:
        match expression:
            case ast.Name(id=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield f"self.{name}"
            case ast.Attribute(attr="shape" | "dtype" | "size" | "ndim" | "nbytes" | "sharding"):
                pass
            case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Starred(value=inner):
                yield from _variables([inner])
            case ast.Tuple(elts=elements) | ast.List(elts=elements) | ast.Dict(values=elements):
                yield from _variables(elements)
            case ast.IfExp(body=chosen, orelse=other):
                yield from _variables([chosen, other])


class _Loop:
    """The innermost loop around the statement that calls the step."""

    def __init__(self, loop: ast.For | ast.While, call: ast.stmt) -> None:
        self._call = call
        self._nodes = list(ast.walk(loop))
        branches = (
            node for node in self._nodes if isinstance(node, _BRANCHES) and call not in ast.walk(node)
        )
        self._in_branches = {node for branch in branches for node in ast.walk(branch)}
        self._assignments = sorted(
            (node for node in self._nodes if isinstance(node, ast.Assign)), key=lambda node: node.lineno
        )

    def needs(self, variable: str) -> bool:
        """Return whether a branch may need the arrays that a variable holds as the step is called."""
        return self._is_kept(variable) or self._is_needed_until_replaced(variable)

    def _is_kept(self, variable: str) -> bool:
        """Look for `if ...: best = w`, `if ...: kept.append(w)`, and an `old = w` that a branch reads."""
        for node in self._in_branches:
            match node:
                case ast.Call(func=ast.Attribute(attr=method), args=args) if method in _KEEPING_METHODS:
                    if variable in _variables(args):
                        return True
        for assignment in self._assignments:
            others = set(_variables(assignment.targets)) - {variable}
            if others and variable in _variables([assignment.value]):
                if assignment in self._in_branches or assignment.value in self._in_branches:
                    return True
                if assignment.lineno < self._call.lineno and any(map(self._is_read_in_a_branch, others)):
                    return True
        return False

    def _is_needed_until_replaced(self, variable: str) -> bool:
        """Look at `new = step(w)` for a branch that reads `w` before `w = new`, or that leaves that out."""
        replacements = [
            assignment
            for assignment in self._assignments
            if assignment.lineno >= self._call.lineno and variable in _variables(assignment.targets)
        ]
        certain = [each for each in replacements if self._in_branches.isdisjoint({each, each.value})]
        if not certain:
            return bool(replacements)
        if any(isinstance(node, ast.Continue | ast.Break) for node in self._between(certain[0].lineno)):
            return True
        return self._is_read_in_a_branch(variable, before=certain[0].lineno)

    def _is_read_in_a_branch(self, variable: str, before: float = float("inf")) -> bool:
        expressions = (node for node in self._between(before) if isinstance(node, ast.Name | ast.Attribute))
        return variable in _variables(node for node in expressions if isinstance(node.ctx, ast.Load))

    def _between(self, before: float) -> Iterator[ast.AST]:
        """Yield what is in branches after the call, and above a line."""
        after = self._call.end_lineno or 0
        return (node for node in self._in_branches if after < getattr(node, "lineno", 0) < before)
