"""Shows that Python code only computes, so that it means the same under one more JAX transform.

A transform hands code tracers in place of arrays, and may run it twice. A dry run shows that one path bears
that. For the other paths, all that the code can reach must be of a kind that is known to be harmless.
"""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from jaxplace._fixes.case import Case
from jaxplace._source.module import Module
from jaxplace._source.project import dotted_name
from jaxplace._source.tree import CALLABLES, COMPREHENSIONS, METADATA, last_name, run_by

Code = tuple[Module, ast.AST]

_PURE_FUNCTION = re.compile(
    r"(?!jax\.(debug|config|.*io_callback)|numpy\.random|keras\.random"
    r"|(jax\.)?numpy\.(save|load|fromfile|genfromtxt|memmap))"
    r"(jax|jaxplace|flax|equinox|haiku|keras|optax|chex|einops|numpy|math|functools|itertools|operator"
    r"|dataclasses|typing|collections)\..*"
    r"|abs|all|any|bool|callable|dict|divmod|enumerate|float|getattr|hasattr|int|isinstance|len|list|map|max|min"
    r"|pow|range|reversed|round|set|slice|sorted|str|sum|super|tuple|type|zip|\w+Error|Exception"
)
_PURE_METHOD = re.compile(  # Of arrays, of Python's collections, and of Flax's modules.
    r"all|any|argmax|argmin|argsort|astype|clip|conj|copy|cumsum|dot|flatten|max|mean|min|prod|ravel|repeat"
    r"|reshape|round|squeeze|std|sum|swapaxes|take|transpose|var|get|items|keys|values|format|startswith"
    r"|__init__|init|apply(_fn|_gradients)?|attend|make_rng|param|variable|sow|replace|_replace|(is|has)_\w+"
)
_TRANSFORM = re.compile(r"(map|scan|cond|switch|loop|grad|jit|partial|reduce|checkpoint|remat|Sequential)$")
_CHANGES_A_COLLECTION = ("append", "extend", "insert", "pop", "add", "update", "setdefault")
_NEEDS_A_VALUE = re.compile(r"bool|float|int|(numpy|math)\..*|jax\.device_get")
_GIVES_NO_ARRAY = re.compile(
    r"(numpy|math)\..*|(?!sum|abs)\w+|jax\.(default_backend|numpy\.(ndim|issubdtype))"
)
_CONSTRUCTORS = ("__init__", "__post_init__", "setup", "build")
_ENTRANCES = ("__call__", "call")


def doubt(case: Case, code: Sequence[Code], may_call_layers: bool = True, may_update: bool = False) -> str:
    """Return a clause that names a line where the code may do more than compute, or "" if there is none.

    `may_update` is for NNX's transforms, which carry out what an optimiser's or a metric's `update` does.
    """
    sources = _sources(case)
    first = [root for _, root in code if not isinstance(root, CALLABLES)]
    for module, root in reached(case, code):
        for node in ast.walk(root):
            problem = _effect(module, node, [root, *first]) or _read_of_a_tracer(module, node)
            if isinstance(node, ast.Call):
                if may_update and last_name(node.func) == "update":
                    continue
                if not sources.is_pure(module, node):
                    problem = f"calls `{ast.unparse(node.func)}`"
                elif not may_call_layers and sources.calls_unknown(module, node):
                    problem = "calls a layer whose state the transform is not given"
            if problem:
                return f"{at(module, node)} {problem}, which may go differently under a transform"
    return ""


def reached(case: Case, code: Iterable[Code]) -> Iterator[Code]:
    """Yield some code, and all the user's code that it may call."""
    sources = _sources(case)
    queue = list(dict.fromkeys(code))
    for module, root in queue:
        yield module, root
        for node in ast.walk(root):
            found = list(sources.named_by(module, node))
            if isinstance(node, ast.Call) and sources.calls_unknown(module, node):
                found += sources.callable_values
            queue += [each for each in dict.fromkeys(found) if each not in queue]


@functools.lru_cache(maxsize=1)
def _sources(case: Case) -> "_Sources":
    return _Sources(case)


def _functions_of(module: Module, call: ast.Call) -> list[ast.expr]:
    """Return what a call calls: its callee, and the functions that it is given if that is a transform."""
    callee = module.callee(call)
    given = call.args if callee.endswith(("cond", "switch", "loop")) else call.args[:1]
    return [call.func, *(given if _TRANSFORM.search(callee) else ())]


def at(module: Module, node: ast.AST) -> str:
    return "{}:{}".format(*module.source.shown(module.path.name, getattr(node, "lineno", 0)))


def has_effects(module: Module, statements: Sequence[ast.stmt]) -> bool:
    """Return whether statements themselves change anything but their own variables."""
    return any(_effect(module, node, statements) for node in run_by(statements))


def _effect(module: Module, node: ast.AST, code: Sequence[ast.AST]) -> str:
    match node:
        case ast.Global() | ast.Nonlocal() | ast.Yield() | ast.YieldFrom() | ast.Await():
            changed = None
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            changed = node.value
        case ast.AugAssign(target=changed, value=ast.List() | ast.Dict() | ast.Set() | ast.Tuple()):
            pass
        case ast.Call(func=ast.Attribute(value=changed, attr=method)) if method in _CHANGES_A_COLLECTION:
            # Optax's `update` returns a pair, and a collection's returns nothing.
            targets = getattr(module.parent(node), "targets", [])
            is_optax = method == "update" and any(isinstance(each, ast.Tuple) for each in targets)
            if module.qualified(changed) or _is_at(changed) or is_optax:
                return ""
        case _:
            return ""
    return "" if changed and _is_own(module, changed, code) else "changes something outside itself"


def _is_at(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and last_name(node.value) == "at"


def _is_own(module: Module, changed: ast.expr, code: Sequence[ast.AST]) -> bool:
    """Return whether an object is one that the code itself has made."""
    while isinstance(changed, ast.Attribute | ast.Subscript):
        changed = changed.value
    if not isinstance(changed, ast.Name):
        return False
    if changed.id == "self":
        return getattr(module.function(changed), "name", "") in _CONSTRUCTORS
    bindings = module.names.reaching(changed.id, changed)
    made = [
        module.assigned(each) for each in bindings or () if not isinstance(module.parent(each), ast.AugAssign)
    ]
    return bool(made) and all(
        (isinstance(each, (ast.List, ast.Dict, *COMPREHENSIONS)) or module.callee(each) in ("list", "dict"))
        and any(module.contains(root, each) for root in code)
        for each in made
    )


def _read_of_a_tracer(module: Module, node: ast.AST) -> str:
    """Look for Python that needs an array's value. It may have had one, on a path that runs outside `jit`."""
    read: list[ast.expr] = []
    if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
        read = [node.test]
    elif isinstance(node, ast.Call) and _NEEDS_A_VALUE.fullmatch(module.callee(node)):
        read = node.args
        if last_name(node.func) in ("asarray", "array", "device_get") and any(
            isinstance(origin, ast.arg) for each in read for origin in module.origins(each)
        ):
            return "reads an array's value"
    return "reads an array's value" if any(_is_computed(module, each) for each in read) else ""


def _is_computed(module: Module, expression: ast.AST) -> bool:
    """Return whether an expression's value comes from a call or a product that may give an array."""
    queue = [expression]
    for node in queue:
        match node:
            case ast.Attribute(attr=name) if name in METADATA:
                continue
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                continue
            case ast.Call(func=function):
                if not _GIVES_NO_ARRAY.fullmatch(module.callee(node)) and not re.match(
                    r"(is|has)_|get$|startswith", last_name(function)
                ):
                    return True
            case ast.BinOp(op=ast.MatMult()):
                return True
            case ast.Name(ctx=ast.Load()):
                local = (each for each in module.origins(node) if module.function(each) is not module.root)
                queue += [each for each in local if each not in queue]
            case ast.Name():  # One of several results, or what `+=` has changed.
                queue += [
                    each for each in [getattr(module.statement(node), "value", node)] if each not in queue
                ]
            case ast.expr():
                queue += ast.iter_child_nodes(node)
    return False


def doubt_of_results(module: Module, results: Sequence[ast.AST]) -> str:
    """Return a clause if a result may not be an array. A transform sorts a dict, and makes a number an array.

    A block's only result is what the gradient flows through, so it has arrays.
    """
    for result in results:
        for origin in module.origins(result):
            called = module.origin(origin.func) if isinstance(origin, ast.Call) else None
            if isinstance(origin, ast.Dict | ast.DictComp) or module.callee(origin) == "dict":
                return f"{at(module, origin)} gives a dict, whose keys a transform would sort"
            if isinstance(origin, ast.Tuple | ast.List):
                found = doubt_of_results(module, origin.elts) if result not in origin.elts else ""
            elif isinstance(called, ast.FunctionDef) and not module.contains(called, origin):
                found = doubt_of_returns(module, called)
            elif len(results) > 1 and ast.unparse(origin) != "None" and not _is_computed(module, origin):
                found = (
                    f"{at(module, origin)} may give a Python number, which a transform would make an array"
                )
            else:
                found = ""
            if found:
                return found
    return ""


def doubt_of_returns(module: Module, function: ast.FunctionDef) -> str:
    values = (node.value for node in run_by(function.body) if isinstance(node, ast.Return) and node.value)
    return next(filter(None, (doubt_of_results(module, [value]) for value in values)), "")


class _Sources:
    """The user's functions and classes, in every file that the program imports, by their names."""

    def __init__(self, case: Case) -> None:
        self._project = case.project
        self._modules = case.imported_modules()
        self._definitions: dict[str, list[Code]] = {}
        self._attributes: set[str] = set()
        for module in self._modules:
            definitions: list[ast.FunctionDef | ast.ClassDef] = module.all(ast.FunctionDef, ast.ClassDef)
            for node in definitions:
                self._definitions.setdefault(node.name, []).append((module, node))
            self._attributes |= {
                node.attr for node in module.all(ast.Attribute) if isinstance(node.ctx, ast.Store)
            }
            self._attributes |= {last_name(node.target) for node in module.all(ast.AnnAssign)}
        # What a call of a parameter or an attribute may reach.
        self.callable_values = [each for name in _ENTRANCES for each in self._definitions.get(name, ())]
        for module in self._modules:
            uses: list[ast.expr] = module.all(ast.Name, ast.Attribute, ast.Lambda)
            for use in (use for use in uses if self._is_handed_on(module, use)):
                self.callable_values += [
                    each for each in self.named_by(module, use) if isinstance(each[1], CALLABLES)
                ]

    def _is_handed_on(self, module: Module, node: ast.expr) -> bool:
        """Return whether a value is stored or given to the user's own code, and not just to a library."""
        owner, field = module.slot(node)
        if isinstance(owner, ast.keyword):
            owner = module.parent(owner)
        if isinstance(owner, ast.Call):
            return field != "func" and last_name(owner.func) in (*self._definitions, "partial", "append")
        return field != "decorator_list" and not isinstance(owner, ast.Attribute | ast.Assign)

    def _is_users(self, module: Module, node: ast.AST) -> bool:
        """Return whether a name is imported from one of the user's files."""
        while isinstance(node, ast.Attribute):
            node = node.value
        aliases = (each for each in module.origins(node) if isinstance(each, ast.alias))
        return any(self._project.find(module, dotted_name(module, alias))[0] for alias in aliases)

    def named_by(self, module: Module, node: ast.AST) -> Iterator[Code]:
        """Yield the user's code that a name may stand for. Of a class, that is how it is made and called."""
        found: list[Code] = []
        for origin in module.origins(node) if isinstance(node, ast.Name | ast.Attribute | ast.Lambda) else ():
            if isinstance(origin, (*CALLABLES, ast.ClassDef)):
                found.append((module, origin))
            elif isinstance(origin, ast.Call) and module.slot(node)[1] == "func":
                found.append((module, origin))  # As `jax.vmap(f)` or `Layer()`, which is called later.
            else:
                found += self._defined(module, origin)
        for home, each in found:
            if isinstance(each, ast.ClassDef):
                yield from ((home, base) for base in each.bases)
                yield from (
                    (home, m) for m in each.body if getattr(m, "name", "") in (*_CONSTRUCTORS, *_ENTRANCES)
                )
            else:
                yield home, each

    def _defined(self, module: Module, node: ast.AST) -> list[Code]:
        """Return the definitions that an import or an attribute may be, going by its name alone."""
        if isinstance(node, ast.alias | ast.Attribute) and self._is_users(module, node):
            return self._definitions.get(last_name(node) or getattr(node, "name", ""), [])
        if isinstance(node, ast.Attribute) and not module.qualified(node):
            named = self._definitions.get(node.attr, [])
            return [(home, each) for home, each in named if isinstance(home.parent(each), ast.ClassDef)]
        return []

    def calls_unknown(self, module: Module, call: ast.Call) -> bool:
        return any(self._is_unknown(module, each) for each in _functions_of(module, call))

    def _is_unknown(self, module: Module, function: ast.expr) -> bool:
        """Return whether a callee is a value, such as a layer, and not a function or method that is named."""
        if isinstance(
            function, ast.Call
        ):  # As in `nn.Dense(8)(x)`. What that is given is looked at by itself.
            return not (module.callee(function) or isinstance(module.origin(function.func), ast.ClassDef))
        if isinstance(function, ast.Attribute) and not module.qualified(function):
            return function.attr in (*self._attributes, "apply", "apply_fn", "init")
        return not all(
            isinstance(each, (*CALLABLES, ast.ClassDef, ast.alias)) or module.qualified(each)
            for each in module.origins(function)
        )

    def is_pure(self, module: Module, call: ast.Call) -> bool:
        """Return whether a call is harmless, provided that the user's code behind it is."""
        function = call.func
        if self._is_users(module, function):
            return any(self._defined(module, each) for each in module.origins(function))
        if name := module.qualified(function):
            return bool(_PURE_FUNCTION.fullmatch(name))
        if not isinstance(function, ast.Attribute):
            return True
        return (
            function.attr in (*self._definitions, *self._attributes, *_CHANGES_A_COLLECTION)
            or bool(_PURE_METHOD.fullmatch(function.attr))
            or _is_at(function.value)
            or last_name(function.value) == "rngs"
        )
