"""Finds what the user calls the arrays and the static values that a program was compiled for."""

import contextlib
import functools
import inspect
import itertools
import re
import reprlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax

from jaxplace._jax import pmap
from jaxplace._jax.arrays import physical
from jaxplace._jax.executables import Function, Miss, flatten
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._model.programs import Static
from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._types import PyTree

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_KERAS_STATE = {
    "state[0]": "trainable_variables",
    "state[1]": "non_trainable_variables",
    "state[2]": "optimizer_variables",
}
_WRAPS_JIT = ("equinox.", "flax.nnx.")


class Owner(NamedTuple):
    """The argument that one of a call's arrays is part of."""

    parameter: str = ""
    position: int | None = None  # None if it was passed by keyword.
    path: str = ""


def arguments(dispatch: Dispatch | Miss) -> dict[str, PyTree]:
    """Return a call's arguments, under the names of the function's parameters."""
    return _by_parameter(dispatch.function.signature, dispatch.args) | dispatch.kwargs


def _by_parameter(signature: inspect.Signature | None, args: Sequence[PyTree]) -> dict[str, PyTree]:
    """Name positional arguments. One that has no parameter of its own is called `args[2]`."""
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{position}]" for position in range(len(names), len(args))]
    return dict(zip(names, args, strict=False))


def as_written(dispatch: Dispatch) -> Dispatch:
    """Return the call as the user made it, if `jax.pmap` has flattened it since."""
    call = pmap.current_call() if dispatch.function.is_pmap else None
    if call is None:
        return dispatch
    function = Function(call.name, signature=call.signature, static_positions=call.static_positions)
    return dispatch._replace(function=function, args=call.args, kwargs=call.kwargs)


def owners(dispatch: Dispatch) -> list[Owner]:
    """Return the owner of each of the call's arrays, in the order in which JAX flattens them."""
    function = dispatch.function
    count = len(dispatch.args)
    items = list(arguments(dispatch).items())
    ordered = [
        *enumerate(items[:count]),
        *((None, item) for item in sorted(items[count:], key=lambda item: item[0])),
    ]
    return [
        Owner(name, position, name + jax.tree_util.keystr(path))
        for position, (name, value) in ordered
        if not _is_static(function, name, position, count)
        for path, _ in jax.tree.leaves_with_path(value)
    ]


def _is_static(function: Function, name: str, position: int | None, count: int) -> bool:
    if position is None:
        return name in function.static_names
    return position in function.static_positions or position - count in function.static_positions


def statics(dispatch: Dispatch) -> Iterator[Static]:
    """Yield each static argument, and the structure of each other one, which includes its static fields."""
    for position, (name, value) in enumerate(arguments(dispatch).items()):
        count = len(dispatch.args)
        is_static = _is_static(dispatch.function, name, position if position < count else None, count)
        with contextlib.suppress(Exception):  # A repr is the user's own code.
            text = repr(value) if is_static else str(flatten(value)[1])
            plain = is_static and isinstance(value, int | float | str | tuple | type(None))
            shown = ""
            if plain and not _ADDRESS.search(text) and "Array(" not in text:
                shown = reprlib.repr(value)
            digests = (zlib.crc32(form.encode(errors="replace")) for form in (text, _ADDRESS.sub("", text)))
            yield Static(name, is_static, shown, *digests)


def in_users_terms(site: Site, given: list[Owner], inputs: Sequence[object]) -> list[Owner]:
    """Rename the arrays of a call that a library made, as its `jit` flattens a model into lists."""
    if site.library is None:
        return given
    if site.library.module.startswith("keras."):
        return [owner._replace(path=_in_keras_terms(owner.path)) for owner in given]
    written = _wrapper_owners(site.library.module)
    variables = _variable_paths(site)
    renamed = []
    for owner, value in zip(given, inputs, strict=True):
        key = id(physical(value))
        path = variables.get(key) or written.get(key, owner).path
        # Equinox passes all the arguments on as one. NNX keeps their positions.
        if site.library.module.startswith("equinox."):
            owner = written.get(key, owner)
        renamed.append(owner._replace(path=path))
    return renamed


def _in_keras_terms(path: str) -> str:
    for part, name in _KERAS_STATE.items():
        if path.startswith(part):
            return name + path.removeprefix(part)
    return path


def _leaf_paths(name: str, tree: PyTree) -> dict[int, str]:
    """Return the path of each leaf, by the id of its array."""
    paths: dict[int, str] = {}
    with contextlib.suppress(Exception):  # Flattening may run the user's own code.
        for path, leaf in jax.tree.leaves_with_path(tree):
            paths.setdefault(id(physical(leaf)), name + jax.tree_util.keystr(path).removesuffix(".value"))
    return paths


def _variable_paths(site: Site) -> dict[int, str]:
    """Return the paths of the arrays in the variables that the user's line names."""
    frame = next(stack.frames(stack.Owner.USER), None)
    variables = stack.visible(frame) if frame else {}
    attributes = {name for before, name in itertools.pairwise(site.tokens) if before == "."}
    paths: dict[int, str] = {}
    for name in dict.fromkeys(site.tokens):
        if name in variables and name not in attributes:
            paths = _leaf_paths(name, variables[name]) | paths
    return paths


def _wrapper_owners(module: str) -> dict[int, Owner]:
    """Return the owners of the arrays that `eqx.filter_jit` or `nnx.jit` is being called with, by id."""
    if not module.startswith(_WRAPS_JIT):
        return {}
    nearest = itertools.islice(stack.frames(stack.Owner.LIBRARY), 2)
    frame = next((frame for frame in nearest if frame.f_code.co_name == "__call__"), None)
    variables = stack.variables(frame) if frame else {}
    try:
        wrapper = cast("Callable[..., object]", variables["self"])
        args = cast("tuple[object, ...]", variables["args"])
        kwargs = cast("dict[str, object]", variables["kwargs"])
        named = _by_parameter(inspect.signature(wrapper), args) | kwargs
    except (KeyError, TypeError, ValueError):  # The library has changed.
        return {}
    found: dict[int, Owner] = {}
    for position, (name, value) in enumerate(named.items()):
        for key, path in _leaf_paths(name, value).items():
            found.setdefault(key, Owner(name, position if position < len(args) else None, path))
    return found


def of_constants(function: Function, constants: Sequence[jax.Array]) -> tuple[str, ...]:
    """Return the variables that the function can see, and that hold an array like a large constant."""
    largest = max(constant.size for constant in constants)
    shapes = {tuple(constant.shape) for constant in constants if 64 * constant.size >= largest}
    found = []
    for name, value in _visible(function.original and function.original(), depth=4):
        with contextlib.suppress(Exception):
            found += [name for leaf in jax.tree.leaves(value) if getattr(leaf, "shape", None) in shapes]
    return tuple(dict.fromkeys(found))[:5]


def _visible(function: object, depth: int) -> Iterator[tuple[str, object]]:
    """Yield the variables that a function closes over or names, and those of the functions among them."""
    members: dict[str, object] = {}
    if isinstance(function, functools.partial):
        members = {"function": function.func, **function.keywords}
        members |= {
            f"argument {position} of the partial": value for position, value in enumerate(function.args)
        }
    elif inspect.ismethod(function):
        members = {"function": function.__func__, "self": function.__self__}
        members |= {
            f"self.{name}": value for name, value in getattr(function.__self__, "__dict__", {}).items()
        }
    elif inspect.isfunction(function := inspect.unwrap(function)):  # type: ignore[arg-type]
        with contextlib.suppress(ValueError):  # A cell that is still empty.
            members = dict(inspect.getclosurevars(function).nonlocals)
        if stack.owner(function.__code__.co_filename) is stack.Owner.USER:
            members |= {
                name: function.__globals__[name]
                for name in _names_in(function.__code__)
                if name in function.__globals__
            }
    for name, value in members.items():
        yield name, value
        if depth and callable(value) and not isinstance(value, type):
            yield from _visible(value, depth - 1)


def _names_in(code: object) -> Iterator[str]:
    """Yield the global names that some code uses, in its inner functions too."""
    if inspect.iscode(code):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
