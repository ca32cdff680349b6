"""Finds the arguments of a step that some path of the program would need after their donation.

A run shows only the paths that it takes: it may never roll back after a NaN, or find a new best loss. So this
goes through all of them, and marks what each call of the step would delete. An argument can be donated if no
path reads such a mark, and none leaves one where a library that is not known here could read it.
"""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._model.programs import Argument, Program
from jaxplace._source.heap import ITEMS, NOTHING, SHARES, Deleted, Scope, Thing, TooLargeError, Value
from jaxplace._source.module import Module, remembered
from jaxplace._source.paths import CLASS, Arguments, Function, Import, Paths
from jaxplace._source.project import Project
from jaxplace._source.tree import FUNCTIONS, argument, end, last_name

EQUINOX_JIT = "equinox.filter_jit"
JITS = ("jax.jit", "jax.pmap", "jax.experimental.pjit.pjit", "flax.nnx.jit", "flax.nnx.pmap", EQUINOX_JIT)

# What libraries do with their arguments, by the names in `Thing.name`. The first pattern that matches holds.
# Any other library may keep its arguments, and read them at any time.
_RETURNS_IT = re.compile(r"jax\.(numpy\.asarray|device_put|block_until_ready|lax\.with_sharding_constraint)")
_STORES_THEM = re.compile(r"(?!optax|jax\.numpy\.\w+$).*\.(append(left)?|add|insert|put|setdefault)")
_MAY_RETURN_IT = re.compile(
    r"jax\.(numpy|lax)\.(astype|reshape|ravel|squeeze|transpose|broadcast_to|stop_\w+)"
)
_COMPUTES = re.compile(
    r"(numpy|optax|orbax|chex|einops|math|time|logging|absl|pickle|json|argparse|os|sys|pathlib)\..*"
    r"|jax\.(numpy|lax|nn|random|scipy|debug|sharding)\.[\w.]+|jax\.(device_get|eval_shape)|copy\.deepcopy"
    r"|(flax|equinox)\.(\w+\.)?([A-Z](?!rozenDict|tate)\w+|apply_updates|clone|tree_serialise_leaves)"
    r"|flax\.(training\.checkpoints\.save_checkpoint|serialization\.to_bytes)"
    r"|(jax|flax|equinox|haiku)\..*\)"  # A layer, or a transformed function.
    r"|builtins\.(abs|bool|float|format|hasattr|int|isinstance|len|open|print|range|repr|round|str|sum)"
    r"|(jax|flax|equinox|haiku|builtins)\..*\.(init|apply|apply_fn|item|tolist|compute|sum|mean|std|var|m[ia][nx]|any|all)"
)
_MAY_RETURN_THEM = re.compile(
    r"(builtins|collections|contextlib|copy|dataclasses|functools|itertools|operator|tqdm|types|typing"
    r"|jax|jaxplace|flax|equinox|haiku)\..*"
)
_HAS_NO_ARRAYS = re.compile(
    r"(numpy|math|argparse|absl|os|sys|jax\.sharding)\..*|builtins\.(\w+|(bool|float|int|len|str)\(\))"
    r"|optax\.(?!.*(update|tree))[\w.]+\(\)|.*\.apply"
)
_MADE = "jax.numpy.made()"  # By a jitted function other than the step, such as one that makes the model.
_NNX_MODULE = re.compile(rf"flax\.nnx\.(merge|[A-Z])|{re.escape(_MADE)}")


class Need(NamedTuple):
    """A line at which an old value may be read."""

    file: str
    line: int
    is_certain: bool  # Otherwise the source does not show whether it is.


@dataclass(eq=False, kw_only=True)
class _Jitted(Thing):
    node: ast.AST  # The call or the decorator that made it.
    function: Value


def needs(
    project: Project, module: Module, line: int, program: Program, jit: ast.AST | None = None
) -> dict[str, Need]:
    """Return the parameters of the step at a line that are not shown to be free to donate.

    Donation is written at the `jit`, so its other calls count too. If `jit` is given, the line must call it.
    """
    leaves = [leaf for leaf in program.arguments if not leaf.donated]
    unknown = dict.fromkeys((leaf.parameter for leaf in leaves), Need(str(module.path), line, False))
    site = _call_at(module, line, program.function, leaves)
    if site is None:
        return unknown
    found: dict[str, Need] = {}
    with contextlib.suppress(TooLargeError, RecursionError):
        paths = _Donating(project, site, program, {jit} if jit else set(), found)
        paths.run(module)
        if paths.called_elsewhere & paths.jits:
            _Donating(project, site, program, paths.jits, found).run(module)
        if paths.called_at_site == {jit} or (jit is None and paths.called_at_site):
            return found
    return unknown | found


def _call_at(module: Module, line: int, function: str, leaves: Sequence[Argument]) -> ast.Call | None:
    """Return the call on a line that is most likely the step's. A trace records no column."""

    def likelihood(call: ast.Call) -> tuple[bool, bool, int]:
        is_jitted = any(module.callee(origin) in JITS for origin in module.origins(call.func))
        passed = sum(argument(call, leaf.parameter, leaf.position) is not None for leaf in leaves)
        return is_jitted or last_name(call.func) == function, not module.callee(call), passed

    calls = [call for call in module.all(ast.Call) if call.lineno <= line <= end(call)[0]]
    return max(calls, key=likelihood, default=None)


@remembered(unknown=[])
def _free_variables(module: Module, function: ast.AST) -> list[ast.Name]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    bindings = {name: module.names.reaching(name.id, name) or () for name in names}
    return [name for name in bindings if not all(module.contains(function, each) for each in bindings[name])]


class _Donating(Paths):
    """Goes through the program as if its step donated these arguments."""

    def __init__(
        self,
        project: Project,
        site: ast.Call,
        program: Program,
        jits: set[ast.AST],
        found: dict[str, Need],
    ) -> None:
        super().__init__(project)
        self.jits = jits
        self.called_at_site: set[ast.AST | None] = set()
        self.called_elsewhere: set[ast.AST] = set()
        self._site = site
        self._parameters = {leaf.parameter: leaf for leaf in program.arguments if not leaf.donated}
        library = program.site.library
        self._is_nnx = library is not None and library.module.startswith("flax.nnx.")
        self._found = found
        self._outside = Thing()  # Its fields are what unknown code was given, by the line that gave it.
        self._seen: set[ast.AST] = set()

    def run(self, module: Module) -> None:
        for each in filter(None, [self.project.main(), module]):
            self.load(each)
        # A library may call a function that calls the step, as `app.run(main)` does.
        for each, top in list(self.modules.items()):
            for call in [self._site] * (each is module) + each.calls_named(last_name(self._site.func) or "?"):
                around = [owner for owner, _ in each.above(call) if isinstance(owner, FUNCTIONS)]
                for function in reversed(around):
                    if call not in self._seen:
                        self.scopes = [top]
                        if function is not around[-1]:  # What it closes over is not known.
                            self._doubt_all(function)
                        given = frozenset([Thing()])
                        self._leave_outside(given, function)
                        callee = frozenset([Function(node=function, scope=top)])
                        self.use(self.call(callee, Arguments([], {}, given), function), function)

    def use(self, value: Value, node: ast.AST) -> None:
        self._report(self._reachable(value), self._need(node))

    def _need(self, node: ast.AST) -> Need:
        return Need(str(self.scopes[-1].module.path), getattr(node, "lineno", 0), True)

    def _report(self, things: dict[Thing, bool], need: Need) -> None:
        for thing, is_certain in things.items():
            if isinstance(thing, Deleted):
                new = need._replace(is_certain=need.is_certain and is_certain and thing.is_certain)
                if new.is_certain > self._found.setdefault(thing.parameter, new).is_certain:
                    self._found[thing.parameter] = new

    def _reachable(self, value: Value) -> dict[Thing, bool]:
        """Return the contents of objects, with all that the functions among them can see."""
        found = self.heap.contents(value)
        functions = [thing for thing in found if isinstance(thing, Function)]
        for function in functions:
            new = self.heap.contents(self._captured(function)).keys() - found.keys()
            found |= dict.fromkeys(new, False)
            functions += [thing for thing in new if isinstance(thing, Function)]
        return found

    def _captured(self, function: Function) -> Iterator[Thing]:
        module = function.scope.module
        for name in _free_variables(module, function.node):
            home = self.home(name.id, function.scope)
            parent = module.parent(name)
            for thing in self.heap.get(home, name.id) if home else ():
                is_object = isinstance(parent, ast.Attribute) and CLASS in self.heap.fields(thing)
                yield from self.heap.get(thing, last_name(parent)) if is_object else [thing]

    def _leave_outside(self, value: Value, node: ast.AST) -> None:
        """Note that unknown code was given these objects, and so may read them after any later step."""
        self.heap.add(self._outside, self._need(node)._replace(is_certain=False), value)

    def call_library(self, callee: Thing, arguments: Arguments, node: ast.AST) -> Value:
        name = callee.name
        first = arguments.passed("fun", 0)
        if isinstance(callee, _Jitted) or node is self._site:
            return self._call_jitted(callee, arguments, node)
        if name == "functools.partial" or (name in JITS and not first):
            function = frozenset([callee]) if name in JITS else first
            return self.partial(function, arguments._replace(positional=arguments.positional[1:]))
        if name in JITS:
            return frozenset([_Jitted(name, node=node, function=first)])
        if name == "flax.nnx.update":
            state = arguments.passed("state", 1)
            self.use(state, node)
            for model, is_part in self.heap.contents(first).items():
                if is_part and (model in first or _NNX_MODULE.match(model.name)):
                    self.heap.set(model, SHARES, state)
            return NOTHING
        receiver = frozenset([callee.owner or callee]) if not isinstance(callee, Import) else NOTHING
        given = self._reachable(arguments.all | receiver)
        self._report(given, self._need(node))
        if any(isinstance(each, _Jitted) and each.node in self.jits for each in given):
            self._doubt_all(node)  # The library may call the step with anything.
        return self._result(name, receiver, arguments, node)

    def _result(self, name: str, receiver: Value, arguments: Arguments, node: ast.AST) -> Value:
        """Return what a library's function returns, and take note of what it keeps."""
        first = arguments.passed("x", 0)
        shared = arguments.all | receiver
        if _RETURNS_IT.fullmatch(name):
            return first
        if _STORES_THEM.fullmatch(name) and receiver:
            self.heap.store(receiver, ITEMS, arguments.all)
        elif re.fullmatch(r"jax\.tree(_util)?\.(tree_)?map\w*", name):
            leaves = self.heap.sharing(arguments.all - first)
            shared = self.call(first, Arguments([leaves], {}, leaves), node)
        elif name in ("flax.nnx.split", "equinox.partition"):  # The parts share nothing with each other.
            parts = self.heap.sharing(NOTHING, f"{name}()")
            self.heap.store(first, SHARES, parts)
            return parts
        elif _COMPUTES.fullmatch(name) and not _MAY_RETURN_IT.fullmatch(name):
            shared = NOTHING
        elif _MAY_RETURN_THEM.fullmatch(name):
            self.heap.store(first if name == "builtins.setattr" else receiver, SHARES, arguments.all)
        else:
            self._leave_outside(arguments.all, node)
        return self.heap.sharing(shared, f"{name}()")

    def _doubt_all(self, node: ast.AST) -> None:
        """Note that code which cannot be followed may need any of the parameters."""
        for parameter in self._parameters:
            self._found.setdefault(parameter, self._need(node)._replace(is_certain=False))

    def _call_jitted(self, callee: Thing, arguments: Arguments, node: ast.AST) -> Value:
        self._seen.add(node)
        self.use(arguments.all | {callee}, node)
        jit = callee.node if isinstance(callee, _Jitted) else None
        if isinstance(callee, _Jitted):  # Its trace keeps the arrays that it closes over.
            functions = frozenset(each for each in callee.function if isinstance(each, Function))
            self.heap.add(callee, SHARES, frozenset(self._reachable(functions)) - functions)
            if any(isinstance(each, _Jitted) and each.node in self.jits for each in callee.function):
                self._doubt_all(node)
        if node is self._site:
            self.called_at_site.add(jit)
            self.jits |= {jit} if jit else set()
        elif jit and jit not in self.jits:
            self.called_elsewhere.add(jit)
        if node is self._site or jit in self.jits:
            self._donate(arguments, self._is_nnx or callee.name.startswith("flax.nnx."), node)
            return frozenset([Thing("jax.numpy.result()")])
        return frozenset([Thing(_MADE)])

    def _donate(self, arguments: Arguments, is_nnx: bool, node: ast.AST) -> None:
        """Mark all that a call of the step deletes."""
        donated: dict[Thing, Deleted] = {}
        modules: list[Thing] = []
        for parameter, leaf in self._parameters.items():
            value = arguments.passed(parameter, leaf.position)
            if leaf.path == parameter:
                self._separate_copies(value)
            others = [
                each for each in (*arguments.positional, *arguments.named.values()) if each is not value
            ]
            beside = self.heap.contents(NOTHING.union(*others))
            inside = self.heap.contents(value)
            if is_nnx and any(_NNX_MODULE.match(each.name) for each in inside):
                beside = {}  # NNX passes what its modules share once.
                modules += (each for each in value if not each.name.startswith("flax.nnx.state"))
            for thing, is_certain in inside.items():
                if _may_hold_arrays(thing):
                    mark = Deleted(parameter=parameter, is_certain=is_certain and not is_nnx)
                    if is_certain or thing not in donated:
                        donated[thing] = mark
                    if thing in beside and (is_certain or beside[thing]):  # XLA refuses one array twice.
                        self._report({mark: beside[thing]}, self._need(node))
        self.heap.delete(donated)
        self.may_exit(ast.Raise)
        for module in filter(donated.__contains__, modules):  # NNX puts the new arrays into the same objects.
            renewed = Thing("flax.nnx.Module()")
            self.heap.set(renewed, CLASS, self.heap.fields(module).get(CLASS, NOTHING))
            self.heap.replace({donated[module]: renewed})
        for need, value in self.heap.fields(self._outside).items():
            assert isinstance(need, Need)
            self._report(self._reachable(value), need)

    def _separate_copies(self, arrays: Value) -> None:
        """Take note that these are plain arrays. Their `copy()` shares nothing, though a dict's does."""
        for thing, fields in list(self.heap.objects.items()):
            if thing.name.endswith(".copy()") and (thing in arrays or fields.get(SHARES, NOTHING) <= arrays):
                self.heap.set(thing, SHARES, NOTHING)


def _may_hold_arrays(thing: Thing) -> bool:
    is_code = isinstance(thing, Function | Import | Scope | _Jitted | Deleted)
    return not is_code and not _HAS_NO_ARRAYS.fullmatch(thing.name)
