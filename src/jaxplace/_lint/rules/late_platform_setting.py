"""Finds a choice of platform that is made after JAX has read it, and so has no effect."""

import ast
from collections.abc import Iterator

from jaxplace._lint import api
from jaxplace._lint.outcomes import Match
from jaxplace._lint.values import calls_in, platform_choices, platform_variables, starts_backend
from jaxplace._model.findings import Fix
from jaxplace._source.module import Module, once
from jaxplace._source.tree import end, last_name, start
from jaxplace._source.writing import spell, statement_after

_CHILD_STARTERS = (
    *("subprocess.", "multiprocessing.", "torch.multiprocessing.", "concurrent.futures.ProcessPool"),
    *("os.exec", "os.spawn", "os.system", "joblib.", "ray.", "grain.", "torch.utils.data.DataLoader"),
)


def check(module: Module) -> Iterator[Match]:
    choices = platform_choices(module)
    if choices and "clear_backends" not in module.source.code:
        for call in choices:
            if _backend_has_started(module, call):
                message = "JAX's backend has started by now, so it is too late to choose the platform."
                # Code that probes for a platform and then names it expects no more than it has found.
                probes = any(isinstance(owner, ast.Try) for owner, _ in module.around(call))
                yield Match(call, message, doubtful=probes)
    for node, variable, value in platform_variables(module):
        imports = (
            a for a in module.all(ast.alias) if module.imported(a).partition(".")[0] in api.JAX_PACKAGES
        )
        if (
            any(module.always_precedes(alias, node) for alias in imports)
            and not any(module.function(call) in (module.function(node), module.root) for call in choices)
            and not _is_for_children(module, node)
            and module.callee(module.origin(value)) not in ("os.environ.get", "os.getenv")  # Put back.
        ):
            yield Match(
                node,
                f"JAX read `{variable}` when it was imported, so this process ignores the change.",
                _fix(module, node, variable, value),
            )


@once
def too_late(module: Module) -> set[ast.AST]:
    """Return the settings that have no effect, so that other rules do not rely on them."""
    return {match.node for match in check(module)}


def _is_for_children(module: Module, node: ast.AST) -> bool:
    """Return whether a setting is for a process that starts later, or restores an earlier value."""
    if any(field == "finalbody" for _, field in module.around(node)):
        return True
    function = module.function(node)
    calls = module.all(ast.Call) if function is module.root else calls_in(module, function)
    return any(
        start(call) > start(node)
        and (
            module.callee(call).startswith(_CHILD_STARTERS)
            or last_name(call.func) in ("mp_prefetch", "Process", "Pool")
        )
        for call in calls
    )


def _backend_has_started(module: Module, node: ast.AST) -> bool:
    functions = dict.fromkeys((module.function(node), module.root))
    return any(
        module.always_precedes(call, node) and starts_backend(module, call)
        for function in functions
        for call in calls_in(module, function)
    )


def _fix(module: Module, node: ast.expr, variable: str, value: ast.expr) -> Fix | None:
    """Return a fix that adds `jax.config.update`. The variable stays, as child processes may rely on it."""
    statement = module.parent(node)
    spelled = spell(module, "jax.config.update", node)
    if not isinstance(statement, ast.Assign | ast.Expr) or not spelled or _backend_has_started(module, node):
        return None
    function, imports = spelled
    is_literal = isinstance(value, ast.Constant) and value.lineno == value.end_lineno
    if is_literal and isinstance(node, ast.Subscript):
        setting = module.source.between(start(value), end(value))
    elif spelled := spell(module, "os.environ", node):
        environ, imports_of_os = spelled
        if imports_of_os or module.callee(node) == "os.putenv":  # `putenv` does not change `os.environ`.
            return None
        setting = f'{environ}["{variable}"]'
    else:
        return None
    update = statement_after(module, statement, f'{function}("{variable.lower()}", {setting})')
    return Fix("Also set it with `jax.config.update`", (update, *imports))
