"""Which assignments, imports and definitions a name may refer to, by Python's rules of scope."""

import ast
from bisect import bisect_right
from collections import defaultdict

from jaxplace._model.findings import Position
from jaxplace._source.tree import CALLABLES, COMPREHENSIONS, FUNCTIONS, LOOPS, Tree, end, start

# With more candidates than this a name counts as unknown, which keeps the work linear.
MAX_CANDIDATES = 24

# The nodes that bind the name in their `name` field.
_Named = (
    ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar
)


class Names:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._bindings: dict[str, list[ast.AST]] = defaultdict(list)
        self._loads: dict[str, list[ast.Name]] = defaultdict(list)
        self._declared: dict[tuple[ast.AST, str], ast.stmt] = {}
        self._scoped: dict[str, dict[ast.AST, list[ast.AST]]] = {}
        self._readers: dict[str, dict[ast.AST, list[ast.Name]]] = {}
        self._attributes: dict[tuple[ast.AST | None, str], list[ast.AST]] = defaultdict(list)
        self._collect()

    def _collect(self) -> None:
        tree = self._tree
        for name in tree.all(ast.Name):
            if isinstance(name.ctx, ast.Load):
                self._loads[name.id].append(name)
            else:
                self._bindings[name.id].append(name)
        for parameter in tree.all(ast.arg):
            self._bindings[parameter.arg].append(parameter)
        for alias in tree.all(ast.alias):
            self._bindings[alias.asname or alias.name.partition(".")[0]].append(alias)
        named: list[_Named] = tree.all(
            *FUNCTIONS, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar
        )
        for node in named:
            if node.name:
                self._bindings[node.name].append(node)
        declarations: list[ast.Global | ast.Nonlocal] = tree.all(ast.Global, ast.Nonlocal)
        for statement in declarations:
            self._declared.update({(tree.scope(statement), name): statement for name in statement.names})
        for attribute in tree.all(ast.Attribute):
            if isinstance(attribute.ctx, ast.Store) and (owner := self._class_of(attribute)):
                self._attributes[owner, attribute.attr].append(attribute)

    def bindings(self, name: str) -> list[ast.AST]:
        """Everything that binds `name`, in any scope."""
        return self._bindings.get(name, [])

    def reaching(self, name: str, at: ast.AST) -> list[ast.AST] | None:
        """The bindings that may give `name` its value at `at`: none for a builtin, `None` for too many."""
        tree = self._tree
        scoped = self._by_scope(name)
        scope = tree.scope(at)
        deferred = False  # Whether `at` runs after the code of `scope`, so any binding may reach it.
        innermost = True
        while True:
            if isinstance(self._declared.get((scope, name)), ast.Global) and scope is not tree.root:
                scope = tree.root
                deferred = True
            if scope in scoped and (innermost or not isinstance(scope, ast.ClassDef)):
                if deferred or isinstance(scope, COMPREHENSIONS):
                    return scoped[scope] if len(scoped[scope]) <= MAX_CANDIDATES else None
                found = self._reaching_in_order(scoped[scope], at)
                if found != []:
                    return found
                if isinstance(scope, CALLABLES):
                    return None
            if scope is tree.root:
                return []
            deferred = deferred or isinstance(scope, CALLABLES)
            innermost = False
            scope = tree.scope(scope)

    def variable(self, name: ast.Name) -> list[ast.AST]:
        """Everything that binds the variable that `name` stands for, in any order. A builtin has nothing."""
        tree = self._tree
        scoped = self._by_scope(name.id)
        scope = tree.scope(name)
        while scope is not tree.root and not (
            scope in scoped and (scope is tree.scope(name) or not isinstance(scope, ast.ClassDef))
        ):
            is_global = isinstance(self._declared.get((scope, name.id)), ast.Global)
            scope = tree.root if is_global else tree.scope(scope)
        return scoped.get(scope, [])

    def attribute(self, node: ast.Attribute) -> list[ast.AST]:
        """What the enclosing class binds to `self.name`."""
        owner = self._class_of(node)
        if owner is None:
            return []
        found = self._attributes.get((owner, node.attr), []), self._by_scope(node.attr).get(owner, [])
        return [*found[0], *found[1]] if sum(map(len, found)) <= MAX_CANDIDATES else []

    def readers(self, name: str, binding: ast.AST) -> list[ast.Name]:
        """The places that may read what `binding` stored in `name`."""
        if name not in self._readers:
            self._readers[name] = defaultdict(list)
            for load in self._loads[name]:
                for found in self.reaching(name, load) or ():
                    self._readers[name][found].append(load)
        return self._readers[name][binding]

    def _class_of(self, node: ast.Attribute) -> ast.AST | None:
        if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")):
            return None
        return next((owner for owner, _ in self._tree.above(node) if isinstance(owner, ast.ClassDef)), None)

    def _by_scope(self, name: str) -> dict[ast.AST, list[ast.AST]]:
        if name not in self._scoped:
            scoped = self._scoped[name] = {}
            for binding in sorted(self.bindings(name), key=self._takes_effect):
                parent = self._tree.parent(binding)
                if not (isinstance(parent, ast.AnnAssign) and parent.value is None):
                    scoped.setdefault(self._home(name, binding), []).append(binding)
        return self._scoped[name]

    def _home(self, name: str, binding: ast.AST) -> ast.AST:
        tree = self._tree
        if isinstance(binding, ast.arg):
            return tree.parent(tree.parent(binding))
        scope = tree.scope(binding)
        while isinstance(scope, COMPREHENSIONS) and isinstance(tree.parent(binding), ast.NamedExpr):
            scope = tree.scope(scope)
        if declaration := self._declared.get((scope, name)):
            return tree.root if isinstance(declaration, ast.Global) else tree.function(scope)
        return scope

    def _takes_effect(self, binding: ast.AST) -> Position:
        if isinstance(binding, ast.Name):
            for owner, _ in self._tree.above(binding):
                if isinstance(owner, ast.For | ast.AsyncFor):
                    return end(owner.iter)
                if isinstance(owner, ast.withitem | ast.comprehension):
                    break
                if isinstance(owner, ast.stmt | ast.NamedExpr):
                    return end(owner)
        return start(binding) if isinstance(binding, ast.ExceptHandler) else end(binding)

    def _reaching_in_order(self, bindings: list[ast.AST], at: ast.AST) -> list[ast.AST] | None:
        tree = self._tree
        if len(bindings) == 1 and self._takes_effect(bindings[0]) <= start(at):
            return bindings
        earlier = bisect_right(bindings, start(at), key=self._takes_effect)
        inside = tree.branches(at)
        loops = [slot for slot in inside if isinstance(slot[0], LOOPS) and slot[1] == "body"]
        found: list[ast.AST] = []
        for index in reversed(range(earlier)):
            if earlier - index > MAX_CANDIDATES:
                return None
            binding = bindings[index]
            branches = tree.branches(binding)
            statement = tree.statement(binding)
            if isinstance(statement, LOOPS):
                branches.append((statement, "body"))
            if not loops and any(
                isinstance(o, ast.If) and (o, "orelse") in inside for o, f in branches if f == "body"
            ):
                continue
            found.append(binding)
            if set(branches) <= set(inside) and tree.function(binding) is tree.function(at):
                loops = [slot for slot in loops if slot not in branches]
                break
        if loops:  # A later binding comes round again.
            found += bindings[earlier : bisect_right(bindings, end(loops[-1][0]), key=self._takes_effect)]
        return found if len(found) <= MAX_CANDIDATES else None
