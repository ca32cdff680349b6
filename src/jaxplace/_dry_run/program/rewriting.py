"""Rewrites a module so that its loops, tests and calls report to the dry run.

What is added changes nothing until a loop is cut short or a value is made up. Lines and columns stay as they
were, so tracebacks and findings point at the user's own text.
"""

import ast
import warnings
from types import CodeType
from typing import TypeGuard, TypeVar

from jaxplace._dry_run.program import syntax
from jaxplace._dry_run.state import dry_run
from jaxplace._source.source import SourceError
from jaxplace._source.tree import FUNCTIONS, LOOPS, last_name, run_by

RUNTIME = "__jaxplace__"  # The builtin name under which rewritten code finds the module `runtime`.
_NOT_EVALUATED = ("annotation", "returns", "pattern", "type_params")

Node = TypeVar("Node", bound=ast.AST)


def compile_rewritten(source: bytes | str, file: str, flags: int = 0) -> CodeType | None:
    """Compile a module with the reports added, or return None if that would nest it too deeply for Python."""
    with warnings.catch_warnings(action="ignore"):  # Python has warned of the original already.
        try:
            tree = syntax.File(ast.parse(source, file))
            _Rewriter(tree, file).rewrite()
            code: CodeType = compile(tree.root, file, "exec", flags, dont_inherit=True)
            return code
        except (RecursionError, SyntaxError, SourceError):
            return None


class _Rewriter:
    """Changes a tree in place. It does not recurse, since generated code may be hundreds of levels deep."""

    def __init__(self, tree: syntax.File, file: str) -> None:
        self._tree = tree
        self._file = file
        self._left_alone = {node for root in self._roots_to_leave() for node in ast.walk(root)}
        self._wrapped: dict[ast.AST, ast.AST] = {}  # For each added node, the one whose slot it stands in.
        self._replaced: dict[ast.AST, ast.AST] = {}  # For each of those, what stands in its slot now.

    def _roots_to_leave(self) -> list[ast.AST]:
        tree = self._tree
        owners: list[ast.AST] = tree.all(ast.arg, ast.AnnAssign, ast.match_case, ast.ClassDef, *FUNCTIONS)
        fields = (getattr(owner, name, None) for owner in owners for name in _NOT_EVALUATED)
        roots: list[ast.AST] = [
            root for field in fields for root in (field if isinstance(field, list) else [field]) if root
        ]
        imports: list[ast.Import | ast.ImportFrom] = tree.all(ast.Import, ast.ImportFrom)
        numbas = {  # Numba reads a function's bytecode, and would not understand the added calls.
            alias.asname or alias.name.partition(".")[0]
            for each in imports
            for alias in each.names
            if (getattr(each, "module", None) or alias.name).startswith("numba")
        }
        for use in (name for name in tree.all(ast.Name) if name.id in numbas):
            for owner, field in tree.above(use):
                given = list(map(last_name, owner.args if isinstance(owner, ast.Call) else ()))
                roots += [owner] if field == "decorator_list" else []
                roots += [node for node in tree.all(ast.FunctionDef) if node.name in given]
        return roots

    def _all(self, *types: type[Node]) -> list[Node]:
        return [node for node in self._tree.all(*types) if node not in self._left_alone]

    def rewrite(self) -> None:
        """Add every kind of report. Where two wrap one node, the later is the outer."""
        branches: list[ast.AST] = self._all(*syntax.Branch.__args__)
        tests = {test: branch for branch in branches for test in syntax.tests_of(branch)}
        terms = {test: list(syntax.terms(test)) for test in tests}
        loops: list[ast.For | ast.AsyncFor | ast.While] = self._all(*LOOPS)
        pauses = {loop: _pauses(loop) for loop in loops}
        self._rewrite_expressions(
            tested={term.node for found in terms.values() for term in found} | set(tests)
        )
        for flag in self._tree.flags - self._left_alone:
            self._wrap(flag, "flag", f"0|{self._key(flag)}")
        self._rewrite_assignments()
        self._replace_declared()
        for test, branch in tests.items():
            self._rewrite_test(test, terms[test], branch)
        for loop, is_generator in pauses.items():
            self._rewrite_loop(loop, is_generator)
        for lookup in self._all(ast.Subscript):
            if isinstance(lookup.ctx, ast.Load) and not isinstance(lookup.slice, ast.Constant):
                _rewrite_lookup(lookup)

    def _replace_declared(self) -> None:
        """Decorate each function or class that `--data` names with `replacing(name)`."""
        definitions: list[ast.FunctionDef | ast.ClassDef] = self._all(ast.FunctionDef, ast.ClassDef)
        for node in definitions:
            outer = [
                owner.name
                for owner, _ in self._tree.above(node)
                if isinstance(owner, ast.FunctionDef | ast.ClassDef)
            ]
            if name := dry_run.declared_name(self._file, ".".join([*reversed(outer), node.name])):
                node.decorator_list.insert(0, _call("replacing", [*node.decorator_list, node][0], name))

    def _rewrite_expressions(self, tested: set[ast.expr]) -> None:
        """Rewrite `f(x)` as `callee(f)(x)`, `not x` as `decided(not x)`, and `x is True` with `truth(x)`."""
        for call in self._all(ast.Call):
            if isinstance(call.func, ast.Name | ast.Attribute) and getattr(call.func, "id", "") != "super":
                self._wrap(call.func, "callee")
        for node in self._all(ast.BoolOp, ast.UnaryOp, ast.Compare):
            is_logic = isinstance(node, ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)
            operators = getattr(node, "ops", [])
            is_search = len(operators) > 1 or any(isinstance(op, ast.In | ast.NotIn) for op in operators)
            if _is_compared_with_a_boolean(node):
                self._wrap(node.left, "truth")
                is_logic = True
            if (is_logic or is_search) and node not in tested and not self._is_in_a_test(node, tested):
                self._wrap(node, "decided")

    def _is_in_a_test(self, node: ast.AST, tested: set[ast.expr]) -> bool:
        """Return whether only `and`, `or` and `not` lie between a node and a whole test."""
        while isinstance(parent := self._tree.parent(node), ast.BoolOp | ast.UnaryOp):
            node = parent
            if node in tested:
                return True
        return False

    def _rewrite_assignments(self) -> None:
        """Rewrite `if test: x = y` with `under(keys, y)`, and `a[i] = y` with `storing(key, y)`."""
        statements: list[ast.Assign | ast.AugAssign | ast.Return] = self._all(
            ast.Assign, ast.AugAssign, ast.Return
        )
        for node in statements:
            if (value := node.value) is None:
                continue
            slots = self._tree.around(node)
            ifs = [owner for owner, field in slots if isinstance(owner, ast.If) and field != "test"]
            if ifs:
                self._wrap(value, "under", tuple(self._key(branch.test) for branch in ifs))
            target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
            if isinstance(target, ast.Subscript) and not isinstance(value, ast.Constant):
                self._wrap(value, "storing", self._key(node))
        for choice in self._all(ast.IfExp):
            for side in (choice.body, choice.orelse):
                self._wrap(side, "under", (self._key(choice.test),))

    def _rewrite_test(self, test: ast.expr, terms: list[syntax.Term], branch: ast.AST) -> None:
        """Rewrite `a and b` as `test(key, a) and test(key, b)`."""
        key = self._key(test)
        if isinstance(branch, ast.match_case) and not branch.guard:  # `case 5:` becomes `case x if x == 5:`.
            name = f"_jaxplace_{test.lineno}"
            branch.pattern = _at(branch.pattern, ast.MatchAs(None, name))
            comparison = _at(test, ast.Compare(_at(test, ast.Name(name, ast.Load())), [ast.Eq()], [test]))
            branch.guard = _call("test", test, f"0|{key}", comparison)
        elif not isinstance(test, ast.Constant):
            for position, term in enumerate(terms):
                self._wrap(term.node, "test", f"{position}|{key}")
            is_handled = any(isinstance(owner, ast.Try) for owner, _ in self._tree.around(branch))
            if isinstance(branch, ast.Assert) and not is_handled:
                waiver = _call("is_waived", test, key)
                branch.test = _at(test, ast.BoolOp(ast.Or(), [branch.test, waiver]))

    def _rewrite_loop(self, loop: ast.For | ast.AsyncFor | ast.While, is_generator: bool) -> None:
        """Put a loop inside `with Run(key)`, and have it ask that run before each iteration."""
        key = self._key(loop)
        header = loop.test if isinstance(loop, ast.While) else loop.iter
        run = _call("run_of", header, key)  # A variable would show in the program's `locals()`.
        if isinstance(loop, ast.While):
            loop.test = _at(header, ast.BoolOp(ast.And(), [_call("goes_on", header, owner=run), header]))
        else:
            loop.iter = _call(
                "over" if isinstance(loop, ast.For) else "over_async", header, header, owner=run
            )
        self._replace(
            loop, _at(loop, ast.With([ast.withitem(_call("Run", header, key, is_generator))], [loop]))
        )

    def _key(self, node: ast.AST) -> syntax.Key:
        return syntax.key(self._file, node)

    def _wrap(self, node: ast.expr, function: str, *constants: object) -> None:
        first = self._wrapped.get(node, node)
        call = _call(function, node, *constants, self._replaced.get(first, first))
        self._wrapped[call] = first
        self._replace(first, call)

    def _replace(self, node: ast.AST, new: ast.AST) -> None:
        """Put `new` in the slot that `node` first had."""
        owner, field = self._tree.slot(node)
        old = self._replaced.get(node, node)
        self._replaced[node] = new
        if isinstance(held := getattr(owner, field), list):
            held[held.index(old)] = new
        else:
            setattr(owner, field, new)


def _is_compared_with_a_boolean(node: ast.AST) -> TypeGuard[ast.Compare]:
    """Return whether a node is like `x is True` or `x is not False`."""
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=bool())]):
            return True
    return False


def _rewrite_lookup(lookup: ast.Subscript) -> None:
    """Turn the node `a[i]` itself into `item(a, i)`, as other nodes may have been put around it."""
    index = lookup.slice
    if isinstance(index, ast.Slice | ast.Tuple):  # A slice can only be written in brackets.
        slices = _at(index, ast.Attribute(_at(index, ast.Name(RUNTIME, ast.Load())), "slices", ast.Load()))
        index = _at(index, ast.Subscript(slices, index, ast.Load()))
    vars(lookup).update(vars(_call("item", lookup, lookup.value, index)))
    lookup.__class__ = ast.Call  # type: ignore[assignment]


def _pauses(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    """Return whether a loop's body yields, so that its iterations are also another loop's."""
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in run_by(loop.body))


def _call(function: str, position: ast.AST, *arguments: object, owner: ast.expr | None = None) -> ast.expr:
    """Return a call of one of `runtime`'s functions, or `owner`'s. An argument may be a constant."""
    owner = owner or _at(position, ast.Name(RUNTIME, ast.Load()))
    callee = _at(position, ast.Attribute(owner, function, ast.Load()))
    given = [x if isinstance(x, ast.expr) else _at(position, ast.Constant(x)) for x in arguments]  # type: ignore[arg-type]
    return _at(position, ast.Call(callee, given, []))


def _at(position: ast.AST, node: Node) -> Node:
    return ast.copy_location(node, position)
