"""Goes through a program's source along all its paths at once, and keeps track of what refers to what.

Both sides of a branch are taken and their heaps are joined. An exception may come before any statement. A
call of the user's own function is followed into it, in any file. What a library's function does is left to
a subclass.
"""

import ast
import builtins
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._source.heap import ITEMS, NOTHING, SHARES, Deleted, Heap, Scope, Thing, TooLargeError, Value
from jaxplace._source.module import Module
from jaxplace._source.project import Project, dotted_name
from jaxplace._source.tree import COMPREHENSIONS, METADATA, last_name, run_by

# An array is given a second name in one iteration, is donated in the next, and is read early in the third.
_ITERATIONS = 3
_DEEPEST = 12  # Calls within calls.
_TRANSPARENT = ("builtins.", "contextlib.", "functools.", "typing.")  # As decorators.
_RESULT = "<result>"
_BASES = "<bases>"
CLASS = "<class>"


class Arguments(NamedTuple):
    positional: list[Value]
    named: dict[str, Value]
    unpacked: Value = NOTHING  # What came by `*` and `**`, and so may be any further argument.

    @property
    def all(self) -> Value:
        return self.unpacked.union(*self.positional, *self.named.values())

    def passed(self, name: str, position: int | None) -> Value:
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.named.get(name, self.unpacked)


@dataclass(eq=False, kw_only=True)
class Function(Thing):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope


@dataclass(eq=False, kw_only=True)
class Partial(Thing):
    """A bound method or a `functools.partial`. Its fields are the arguments that it has so far."""

    function: Value


@dataclass(eq=False, kw_only=True)
class Import(Thing):
    importer: Module


class Paths:
    """An abstract interpreter over a `Heap`. A subclass defines `use` and `call_library`."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.heap = Heap()
        self.modules: dict[Module, Scope] = {}
        self.scopes: list[Scope] = []  # The calls that are under way.
        self._imports: dict[str, Import] = {}
        self._files: dict[tuple[Module, str], tuple[Module | None, str]] = {}
        self._exits: dict[type, list[Heap]] = {}  # The heaps at each `break`, `return` and so on.

    def use(self, value: Value, node: ast.AST) -> None:
        """Take note that the arrays in these objects are read."""
        raise NotImplementedError

    def call_library(self, callee: Thing, arguments: Arguments, node: ast.AST) -> Value:
        """Return what a call may give, if its code is not the user's."""
        raise NotImplementedError

    def load(self, module: Module) -> Scope:
        """Go through a module's top level, unless this path has imported it already."""
        scope = self.modules.setdefault(module, Scope(module=module, node=module.root))
        if scope not in self.heap.objects:
            self.heap.set(scope, _RESULT, NOTHING)
            self._enter(scope, module.root.body)
        return scope

    def _enter(self, scope: Scope, body: Sequence[ast.stmt]) -> None:
        if len(self.scopes) > _DEEPEST:
            raise TooLargeError
        self.scopes.append(scope)
        self._resume(self._collecting(ast.Return, body))
        self.scopes.pop()

    # Statements. Each returns whether the next one can be reached.

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(map(self._statement, statements))

    def _collecting(self, kind: type, statements: Sequence[ast.stmt]) -> list[Heap]:
        """Go through statements, and return the heaps at their end and at each exit of one kind."""
        outer = self._exits
        self._exits = {**outer, kind: []}
        reached = [self.heap.copy()] if self._block(statements) else []
        heaps, self._exits = [*reached, *self._exits[kind]], outer
        return heaps

    def _resume(self, heaps: Sequence[Heap]) -> bool:
        """Go on from wherever these paths meet."""
        if heaps:
            self.heap.objects = dict(heaps[0].objects)
            for heap in heaps[1:]:
                self.heap.join(heap, [*self.modules.values(), *self.scopes])
        return bool(heaps)

    def may_exit(self, kind: type) -> None:
        if kind in self._exits:
            self._exits[kind].append(self.heap.copy())

    def _branches(self, blocks: Iterable[Sequence[ast.stmt]]) -> bool:
        before = self.heap.copy()
        ends = []
        for block in blocks:
            self._resume([before])
            ends += [self.heap.copy()] if self._block(block) else []
        return self._resume(ends)

    def _statement(self, node: ast.stmt) -> bool:
        self.heap.work += 10
        scope = self.scopes[-1]
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(target=target, value=value):
                old, other = self._operands([target, value])
                self._assign(target, self._operate(old | other, node))
                self.heap.store((each for each in old if ITEMS in self.heap.fields(each)), ITEMS, other)
            case ast.Delete(targets=targets):
                for target in targets:
                    self._assign(target, NOTHING)
            case ast.Return(value=returned):
                self.heap.add(scope, _RESULT, self.value(returned))
                self.may_exit(ast.Return)
                return False
            case ast.Break() | ast.Continue() | ast.Raise():
                self.use(self.value(getattr(node, "exc", None)), node)
                self.may_exit(type(node))
                return False
            case ast.If(test=test):
                self.use(self.value(test), test)
                return self._branches([node.body, node.orelse])
            case ast.Match(subject=subject, cases=cases):
                matched = self.heap.sharing(self.value(subject))
                for part in (part for case in cases for part in ast.walk(case.pattern)):
                    self._bind(getattr(part, "name", None) or "_", matched)
                return self._branches([[], *([ast.Expr(c.guard or subject), *c.body] for c in cases)])
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.Try() | ast.TryStar():
                return self._try(
                    node.body + node.orelse, [each.body for each in node.handlers], node.finalbody
                )
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._bind(node.name, self._define(node))
            case ast.ClassDef():
                inner = Scope(module=scope.module, node=node, outer=scope)
                self.heap.set(inner, _BASES, NOTHING.union(*map(self.value, node.bases)))
                self._enter(inner, node.body)
                self._bind(node.name, frozenset([inner]))
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                for alias in aliases:
                    name = alias.asname or alias.name.partition(".")[0]
                    dotted = scope.module.qualified(alias) or dotted_name(scope.module, alias)
                    self._bind(name, self._import(scope.module, dotted))
            case ast.Global(names=names):
                scope.declared |= dict.fromkeys(names, self.modules[scope.module])
            case ast.Nonlocal(names=names):
                scope.declared |= {name: self.home(name, scope.outer) or scope for name in names}
            case ast.Expr(value=value) | ast.Assert(test=value):
                self.value(value)
        return True

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        source = Thing()
        self.heap.set(source, ITEMS, self.value(getattr(node, "iter", None)))
        outer = self._exits
        self._exits = {**outer, ast.Break: []}
        ends = [self.heap.copy()]
        for _ in range(_ITERATIONS):
            if isinstance(node, ast.While):
                self.use(self.value(node.test), node.test)
            else:
                self._assign(node.target, self._any_item(self.heap.fields(source)[ITEMS]))
            if not self._resume(self._collecting(ast.Continue, node.body)):
                break
            ends.append(self.heap.copy())
        breaks, self._exits = self._exits[ast.Break], outer
        is_completed = self._resume(ends) and self._block(node.orelse)
        return self._resume([self.heap.copy()] * is_completed + breaks)

    def _try(self, body: list[ast.stmt], handlers: list[list[ast.stmt]], final: list[ast.stmt]) -> bool:
        outer = self._exits
        self._exits = {**outer, ast.Raise: [self.heap.copy()]}
        ends = [self.heap.copy()] if self._block(body) else []
        raised, self._exits = [*self._exits[ast.Raise], *ends], outer
        self._resume(raised)
        self.may_exit(ast.Raise)
        ends += [self.heap.copy()] if self._branches(handlers) else []
        self._resume(raised)
        self._block(final)
        return self._resume(ends) and self._block(final)

    def _with(self, node: ast.With | ast.AsyncWith) -> bool:
        managers = Thing()  # They may keep what they were given until the block ends.
        for item in node.items:
            manager = self.value(item.context_expr)
            self.heap.add(managers, SHARES, manager)
            if item.optional_vars:
                self._assign(item.optional_vars, manager)
        catches = any(
            last_name(getattr(item.context_expr, "func", node)) == "suppress" for item in node.items
        )
        goes_on = self._try(node.body, [[]], []) if catches else self._block(node.body)
        self.use(frozenset([managers]), node)
        return goes_on

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Value:
        function = Function(node=node, scope=self.scopes[-1])
        defaults = [*node.args.defaults, *node.args.kw_defaults]
        self.heap.set(function, ITEMS, NOTHING.union(*map(self.value, defaults)))
        value = frozenset[Thing]([function])
        for decorator in reversed(getattr(node, "decorator_list", [])):
            decorators = self.value(decorator)
            if not all(each.name.startswith(_TRANSPARENT) for each in decorators):
                value = self.call(decorators, Arguments([value], {}), decorator)
        return value

    def _import(self, importer: Module, name: str) -> Value:
        if (importer, name) not in self._files:
            self._files[importer, name] = self.project.find(importer, name)
        module, rest = self._files[importer, name]
        scope = module and self.load(module)
        if scope and rest in self.heap.fields(scope):
            return self.heap.get(scope, rest)
        return frozenset([self._imports.setdefault(name, Import(name, importer=importer))])

    # Variables and fields.

    def home(self, name: str, scope: Scope | None) -> Scope | None:
        """Return the scope that has a variable, looking outwards from one."""
        while scope and name not in self.heap.fields(scope):
            scope = scope.outer
            while scope and isinstance(scope.node, ast.ClassDef):
                scope = scope.outer
        return scope

    def _bind(self, name: str, value: Value) -> None:
        scope = self.scopes[-1]
        self.heap.set(scope.declared.get(name, scope), name, value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                self._bind(name, value)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                is_starred = any(isinstance(item, ast.Starred) for item in items)
                for index, item in enumerate(items):
                    part = self._any_item(value) if is_starred else self._field(value, index, target)
                    self._assign(item.value if isinstance(item, ast.Starred) else item, part)
            case ast.Attribute() | ast.Subscript():
                self.heap.store(self.value(target.value), self._key(target), value)

    def _key(self, node: ast.Attribute | ast.Subscript) -> object:
        if isinstance(node, ast.Attribute):
            return node.attr
        self.use(self.value(node.slice), node)
        return node.slice.value if isinstance(node.slice, ast.Constant) else ITEMS

    def _any_item(self, collections: Value) -> Value:
        """Return an item whose key is not known, or a slice, which of an array would be a copy."""
        return self.heap.sharing(collections, source=collections)

    def _field(self, owners: Value, key: object, node: ast.AST) -> Value:
        if key == ITEMS:
            return self._any_item(owners)
        found = NOTHING
        for owner in owners:
            fields = self.heap.fields(owner)
            if isinstance(owner, Import) and key not in fields:
                found |= self._import(owner.importer, f"{owner.name}.{key}")
            elif isinstance(owner, Scope):
                members = self._member(frozenset([owner]), key)
                found |= self._bound(members, owner, node) or self._field(fields[_BASES], key, node)
            elif key not in fields and (members := self._member(fields.get(CLASS, NOTHING), key)):
                found |= self._bound(members, owner, node)
            else:
                found |= self.heap.get(owner, key)
                found |= NOTHING if isinstance(node, ast.Attribute) else fields.get(ITEMS, NOTHING)
        return found

    def _member(self, classes: Value, key: object) -> Value:
        """Return what the user's classes, or their bases, define under a name."""
        found = NOTHING
        for each in classes:
            fields = self.heap.fields(each)
            found |= fields[key] if key in fields else self._member(fields.get(_BASES, NOTHING), key)
        return found

    def _bound(self, members: Value, owner: Thing, node: ast.AST) -> Value:
        """Return a class's members as the class or one of its instances gives them."""
        found = NOTHING
        for member in members:
            definition = None if isinstance(member, Scope) else getattr(member, "node", None)
            kinds = set(map(last_name, getattr(definition, "decorator_list", ())))
            one = frozenset([member])
            itself = frozenset([owner])
            if "classmethod" in kinds:
                found |= self.partial(one, Arguments([self.heap.fields(owner).get(CLASS, itself)], {}))
            elif definition is None or isinstance(owner, Scope) or "staticmethod" in kinds:
                found |= one
            elif kinds & {"property", "cached_property"}:
                found |= self.call(one, Arguments([itself], {}), node)
            else:
                found |= self.partial(one, Arguments([itself], {}))
        return found

    # Expressions.

    def value(self, node: ast.AST | None) -> Value:
        """Go through an expression, and return what it may evaluate to."""
        match node:
            case None | ast.Constant():
                return NOTHING
            case ast.Name(id=name):
                home = self.home(name, self.scopes[-1].declared.get(name, self.scopes[-1]))
                if home is None:
                    is_builtin = hasattr(builtins, name)
                    return self._import(self.scopes[-1].module, f"builtins.{name}" if is_builtin else name)
                return self._loaded(self.heap.get(home, name), node)
            case ast.Attribute(value=ast.Name(), attr=name) if name in METADATA:
                return NOTHING
            case ast.Attribute(value=array, attr="at"):
                return self._operate(self.value(array), node)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                return self._inherited(name, node)
            case ast.Attribute() | ast.Subscript():
                return self._loaded(self._field(self.value(node.value), self._key(node), node), node)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                is_fixed = isinstance(node, ast.Tuple) and not any(isinstance(i, ast.Starred) for i in items)
                return self._collect(enumerate(items) if is_fixed else ((ITEMS, item) for item in items))
            case ast.Dict(keys=keys, values=items):
                names = (
                    getattr(key, "value", ITEMS) if isinstance(key, ast.Constant) else ITEMS for key in keys
                )
                entries = (item if key else ast.Starred(item) for key, item in zip(keys, items, strict=True))
                return self._collect(zip(names, entries, strict=True))
            case ast.Starred(value=inner):
                return self._any_item(self.value(inner))
            case ast.IfExp(test=test, body=first, orelse=second):
                self.use(self.value(test), test)
                return self._either([first, second])
            case ast.BoolOp(values=operands):
                return self._either(operands)
            case ast.NamedExpr(target=target, value=inner):
                self._assign(target, value := self.value(inner))
                return value
            case ast.Lambda():
                return self._define(node)
            case ast.Yield(value=inner) | ast.YieldFrom(value=inner):
                # The caller runs while the generator's variables are alive.
                scope = self.scopes[-1]
                kept = self.value(inner).union(*self.heap.fields(scope).values())
                self.heap.add(scope, _RESULT, self.heap.sharing(kept))
                return NOTHING
            case ast.Await(value=inner):
                return self.value(inner)
            case ast.Call():
                return self._call(node)
        if isinstance(node, COMPREHENSIONS):
            return self._comprehension(node)
        operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return self._operate(NOTHING.union(*self._operands(operands)), node)

    def _loaded(self, value: Value, node: ast.AST) -> Value:
        """Count a deleted object as used once it is loaded, so that no chain of names can hide it."""
        self.use(frozenset(each for each in value if isinstance(each, Deleted)), node)
        return value

    def _either(self, nodes: Sequence[ast.expr]) -> Value:
        result = ast.Name("<either>")
        self._branches([ast.Assign([result], node)] for node in nodes)
        return self.value(result)

    def _collect(self, items: Iterable[tuple[object, ast.expr]]) -> Value:
        collection = Thing("builtins.collection()")
        self.heap.set(collection, ITEMS, NOTHING)
        for key, item in items:
            self.heap.add(collection, key, self.value(item))
        return frozenset([collection])

    def _operands(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Return the values of expressions. They are kept on the heap, as a later one may donate them."""
        (operands,) = self._collect(enumerate(nodes))
        fields = self.heap.objects.pop(operands)
        return [fields[index] for index in range(len(nodes))]

    def _operate(self, operands: Value, node: ast.AST) -> Value:
        """Return an operator's result, which is new unless it joins collections."""
        self.use(operands, node)
        is_union = isinstance(getattr(node, "op", None), ast.BitOr)
        if is_union or any(ITEMS in self.heap.fields(each) for each in operands):
            return self.heap.sharing(operands)
        return operands and frozenset([Thing("jax.numpy.result()")])

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Value:
        element = node.value if isinstance(node, ast.DictComp) else node.elt
        results = ast.Name("<results>")
        body: list[ast.stmt] = [ast.Assign([ast.Subscript(results, ast.Slice())], element)]
        for each in reversed(node.generators):
            body = [ast.For(each.target, each.iter, [*map(ast.Expr, each.ifs), *body], [])]
        scope = Scope(module=self.scopes[-1].module, node=node, outer=self.scopes[-1])
        self._enter(scope, [ast.Assign([results], ast.List([])), *body])
        return self.heap.objects.pop(scope)[results.id]

    # Calls.

    def _call(self, node: ast.Call) -> Value:
        keywords = [each.value if each.arg else ast.Starred(each.value) for each in node.keywords]
        callee, *values = self._operands([node.func, *node.args, *keywords])
        callee = callee.union(*(self._among_items(each, node) for each in callee))
        plain = len(list(itertools.takewhile(lambda each: not isinstance(each, ast.Starred), node.args)))
        named = list(zip((each.arg for each in node.keywords), values[len(node.args) :], strict=True))
        unpacked = NOTHING.union(*values[plain : len(node.args)], *(v for name, v in named if not name))
        return self.call(callee, Arguments(values[:plain], {k: v for k, v in named if k}, unpacked), node)

    def _among_items(self, callee: Thing, node: ast.AST) -> Value:
        """Return the user's code that a call may reach by way of a collection, as in `hooks[name]()`."""
        items = self.heap.contents(callee.source)
        if isinstance(callee.key, str):
            instances = (
                each for each in items if self._member(self.heap.fields(each).get(CLASS, NOTHING), callee.key)
            )
            return self._field(frozenset(instances), callee.key, node)
        return frozenset(each for each in items if isinstance(each, Function | Partial))

    def call(self, callees: Value, arguments: Arguments, node: ast.AST) -> Value:
        self.use(NOTHING if callees else arguments.all, node)  # A method of a string, say.
        if len(callees) == 1:
            results = self._call_one(next(iter(callees)), arguments, node)
        else:
            before = self.heap.copy()
            results = NOTHING
            ends = []
            for callee in callees:
                self._resume([before])
                results |= self._call_one(callee, arguments, node)
                ends.append(self.heap.copy())
            self._resume(ends)
        self.may_exit(ast.Raise)
        return results

    def partial(self, function: Value, arguments: Arguments) -> Value:
        partial = Partial(function=function)
        self.heap.objects[partial] = dict([*enumerate(arguments.positional), *arguments.named.items()])
        return frozenset([partial])

    def _call_one(self, callee: Thing, arguments: Arguments, node: ast.AST) -> Value:
        fields = self.heap.fields(callee)
        if isinstance(callee, Function) and not any(scope.node is callee.node for scope in self.scopes):
            return self._call_function(callee, arguments)
        if isinstance(callee, Partial):
            first = [value for key, value in fields.items() if isinstance(key, int)]
            named = {key: value for key, value in fields.items() if isinstance(key, str)} | arguments.named
            joined = Arguments(first + arguments.positional, named, arguments.unpacked)
            return self.call(callee.function, joined, node)
        if isinstance(callee, Scope):
            return self._construct(callee, arguments, node)
        if methods := self._member(fields.get(CLASS, NOTHING), "__call__"):
            return self.call(self._bound(methods, callee, node), arguments, node)
        return self.call_library(callee, arguments, node)

    def _call_function(self, function: Function, arguments: Arguments) -> Value:
        node = function.node
        scope = Scope(module=function.scope.module, node=node, outer=function.scope)
        positional = [*node.args.posonlyargs, *node.args.args]
        defaults = self.heap.fields(function).get(ITEMS, NOTHING)
        given = arguments._replace(unpacked=arguments.unpacked | defaults)
        variables: dict[object, Value] = {_RESULT: NOTHING}
        variables |= {each.arg: given.passed(each.arg, index) for index, each in enumerate(positional)}
        variables |= {each.arg: given.passed(each.arg, None) for each in node.args.kwonlyargs}
        others = (value for name, value in arguments.named.items() if name not in variables)
        rest = arguments.unpacked.union(*arguments.positional[len(positional) :], *others)
        variables |= {
            each.arg: self.heap.sharing(rest) for each in (node.args.vararg, node.args.kwarg) if each
        }
        self.heap.objects[scope] = variables
        self._enter(scope, [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body)
        return self.heap.fields(scope)[_RESULT]

    def _construct(self, kind: Scope, arguments: Arguments, node: ast.AST) -> Value:
        kinds = frozenset([kind])
        library = next((base.name for base in self.heap.get(kind, _BASES) if base.name), "")
        thing = Thing(library and f"{library}()")
        instance = frozenset([thing])
        self.heap.set(thing, CLASS, kinds)
        if constructors := self._member(kinds, "__init__"):
            self.call(self._bound(constructors, thing, node), arguments, node)
            return instance
        # It takes its fields in order, as a dataclass or a named tuple does.
        names = [last_name(each.target) for each in run_by([kind.node]) if isinstance(each, ast.AnnAssign)]
        for index, name in enumerate(reversed(names)):
            self.heap.set(thing, name, arguments.passed(name, index))
        if len(arguments.positional) > len(names) or arguments.named.keys() - names:
            # A base class has fields too, and they come first, so any argument may be in any field.
            for key in (*names, SHARES):
                self.heap.add(thing, key, self.heap.sharing(arguments.all))
        return instance

    def _inherited(self, name: str, node: ast.AST) -> Value:
        """Return `super().name`."""
        scope = self.scopes[-1]
        bases = self.heap.get(scope.outer or scope, _BASES)
        instance = self.heap.fields(scope).get("self", NOTHING)
        methods = (self._bound(self._member(bases, name), each, node) for each in instance)
        return NOTHING.union(*methods) or self._field(bases, name, node)
