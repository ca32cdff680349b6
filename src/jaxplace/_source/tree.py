"""A syntax tree that can be searched by type and walked upwards."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

from jaxplace._model.findings import Position
from jaxplace._source.source import SourceError

MAX_DEPTH = 500

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
CALLABLES = (*FUNCTIONS, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
METADATA = ("shape", "dtype", "size", "ndim", "nbytes", "sharding")  # To read these reads no array's values.

Loop = ast.For | ast.While
Slot = tuple[ast.AST, str]  # A node, and one of its fields.
Node = TypeVar("Node", bound=ast.AST)

# Fields that hold text, or the operator and context nodes that the parser shares between parents.
_LEAF_FIELDS = {"ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment"}
_BRANCHES: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.If, ast.IfExp, *LOOPS), ("body", "orelse")),
    **dict.fromkeys((ast.Try, ast.TryStar), ("body", "orelse")),
    ast.ExceptHandler: ("body",),
    ast.match_case: ("body", "guard", "pattern"),
}


def start(node: ast.AST) -> Position:
    """Return where a node starts. Only a few have no position, such as a module or an operator."""
    return node.lineno, node.col_offset  # type: ignore[attr-defined]


def end(node: ast.AST) -> Position:
    """Return where a node ends."""
    return node.end_lineno, node.end_col_offset  # type: ignore[attr-defined]


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """What `call` passes for a parameter, where that is evident and is not a literal `None`."""
    found = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    if found is None and position is not None and position < len(call.args):
        unpacks = any(isinstance(given, ast.Starred) for given in call.args[: position + 1])
        found = None if unpacks else call.args[position]
    return None if is_none(found) else found


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c` or of `c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def run_by(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that runs when `statements` do: not the bodies of the functions that they define."""
    queue = list(statements)
    while queue:
        node = queue.pop()
        yield node
        if isinstance(node, CALLABLES):
            queue += node.args, *getattr(node, "decorator_list", ())
        elif not isinstance(node, ast.Name | ast.Constant | ast.arg):
            queue += ast.iter_child_nodes(node)


class Tree:
    def __init__(self, root: ast.Module) -> None:
        self.root = root
        self._slots: dict[ast.AST, Slot] = {}
        self._by_type: dict[type, list[ast.AST]] = defaultdict(list)
        self._scopes: dict[ast.AST, ast.AST] = {}
        self._index()

    def _index(self) -> None:
        """The only pass over every node, so it is written for speed."""
        slots = self._slots
        by_type = self._by_type
        node_type = ast.AST
        fields: dict[type, list[str]] = {ast.Constant: []}
        level: list[ast.AST] = [self.root]
        for _ in range(MAX_DEPTH):
            below = []
            for node in level:
                kind = type(node)
                by_type[kind].append(node)
                if kind not in fields:
                    fields[kind] = [name for name in kind._fields if name not in _LEAF_FIELDS]
                for name in fields[kind]:
                    if value := getattr(node, name):
                        slot = node, name
                        for child in value if type(value) is list else (value,):
                            if isinstance(child, node_type):
                                slots[child] = slot
                                below.append(child)
            if not below:
                return
            level = below
        raise SourceError(f"its syntax is nested more than {MAX_DEPTH} levels deep. Add it to `exclude`.")

    def all(self, *types: type[Node]) -> list[Node]:
        return cast("list[Node]", [node for kind in types for node in self._by_type[kind]])

    def slot(self, node: ast.AST) -> Slot:
        return self._slots[node]

    def parent(self, node: ast.AST) -> ast.AST:
        return self._slots[node][0]

    def above(self, node: ast.AST) -> Iterator[Slot]:
        """The slots that hold `node`, from its parent's to the module's."""
        while slot := self._slots.get(node):
            yield slot
            node = slot[0]

    def around(self, node: ast.AST) -> Iterator[Slot]:
        """The slots that hold `node`, up to the body of the function that runs it."""
        for owner, field in self.above(node):
            if field == "body" and isinstance(owner, CALLABLES):
                return
            yield owner, field

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        return any(owner is outer for owner, _ in self.above(node))

    def function(self, node: ast.AST) -> ast.AST:
        """The function whose body runs `node`, or the root if importing the module does."""
        bodies = (owner for owner, field in self.above(node) if field == "body")
        return next((owner for owner in bodies if isinstance(owner, CALLABLES)), self.root)

    def statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parent(node)
        return node

    def scope(self, node: ast.AST) -> ast.AST:
        """The module, class, function or comprehension in which a name at `node` is first looked up."""
        if node not in self._scopes:
            self._scopes[node] = self._find_scope(node)
        return self._scopes[node]

    def _find_scope(self, node: ast.AST) -> ast.AST:
        iterated_by = None
        for owner, field in self.above(node):
            if field == "body" and isinstance(owner, (*CALLABLES, ast.ClassDef)):
                return owner
            if field == "iter":
                iterated_by = owner
            elif isinstance(owner, COMPREHENSIONS) and iterated_by is not owner.generators[0]:
                return owner
        return self.root

    def branches(self, node: ast.AST) -> list[Slot]:
        """The slots around `node` that its function may skip, innermost first."""
        return [slot for slot in self.around(node) if slot[1] in _BRANCHES.get(type(slot[0]), ())]

    def always_precedes(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether `second` runs only once `first` has, as far as the layout of the code shows."""
        return (
            end(first) <= start(second)
            and (self.function(first) is self.root or self.contains(self.function(first), second))
            and set(self.branches(first)) <= set(self.above(second))
        )
