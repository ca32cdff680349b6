"""Recognises the loops in which a wait is deliberate, or too rare to matter."""

import ast

from jaxplace._lint.rules import late_platform_setting
from jaxplace._lint.rules.sync_in_loop import fates
from jaxplace._lint.rules.sync_in_loop.loops import jitted_calls, repeating_loop
from jaxplace._lint.rules.sync_in_loop.producers import producer_of
from jaxplace._lint.values import (
    chooses_cpu,
    is_jitted,
    is_traced,
    names_cpu,
    platform_choices,
    platform_variables,
    scopes_around,
)
from jaxplace._source.module import Module, remembered
from jaxplace._source.tree import COMPREHENSIONS, LOOPS, last_name, run_by

_FEW = 8  # A loop of fewer passes than this is not worth a change.
_TYPED_INPUT = {"sys.stdin", "sys.stdin.readline", "fileinput.input", "input"}
_COMPILED_LOOPS = {"jax.lax.scan", "jax.lax.fori_loop", "jax.lax.while_loop"}


def stays_on_cpu(module: Module) -> bool:
    """Return whether the module chooses the CPU as its platform, in time for that to work."""
    choices = [node for node, _, value in platform_variables(module) if names_cpu(module, value)]
    choices += [call for call in platform_choices(module) if chooses_cpu(module, call)]
    return any(choice not in late_platform_setting.too_late(module) for choice in choices)


def is_exempt(module: Module, loop: ast.AST, node: ast.AST, producer: ast.AST) -> bool:
    """Return whether a read in this loop is deliberate, or costs too little to be worth a change."""
    scope = next(scopes_around(module, node), None)
    return (
        (scope is not None and names_cpu(module, next(iter(scope.args), None)))
        or getattr(module.function(node), "name", "").startswith("test")
        or is_traced(module, node)
        or _is_short(module, loop)
        or _is_paced(module, loop)
        or _is_rare(module, loop)
        or _has_inner_steps(module, loop)
        or _has_compiled_loop(module, loop)
        or _tests_a_result(module, loop)
        or _only_inspects(module, loop, node, producer)
        # A comprehension of eager operations is a small conversion, not a series of steps.
        or (isinstance(loop, COMPREHENSIONS) and bool(module.callee(producer)))
    )


def _only_inspects(module: Module, loop: ast.AST, node: ast.AST, producer: ast.AST) -> bool:
    """Return whether an `if` only looks through data from before the loop, so that no step waits."""
    if module.slot(node)[1] != "test" or is_jitted(module, getattr(producer, "func", producer)):
        return False
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
    sources = (
        module.statement(origin) for name in names for origin in module.origins(name) if origin is not name
    )
    computed = (s for s in sources if isinstance(s, ast.Assign | ast.AnnAssign | ast.AugAssign) and s.value)
    return not any(module.contains(loop, s) and not isinstance(s.value, ast.Subscript) for s in computed)


@remembered(unknown=False)
def _tests_a_result(module: Module, loop: ast.AST) -> bool:
    """Return whether this is a `while` that has to wait for each pass, to know whether to go on."""
    if not isinstance(loop, ast.While):
        return False
    tested = {node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)}
    names = (node for node in run_by(loop.body) if isinstance(node, ast.Name) and node.id in tested)
    return any(isinstance(name.ctx, ast.Store) and producer_of(module, name) for name in names)


@remembered(unknown=False)
def _has_compiled_loop(module: Module, loop: ast.AST) -> bool:
    """Return whether a pass is a `scan` over many steps, in the loop or its jitted function."""
    functions = (module.origin(call.func) for call in jitted_calls(module, loop))
    bodies = (
        part for function in functions if isinstance(function, ast.FunctionDef) for part in function.body
    )
    return any(module.callee(node) in _COMPILED_LOOPS for node in run_by([loop, *bodies]))


def _is_rare(module: Module, loop: ast.AST) -> bool:
    """Return whether the whole loop runs only every Nth pass of another."""
    tests = (branch.test for branch, _ in module.branches(loop) if isinstance(branch, ast.If))
    return any(isinstance(getattr(node, "op", None), ast.Mod) for test in tests for node in ast.walk(test))


@remembered(unknown=False)
def _has_inner_steps(module: Module, loop: ast.AST) -> bool:
    """Return whether a pass is a whole epoch, for which one wait is nothing."""
    inner = (
        node
        for node in getattr(loop, "body", ())
        if isinstance(node, LOOPS)
        and not _is_short(module, node)
        and (jitted_calls(module, node) or not fates.is_over_leaves(module, node))
    )
    results = (node.value for steps in inner for node in run_by(steps.body) if isinstance(node, ast.Assign))
    return any(isinstance(result, ast.Call) and not module.callee(result) for result in results)


def _is_short(module: Module, loop: ast.AST) -> bool:
    """Return whether a loop evidently has only a few passes."""
    clause = loop.generators[0] if isinstance(loop, COMPREHENSIONS) else loop
    items = module.origin(getattr(clause, "iter", loop))
    if isinstance(items, ast.Call) and module.callee(items) == "enumerate" and items.args:
        items = module.origin(items.args[0])
    if isinstance(items, ast.Call) and module.callee(items) == "range" and 0 < len(items.args) < 3:
        *low, high = map(module.number, items.args)
        return high is not None and high - ((low and low[0]) or 0) < _FEW
    return isinstance(items, ast.Tuple | ast.List | ast.Set) and 0 < len(items.elts) < _FEW


@remembered(unknown=False)
def _is_paced(module: Module, loop: ast.AST) -> bool:
    """Return whether the loop waits on purpose in every pass: for a timing, its consumer or a person."""
    waits = (
        node
        for node in run_by([loop])
        if isinstance(node, ast.Yield) or last_name(getattr(node, "func", node)) == "block_until_ready"
    )
    asks = any(module.contains(loop, call) for call in module.calls("input"))
    items = ast.walk(loop.iter) if isinstance(loop, ast.For) else ()
    reads_lines = (call.func for call in module.calls_named("readline") if module.contains(loop, call))
    asks |= any(module.qualified(node) in _TYPED_INPUT for node in (*items, *reads_lines))
    return asks or any(repeating_loop(module, node) is loop for node in waits)
