"""Rewrites a module so that its loops, counters, comparisons and branches report to the runtime.

Each call that is added returns the value that it was given, unless a loop is being shortened. Lines and
columns stay as they were, so tracebacks and findings point at the user's own text.
"""

import ast
import re
import warnings
from types import CodeType

from jaxplace._dry_run.loops import keys
from jaxplace._dry_run.source.modules import walk_in_scope

RUNTIME = "__jaxplace__"  # The builtin name under which rewritten code finds the runtime.
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_COMPARISONS |= {ast.In: "in", ast.NotIn: "in"}
_PERIODIC = {ast.Mod: "%", ast.FloorDiv: "//"}
# Numba reads a function's bytecode, and would not understand the added calls.
_COMPILERS = re.compile(r"(?:^|\.)(?:njit|guvectorize|stencil|cfunc|jitclass)$|numba|^(?:nb|cuda)\.|^jit$")


def compile_rewritten(source: bytes, file: str) -> CodeType:
    """Compile a module's source with the calls of the runtime added."""
    with warnings.catch_warnings(action="ignore"):  # Python has warned of the original already.
        tree = ast.parse(source, file)
        left_alone = _compiled_by_numba(tree) if b"numba" in source else set()
        rewritten = _Rewriter(file, left_alone).visit(tree)
        return compile(ast.fix_missing_locations(rewritten), file, "exec", dont_inherit=True)


def _compiled_by_numba(tree: ast.Module) -> set[str]:
    """Return the names of the functions and classes that Numba may compile."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.decorator_list:
            names.add(node.name)
        elif isinstance(node, ast.Call) and _COMPILERS.search(ast.unparse(node.func).partition("(")[0]):
            names.update(argument.id for argument in node.args if isinstance(argument, ast.Name))
    return names


class _Rewriter(ast.NodeTransformer):
    """Adds the calls of the runtime to a syntax tree. Each is named after a function of `runtime`."""

    def __init__(self, file: str, left_alone: set[str]) -> None:
        self._file = file
        self._left_alone = left_alone

    def _key(self, kind: str, node: ast.expr | ast.stmt) -> ast.expr:
        return ast.Constant(keys.create(kind, self._file, node))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in self._left_alone:
            return node
        if isinstance(node, ast.pattern | ast.arg):  # Neither a pattern nor an annotation may hold a call.
            return node
        return super().generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        """Rewrite `for x in items` as `for x in iterate(key, items)`."""
        key = self._key(_kind_of_loop(node), node)
        self.generic_visit(node)
        iterable = node.iter
        _measure(iterable)
        node.iter = _call("iterate", iterable, key, iterable)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """Rewrite `while test:` as `for discarded in repeat(key): if ends(key, mark(), test): continue`.

        A `for` loop tells the runtime when it is left, and needs no new variable.
        """
        key = self._key(_kind_of_loop(node), node)
        test_key = self._key(keys.WHILE, node)
        self.generic_visit(node)
        if _is_pure(node.test) and not isinstance(node.test, ast.Constant):
            node.test = _call("nonzero", node.test, self._key("!=", node.test), node.test)
        ends = _call("ends", node.test, test_key, _call("mark", node.test), node.test)
        check = ast.copy_location(ast.If(ends, [ast.Continue()], []), node.test)
        target = ast.Attribute(ast.Name(RUNTIME, ast.Load()), "discarded", ast.Store())
        loop = ast.For(target, _call("repeat", node.test, key), [check, *node.body], node.orelse)
        return ast.copy_location(loop, node)

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        """Rewrite `if test` as `if branch(key, mark(), test)`."""
        key = self._key(keys.BRANCH, node)
        self.generic_visit(node)
        node.test = _call("branch", node.test, key, _call("mark", node.test), node.test)
        return node

    visit_IfExp = visit_If

    def visit_Match(self, node: ast.Match) -> ast.AST:
        key = self._key("in", node.subject)
        patterns = (part for case in node.cases for part in ast.walk(case.pattern))
        cases = [part for part in patterns if isinstance(part, ast.Constant) and type(part.value) is int]
        self.generic_visit(node)
        if cases:
            node.subject = _call(
                "matched", node.subject, key, node.subject, ast.Tuple(list(cases), ast.Load())
            )
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = _call("holds", node.test, self._key(keys.ASSERT, node), node.test)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Rewrite `a < b` as `left_operand(key, a) < right_operand(key, b)`."""
        kind = _COMPARISONS.get(type(node.ops[0]))
        left = node.left
        right = node.comparators[0]
        if kind is None or not (_may_be_number(left) and (kind == "in" or _may_be_number(right))):
            return self.generic_visit(node)
        if kind in ("==", "!=") and isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
            self.generic_visit(node)
            key = self._key("%", left)
            node.comparators[0] = _call("remainder", right, key, node.comparators[0])
            return node
        key = self._key(kind, node)
        self.generic_visit(node)
        node.left = _call("left_operand", left, key, node.left)
        node.comparators[0] = _call("right_operand", right, key, node.comparators[0])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        kind = _PERIODIC.get(type(node.op))
        is_watched = kind and _may_be_number(node.left) and _may_be_number(node.right)
        self.generic_visit(node)
        if kind and is_watched:
            key = self._key(kind, node)
            node.left = _call("left_operand", node.left, key, node.left)
            node.right = _call("right_operand", node.right, key, node.right)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add) and isinstance(node.value, ast.List) and _is_pure(node.target):
            return self._reported(node, "appended", node.target)
        if isinstance(node.op, ast.Add | ast.Sub) and _is_pure(node.target):
            node.value = self._counted(node, node.target, node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        target = node.targets[0]
        match node.value:
            case ast.BinOp(left, ast.Add() | ast.Sub()) as total if _is_pure(target) and _is_pure(left):
                if ast.unparse(target) == ast.unparse(left):
                    total.right = self._counted(node, target, total.right)
        if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Name) and _is_pure(target):
            return self._reported(node, "stored", target.value, target.slice)
        return node

    def _reported(self, statement: ast.stmt, function: str, *operands: ast.expr) -> list[ast.AST]:
        """Return a statement that fills a container, and then a call that reports it."""
        report = _call(function, statement, self._key(keys.APPEND, statement), *map(_loaded, operands))
        return [statement, ast.copy_location(ast.Expr(report), statement)]

    def _counted(self, statement: ast.stmt, counter: ast.expr, amount: ast.expr) -> ast.expr:
        """Return a call that reports what is added to a counter, and may add more after a skip."""
        return _call("count", amount, self._key(keys.COUNTER, statement), _loaded(counter), amount)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        method = node.value.func if isinstance(node.value, ast.Call) else None
        if (
            isinstance(method, ast.Attribute)
            and method.attr in ("append", "extend")
            and _is_pure(method.value)
        ):
            return self._reported(node, "appended", method.value)
        return node


def _call(function: str, position: ast.expr | ast.stmt, *arguments: ast.expr) -> ast.expr:
    """Return a call of one of the runtime's functions, located at `position`."""
    callee = ast.Attribute(ast.Name(RUNTIME, ast.Load()), function, ast.Load())
    return ast.copy_location(ast.Call(callee, list(arguments), []), position)


def _measure(iterable: ast.expr) -> None:
    """Have the calls that wrap a loop's iterable pass on how long it is."""
    if isinstance(iterable, ast.Call):
        is_wrapper = _name(iterable.func) in ("enumerate", "zip", "islice")
        if is_wrapper:
            iterable.func = _call("measuring", iterable.func, iterable.func)
        if is_wrapper or "tqdm" in _name(iterable.func):
            for argument in iterable.args:
                _measure(argument)


def _kind_of_loop(loop: ast.For | ast.While) -> str:
    pauses = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)
    if any(isinstance(node, pauses) for node in walk_in_scope(loop.body)):
        return keys.GENERATOR_LOOP
    return keys.LOOP


def _name(node: ast.expr) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _may_be_number(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return not isinstance(node, ast.JoinedStr | ast.Tuple | ast.List | ast.Dict | ast.Set)


def _is_pure(node: ast.expr) -> bool:
    """Return whether an expression can be evaluated again with no effect, as `self.losses["train"]` can."""
    if isinstance(node, ast.Subscript):
        return _is_pure(node.value) and _is_pure(node.slice)
    if isinstance(node, ast.Attribute):
        return _is_pure(node.value)
    return isinstance(node, ast.Name | ast.Constant)


def _loaded(target: ast.expr) -> ast.expr:
    """Return a copy of an assignment's target that reads it."""
    copy = ast.parse(ast.unparse(target), mode="eval").body
    for node in ast.walk(copy):
        ast.copy_location(node, target)
    return copy
