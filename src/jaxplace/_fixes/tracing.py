"""Shows that code which ran eagerly gives the same results once it is traced, and that trace is kept.

That takes three things besides purity. Only JAX arrays go in and out, since `jit` would turn any other number
into one of 32 bits. What the code reads from around it never changes. And it has no branch, so that the dry
run of the edited program takes its only path.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxplace._fixes.case import Case
from jaxplace._fixes.purity import Code, at
from jaxplace._source.module import Module
from jaxplace._source.tree import CALLABLES, COMPREHENSIONS, Loop, last_name, run_by, start

_GIVES_ARRAYS = re.compile(
    r"jax\.(numpy\.(?!shape|ndim|size|dtype|[fi]info|result_type|is(subdtype|scalar)|float|u?int)\w+"
    r"|(numpy\.(linalg|fft)|random|nn|lax|scipy)\..*|device_put)|optax\.apply_updates"
)
_TRANSFORMS = ("jax.grad", "jax.value_and_grad", "jax.jit", "jax.vmap")
_UNCHANGING = re.compile(r"(jax(?!\.(tree|new_ref))|optax|flax\.linen|math|numpy$|functools$)\b")
_GIVES_OTHER_VALUES = ("item", "tolist", "tobytes", "devices")  # Methods of an array.
_MOST_VALUES = 150  # That are followed. Each takes three frames of the stack.
_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.Try, ast.Match, ast.Assert)


def doubt(case: Case, reached: Sequence[Code], crossing: Iterable[Code], own: set[ast.Name]) -> str:
    """Return a clause that says why the results may differ, or "" if they cannot.

    `crossing` are the values that go in and out, and `own` the names that become the function's variables.
    """
    for module, value in crossing:
        if not is_array(module, value):
            return f"`{ast.unparse(value)}` may hold more than JAX arrays, and `jit` passes only those"
    for module, root in reached:
        for node in ast.walk(root):
            if isinstance(node, _BRANCHES) or (isinstance(node, COMPREHENSIONS) and node.generators[-1].ifs):
                return f"{at(module, node)} has a branch, which may need an array's value"
        for name in free_names(module, root):
            if name not in own and not is_constant(case, module, name):
                return f"{at(module, name)} reads `{name.id}`, and compiled code would not see it change"
    return ""


def free_names(module: Module, code: ast.AST) -> Iterator[ast.Name]:
    """Yield the variables that some code reads, but for those of its own functions and comprehensions."""
    for name in sorted((node for node in ast.walk(code) if isinstance(node, ast.Name)), key=start):
        if isinstance(name.ctx, ast.Load) or isinstance(module.parent(name), ast.AugAssign):
            bindings = module.names.variable(name)
            homes = (module.parent(b) if isinstance(b, ast.arg) else module.scope(b) for b in bindings)
            if not bindings or not all(home is code or module.contains(code, home) for home in homes):
                yield name


def is_constant(case: Case, module: Module, name: ast.Name) -> bool:
    """Return whether a name is bound once at most, to something that cannot change."""
    bindings = module.names.variable(name)
    if len(bindings) != 1:
        return not bindings or bool(module.qualified(name))
    attributes = [node for each in case.imported_modules() for node in each.all(ast.Attribute)]
    assigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    is_set_from_outside = name.id in assigned and module.scope(bindings[0]) is module.root
    if is_set_from_outside or _may_run_again(module, bindings[0], name.id):
        return False
    origin = module.origin(name)
    if isinstance(origin, (ast.Constant, *CALLABLES)) or module.number(name) is not None:
        return True
    if is_array(module, name, lone=True) or _UNCHANGING.match(
        module.qualified(name) or module.callee(origin)
    ):
        return True
    # The command's options change only if some code sets an attribute.
    return (
        last_name(getattr(origin, "func", origin)) == "parse_args"
        and not assigned
        and not case.mentions(r"setattr|vars\(|__dict__")
    )


def _may_run_again(module: Module, binding: ast.AST, name: str) -> bool:
    """Return whether a binding is in a loop, or in a function that is not its variable's own."""
    function = module.function(binding)
    declarations: list[ast.Global | ast.Nonlocal] = [*module.all(ast.Global), *module.all(ast.Nonlocal)]
    return any(isinstance(owner, Loop) for owner, _ in module.around(binding)) or any(
        name in each.names and module.function(each) is function for each in declarations
    )


def is_array(module: Module, node: ast.AST, lone: bool = False) -> bool:
    """Return whether a value is certainly a JAX array or, unless it must be `lone`, a pytree of them."""
    return _Arrays(module).all_are([node], lone)


class _Arrays:
    """Follows values back to JAX. One that is carried round a loop is taken to stay what it was at first."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._assumed: set[tuple[ast.AST, bool]] = set()
        self._refuted: set[tuple[ast.AST, bool]] = set()

    def all_are(self, nodes: Iterable[ast.AST] | None, lone: bool) -> bool:
        answers = [self._remembered(node, lone) for node in nodes or ()]
        return bool(answers) and all(answers)

    def _remembered(self, node: ast.AST, lone: bool) -> bool:
        key = node, lone
        if key not in self._assumed and key not in self._refuted:
            before = set(self._assumed)
            self._assumed.add(key)
            if len(before) > _MOST_VALUES or not self._is_array(node, lone):
                self._assumed = before  # What was shown meanwhile may have rested on this.
                self._refuted.add(key)
        return key in self._assumed

    def _is_array(self, node: ast.AST, lone: bool) -> bool:
        module = self._module
        match node:
            case ast.Name(ctx=ast.Load()):
                return self.all_are(module.names.reaching(node.id, node), lone)
            case ast.Name():
                statement = module.statement(node)
                if isinstance(statement, ast.AugAssign):
                    before = module.names.reaching(node.id, node)
                    return self.all_are(before, lone=True) or self.all_are([statement.value], lone=True)
                if module.assigned(node) is not node:
                    return self.all_are([module.assigned(node)], lone)
                is_unpacked = module.scope(node) is module.scope(statement)
                return (
                    isinstance(statement, ast.Assign)
                    and is_unpacked
                    and self.all_are([statement.value], False)
                )
            case ast.BinOp(left, _, right):
                return self.all_are([left], lone=True) or self.all_are([right], lone=True)
            case ast.Compare(value, [ast.Lt() | ast.Gt()]) | ast.UnaryOp(ast.USub(), value):
                return self.all_are([value], lone=True)
            case ast.Subscript(value) | ast.Attribute(value, "T"):
                return self.all_are([value], lone)
            case ast.Tuple(items) | ast.List(items):
                return not lone and self.all_are(items, lone)
            case ast.ListComp(item):
                return not lone and self.all_are([item], lone)
            case ast.Call():
                return self._gives_arrays(node, lone)
        return False

    def _gives_arrays(self, call: ast.Call, lone: bool) -> bool:
        module = self._module
        called = module.origin(call.func)
        if _GIVES_ARRAYS.fullmatch(module.callee(call)) or module.callee(called) in _TRANSFORMS:
            return True
        if isinstance(called, ast.FunctionDef):
            returns = (each for each in run_by(called.body) if isinstance(each, ast.Return))
            return self.all_are((each.value or each for each in returns), lone)
        if not isinstance(called, ast.Attribute) or called.attr in _GIVES_OTHER_VALUES:
            return False
        is_optimiser = module.callee(module.origin(called.value)).startswith("optax.")
        return is_optimiser or self.all_are([called.value], lone=True)
