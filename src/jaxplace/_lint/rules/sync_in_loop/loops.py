"""Finds the loops that run an expression in every pass."""

import ast
import re
from collections.abc import Iterator, Sequence

from jaxplace._lint.rules.sync_in_loop import fates
from jaxplace._lint.values import is_jitted, is_traced
from jaxplace._source.module import Module, once, remembered
from jaxplace._source.tree import COMPREHENSIONS, LOOPS, last_name, run_by, start


@remembered(unknown=())
def jitted_calls(module: Module, loop: ast.AST) -> Sequence[ast.Call]:
    """Return the calls of jitted functions in a loop."""
    return [node for node in run_by([loop]) if isinstance(node, ast.Call) and is_jitted(module, node.func)]


def counts_steps(module: Module, loop: ast.AST) -> bool:
    """Return whether a loop looks like one over steps, and not like a validation or a plot."""
    if not isinstance(loop, ast.For):
        return isinstance(loop, ast.While)
    names = " ".join(last_name(node) for part in (loop.target, loop.iter) for node in ast.walk(part))
    bounds = getattr(loop.iter, "args", []) if module.callee(loop.iter) == "range" else []
    return bool(re.search("step|iter|epoch|batch|loader", names.lower())) or any(map(module.number, bounds))


def loops_running(module: Module, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each loop that runs `node` in every pass, with `node` or the call through which it does."""
    outermost = outside_leaves(module, node)
    if loop := repeating_loop(module, outermost):
        yield loop, node
    elif not module.branches(outermost) and not is_traced(module, node):
        function = module.function(outermost)
        exits = (start(n) for n in run_by(getattr(function, "body", [])) if isinstance(n, ast.Return))
        if isinstance(function, ast.FunctionDef) and all(at >= start(module.statement(node)) for at in exits):
            for call in fates.callers(module, function):
                if loop := repeating_loop(module, call):
                    yield loop, call


def outside_leaves(module: Module, node: ast.AST) -> ast.AST:
    """Return the loop or the `tree.map` that runs `node` for each leaf of a step's result, or else `node`."""
    loop = repeating_loop(module, node)
    if loop and fates.is_over_leaves(module, loop) and not jitted_calls(module, loop):
        return loop
    function = module.function(node)
    if isinstance(function, ast.Lambda) and fates.mapped_tree(module, function) and not module.branches(node):
        return module.parent(function)
    return node


def repeating_loop(module: Module, node: ast.AST) -> ast.AST | None:
    """Return the innermost loop that runs `node` in every pass."""
    child = node
    for owner, field in module.around(node):
        if isinstance(owner, LOOPS) and field == "body":
            return None if _may_skip(module, owner, node) else owner
        if isinstance(owner, COMPREHENSIONS) and field != "generators":
            return None if any(clause.ifs for clause in owner.generators) else owner
        is_in_branch = isinstance(owner, ast.If | ast.IfExp) and field != "test"
        if is_in_branch and not _past_warm_up(module, owner, field):
            return None
        if isinstance(owner, ast.BoolOp) and child is not owner.values[0]:
            return None
        if isinstance(owner, ast.ExceptHandler | ast.match_case | ast.Raise | ast.Return) or field == "msg":
            return None
        child = owner
    return None


def _past_warm_up(module: Module, branch: ast.AST, field: str) -> bool:
    """Return whether this is the body of `if step > 10`, which nearly always holds."""
    match getattr(branch, "test", None):
        case ast.Compare(left=ast.Name() as counter, ops=[ast.Gt() | ast.GtE()], comparators=[first]):
            loop = module.parent(module.origin(counter))
            counts = isinstance(loop, ast.For) and module.callee(loop.iter) == "range"
            is_early = module.number(first) is not None or "warm" in last_name(first).lower()
            return field == "body" and counts and is_early
    return False


def _may_skip(module: Module, loop: ast.AST, node: ast.AST) -> bool:
    """Return whether a `continue` comes before `node` in the loop."""
    first = _first_continues(module).get(loop)
    return first is not None and first < start(node)


@once
def _first_continues(module: Module) -> dict[ast.AST | None, tuple[int, int]]:
    """Return the position of the first `continue` in each loop that has one."""
    firsts: dict[ast.AST | None, tuple[int, int]] = {}
    for node in sorted(module.all(ast.Continue), key=start):
        loops = (
            owner for owner, field in module.around(node) if isinstance(owner, LOOPS) and field == "body"
        )
        firsts.setdefault(next(loops, None), start(node))
    return firsts
