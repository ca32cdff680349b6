"""Evaluates names, attributes and arithmetic in a running frame, without calling the program's functions."""

import ast
import builtins
import collections
import contextlib
import ctypes
import datetime
import operator
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from numbers import Real
from types import FrameType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxplace._dry_run import clock, hollow
from jaxplace._dry_run.state import DOUBTFUL_KINDS
from jaxplace._runtime import stack
from jaxplace._source.tree import METADATA

UNKNOWN = object()
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_PURE_PACKAGES = ("builtins", "math", "numpy", "jax")

Names = Mapping[str, object]


def names(frame: FrameType) -> Names:
    """Return the variables that a frame can see. Do not store them: they keep the program's arrays alive."""
    return vars(builtins) | stack.visible(frame)


def value(node: ast.AST, scope: FrameType | Names) -> Any:
    """Return what a constant, a name, a stored attribute or an item is, or `UNKNOWN` for anything else."""
    visible = names(scope) if isinstance(scope, FrameType) else scope
    with contextlib.suppress(Exception):  # A property or a mapping may raise anything.
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                return visible[name]
            case ast.Attribute(value=inner, attr=name) if (owner := value(inner, visible)) is not UNKNOWN:
                is_computed = isinstance(owner, jax.Array) or _is_property(owner, name)  # As `x.T` is.
                if name in METADATA or not is_computed:
                    return getattr(owner, name)
            case ast.Call(func=ast.Attribute(value=inner, attr="get"), args=[index, *default]):
                if isinstance(owner := value(inner, visible), dict | os._Environ):
                    return owner.get(value(index, visible), *(value(each, visible) for each in default))
            case ast.Subscript(value=inner, slice=index):
                owner = value(inner, visible)
                key = value(index, visible)
                if isinstance(owner, list | tuple) or (isinstance(owner, dict) and key in owner):
                    return owner[key]
    return UNKNOWN


def _is_property(owner: object, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), property)


def number(node: ast.AST, visible: Names) -> float | None:
    """Return the value of sums and products of numbers, lengths and clocks, or None if it is not certain."""
    match node:
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            first = number(left, visible)
            second = number(right, visible)
            with contextlib.suppress(ArithmeticError):
                return None if first is None or second is None else _ARITHMETIC[type(op)](first, second)
        case ast.Call(func=function, args=[]) if isinstance(reader := value(function, visible), clock.Reader):
            return reader.predicted()
        case ast.Call(func=ast.Attribute(value=inner, attr="now")) if (
            value(inner, visible) is datetime.datetime
        ):
            return clock.timestamp()
        case ast.Call(func=ast.Attribute(value=inner, attr="item" | "total_seconds"), args=[]):
            return number(inner, visible)
        case ast.Call(func=function, args=[inner]) if any(
            value(function, visible) is kind for kind in (int, float)
        ):
            return number(inner, visible)
        case ast.Call(func=function, args=[inner]) if value(function, visible) is len:
            return len(found) if isinstance(found := value(inner, visible), list | tuple | dict) else None
        case ast.Call(func=function, args=[], keywords=units) if (
            value(function, visible) is datetime.timedelta
        ):
            with contextlib.suppress(TypeError):
                given: dict[Any, Any] = {unit.arg: number(unit.value, visible) for unit in units}
                return datetime.timedelta(**given).total_seconds()
        case ast.Attribute(value=inner, attr=name) if _is_property(owner := value(inner, visible), name):
            with contextlib.suppress(Exception):  # The test reads it too, so it is no work of ours.
                return None if isinstance(owner, jax.Array) else _as_number(getattr(owner, name))
    return _as_number(value(node, visible))


def _as_number(found: object) -> float | None:
    if isinstance(found, datetime.datetime | datetime.timedelta):
        return found.total_seconds() if isinstance(found, datetime.timedelta) else found.timestamp()
    if isinstance(found, jax.Array) and not found.shape:
        recipe = hollow.recipe_of(found)
        found = recipe.value if recipe else hollow.unwatched_value(found)
    if type(found) is np.ndarray and not found.shape:
        found = found[()]
    if type(found) in DOUBTFUL_KINDS or not isinstance(found, Real):
        return None
    return int(found) if isinstance(found, int | np.integer) else float(found)


def fingerprint(node: ast.AST, visible: Names, recomputed: Container[str]) -> Iterator[object]:
    """Yield what an expression depends on. If that is equal at two moments, the expression is a setting.

    A new object stands for what may change unseen, such as the variables that are `recomputed`.
    """
    found = value(node, visible)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        yield value(node.left, visible) is value(node.comparators[0], visible)
    elif isinstance(node, ast.Name) and node.id in recomputed:
        yield object()
    elif found is UNKNOWN:
        is_pure = not isinstance(node, ast.Call) or _is_pure(value(node.func, visible))
        if not is_pure or isinstance(node, ast.Attribute):
            yield object()
        for child in ast.iter_child_nodes(node):
            yield from fingerprint(child, visible, recomputed)
    elif (as_number := _as_number(found)) is not None:
        yield as_number
    elif isinstance(found, np.ndarray | jax.Array):
        yield object()
    else:
        yield found if isinstance(found, str) else len(found) if type(found) in _CONTAINERS else type(found)


def _is_pure(function: object) -> bool:
    """Return whether a function gives the same result for the same arguments."""
    if not isinstance(getattr(function, "__self__", None), ModuleType | str | None) or function is next:
        return False
    module = getattr(function, "__module__", None) or type(function).__module__
    is_random = "random" in module.split(".")
    return function is not UNKNOWN and module.partition(".")[0] in _PURE_PACKAGES and not is_random


def replace(node: ast.AST, frame: FrameType, change: Callable[[Any], object]) -> None:
    """Set a variable or an attribute to `change` of its value, if it has one."""
    old = value(node, frame)
    if old is UNKNOWN or (new := change(old)) is old:
        return
    if isinstance(node, ast.Attribute):
        with contextlib.suppress(Exception):  # It may be read-only.
            setattr(value(node.value, frame), node.attr, new)
    elif isinstance(node, ast.Subscript):
        with contextlib.suppress(TypeError):
            value(node.value, frame)[value(node.slice, frame)] = new
    elif isinstance(node, ast.Name) and node.id not in stack.variables(frame):
        frame.f_globals[node.id] = new
    elif isinstance(node, ast.Name):
        frame.f_locals[node.id] = new
        if sys.version_info < (3, 13):  # There `f_locals` is only a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            stack.variables(frame)  # Clears the copy.
