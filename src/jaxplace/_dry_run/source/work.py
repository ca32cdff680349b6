"""Says whether some statements, which were not run, would have used the accelerator."""

import ast
import builtins
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType

from jaxplace._dry_run.source import modules
from jaxplace._model.events import LARGE
from jaxplace._runtime import stack

# A call with one of these words in its name only reports, stores or tidies up.
_HARMLESS_WORDS = re.compile(
    "save|savez|savefig|checkpoint|ckpt|dumps?|print|log|warn|warning|info|debug|error|exception|write|flush"
    "|close|exit|format|join|append|extend|clear|pop|scalars?|description|postfix|report|record|plot|show"
    "|sleep|wait|stop|finish|upload|push|items|tolist|keys|values|ready"
)
_DEEPEST = 4
_UNKNOWN = object()


def is_harmless(name: str) -> bool:
    """Return whether a function's name says that it computes nothing on the accelerator."""
    if name in ("log_prob", "log_softmax", "log_density"):
        return False
    return name in ("item", "device_get") or any(map(_HARMLESS_WORDS.fullmatch, name.lower().split("_")))


def uses_accelerator(nodes: Iterable[ast.AST], names: Mapping[str, object], depth: int = _DEEPEST) -> bool:
    """Return whether the nodes may compute on the accelerator. `names` are the variables in scope."""
    for node in modules.walk_in_scope(nodes):
        if isinstance(node, ast.Call) and _call_uses_accelerator(node, names, depth):
            return True
        if isinstance(node, ast.BinOp) and any(
            _is_large(_resolve(x, names)) for x in (node.left, node.right)
        ):
            return True
    return False


def _call_uses_accelerator(call: ast.Call, names: Mapping[str, object], depth: int) -> bool:
    """Return whether a call may compute on the accelerator. One of unknown code is taken to."""
    callee = _resolve(call.func, names)
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
    while isinstance(callee, functools.partial):
        callee = callee.func
    if inspect.ismethod(callee):
        callee = callee.__func__
    is_jitted = all(inspect.getattr_static(callee, method, None) for method in ("lower", "trace"))
    if is_jitted:
        return not _is_small_jax_call(callee, call, names)
    if isinstance(callee, FunctionType) and stack.owner(callee.__code__.co_filename) is stack.Owner.USER:
        return depth <= 0 or _function_uses_accelerator(callee, depth - 1)
    if is_harmless(name):
        return False
    if callee is _UNKNOWN:
        # Strings have an `encode` method, but so do models.
        is_string_method = isinstance(call.func, ast.Attribute) and hasattr(str, name) and name != "encode"
        return not is_string_method
    module = getattr(callee, "__module__", None) or type(callee).__module__
    return knows_jax(module) and not _is_small_jax_call(callee, call, names)


def _is_small_jax_call(callee: object, call: ast.Call, names: Mapping[str, object]) -> bool:
    """Return whether a call is of JAX's own function with small arrays, as in `jnp.exp(loss)`."""
    values = [_resolve(argument, names) for argument in call.args]
    are_small = all(hasattr(type(value), "shape") and not _is_large(value) for value in values)
    package = str(getattr(callee, "__module__", "")).partition(".")[0]
    return bool(values) and are_small and package in ("jax", "jaxlib")


def _function_uses_accelerator(function: FunctionType, depth: int) -> bool:
    """Return whether a function's body may use the accelerator, or has no source."""
    code = function.__code__
    for definition in modules.of_file(code.co_filename).functions.get(code.co_name, ()):
        first_line = min([definition.lineno, *(node.lineno for node in definition.decorator_list)])
        if first_line == code.co_firstlineno:
            visible = function.__globals__ | dict.fromkeys(code.co_varnames, _UNKNOWN)
            return uses_accelerator(
                definition.body, visible | dict.fromkeys(code.co_freevars, _UNKNOWN), depth
            )
    return True


def _resolve(node: ast.expr, names: Mapping[str, object]) -> object:
    """Return what a dotted name refers to, without running any of the program's code."""
    if isinstance(node, ast.Name):
        return names.get(node.id, getattr(builtins, node.id, _UNKNOWN))
    if not isinstance(node, ast.Attribute) or (owner := _resolve(node.value, names)) is _UNKNOWN:
        return _UNKNOWN
    found = inspect.getattr_static(owner, node.attr, _UNKNOWN)
    return _UNKNOWN if isinstance(found, property) else found


def knows_jax(name: str) -> bool:
    """Return whether the module of this name is JAX's or Keras's, or has imported JAX."""
    if name.startswith(("jax", "keras")):
        return True
    members = vars(sys.modules[name]).values() if name in sys.modules else ()
    return any(type(member) is ModuleType and member.__name__.startswith("jax") for member in list(members))


def _is_large(value: object) -> bool:
    return type(value).__name__ == "ArrayImpl" and getattr(value, "nbytes", 0) >= LARGE


def raises(statements: list[ast.stmt]) -> bool:
    """Return whether a block ends with `raise`."""
    return bool(statements) and isinstance(statements[-1], ast.Raise)


def ends_abruptly(statements: list[ast.stmt]) -> bool:
    """Return whether a block ends by raising or exiting, as the failing side of a check does."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return ast.unparse(last.value.func).rpartition(".")[2] in ("exit", "_exit", "quit", "abort")
    return isinstance(last, ast.Raise)


def leaves_loop(statements: list[ast.stmt]) -> bool:
    """Return whether a block ends with `break` or `return`."""
    return bool(statements) and isinstance(statements[-1], ast.Break | ast.Return)
