"""Finds a `jax.default_device` scope that misses the work that it is meant for, or leaks out of its block."""

import ast
import sys
from collections.abc import Iterator

from jaxplace._lint.outcomes import Match
from jaxplace._lint.values import calls_in, is_repaired, transformation
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import CALLABLES, FUNCTIONS, argument, last_name, start
from jaxplace._source.writing import rename

_SCOPES = ("jax.default_device", "jaxplace.on")
_POOLS = {"Pool", "ProcessPoolExecutor", "ThreadPool", "ThreadPoolExecutor"}
_POOL_METHODS = {"apply", "apply_async", "imap", "imap_unordered", "map", "map_async"}
_POOL_METHODS |= {"starmap", "starmap_async", "submit"}
_CONCURRENCY = {"concurrent", "multiprocessing", "threading"}
_MOST_STAGES = 50  # Of a chain such as `source.map(f).batch(8)`.
_ITERATORS = {"enumerate", "iter", "list", "next", "tuple", "zip", "itertools.islice", "tqdm.tqdm"}


def check(module: Module) -> Iterator[Match]:
    for scope in module.calls("jax.default_device"):
        if argument(scope, "new_val", 0) is None:
            continue
        fix = None if scope.keywords else rename(module, scope, "jaxplace.on")
        for block in _blocks(module, scope):
            inside = sorted(_run_by(module, block), key=start)
            pause = next((node for node in inside if _pauses(node)), None)
            yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in inside)
            if isinstance(block, FUNCTIONS) and (yields or isinstance(block, ast.AsyncFunctionDef)):
                message = "This scope ends before the body of a generator or coroutine starts to run."
            elif isinstance(block, ast.With) and yields and not _is_context_manager(module, block):
                # Only as a decorator can `on` keep its scope from a generator's caller.
                message = "This scope is held across a `yield`, so it leaks into the caller."
                fix = None
            elif pause is not None:
                message = "This scope is held across an `await`, so it leaks into other tasks."
            elif not is_repaired(module) and (worker := next(_workers(module, inside), None)):
                message = f"This scope does not reach the work that {worker} runs elsewhere."
            else:
                continue
            yield Match(scope, message, fix)
            break


def _blocks(module: Module, scope: ast.Call) -> Iterator[ast.With | ast.FunctionDef | ast.AsyncFunctionDef]:
    """Yield the `with` blocks and the decorated functions that a scope is applied to."""
    for use in module.uses(scope):
        owner, field = module.slot(use)
        if field == "context_expr" and isinstance(block := module.parent(owner), ast.With):
            yield block
        elif field == "decorator_list" and isinstance(owner, FUNCTIONS):
            yield owner


def _run_by(
    module: Module, block: ast.With | ast.FunctionDef | ast.AsyncFunctionDef
) -> Iterator[ast.expr | ast.stmt]:
    """Yield the nodes that `block` runs under no other scope."""
    queue: list[ast.AST] = list(block.body)
    while queue:
        node = queue.pop()
        items = node.items if isinstance(node, ast.With) else []
        if isinstance(node, CALLABLES) or any(module.callee(i.context_expr) in _SCOPES for i in items):
            continue
        if isinstance(node, ast.expr | ast.stmt):
            yield node
        queue += ast.iter_child_nodes(node)


def _pauses(node: ast.AST) -> bool:
    """Return whether a node may hand control to the event loop."""
    asynchronous = any(clause.is_async for clause in getattr(node, "generators", ()))
    return asynchronous or isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)


def _is_context_manager(module: Module, block: ast.AST) -> bool:
    """Return whether the generator around a block is meant to lend its scope to the caller."""
    decorators = getattr(module.function(block), "decorator_list", ())
    names = (transformation(module, node) or last_name(getattr(node, "func", node)) for node in decorators)
    return any(name.endswith(("contextmanager", "fixture", "hookimpl")) for name in names)


def _workers(module: Module, nodes: list[ast.expr | ast.stmt]) -> Iterator[str]:
    """Yield a description of each thing among `nodes` that runs work in another thread or process."""
    for node in nodes:
        owner, field = module.slot(node)
        iterated = field == "iter" or (field == "args" and module.callee(owner) in _ITERATORS)
        if iterated and _is_loader(module, node):
            yield "the loader"
        if isinstance(node, ast.Call) and (started := _started(module, node)):
            what, task = started
            if task is None or _may_use_jax(module, task):
                yield what


def _started(module: Module, call: ast.Call) -> tuple[str, ast.expr | None] | None:
    """Return a description of the worker that a call starts, and its task if known, or else None."""
    name = module.callee(call)
    method = last_name(call.func)
    if name == "asyncio.to_thread" or method == "run_in_executor":
        position = 1 if method == "run_in_executor" else 0
        return "the thread", argument(call, "func", position)
    if module.callee(module.origin(call.func)) == "joblib.Parallel":
        return "`joblib.Parallel`", None
    if not isinstance(call.func, ast.Attribute) or not (method == "start" or method in _POOL_METHODS):
        return None
    made = _constructor(module, call.func.value)
    if made is None:
        return None
    # In `multiprocessing.get_context(...).Pool()`, only the inner call has a dotted name.
    maker = module.callee(made) or f"{module.callee(module.origin(getattr(made.func, 'value', made)))}."
    kind = maker.rpartition(".")[2] or last_name(made.func)
    if _CONCURRENCY.isdisjoint(maker.split(".")[:2]):
        return None
    if kind in _POOLS and method != "start":
        initializer = argument(made, "initializer")
        return None if initializer else ("the pool", argument(call, "func", 0))
    if kind in ("Thread", "Timer", "Process") and method == "start":
        parameter = "function" if kind == "Timer" else "target"
        what = "the process" if kind == "Process" else "the thread"
        return what, argument(made, parameter, 1)
    return None


@remembered(unknown=None)
def _constructor(module: Module, node: ast.AST) -> ast.Call | None:
    """Return the call that made `node`, also through `with ... as` and a loop over a list."""
    node = module.origin(node)
    owner, field = module.slot(node)
    if isinstance(owner, ast.withitem) and field == "optional_vars":
        return _constructor(module, owner.context_expr)
    if isinstance(owner, ast.For | ast.comprehension) and field == "target":
        match module.origin(owner.iter):
            case ast.ListComp(elt=item) | ast.List(elts=[item, *_]):
                return _constructor(module, item)
    return node if isinstance(node, ast.Call) else None


@remembered(unknown=False)
def _is_loader(module: Module, node: ast.AST) -> bool:
    """Return whether `node` is a loader with threads or processes, and a stage that may use JAX."""
    stages: list[ast.expr] = []
    call = module.origin(node)
    for _ in range(_MOST_STAGES):
        if not isinstance(call, ast.Call):
            break
        name = module.callee(call)
        if name == "torch.utils.data.DataLoader":
            workers = argument(call, "num_workers", 5)
            return workers is not None and module.number(workers) != 0
        if name.startswith("grain."):
            whole = name.endswith((".DataLoader", ".load", "PrefetchIterDataset"))
            return whole or any(_may_use_jax(module, stage) for stage in stages)
        if not isinstance(call.func, ast.Attribute):
            break
        if "map" in call.func.attr or call.func.attr in ("apply", "filter"):
            stages += call.args[:1]
        call = module.origin(call.func.value)
    return False


@remembered(unknown=True)
def _may_use_jax(module: Module, task: ast.AST) -> bool:
    """Return False for a task that evidently runs only Python and NumPy, or sets its own scope."""
    task = module.origin(task)
    if isinstance(task, ast.Call) and module.callee(task) == "functools.partial" and task.args:
        return _may_use_jax(module, task.args[0])
    if name := module.qualified(task):
        package, dot, _ = name.partition(".")
        return bool(dot) and package != "numpy" and package not in sys.stdlib_module_names
    if not isinstance(task, CALLABLES):
        return not (isinstance(task, ast.Call) and transformation(module, task.func) in _SCOPES)
    calls = calls_in(module, task)
    decorators = getattr(task, "decorator_list", ())
    if any(transformation(module, node) in _SCOPES for node in (*decorators, *calls)):
        return False
    return bool(decorators) or not calls or any(_may_use_jax(module, call.func) for call in calls)
