"""Finds the syntax that a frame is running, or that rewritten code names."""

import ast
import collections
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

Span = tuple[int, int, int, int]  # The first line and column, and the last.
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Scope = Function | ast.Module
Loop = ast.For | ast.While


def span_of(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or node.lineno, node.end_col_offset or 0


def span_in(frame: FrameType) -> Span:
    """Return the span of the expression that a frame is evaluating."""
    # There is one position for each instruction, and an instruction has two bytes.
    positions = itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
    line, end_line, column, end_column = next(positions, (None,) * 4)
    return line or 0, column or 0, end_line or 0, end_column or 0


def walk_in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all below them, but for the insides of functions and classes that they define."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def stored_names(node: ast.AST) -> Iterator[ast.Name]:
    """Yield the variables that a node assigns."""
    return (n for n in walk_in_scope([node]) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))


class Module:
    """A file's syntax tree, indexed by span and by parent."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents: dict[ast.AST, ast.AST] = {}
        self.functions: dict[str, list[ast.FunctionDef]] = collections.defaultdict(list)
        self._nodes: dict[Span, list[ast.expr | ast.stmt]] = collections.defaultdict(list)
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.stmt):
                self._nodes[span_of(node)].append(node)
            if isinstance(node, ast.FunctionDef):
                self.functions[node.name].append(node)

    def at(self, span: Span) -> ast.expr | ast.stmt | None:
        """Return the innermost node with this span, or else the smallest around it."""
        if span in self._nodes:
            return self._nodes[span][-1]
        around = [other for other in self._nodes if other[:2] <= span[:2] and other[2:] >= span[2:]]
        if not around:
            return None
        smallest = max(around, key=lambda other: (other[:2], -other[2], -other[3]))
        return self._nodes[smallest][-1]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> Scope:
        """Return the function that a node is in, or else the module."""
        return next((parent for parent in self.ancestors(node) if isinstance(parent, Function)), self.tree)

    def statement_on(self, line: int) -> ast.stmt | None:
        """Return the innermost statement that covers a line."""
        nodes = (node for found in self._nodes.values() for node in found if isinstance(node, ast.stmt))
        covering = (node for node in nodes if node.lineno <= line <= (node.end_lineno or 0))
        return max(covering, key=lambda node: (node.lineno, node.col_offset), default=None)

    def loop_of(self, node: ast.AST) -> Loop | None:
        """Return the innermost loop around a node, in its own function."""
        around = next(
            (parent for parent in self.ancestors(node) if isinstance(parent, Loop | Function)), None
        )
        return around if isinstance(around, Loop) else None

    def side_of(self, branch: ast.If | ast.While | ast.IfExp, side: bool) -> list[ast.stmt]:
        """Return the statements that run only if a branch takes this side."""
        if isinstance(branch, ast.IfExp):
            value = branch.body if side else branch.orelse
            return [ast.Expr(value)]
        own = branch.body if side else branch.orelse
        other = branch.orelse if side else branch.body
        if isinstance(branch, ast.If) and other and isinstance(other[-1], ast.Continue | ast.Return):
            return own + [
                later for later in self.what_follows(branch) if self.parents[later] is self.parents[branch]
            ]
        return own

    def what_follows(self, node: ast.AST) -> list[ast.stmt]:
        """Return the statements of its function that may run after a node, with any loop around it."""
        following: list[ast.stmt] = []
        for parent in self.ancestors(node):
            for name in ("body", "orelse", "finalbody"):
                block = getattr(parent, name, None)
                if isinstance(block, list) and node in block:
                    following += block[block.index(node) + 1 :]
            if isinstance(parent, Loop):
                following.append(parent)
            if isinstance(parent, Function):
                break
            node = parent
        return following


@functools.lru_cache(maxsize=256)
def of_file(file: str) -> Module:
    """Return a file's module, which is empty if there is no source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Module(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return Module(ast.Module([], []))
