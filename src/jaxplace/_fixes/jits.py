"""Finds where a compiled program is called and where it is jitted, in the user's source."""

import ast
from typing import NamedTuple

from jaxplace._fixes.case import Case
from jaxplace._model.programs import Argument, Program
from jaxplace._source.donation import JITS
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, last_name


class Jit(NamedTuple):
    module: Module
    node: ast.expr  # The call that takes the options, or a bare decorator.
    transform: str  # As `jax.jit`.


def transform_of(module: Module, node: ast.AST) -> str:
    """Return the dotted name of the transform in `f`, `f(...)` or `partial(f, ...)`."""
    if not isinstance(node, ast.Call):
        return module.qualified(node)
    if module.callee(node) == "functools.partial" and node.args:
        return module.qualified(node.args[0])
    return module.callee(node)


def wrapped_name(module: Module, call: ast.Call) -> str:
    """Return the name of the function that a transform is applied to, as JAX would report it."""
    function = call.args[0] if call.args else argument(call, "fun")
    for _ in range(4):  # Through partial applications and other transforms.
        found = module.origin(function) if function else None
        if not (isinstance(found, ast.Call) and found.args):
            break
        function = found.args[0]
    if function is None:
        return ""
    return "<lambda>" if isinstance(module.origin(function), ast.Lambda) else last_name(function)


def _jits_in(module: Module) -> list[tuple[Jit, ast.AST, str]]:
    """Return each jit, with the node that its result comes from and the name of the function."""
    found: list[tuple[Jit, ast.AST, str]] = []
    for function in module.all(ast.FunctionDef):
        for decorator in function.decorator_list:
            if (transform := transform_of(module, decorator)) in JITS:
                found.append((Jit(module, decorator, transform), function, function.name))
    for call in module.calls(*JITS):
        if module.slot(call)[1] != "decorator_list":
            found.append((Jit(module, call, module.callee(call)), call, wrapped_name(module, call)))
    return found


def jit_of(case: Case, program: Program) -> Jit | None:
    """Return the one `jit` that made a program, if the source shows which it is."""
    frame = case.frame(program.site.location)
    if frame:
        called = {origin for call in frame.calls for origin in frame.module.origins(call.func)}
        direct = [(jit, name) for jit, result, name in _jits_in(frame.module) if result in called]
        if len(direct) > 1:
            direct = [(jit, name) for jit, name in direct if name == program.function]
        if len(direct) == 1:
            return direct[0][0]
    named = [
        jit for module in case.modules() for jit, _, name in _jits_in(module) if name == program.function
    ]
    return named[0] if len(named) == 1 else None


def call_of(case: Case, program: Program) -> tuple[Module, ast.Call] | None:
    """Return the call of a program: the outermost on its line that passes enough arguments."""
    frame = case.frame(program.site.location)
    if frame is None:
        return None
    jitted = {result for _, result, _ in _jits_in(frame.module)}
    needed = max((leaf.position or 0 for leaf in program.arguments), default=0) + 1
    calls = [call for call in frame.calls if len(call.args) + len(call.keywords) >= needed]
    known = [call for call in frame.calls if jitted.intersection(frame.module.origins(call.func))]
    found = known or calls
    return (frame.module, found[0]) if found else None


def passed_as(call: ast.Call, leaf: Argument) -> ast.expr | None:
    """Return the expression that a call passes for the parameter that a leaf belongs to."""
    return argument(call, leaf.parameter, leaf.position)
