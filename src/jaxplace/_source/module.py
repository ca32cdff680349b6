"""What can be known about a module's expressions without running it. Unknown is the usual answer."""

import ast
import builtins
import functools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar, cast

from jaxplace._source.names import MAX_CANDIDATES, Names
from jaxplace._source.source import Source
from jaxplace._source.tree import Tree, argument, is_none, last_name

Answer = TypeVar("Answer")
Subject = TypeVar("Subject")  # What a question is about: a node, as a rule.
Question = Callable[["Module", Subject], Answer]

_MAX_STEPS = 60  # How far a value is followed.
_BUILTINS = frozenset(dir(builtins))
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
    ast.LShift: lambda number, bits: number * math.pow(2, bits),
}


class _Decorator(Protocol):
    def __call__(self, question: Question[Subject, Answer]) -> Question[Subject, Answer]: ...


def remembered(unknown: object) -> _Decorator:
    """Cache a function of a module and a node. A call that recurs, or nests too deeply, gives `unknown`."""

    def decorate(question: Question[Subject, Answer]) -> Question[Subject, Answer]:
        @functools.wraps(question)
        def ask(module: "Module", node: Subject) -> Answer:
            answers = module.answers[question]
            if node not in answers:
                answers[node] = unknown
                if module.steps < _MAX_STEPS:
                    module.steps += 1
                    answers[node] = question(module, node)
                    module.steps -= 1
            return cast(Answer, answers[node])

        return ask

    return decorate


def once(survey: Callable[["Module"], Answer]) -> Callable[["Module"], Answer]:
    """Cache a function of a module, for as long as that module is alive."""

    @functools.wraps(survey)
    def ask(module: "Module") -> Answer:
        answers = module.answers[survey]
        if not answers:
            answers[None] = survey(module)
        return cast(Answer, answers[None])

    return ask


class Module(Tree):
    """A parsed file, which can say what its names and calls refer to."""

    def __init__(self, path: Path, source: Source, root: ast.Module) -> None:
        super().__init__(root)
        self.path = path
        self.source = source
        # A cycle would leave the whole tree to the garbage collector.
        self.names = Names(weakref.proxy(self))
        self.answers: dict[object, dict[object, object]] = defaultdict(dict)  # By question, then subject.
        self.steps = 0
        # Resolving every call would double the time, so most are filed under the name as it is written.
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        renamed = self._renamed()
        for call in self.all(ast.Call):
            written = last_name(call.func)
            name = self.callee(call).rpartition(".")[2] if written in renamed else written
            self._calls[name].append(call)

    def _renamed(self) -> set[str]:
        """The names that may stand for a function of another name."""
        names = {"", *(alias.asname for alias in self.all(ast.alias) if alias.asname)}
        assignments: list[ast.Assign | ast.AnnAssign | ast.NamedExpr]
        assignments = self.all(ast.Assign, ast.AnnAssign, ast.NamedExpr)
        for node in assignments:
            if isinstance(
                node.value, ast.Name | ast.Attribute | ast.IfExp | ast.Tuple | ast.List | ast.NamedExpr
            ):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    names.update(map(last_name, ast.walk(target) if hasattr(target, "elts") else [target]))
        return names

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of the functions with these dotted names, however they are spelled."""
        return [
            c for name in names for c in self.calls_named(name.rpartition(".")[2]) if self.callee(c) == name
        ]

    def calls_named(self, name: str) -> list[ast.Call]:
        """The calls of any function or method whose own name is `name`."""
        return self._calls.get(name, [])

    def callee(self, node: ast.AST) -> str:
        """The dotted name of what `node` calls, or "" if that is unknown or `node` is no call."""
        return self.qualified(node.func) if isinstance(node, ast.Call) else ""

    def qualified(self, node: ast.AST) -> str:
        """The dotted name that `node` stands for, such as `jax.numpy.zeros` or `float`, or else ""."""
        return _qualified(self, node)

    def origins(self, node: ast.AST) -> list[ast.AST]:
        """Where the value of `node` may come from, through assignments. What is unknown is its own origin."""
        return _origins(self, node) or [node]

    def origin(self, node: ast.AST) -> ast.AST:
        """The one origin of `node`, or `node` itself if it has several."""
        found = self.origins(node)
        return found[0] if len(found) == 1 else node

    def constant(self, node: ast.AST | None) -> object:
        found = node and self.origin(node)
        return found.value if isinstance(found, ast.Constant) else None

    def number(self, node: ast.AST) -> float | None:
        return _number(self, node)

    def counter(self, loop: ast.AST) -> str:
        """The variable in which a loop over `range` or `enumerate` counts, or else ""."""
        match loop:
            case ast.For(ast.Name(name), source) if self.callee(source) == "range":
                return name
            case ast.For(ast.Tuple([ast.Name(name), _]), source) if self.callee(source) == "enumerate":
                return name
        return ""

    def imported(self, alias: ast.alias) -> str:
        """The dotted name of what an import loads."""
        statement = self.parent(alias)
        if isinstance(statement, ast.ImportFrom):
            return "" if statement.level else f"{statement.module}.{alias.name}"
        return alias.name

    def assigned(self, target: ast.AST) -> ast.AST:
        """The expression that a binding stores, or the binding itself if there is none."""
        owner, field = self.slot(target)
        if isinstance(owner, ast.Assign | ast.AnnAssign | ast.NamedExpr) and field != "value":
            return owner.value or target
        if isinstance(owner, ast.Tuple | ast.List) and len(owner.elts) <= MAX_CANDIDATES:
            whole = self.assigned(owner)
            if whole is not owner and isinstance(whole, ast.Tuple | ast.List):
                starred = any(isinstance(item, ast.Starred) for item in (*owner.elts, *whole.elts))
                if len(whole.elts) == len(owner.elts) and not starred:
                    return whole.elts[owner.elts.index(target)]  # type: ignore[arg-type]
        return target

    def uses(self, node: ast.AST) -> list[ast.AST]:
        """Where the value of `node` is consumed: at `node` itself, or at the names that it is assigned to."""
        return _uses(self, node)


def _agreed(names: Iterable[str]) -> str:
    distinct = set(names)
    return distinct.pop() if len(distinct) == 1 else ""


@remembered(unknown=[])
def _origins(module: Module, node: ast.AST) -> list[ast.AST]:
    values: list[ast.AST] = []
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        values = [module.assigned(binding) for binding in module.names.reaching(node.id, node) or ()]
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        values = [module.assigned(binding) for binding in module.names.attribute(node)]
    elif isinstance(node, ast.IfExp):
        values = [node.body, node.orelse]
    elif isinstance(node, ast.NamedExpr):
        values = [node.value]
    # A `None` beside other values is a placeholder, as after `except ImportError`.
    values = [value for value in values if not is_none(value)] or values
    found = list(dict.fromkeys(origin for value in values for origin in module.origins(value)))
    return found if len(found) <= MAX_CANDIDATES else []


@remembered(unknown=[])
def _uses(module: Module, node: ast.AST) -> list[ast.AST]:
    found = []
    queue = [node]
    seen = {node}
    while queue:
        value = queue.pop()
        onward = list(_passed_on(module, value))
        if not onward:
            found.append(value)
        queue += [item for item in onward if item not in seen]
        seen.update(onward)
    return found


def _passed_on(module: Module, node: ast.AST) -> Iterator[ast.AST]:
    owner, field = module.slot(node)
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield from module.names.readers(node.id, node)
    elif isinstance(owner, ast.Assign) and field == "value":
        yield from owner.targets
    elif isinstance(owner, ast.AnnAssign) and field == "value":
        yield owner.target
    elif isinstance(owner, ast.NamedExpr):
        yield from (owner, owner.target)
    elif isinstance(owner, ast.BoolOp) or (isinstance(owner, ast.IfExp) and field != "test"):
        yield owner
    elif isinstance(owner, ast.Tuple) and isinstance(assignment := module.parent(owner), ast.Assign):
        targets = (
            item for target in assignment.targets for item in getattr(target, "elts", [])[:MAX_CANDIDATES]
        )
        yield from (target for target in targets if module.assigned(target) is node)


@remembered(unknown="")
def _qualified(module: Module, node: ast.AST) -> str:
    if isinstance(node, ast.alias):
        plain = isinstance(module.parent(node), ast.Import) and not node.asname
        return node.name.partition(".")[0] if plain else module.imported(node)
    if isinstance(node, ast.Attribute) and (owner := module.qualified(node.value)):
        return f"{owner}.{node.attr}"
    if isinstance(node, ast.Call) and module.callee(node) in ("__import__", "importlib.import_module"):
        name = module.constant(argument(node, "name", 0))
        return name if isinstance(name, str) else ""
    if (origins := module.origins(node)) != [node]:
        return _agreed(map(module.qualified, origins))
    if isinstance(node, ast.Name) and module.names.reaching(node.id, node) == []:
        if node.id in _BUILTINS:
            return node.id
        stars = (alias for alias in module.names.bindings("*") if isinstance(alias, ast.alias))
        return _agreed(module.imported(alias).replace("*", node.id) for alias in stars)
    return ""


@remembered(unknown=None)
def _number(module: Module, node: ast.AST) -> float | None:
    """Evaluate a constant expression. It uses floats, so that even `9**9**9` takes no time."""
    try:
        match module.origin(node):
            case ast.Constant(value=int() | float() as value):
                return float(value)
            case ast.UnaryOp(op=ast.USub(), operand=operand) if (size := module.number(operand)) is not None:
                return -size
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                first = module.number(left)
                second = module.number(right)
                return None if first is None or second is None else _ARITHMETIC[type(op)](first, second)
            case ast.Call(args=[value]) as call if module.callee(call) == "int":
                return module.number(value)
    except (ArithmeticError, ValueError):
        pass
    return None
