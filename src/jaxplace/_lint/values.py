"""Answers the questions about a module's use of JAX that several rules ask."""

import ast
import collections
from collections.abc import Iterator

from jaxplace._lint import api
from jaxplace._source.module import Module, once, remembered
from jaxplace._source.names import MAX_CANDIDATES
from jaxplace._source.tree import CALLABLES, FUNCTIONS, argument, last_name, run_by, start

TREE_MAPS = ("jax.tree.map", "jax.tree_util.tree_map", "jax.tree_map")
_PLATFORM_OPTIONS = ("jax_platforms", "jax_platform_name")


def transformation(module: Module, node: ast.AST) -> str:
    """Return the "jax.jit" of `jax.jit`, `jax.jit(...)` or `partial(jax.jit, ...)`, and so on."""
    node = module.origin(node)
    if isinstance(node, ast.Call):
        if module.callee(node) == "functools.partial" and node.args:
            return module.qualified(node.args[0])
        return module.qualified(node.func)
    return module.qualified(node)


@remembered(unknown=False)
def is_jitted(module: Module, node: ast.AST) -> bool:
    """Return whether an expression is certainly a jitted function that runs on the accelerator."""

    def jitted(origin: ast.AST) -> bool:
        if isinstance(origin, FUNCTIONS):
            names = (transformation(module, decorator) for decorator in origin.decorator_list)
            outermost = next((name for name in names if name not in ("classmethod", "staticmethod")), "")
            return outermost in api.JITS
        if not isinstance(origin, ast.Call):
            return False
        if isinstance(origin.func, ast.Attribute) and origin.func.attr in ("lower", "compile", "trace"):
            return is_jitted(module, origin.func.value)
        if not origin.args:
            return False
        if module.callee(origin) == "functools.partial":
            return is_jitted(module, origin.args[0])
        on_cpu = any(names_cpu(module, argument(origin, name)) for name in ("backend", "device"))
        return transformation(module, origin.func) in api.JITS and not on_cpu

    if isinstance(node, ast.Attribute) and (stores := _attribute_stores(module).get(node.attr)):
        rebound = [
            s for s in stores if ast.dump(s.value) == ast.dump(node.value) and module.always_precedes(s, node)
        ]
        if rebound and last_name(node.value) != "self":  # As after `model.apply = jax.jit(model.apply)`.
            return jitted(module.assigned(max(rebound, key=start)))
    return all(map(jitted, module.origins(node)))


@once
def _attribute_stores(module: Module) -> dict[str, list[ast.Attribute]]:
    """Return the assignments to attributes in a module, by the attribute's name."""
    stores: dict[str, list[ast.Attribute]] = collections.defaultdict(list)
    for node in module.all(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and len(stores[node.attr]) < MAX_CANDIDATES:
            stores[node.attr].append(node)
    return stores


def is_traced(module: Module, node: ast.AST) -> bool:
    """Return whether `node` is in a function that JAX traces, where the compiler decides placement."""
    traced = _traced_functions(module)
    return any(field == "body" and owner in traced for owner, field in module.above(node))


@once
def _traced_functions(module: Module) -> set[ast.AST]:
    """Return the functions that are given to a transformation, and all that they call."""
    traced: set[ast.AST] = set()
    queue: list[ast.AST] = [given for call in module.calls(*api.TRACERS) for given in call.args]
    for function in module.all(ast.FunctionDef):
        if any(transformation(module, decorator) in api.TRACERS for decorator in function.decorator_list):
            queue.append(function)
    while queue:
        for origin in module.origins(queue.pop()):
            if origin not in traced:
                traced.add(origin)
                if isinstance(origin, ast.Call):  # As in jit(grad(f)).
                    queue += origin.args[:1]
                elif isinstance(origin, CALLABLES):
                    queue += [call.func for call in calls_in(module, origin)]
    return traced


@remembered(unknown=[])
def calls_in(module: Module, function: ast.AST) -> list[ast.Call]:
    """Return the calls that `function`, or the module's own body, makes itself, in source order."""
    body = [function.body] if isinstance(function, ast.Lambda) else getattr(function, "body", [])
    return sorted((node for node in run_by(body) if isinstance(node, ast.Call)), key=start)


@remembered(unknown=False)
def starts_backend(module: Module, call: ast.Call) -> bool:
    """Return whether `call` makes an array or asks about devices, even through a local function."""
    if module.callee(call) in TREE_MAPS and len(call.args) > 1:
        function = module.origin(call.args[0])
        if isinstance(function, ast.Lambda):
            return any(
                not module.branches(c) and starts_backend(module, c) for c in calls_in(module, function)
            )
        return api.starts_backend(module.qualified(function)) or _always_starts_backend(module, function)
    if name := module.callee(call):
        return api.starts_backend(name)
    return is_jitted(module, call.func) or _always_starts_backend(module, module.origin(call.func))


@remembered(unknown=False)
def _always_starts_backend(module: Module, function: ast.AST) -> bool:
    """Return whether a function starts JAX's backend before it can return, on every path."""
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return False
    exits = (
        node for node in run_by(function.body) if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)
    )
    first_exit = min(exits, key=start, default=None)
    if first_exit and not isinstance(first_exit, ast.Return):
        return False
    return any(
        (first_exit is None or start(call) < start(first_exit) or module.contains(first_exit, call))
        and not module.branches(call)
        and starts_backend(module, call)
        for call in calls_in(module, function)
    )


def scopes_around(module: Module, node: ast.AST) -> Iterator[ast.Call]:
    """Yield each `jax.default_device(...)` and `jaxplace.on(...)` around `node`, innermost first."""
    for owner, field in module.above(node):
        managers: list[ast.expr] = []
        if field == "body" and isinstance(owner, ast.With):
            managers = [item.context_expr for item in reversed(owner.items)]
        elif field == "body" and isinstance(owner, FUNCTIONS):
            managers = owner.decorator_list
        for manager in map(module.origin, managers):
            if isinstance(manager, ast.Call) and module.callee(manager) in (
                "jax.default_device",
                "jaxplace.on",
            ):
                yield manager


def names_cpu(module: Module, node: ast.AST | None) -> bool:
    """Return whether `node` is `"cpu"`, or a device that was looked up by that name."""
    match node and module.origin(node):
        case ast.Constant(value=str(name)):
            return name.strip().lower().partition(":")[0] == "cpu"
        case ast.Subscript(value=devices) if isinstance(call := module.origin(devices), ast.Call):
            return _asks_for_cpu(module, call)
        case ast.Call() as call:
            return _asks_for_cpu(module, call)
    return False


def _asks_for_cpu(module: Module, call: ast.Call) -> bool:
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return module.callee(call) in api.DEVICE_QUERIES and any(
        module.constant(value) == "cpu" for value in given
    )


@once
def platform_choices(module: Module) -> list[ast.Call]:
    """Return the calls that choose this process's platform."""
    updates = module.calls("jax.config.update", "jax.config.config.update")
    chosen = [call for call in updates if module.constant(argument(call, "name", 0)) in _PLATFORM_OPTIONS]
    return chosen + module.calls("jaxplace.cpu_only")


def platform_variables(module: Module) -> Iterator[tuple[ast.expr, str, ast.expr]]:
    """Yield each write of a platform variable to the environment, with its name and value."""
    if "JAX_PLATFORM" not in module.source.code:
        return
    writes: list[tuple[ast.expr, object, ast.AST | None]] = []
    for item in module.all(ast.Subscript):
        if isinstance(item.ctx, ast.Store) and module.qualified(item.value) == "os.environ":
            writes.append((item, module.constant(item.slice), module.assigned(item)))
    for call in module.calls("os.environ.setdefault", "os.putenv"):
        writes.append((call, module.constant(argument(call, "key", 0)), argument(call, "value", 1)))
    for call in module.calls("os.environ.update"):
        writes += [(call, keyword.arg, keyword.value) for keyword in call.keywords]
        if call.args and isinstance(given := module.origin(call.args[0]), ast.Dict):
            writes += [(call, module.constant(k), v) for k, v in zip(given.keys, given.values, strict=True)]
    for node, variable, value in writes:
        if variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME") and isinstance(value, ast.expr):
            yield node, str(variable), value


def chooses_cpu(module: Module, call: ast.Call) -> bool:
    """Return whether one of the `platform_choices` chooses the CPU."""
    return module.callee(call) == "jaxplace.cpu_only" or names_cpu(module, argument(call, "val", 1))


def is_repaired(module: Module) -> bool:
    """Return whether the module calls `jaxplace.repair()`, after which JAX's own spellings are safe."""
    return bool(module.calls("jaxplace.repair"))


def is_test_file(module: Module) -> bool:
    stem = module.path.stem.strip("_")
    return stem.startswith("test_") or stem.endswith("_test")
