"""Follows a doubtful value through the source of one module, to the tests and the shapes that it decides.

Python's numbers carry no history, so this reads the code. It goes through the statements that follow the
value, and into the module's own functions that are given it.
"""

import ast
import enum
import re
from dataclasses import dataclass, field
from typing import TypeGuard

from jaxplace._dry_run.source import modules, work
from jaxplace._dry_run.source.modules import Module

_DEEPEST = 4  # Nested calls that a value is followed into.
_METADATA = {"shape", "dtype", "size", "ndim", "nbytes", "sharding"}
# These functions return an integer, a float or a mask, whatever they are given.
_TO_INTEGERS = {"int", "round", "ceil", "floor"}
_TO_INTEGERS |= {"argmax", "argmin", "argsort", "count_nonzero", "searchsorted"}
_TO_FLOATS = {"float", "mean", "exp", "log", "sqrt", "str", "format", "repr"}
_TO_MASKS = {"bool", "isfinite", "isnan", "isinf", "isclose", "any", "all"}
# The sizes of their results depend on the values of their arguments.
_SELECTING = {"nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract", "bincount"}
# They take a shape or a size, from this argument on.
_SHAPING = dict.fromkeys(("zeros", "ones", "empty", "eye", "arange", "identity", "ShapeDtypeStruct"), 0)
_SHAPING |= dict.fromkeys(("normal", "uniform", "randint", "split", "tile", "repeat", "pad", "top_k"), 1)
_SHAPING |= {"broadcast_to": 1, "one_hot": 1, "resize": 1, "reshape": 0, "linspace": 2, "full": 0}
_SHAPE_KEYWORDS = {"shape", "size", "length", "num", "num_segments", "num_classes", "features", "minlength"}
# A function with such a name, or an argument with such a name, is taken to make something of that size.
_BUILDERS = re.compile("^[A-Z]|alloc|^init|^make|^build|^create")
_SIZES = re.compile("size|len|dim|capacity|^num|^n_|^max|count|width|hidden")
# These pass an integer on, and make no shape of it.
_PASSING = {"max", "min", "abs", "sum", "list", "tuple", "sorted", "asarray", "array", "astype", "range"}
_PASSING |= {"enumerate", "zip", "isinstance", "dict", "map", "stack", "concatenate", "get", "squeeze"}


class Kind(enum.IntEnum):
    """The type of a doubtful value, in order of how readily it can decide a shape."""

    FLOAT = 1
    MASK = 2
    INTEGER = 3


@dataclass
class Reach:
    """The tests, shapes and calls that a value decides, and whether its function returns it."""

    tests: set[ast.expr | ast.stmt] = field(default_factory=set)  # Each `if`, `while` or `assert` it decides.
    shapes: list[ast.expr] = field(default_factory=list)  # The expressions whose sizes it decides.
    passed: list[ast.expr] = field(default_factory=list)  # Calls of other modules' code, given an integer.
    returned: Kind | None = None
    returned_at: set[int] | None = None  # Its positions in a tuple that is returned. None for all of it.


def from_expression(
    module: Module, source: ast.expr | ast.stmt, kind: Kind, positions: set[int] | None = None
) -> Reach:
    """Follow the value of one expression. If that is a tuple, `positions` says which of its parts count."""
    flow = _Flow(module, {}, source, kind, positions)
    statement = next(n for n in (source, *module.ancestors(source)) if isinstance(n, ast.stmt | ast.Lambda))
    if isinstance(statement, ast.Lambda):
        flow.reach.returned = flow.kind_of(statement.body)
        return flow.reach
    if kind is not Kind.FLOAT and _takes_a_shape(source, kind):
        flow.reach.shapes.append(source)
    flow.run([statement, *module.what_follows(statement)])
    flow.visit_other_functions(module.scope_of(statement))
    return flow.reach


def _takes_a_shape(source: ast.expr | ast.stmt, kind: Kind) -> TypeGuard[ast.expr]:
    """Return whether the expression that read a value did so for a shape, as `np.zeros(count)` does."""
    if isinstance(source, ast.Subscript):
        return kind is Kind.MASK or isinstance(source.slice, ast.Slice)
    return isinstance(source, ast.Call) and getattr(source.func, "attr", "") in (*_SHAPING, *_SELECTING)


def from_names(module: Module, after: ast.stmt, names: dict[str, Kind]) -> Reach:
    """Follow the values that some variables have after a statement."""
    flow = _Flow(module, dict(names))
    flow.run([statement for statement in module.what_follows(after) if statement.lineno > after.lineno])
    return flow.reach


class _Flow:
    """A taint analysis of one function, which tracks the variables that depend on the value."""

    def __init__(
        self,
        module: Module,
        names: dict[str, Kind],
        source: ast.AST | None = None,
        kind: Kind = Kind.FLOAT,
        positions: set[int] | None = None,
    ) -> None:
        self.reach = Reach()
        self._module = module
        self._names = names
        self._source = source
        self._kind = kind
        self._positions = positions
        self._entered: set[ast.AST] = set()

    def run(self, statements: list[ast.stmt], is_certain: bool = True) -> None:
        """Walk some statements. If they are certain to run, an assignment clears a variable."""
        for statement in statements:
            self._statement(statement, is_certain)

    def visit_other_functions(self, scope: modules.Scope) -> None:
        """Walk the functions that can see a tracked variable: a global, a closure's or `self.x`."""
        for definitions in self._module.functions.values():
            for function in definitions:
                is_inside = scope in self._module.ancestors(function)
                visible = {n: k for n, k in self._names.items() if is_inside or n.startswith("self.")}
                if visible and function is not scope:
                    self._enter(function, visible, {})

    def _enter(
        self, function: ast.FunctionDef, visible: dict[str, Kind], given: dict[str, Kind]
    ) -> Kind | None:
        """Walk a function's body with these variables and arguments, and return the kind of its result."""
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        inner = _Flow(self._module, {n: k for n, k in visible.items() if n not in parameters} | given)
        inner._entered = self._entered | {function}
        if function not in self._entered and len(self._entered) < _DEEPEST:
            inner.run(function.body)
        self.reach.tests |= inner.reach.tests
        self.reach.shapes += inner.reach.shapes
        self.reach.passed += inner.reach.passed
        return inner.reach.returned

    def _statement(self, node: ast.stmt, is_certain: bool) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return
        if isinstance(node, ast.If | ast.While | ast.Assert):
            if self.kind_of(node.test) or node is self._source:
                self.reach.tests.add(node)
                self._control(node)
        elif isinstance(node, ast.For):
            self._assign(node.target, self.kind_of(node.iter), is_certain=False)
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign_value(target, node.value, is_certain)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value:
            self._assign(
                node.target, self.kind_of(node.value), isinstance(node, ast.AnnAssign) and is_certain
            )
        elif isinstance(node, ast.Return) and node.value:
            self._return(node.value)
        elif isinstance(node, ast.Expr):
            self.kind_of(node.value)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._statement(child, is_certain and isinstance(node, ast.With))
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                self.run(child.body, is_certain=False)

    def _control(self, branch: ast.If | ast.While | ast.Assert) -> None:
        """Follow a decided `if` to the counters, flags and exits under it, as in early stopping."""
        if not isinstance(branch, ast.If):
            return
        for node in modules.walk_in_scope([*branch.body, *branch.orelse]):
            if isinstance(node, ast.AugAssign):
                self._assign(node.target, Kind.FLOAT, is_certain=False)
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
                self._assign(node.targets[0], Kind.FLOAT, is_certain=False)
            elif isinstance(node, ast.If) and work.leaves_loop(node.body):
                self.reach.tests.add(node)

    def _return(self, value: ast.expr) -> None:
        parts = value.elts if isinstance(value, ast.Tuple) else [value]
        kinds = [self.kind_of(part) for part in parts]
        if kind := _strongest(*kinds):
            self.reach.returned = _strongest(kind, self.reach.returned)
            if isinstance(value, ast.Tuple):
                self.reach.returned_at = {position for position, kind in enumerate(kinds) if kind}

    def _assign_value(self, target: ast.expr, value: ast.expr, is_certain: bool) -> None:
        """Track an assignment, matching the parts of a tuple to their targets."""
        if not isinstance(target, ast.Tuple):
            self._assign(target, self.kind_of(value), is_certain)
            return
        if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            kinds = [self.kind_of(part) for part in value.elts]
        else:
            kind = self.kind_of(value)
            kinds = [kind] * len(target.elts)
            if value is self._source and self._positions is not None:
                for position in set(range(len(kinds))) - self._positions:
                    kinds[position] = None
        for part, kind in zip(target.elts, kinds, strict=True):
            self._assign(part, kind, is_certain)

    def _assign(self, target: ast.expr, kind: Kind | None, is_certain: bool) -> None:
        """Track a target as having this kind, or stop tracking it if it is certainly overwritten."""
        if isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(part, kind, is_certain)
        elif isinstance(target, ast.Subscript | ast.Starred):
            self._assign(target.value, kind, is_certain=False)
        elif kind:
            self._names[ast.unparse(target)] = kind
        elif is_certain:
            self._names.pop(ast.unparse(target), None)

    def kind_of(self, node: ast.AST) -> Kind | None:
        """Return an expression's kind if it depends on the value, and note the shapes and tests inside it."""
        if node is self._source:
            return self._kind
        if isinstance(node, ast.Attribute) and node.attr in _METADATA:
            return None
        if isinstance(node, ast.Name | ast.Attribute) and (kind := self._names.get(ast.unparse(node))):
            return kind
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Subscript):
            return self._subscript(node)
        if isinstance(node, ast.IfExp) and self.kind_of(node.test):
            self.reach.tests.add(node)
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp):
            for loop in node.generators:
                self._assign(loop.target, self.kind_of(loop.iter), is_certain=False)
                if any(map(self.kind_of, loop.ifs)):
                    self.reach.shapes.append(node)
        kind = _strongest(*map(self.kind_of, ast.iter_child_nodes(node)))
        if kind and isinstance(node, ast.NamedExpr):
            self._assign(node.target, kind, is_certain=False)
        if kind and isinstance(node, ast.Compare):
            is_identity = isinstance(node.ops[0], ast.Is | ast.IsNot)
            return None if is_identity else Kind.MASK
        is_fraction = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
        return Kind.FLOAT if kind and (is_fraction or isinstance(node, ast.JoinedStr)) else kind

    def _subscript(self, node: ast.Subscript) -> Kind | None:
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for index in indices:
            kind = self.kind_of(index)
            if kind is Kind.MASK or (kind and isinstance(index, ast.Slice)):
                self.reach.shapes.append(node)
        return self.kind_of(node.value)

    def _call(self, node: ast.Call) -> Kind | None:
        """Return the kind of a call's result, and note the call if the value may decide a shape in it."""
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        owner = self.kind_of(node.func.value) if isinstance(node.func, ast.Attribute) else None
        positional = [self.kind_of(argument) for argument in node.args]
        keywords = {keyword.arg or "": self.kind_of(keyword.value) for keyword in node.keywords}
        given = _strongest(*positional, *keywords.values())
        kind = _strongest(owner, given)
        if kind is None or name == "len":
            return None
        first_size = _SHAPING.get(name, len(positional))
        if name == "reshape" and ast.unparse(node.func) in ("np.reshape", "jnp.reshape"):
            first_size = 1
        sizes = [*positional[first_size:], *map(keywords.get, _SHAPE_KEYWORDS)]
        if name == "full":
            sizes = sizes[:1]  # Its second argument is the fill value.
        is_selecting = name in _SELECTING or (name == "where" and len(positional) == 1)
        if is_selecting or Kind.INTEGER in sizes:
            self.reach.shapes.append(node)
            return None
        if name in ("append", "extend", "add") and isinstance(node.func, ast.Attribute):
            self._assign(node.func.value, given, is_certain=False)
        elif given and name in self._module.functions:
            return self._call_own(self._module.functions[name][-1], positional, keywords)
        if name in _TO_INTEGERS or (name == "sum" and kind is Kind.MASK):
            return Kind.INTEGER
        if name in _TO_FLOATS:
            return Kind.FLOAT
        if name in _TO_MASKS:
            return Kind.MASK
        if given is Kind.INTEGER and name not in _PASSING and not work.is_harmless(name):
            is_size = any(kind and _SIZES.search(keyword) for keyword, kind in keywords.items())
            if is_size or _BUILDERS.search(name):
                self.reach.shapes.append(node)
            else:
                self.reach.passed.append(node)
            return None
        return kind

    def _call_own(
        self, function: ast.FunctionDef, positional: list[Kind | None], keywords: dict[str, Kind | None]
    ) -> Kind | None:
        """Follow the value into a function of this module, and return the kind of its result."""
        parameters = [
            node.arg for node in (*function.args.posonlyargs, *function.args.args) if node.arg != "self"
        ]
        given = dict(zip(parameters, positional, strict=False)) | keywords
        return self._enter(function, {}, {name: kind for name, kind in given.items() if kind})


def _strongest(*kinds: Kind | None) -> Kind | None:
    return max(filter(None, kinds), default=None)
