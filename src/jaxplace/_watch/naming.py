"""What the user calls the arrays and the static values that a program was compiled for."""

import contextlib
import functools
import inspect
import re
import reprlib
import zlib
from collections.abc import Iterator, Sequence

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


def arguments(dispatch: Dispatch | Miss) -> dict[str, PyTree]:
    """By the names of the function's parameters, where it has a signature."""
    named = {f"args[{position}]": value for position, value in enumerate(dispatch.args)}
    if signature := dispatch.function.signature:
        positional = (
            p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        )
        names = [parameter.name for parameter in positional] + list(named)[len(signature.parameters) - 1 :]
        named = dict(zip([*names[: len(named)], *list(named)[len(names) :]], dispatch.args, strict=True))
    return named | dispatch.kwargs


def as_written(dispatch: Dispatch) -> Dispatch:
    """The call as the user made it, if `jax.pmap` has flattened it since."""
    call = pmap.current_call() if dispatch.function.is_pmap else None
    if call is None:
        return dispatch
    function = Function(call.name, signature=call.signature, static_positions=call.static_positions)
    return dispatch._replace(function=function, args=call.args, kwargs=call.kwargs)


def owners(dispatch: Dispatch) -> list[tuple[str, int | None, str]]:
    """For each of the call's arrays: its parameter, that one's position if it has one, and its path."""
    function, count = dispatch.function, len(dispatch.args)
    items = list(arguments(dispatch).items())
    ordered = [
        *enumerate(items[:count]),
        *((None, item) for item in sorted(items[count:], key=lambda item: item[0])),
    ]
    return [
        (name, position, name + jax.tree_util.keystr(path))
        for position, (name, value) in ordered
        if not _is_static(function, name, position, count)
        for path, _ in jax.tree.leaves_with_path(value)
    ]


def _is_static(function: Function, name: str, position: int | None, count: int) -> bool:
    if position is None:
        return name in function.static_names
    return position in function.static_positions or position - count in function.static_positions


def statics(dispatch: Dispatch) -> Iterator[Static]:
    """Each static argument, and the structure of each other one, which includes its static fields."""
    for position, (name, value) in enumerate(arguments(dispatch).items()):
        count = len(dispatch.args)
        is_static = _is_static(dispatch.function, name, position if position < count else None, count)
        with contextlib.suppress(Exception):  # A repr is the user's own code.
            text = repr(value) if is_static else str(flatten(value)[1])
            plain = is_static and isinstance(value, int | float | str | tuple | type(None))
            shown = (
                reprlib.repr(value) if plain and not _ADDRESS.search(text) and "Array(" not in text else ""
            )
            digests = (zlib.crc32(form.encode(errors="replace")) for form in (text, _ADDRESS.sub("", text)))
            yield Static(name, is_static, shown, *digests)


def in_users_terms(site: Site, paths: list[str], inputs: Sequence[object]) -> list[str]:
    """A library's `jit` flattens a model into lists. The user's own variables still have its shape."""
    if site.library is None:
        return paths
    if site.library.module.startswith("keras."):
        return [_KERAS_STATE.get(path[:8], path[:8]) + path[8:] for path in paths]
    frame, known = next(stack.frames(stack.Owner.USER), None), dict[int, str]()
    variables = {**frame.f_globals, **stack.variables(frame)} if frame else {}
    for name in dict.fromkeys(token for token in site.tokens if token in variables):
        with contextlib.suppress(Exception):  # So is flattening.
            for path, leaf in jax.tree.leaves_with_path(variables[name]):
                known.setdefault(id(physical(leaf)), name + jax.tree_util.keystr(path).removesuffix(".value"))
    return [known.get(id(physical(value)), path) for path, value in zip(paths, inputs, strict=True)]


def of_constants(function: Function, constants: Sequence[jax.Array]) -> tuple[str, ...]:
    """The variables that the function can see, and that hold an array of the shape of a large constant."""
    largest = max(constant.size for constant in constants)
    shapes = {tuple(constant.shape) for constant in constants if 64 * constant.size >= largest}
    found = []
    for name, value in _visible(function.original and function.original(), depth=4):
        with contextlib.suppress(Exception):
            found += [name for leaf in jax.tree.leaves(value) if getattr(leaf, "shape", None) in shapes]
    return tuple(dict.fromkeys(found))[:5]


def _visible(function: object, depth: int) -> Iterator[tuple[str, object]]:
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
    if inspect.iscode(code):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
