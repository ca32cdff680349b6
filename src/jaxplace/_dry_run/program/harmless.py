"""Shows that code which did not run would have left the accelerator alone.

Work there needs a JAX function or a large array. So code is harmless if none of the values that it refers to
leads to one. That goes by the values in a running frame, and never by what they are called.
"""

import argparse
import ast
import collections
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import cast

import jax
import numpy as np

from jaxplace._dry_run.program import loading, peeking
from jaxplace._dry_run.program.peeking import Names
from jaxplace._model.events import LARGE
from jaxplace._runtime import stack
from jaxplace._source.tree import run_by

_MOST_OBJECTS = 2_000
_MOST_ITEMS = 100  # Of one container. The rest are taken to be like them.


def is_harmless(code: Iterable[ast.AST], visible: Names) -> bool:
    """Return whether this code would do no work on the accelerator, and keep no more memory there."""
    judged: set[ast.AST] = set()  # The parts of nodes that have been found harmless as a whole.
    for node in run_by(code):
        if node in judged:
            continue
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            if not all(map(_is_harmless_module, modules)):
                return False
        elif isinstance(node, ast.Lambda | ast.FunctionDef):
            if not is_harmless(node.body if isinstance(node.body, list) else [node.body], visible):
                return False
        elif isinstance(node, ast.Assign | ast.Return) and _only_passes_on(node, visible):
            judged.update(ast.walk(node))
        elif isinstance(node, ast.Call) and (parts := _harmless_parts(node, visible)) is not None:
            judged.update(part for each in parts for part in ast.walk(each))
        elif isinstance(node, ast.Call) and _keeps_an_array(node, visible):
            return False
        elif isinstance(getattr(node, "ctx", None), ast.Load):
            found = peeking.value(node, visible)
            if found is not peeking.UNKNOWN:
                if not _is_inert(found):
                    return False
                judged.update(ast.walk(node))
    return True


def collects(code: Iterable[ast.AST], visible: Names) -> bool:
    """Return whether this code adds to a list, or under a new key, something that may be a large array."""
    for node in run_by(code):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr="append" | "extend" | "insert"), args=added):
                pass
            case ast.Assign(targets=[ast.Subscript(value=owner, slice=ast.Name())], value=value):
                added = [value]
            case _:
                continue
        if isinstance(peeking.value(owner, visible), list | dict) and not is_harmless(added, visible):
            return True
    return False


def _only_passes_on(statement: ast.Assign | ast.Return, visible: Names) -> bool:
    """Return whether a statement only returns variables, or puts them in place of others as large."""
    given = statement.value
    parts = given.elts if isinstance(given, ast.Tuple) else [given]
    if any(part is None or peeking.value(part, visible) is peeking.UNKNOWN for part in parts):
        return False
    if isinstance(statement, ast.Return):
        return True
    targets = [part for target in statement.targets for part in getattr(target, "elts", [target])]
    return not any(_is_inert(peeking.value(target, visible)) for target in targets)


def _harmless_parts(call: ast.Call, visible: Names) -> list[ast.expr] | None:
    """Return the parts of a call that need no closer look, or None if all of it does.

    A function that knows nothing of JAX, such as `np.save`, can only read the arrays that it is given. JAX's
    own do no work to speak of on a float, as in `jnp.exp(loss)`.
    """
    function = peeking.value(call.func, visible)
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    values = [peeking.value(argument, visible) for argument in given]
    module = getattr(function, "__module__", None) or ""
    if function is peeking.UNKNOWN or not module:
        return None
    if function is jax.device_get or function is jax.block_until_ready:
        return [
            call.func,
            *(node for node, value in zip(given, values, strict=True) if value is not peeking.UNKNOWN),
        ]
    if module.partition(".")[0] in ("jax", "jaxlib"):
        are_small = all(map(_is_a_float, values))
        return [call] if values and are_small else None
    if _is_users(function) or not _is_inert(function):
        return None
    is_data = [value is not peeking.UNKNOWN and not callable(value) for value in values]
    return [call.func, *itertools.compress(given, is_data)]


def _is_a_float(value: object) -> bool:
    """Return whether a value is one number that cannot be a size."""
    is_scalar = isinstance(value, jax.Array | np.ndarray | np.generic) and value.size <= 1
    return isinstance(value, float) or (
        is_scalar and jax.numpy.issubdtype(cast(jax.Array, value).dtype, np.floating)
    )


def _keeps_an_array(call: ast.Call, visible: Names) -> bool:
    """Return whether a call adds an array to a container, which would make a later shape larger."""
    receiver = getattr(peeking.value(call.func, visible), "__self__", None)
    given = (peeking.value(argument, visible) for argument in call.args)
    return isinstance(receiver, list | dict | set) and any(getattr(value, "ndim", 0) for value in given)


def _is_inert(root: object) -> bool:
    """Return whether no JAX function and no large array can be reached from a value."""
    pending = [root]
    seen: dict[int, object] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, jax.Array):
            if value.size * value.dtype.itemsize >= LARGE:
                return False
        elif not _is_users(value) and not _is_harmless_module(_module_of(value)):
            return False
        else:
            pending += itertools.islice(_leads_to(value), _MOST_OBJECTS)
    return not pending


def _leads_to(value: object) -> Iterator[object]:
    """Yield what code can reach through a value. A library's objects are judged by their package alone."""
    if isinstance(value, list | tuple | dict | set | collections.deque):
        yield from itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType) and (_is_users(value) or value.__closure__):
        yield from gc.get_referents(*value.__closure__ or ())  # A cell may still be empty.
        if _is_users(value):
            yield from (value.__defaults__, value.__kwdefaults__)
            used = {name for code in loading.code_in(value.__code__) for name in code.co_names}
            yield from (value.__globals__[name] for name in used & value.__globals__.keys())
            yield from (sys.modules[name] for name in used & sys.modules.keys())  # It may import them.
    elif _is_users(value) or isinstance(value, SimpleNamespace | argparse.Namespace):
        yield from (type(value), *getattr(value, "__bases__", ()))
        members: Mapping[str, object] = getattr(value, "__dict__", {})
        yield from (
            member for name, member in members.items() if callable(member) or not name.startswith("__")
        )
    elif isinstance(value, property | staticmethod | classmethod):
        yield value.fget if isinstance(value, property) else value.__func__
    elif callable(value):  # Such as the wrapper that `functools.cache` makes.
        yield getattr(value, "__wrapped__", None)


def _module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type | FunctionType):
        return value.__module__ or ""
    return type(value).__module__


def _is_users(value: object) -> bool:
    """Return whether a value is the user's function, class or module, or an instance of such a class."""
    if isinstance(value, FunctionType):
        return stack.owner(value.__code__.co_filename) is stack.Owner.USER
    file = getattr(sys.modules.get(_module_of(value)), "__file__", None)
    return file is not None and stack.owner(file) is stack.Owner.USER


def _is_harmless_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package == "jaxplace":  # Doubtful numbers are jaxplace's.
        return True
    return package in sys.modules and not loading.uses_jax({"__name__": package})
