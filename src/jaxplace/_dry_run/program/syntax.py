"""Names the loops, tests and assignments of rewritten code, and finds their syntax again by those names."""

import ast
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple, cast

from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._source.source import SourceError
from jaxplace._source.tree import CALLABLES, LOOPS, Tree, end, start

Key = str  # "line|column|file". Rewritten code holds it as a constant, so that its functions still pickle.
Branch = ast.If | ast.While | ast.IfExp | ast.Assert | ast.comprehension | ast.match_case


class Term(NamedTuple):
    """An operand of a test's `and`, `or` and `not`, or a whole test that has none of them."""

    node: ast.expr
    is_negated: bool
    settles: frozenset[bool]  # The sides that it alone can decide, when it is evaluated.


def key(file: str, node: ast.AST) -> Key:
    return "{}|{}|{}".format(*start(node), file)


@functools.cache
def site(key: Key) -> Site:
    line, _, file = key.split("|", 2)
    return stack.at(file, int(line))


def terms(
    test: ast.expr, is_negated: bool = False, settles: frozenset[bool] = frozenset({True, False})
) -> Iterator[Term]:
    """Yield a test's terms in the order in which they are evaluated."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from terms(test.operand, not is_negated, settles)
    elif isinstance(test, ast.BoolOp):
        cuts_short = isinstance(test.op, ast.Or) != is_negated
        for operand in test.values[:-1]:
            yield from terms(operand, is_negated, settles & {cuts_short})
        yield from terms(test.values[-1], is_negated, settles)
    else:
        yield Term(test, is_negated, settles)


def tests_of(node: ast.AST) -> list[ast.expr]:
    """Return the expressions by which a node chooses what runs. A `case` tests the value in its pattern."""
    if isinstance(node, ast.If | ast.While | ast.IfExp | ast.Assert):
        return [node.test]
    if isinstance(node, ast.match_case) and isinstance(node.pattern, ast.MatchValue) and not node.guard:
        return [node.pattern.value]
    if isinstance(node, ast.match_case) and node.guard:
        return [node.guard]
    return node.ifs if isinstance(node, ast.comprehension) else []


def _spell_out_ifs(root: ast.Module) -> None:
    """Turn each statement `a and b()`, or `a or b()`, into the `if` that it stands for."""
    for node in [node for node in ast.walk(root) if isinstance(node, ast.Expr)]:
        if isinstance(logic := node.value, ast.BoolOp):
            last: ast.stmt = ast.copy_location(ast.Expr(logic.values.pop()), node)
            test = logic if len(logic.values) > 1 else logic.values[0]
            nothing: list[ast.stmt] = [ast.copy_location(ast.Pass(), node)]
            body, orelse = ([last], []) if isinstance(logic.op, ast.And) else (nothing, [last])
            vars(node).update(test=test, body=body, orelse=orelse)
            node.__class__ = ast.If  # type: ignore[assignment]


class File(Tree):
    """A file's syntax tree, with the nodes that keys name."""

    def __init__(self, root: ast.Module) -> None:
        _spell_out_ifs(root)
        super().__init__(root)
        branches: list[ast.AST] = self.all(*Branch.__args__)
        self.tests = {start(test): test for branch in branches for test in tests_of(branch)}
        # The comparisons that are kept or passed on, to be tested somewhere else.
        in_tests = {node for test in self.tests.values() for node in ast.walk(test)}
        negations = (node for node in self.all(ast.UnaryOp) if isinstance(node.op, ast.Not))
        self.flags: set[ast.expr] = {*self.all(ast.Compare), *negations} - in_tests
        self.tests |= {start(flag): flag for flag in self.flags}
        self.statements = {start(node): node for node in self.all(*LOOPS, ast.Assign, ast.AugAssign)}

    def side(self, branch: ast.AST, side: bool) -> list[ast.AST]:
        """Return the code that runs only if a branch takes this side."""
        if isinstance(branch, ast.IfExp):
            return [branch.body if side else branch.orelse]
        if isinstance(branch, ast.match_case) and not side:
            cases = getattr(*self.slot(branch))
            return [statement for case in cases[cases.index(branch) + 1 :] for statement in case.body]
        own: list[ast.AST] = list(getattr(branch, "body" if side else "orelse", ()))
        other = getattr(branch, "orelse" if side else "body", ())
        if isinstance(branch, ast.If) and other and isinstance(other[-1], ast.Continue | ast.Return):
            block = getattr(*self.slot(branch))
            own += block[block.index(branch) + 1 :]
        return own

    def what_follows(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the statements of its function that may run after a node, with any loop around it."""
        for parent, field in self.above(node):
            block = getattr(parent, field)
            if isinstance(node, ast.stmt):
                yield from block[block.index(node) + 1 :]
            if isinstance(parent, LOOPS):
                yield parent
            if isinstance(parent, CALLABLES):
                return
            node = parent

    def loop_around(self, node: ast.AST) -> ast.AST | None:
        """Return the innermost loop of its own function whose body has a node."""
        return next(
            (owner for owner, field in self.around(node) if isinstance(owner, LOOPS) and field == "body"),
            None,
        )

    def running(self, frame: FrameType) -> ast.AST | None:
        """Return the innermost statement or call that a frame is running."""
        # There is one position for each instruction, and an instruction has two bytes.
        positions = itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
        line, _, column, _ = next(positions, (None,) * 4)
        position = line or 0, column or 0
        nodes: list[ast.AST] = self.all(ast.Call, *ast.stmt.__subclasses__())
        around = [node for node in nodes if start(node) <= position < end(node)]
        return max(around, key=lambda node: (start(node), isinstance(node, ast.Call)), default=None)


@functools.lru_cache(maxsize=256)
def of_file(file: str) -> File:
    """Return a file's tree, which is empty if its source cannot be had."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return File(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError, SourceError):
        return File(ast.Module([], []))


def find(key: Key) -> tuple[File, tuple[int, int]]:
    """Return the file that a key is in, and its position there."""
    line, column, file = key.split("|", 2)
    return of_file(file), (int(line), int(column))


@functools.cache
def container_stored_in(key: Key) -> ast.expr:
    """Return the `a` of the statement `a[i] = b` that a key names."""
    file, position = find(key)
    statement = file.statements[position]
    target = (
        statement.targets[0] if isinstance(statement, ast.Assign) else cast(ast.AugAssign, statement).target
    )
    return cast(ast.Subscript, target).value
