"""Finds code that starts JAX's backend when its module is imported."""

import ast
from collections.abc import Iterator

from jaxplace._lint import api
from jaxplace._lint.outcomes import Match
from jaxplace._lint.rules import late_platform_setting
from jaxplace._lint.values import calls_in, chooses_cpu, is_test_file, platform_choices, starts_backend
from jaxplace._source.module import Module
from jaxplace._source.tree import LOOPS, last_name

_INDEXERS = {"c_", "mgrid", "ogrid", "r_"}
# Calls that a library, too, makes at its top level.
_SETUP_PACKAGES = {"absl", "atexit", "jax", "jaxplace", "logging", "os", "sys", "warnings"}


def check(module: Module) -> Iterator[Match]:
    found: set[ast.expr] = {call for call in calls_in(module, module.root) if starts_backend(module, call)}
    for attribute in module.all(ast.Attribute):
        if attribute.attr in _INDEXERS and module.qualified(attribute.value) == "jax.numpy":
            index = module.parent(attribute)
            if isinstance(index, ast.Subscript) and module.function(index) is module.root:
                found.add(index)
    found = {node for node in found if _runs_on_import(module, node) and not _is_deliberate(module, node)}
    if not found or _is_script(module):
        return
    cpu_only = [call for call in platform_choices(module) if chooses_cpu(module, call)]
    cpu_only = [call for call in cpu_only if call not in late_platform_setting.too_late(module)]
    for node in found:
        outermost = not any(owner in found for owner, _ in module.above(node))
        if outermost and not any(module.always_precedes(call, node) for call in cpu_only):
            yield Match(node, f"{_subject(module, node)} starts JAX's backend when the module is imported.")


def _subject(module: Module, node: ast.expr) -> str:
    """Return the words with which a message names the expression."""
    name = module.callee(node)
    if name in api.DEVICE_QUERIES:
        what = "This device query"
    elif api.returns_array(name) or isinstance(node, ast.Subscript):
        what = "This array"
    else:
        what = "This call"
    in_default = any(isinstance(owner, ast.arguments) for owner, _ in module.above(node))
    return f"{what}, in a default argument," if in_default else what


def _is_deliberate(module: Module, node: ast.AST) -> bool:
    """Return whether a query's answer is thrown away, so that it is only there to start the backend."""
    return module.callee(node) in api.DEVICE_QUERIES and isinstance(module.parent(node), ast.Expr)


def _runs_on_import(module: Module, node: ast.AST) -> bool:
    for owner, field in module.above(node):
        if isinstance(owner, ast.If) and field == "body" and _is_false_on_import(owner.test):
            return False
        if isinstance(owner, ast.GeneratorExp) and not isinstance(
            module.parent(owner), ast.Call | ast.Starred
        ):
            return False
        if field == "annotation":
            return False
    return True


def _is_false_on_import(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_false_on_import, test.values))
    return _is_main_guard(test) or last_name(test) == "TYPE_CHECKING"


def _is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=left, ops=[ast.Eq() | ast.In()], comparators=[right]):
            return "__name__" in (last_name(left), last_name(right))
    return False


def _is_script(module: Module) -> bool:
    """Return whether the file is meant to be run and never imported."""
    path = module.path
    if path.suffix == ".ipynb" or path.name == "__main__.py" or is_test_file(module):
        return True
    if path.name == "__init__.py":
        return False
    if any(isinstance(node, ast.If) and _is_main_guard(node.test) for node in module.root.body):
        return False
    if module.source.code.startswith("#!"):
        return True
    statements = [call for call in calls_in(module, module.root) if isinstance(module.parent(call), ast.Expr)]
    if (path.parent / "__init__.py").exists():
        return any(module.callee(call) == "print" and not module.branches(call) for call in statements)
    return any(isinstance(node, (*LOOPS, ast.With, ast.Assert)) for node in module.root.body) or any(
        module.callee(call).partition(".")[0] not in _SETUP_PACKAGES
        and "register" not in last_name(call.func)
        for call in statements
    )
