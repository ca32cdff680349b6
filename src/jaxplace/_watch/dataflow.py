"""Says whether a download can reach a later statement. NumPy's arrays have no history, so this reads code."""

import ast
import functools
from collections.abc import Iterator
from types import CodeType

from jaxplace._runtime import stack
from jaxplace._source.tree import METADATA
from jaxplace._watch import code

Position = list[tuple[int, CodeType, int]]  # The id, code and line of each frame of the user's, inner first.

_COLLECTING = {"append", "appendleft", "extend", "insert", "add", "update", "put", "setdefault"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def position() -> Position:
    """Return where this thread is in the user's code."""
    return [(id(frame), frame.f_code, frame.f_lineno) for frame in stack.frames(stack.Owner.USER)]


def flows(earlier: Position, later: Position) -> bool:
    """Return whether a value from one position may reach a later one.

    It goes by the innermost function that was running at both moments.
    """
    lines = {(frame, function): line for frame, function, line in earlier}
    for frame, function, line in later:
        first = lines.get((frame, function))
        if first is not None:
            return first == line or _reaches(function.co_filename, first, line)
    return False


@functools.lru_cache(maxsize=256)
def _reaches(file: str, first: int, last: int) -> bool:
    """Return whether the statement at line `last` uses something that came from the one at `first`."""
    module = code.module(file)
    if module is None:
        return False
    carriers: set[str] = set()  # The variables that hold something computed from the download.
    for statement, parts in _statements(module.root, first):
        lines = range(statement.lineno, max(getattr(part, "end_lineno", 0) for part in [*parts, 0]) + 1)
        uses = first in lines or any(name in carriers for part in parts for name in _loaded(part))
        if last in lines:
            return uses
        for name, replaced in (stored for part in parts for stored in _stored(part)):
            if uses:
                carriers.add(name)
            elif replaced and not isinstance(statement, ast.AugAssign):
                carriers.discard(name)
    return False


def _statements(node: ast.AST, line: int) -> Iterator[tuple[ast.stmt, list[ast.AST]]]:
    """Yield each statement with its own expressions, but not from functions that `line` is outside."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _FUNCTIONS) and not child.lineno <= line <= (child.end_lineno or 0):
            continue
        if isinstance(child, ast.stmt):
            own = (part for part in ast.iter_child_nodes(child) if isinstance(part, ast.expr | ast.withitem))
            yield child, [part.context_expr if isinstance(part, ast.withitem) else part for part in own]
        if not isinstance(child, ast.expr):
            yield from _statements(child, line)


def _loaded(node: ast.AST) -> Iterator[str]:
    """Yield the variables and attributes whose contents an expression reads."""
    if isinstance(node, ast.Attribute) and node.attr in METADATA:
        return
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from _loaded(child)


def _stored(expression: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yield each name that is given a value, and whether that replaces all of the old one."""
    for node in ast.walk(expression):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node), True
        elif isinstance(node, ast.Subscript | ast.Attribute) and (
            isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _COLLECTING
        ):
            yield ast.unparse(node.value), False
