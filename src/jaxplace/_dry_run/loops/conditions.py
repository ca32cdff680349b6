"""Describes one term of a test in the program: what each outcome leads to, and how near it is to changing."""

import ast
import enum
import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._dry_run.program import peeking, syntax
from jaxplace._dry_run.program.peeking import Names
from jaxplace._dry_run.program.syntax import File, Key
from jaxplace._model.sites import Site
from jaxplace._source.tree import last_name, run_by, start

_ORDERS = {ast.Lt: (1, True), ast.LtE: (1, False), ast.Gt: (-1, True), ast.GtE: (-1, False)}


class _Syntax(NamedTuple):
    file: File
    branch: ast.AST
    term: syntax.Term
    terms: int  # In the whole test.


class Side(enum.Enum):
    """What one side of a test would do."""

    HARMLESS = enum.auto()
    DOES_WORK = enum.auto()  # It may use the accelerator, or it sets a variable that other code may.
    FAILS = enum.auto()
    LEAVES = enum.auto()  # Its loop, or the program.
    DOES_WORK_AND_LEAVES = enum.auto()


class Gap(NamedTuple):
    """How much a comparison's operands must still move before it has some outcome."""

    amount: float
    is_strict: bool  # Whether it is not enough that they meet.
    operands: frozenset[float]


class Condition:
    """A term of a test, and how often it has been true and false."""

    def __init__(self, key: Key) -> None:
        self.key = key
        position, _, self.test_key = key.partition("|")
        self.position = int(position)
        self.counts = [0, 0]
        self.generation = -1  # That of `branches.state` when it was last sampled.
        self.forced: bool | None = None  # Its next outcome.
        self.times_to_force = 0.0
        # These take a running frame to work out, and are set when they are first needed.
        self.sides: dict[bool, Side] = {}
        self.fatal_sides: set[bool] = set()

    @property
    def site(self) -> Site:
        return syntax.site(self.test_key)

    @functools.cached_property
    def syntax(self) -> _Syntax:
        file, position = syntax.find(self.test_key)
        test = file.tests[position]
        if test in file.flags:
            return _Syntax(file, test, syntax.Term(test, False, frozenset({True, False})), 1)
        branch = next(owner for owner, _ in file.above(test) if isinstance(owner, syntax.Branch))
        terms = list(syntax.terms(test))
        term = terms[self.position]
        if isinstance(branch, ast.match_case) and not branch.guard:
            subject = file.parent(branch).subject  # type: ignore[attr-defined]
            term = term._replace(node=ast.Compare(subject, [ast.Eq()], [test]))
        return _Syntax(file, branch, term, len(terms))

    @property
    def is_an_if(self) -> bool:
        return isinstance(self.syntax.branch, ast.If)

    @property
    def is_a_flag(self) -> bool:
        """Whether it is no branch's test, but a value that any code may test later."""
        return self.syntax.branch is self.syntax.term.node

    def stop_forcing(self) -> None:
        self.forced = None
        self.times_to_force = 0

    def is_inside(self, loop: Key) -> bool:
        """Return whether it is written in a loop, and not in a function that the loop calls."""
        file, position = syntax.find(loop)
        return file is self.syntax.file and file.contains(file.statements[position], self.syntax.branch)

    def siblings(self) -> Iterator["Condition"]:
        """Yield all the terms of its test."""
        return (conditions[f"{position}|{self.test_key}"] for position in range(self.syntax.terms))

    def outcome_for(self, side: bool) -> bool:
        """Return the outcome that makes the test more likely to take this side."""
        return side != self.syntax.term.is_negated

    def times_taken(self, side: bool) -> int:
        """Return how often its test has taken a side."""
        deciding = (term for term in self.siblings() if side in term.syntax.term.settles)
        return sum(term.counts[term.outcome_for(side)] for term in deciding)

    def code(self, side: bool) -> list[ast.AST]:
        return self.syntax.file.side(self.syntax.branch, side)

    @functools.cached_property
    def _last_statements(self) -> dict[bool, ast.AST]:
        branch = self.syntax.branch
        if isinstance(branch, ast.Assert):
            return {False: ast.Raise()}
        blocks = {True: branch.body, False: branch.orelse} if isinstance(branch, ast.If) else {}
        return {side: block[-1] for side, block in blocks.items() if block}

    def raises(self, side: bool) -> bool:
        return isinstance(self._last_statements.get(side), ast.Raise)

    def ends_program(self, side: bool, visible: Names) -> bool:
        """Return whether a side ends by raising or exiting, as the failing side of a check does."""
        last = self._last_statements.get(side)
        if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
            exits = (sys.exit, os._exit, os.abort, visible.get("exit"), visible.get("quit"))
            return any(peeking.value(last.value.func, visible) is each for each in exits)
        return self.raises(side)

    @functools.cached_property
    def exit_side(self) -> bool | None:
        """The side that leaves the innermost loop around it, if one does."""
        file, branch, *_ = self.syntax
        if isinstance(branch, ast.While):
            return False
        leaving = (
            side for side, last in self._last_statements.items() if isinstance(last, ast.Break | ast.Return)
        )
        return next(leaving, None) if file.loop_around(branch) else None

    @functools.cached_property
    def assigned(self) -> list[ast.expr]:
        """The variables and attributes to which either side of an `if` assigns."""
        branch = self.syntax.branch
        nodes = run_by([*branch.body, *branch.orelse]) if isinstance(branch, ast.If) else ()
        stored = (ast.Name, ast.Attribute, ast.Subscript)
        return [node for node in nodes if isinstance(node, stored) and isinstance(node.ctx, ast.Store)]

    def recomputed_in(self, loop: Key) -> set[str]:
        """Return the variables of its function that are worked out afresh in each iteration of a loop."""
        file, branch, *_ = self.syntax
        scope = file.statements[syntax.find(loop)[1]] if self.is_inside(loop) else file.function(branch)
        return {
            name
            for node in run_by(getattr(scope, "body", ()) if isinstance(scope, ast.stmt) else ())
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp | ast.Call | ast.Subscript)
            for name in _names(node.targets[0])
        }

    def gap(self, outcome: bool, visible: Names) -> Gap | None:
        """Return how far it is from having this outcome, if it compares numbers that can be read."""
        match self.syntax.term.node:
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                first = peeking.number(left, visible)
                second = peeking.number(right, visible)
            case counter:  # As in `while remaining:`.
                operator = ast.NotEq()
                first = peeking.number(counter, visible)
                second = 0
        if first is None or second is None:
            return None
        operands = frozenset((first, second))
        if type(operator) in _ORDERS:
            sign, is_strict = _ORDERS[type(operator)]
            amount = sign * (first - second)
            return Gap(amount, is_strict, operands) if outcome else Gap(-amount, not is_strict, operands)
        is_met = isinstance(operator, ast.Eq) if outcome else isinstance(operator, ast.NotEq)
        return Gap(abs(first - second), False, operands) if is_met else None

    @functools.cached_property
    def is_tested_first(self) -> bool:
        """Whether it is a `for` loop's first statement, and tests the variable that has just been set."""
        file, branch, term, _ = self.syntax
        loop = file.loop_around(branch)
        if not isinstance(loop, ast.For) or loop.body[0] is not branch:
            return False
        return not _names(loop.target).isdisjoint(_names(term.node))


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


class _Conditions(dict[Key, Condition]):
    def __missing__(self, key: Key) -> Condition:
        return self.setdefault(key, Condition(key))


conditions = _Conditions()


def changed_by(loop: Key) -> set[str]:
    """Return the variables and attributes that a loop assigns to, or calls a method of."""
    file, position = syntax.find(loop)
    nodes = list(ast.walk(file.statements[position]))
    targets = {node for each in nodes if isinstance(each, ast.For) for node in ast.walk(each.target)}
    changed = [
        node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store) and node not in targets
    ]
    changed += [
        node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    ]
    return {last_name(part) for node in changed for part in (node, getattr(node, "value", node))} - {
        "",
        "self",
    }


@functools.cache
def in_loop(loop: Key, nested: bool = False) -> list[Condition]:
    """Return the terms of a loop's own test and `if`s, or else those of the `if`s in the loops inside it."""
    file, position = syntax.find(loop)
    node = file.statements[position]
    branches = (each for each in run_by([node]) if (each is node or file.loop_around(each) is node) != nested)
    name = loop.split("|", 2)[2]
    return [
        conditions[f"{index}|{syntax.key(name, test)}"]
        for branch in sorted((b for b in branches if b is node or isinstance(b, ast.If)), key=start)
        for test in syntax.tests_of(branch)
        if not isinstance(test, ast.Constant)
        for index, _ in enumerate(syntax.terms(test))
    ]
