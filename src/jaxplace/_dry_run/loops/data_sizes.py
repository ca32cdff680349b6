"""Notices when the number of steps follows the size of a data set, which may be a small stand-in."""

import ast
from collections.abc import Iterator

from jaxplace._dry_run.loops import active
from jaxplace._dry_run.program import syntax
from jaxplace._model.sites import Site
from jaxplace._source.tree import last_name

_COUNTERS = {"range", "trange", "count", "islice", "arange"}
_SIZES = {"len", "shape", "num_examples", "num_rows", "cardinality"}


def loop_over_data() -> Site | None:
    """Return the loop around this call whose length comes of data, by the look of its source.

    That is a loop whose header leads to a size, as `range(len(x) // batch)` does, or the innermost one if it
    takes all of a loader's items.
    """
    runs = [run for run in active.thread.runs if not run.is_generator]
    for run in runs:
        file, position = syntax.find(run.loop.key)
        loop = file.statements.get(position)
        if not isinstance(loop, ast.For | ast.While):
            continue
        header = list(_followed(file, loop.iter if isinstance(loop, ast.For) else loop.test))
        if any(map(_is_a_size, header)):
            return syntax.site(run.loop.key)
        if isinstance(loop, ast.While):  # It goes round the data until it has had enough.
            return None
        is_counted = any(last_name(node) in _COUNTERS for node in header)
        has_exit = any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
        if run is runs[-1] and not (is_counted or has_exit or isinstance(loop.iter, ast.List | ast.Tuple)):
            return syntax.site(run.loop.key)
    return None


def _is_a_size(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) in _SIZES and "devices" not in ast.unparse(node)
    return isinstance(node, ast.Attribute) and node.attr in _SIZES


def _followed(file: syntax.File, expression: ast.expr) -> Iterator[ast.AST]:
    """Yield the nodes of an expression, and of whatever the file assigns to the names in it, and so on."""
    values = [(target, node.value) for node in file.all(ast.Assign) for target in node.targets]
    pending = [expression]
    while pending:
        for node in ast.walk(pending.pop()):
            yield node
            if isinstance(node, ast.Name):
                pending += [value for target, value in values if last_name(target) == node.id]
                values = [pair for pair in values if last_name(pair[0]) != node.id]
