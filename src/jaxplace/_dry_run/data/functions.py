"""Has each function that `--data` names return its declared value."""

import functools
import inspect
import sys
from collections.abc import Sequence
from pathlib import PurePath
from types import ModuleType
from typing import Any

from jaxplace._dry_run.data import declared, tfds
from jaxplace._dry_run.data.declared import DeclarationError, Function
from jaxplace._dry_run.program import runtime
from jaxplace._dry_run.state import dry_run
from jaxplace._model.declarations import Declaration, Like, Repeated, Shapes
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

_by_name: dict[str, Declaration] = {}
_patched: set[str] = set()


def install(declarations: Sequence[Declaration]) -> None:
    """Patch each function as soon as the program imports a module that has it."""
    dry_run.declared_name = _name_of
    vars(runtime)["replacing"] = _replacing
    for declaration in declarations:
        if (name := declaration.function) and name not in _by_name:
            _by_name[name] = declaration
            parts = name.split(".")
            for end in range(1, len(parts)):
                patches.when_imported(".".join(parts[:end]), functools.partial(_patch, name, end))


def _name_of(file: str, qualified_name: str) -> str | None:
    """Return the declared name, if any, of a function that the user's `file` defines.

    Such a function is replaced where it is defined, since a script calls it before any import has ended.
    """
    whole = ".".join([*PurePath(file).with_suffix("").parts, qualified_name]).replace(".__init__.", ".", 1)
    return next((name for name in _by_name if f".{whole}".endswith(f".{name}")), None)


def _replacing(name: str) -> Function:
    """Return a decorator that replaces a function or a class by the declaration of this name."""
    return functools.partial(_replace, name)


def _patch(name: str, length_of_module: int, module: ModuleType) -> None:
    """Replace `name`, if the module that its first `length_of_module` parts name has the rest."""
    parts = name.split(".")
    owner: object = sys.modules.get(".".join(parts[:length_of_module]))  # A lazy module replaces itself.
    for part in parts[length_of_module:-1]:
        owner = getattr(owner, part, None)
    if name in _patched or owner is None or not hasattr(owner, parts[-1]):
        return
    _patched.add(name)
    if isinstance(owner, ModuleType):  # It may have given that by its `__getattr__`.
        vars(owner).setdefault(parts[-1], getattr(owner, parts[-1]))
    patches.apply([Patch(owner, parts[-1], _replacing(name))])


def _replace(name: str, original: Any) -> object:
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_replace(name, original.__func__))  # type: ignore[arg-type]
    if isinstance(original, property | functools.cached_property):
        return property(functools.partial(_call, name, None))
    if isinstance(original, type):  # It stays a class, for annotations and for its subclasses.

        def new(cls: type, *args: object, **kwargs: object) -> object:
            return _call(name, original, *args, **kwargs)

        patches.apply([Patch(original, "__new__", lambda _: staticmethod(new))])
        return original
    if not callable(original):  # As for `data.bin`, beside a module `data` that has such a variable.
        return original

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        return _call(name, original, *args, **kwargs)

    return call


@functools.cache
def _shapes(name: str) -> Shapes:
    return _by_name[name].shapes


def _call(name: str, original: Any, /, *args: object, **kwargs: Any) -> object:
    """Return the declared result of a call."""
    declared.note_use(_by_name[name])
    shapes = _shapes(name)
    library = name.partition(".")[0]
    if isinstance(shapes, Like):
        arguments = inspect.signature(original).bind_partial(*args, **kwargs).arguments | kwargs
        if shapes.argument not in arguments:
            raise DeclarationError(f"{name} was given {', '.join(arguments)}, and no `{shapes.argument}`.")
        return _like(arguments[shapes.argument])
    value = declared.build(shapes, library)
    if isinstance(shapes, dict) and all(isinstance(each, Repeated) for each in shapes.values()):
        if name in tfds.FUNCTIONS:
            tfds.serve(value)
            return original(*args, **kwargs)
        if name == "datasets.load_dataset":
            return value.select_split(kwargs.get("split"))
    return value


def _like(target: object) -> object:
    """Return new, hollow arrays in place of a tree's arrays or abstract arrays, with their shardings."""
    import jax

    from jaxplace._dry_run import hollow

    if type(target).__module__.startswith("orbax."):  # One of `ocp.args`, or a `Composite` of them.
        if hasattr(target, "keys"):
            return type(target)(**{key: _like(target[key]) for key in target.keys()})  # type: ignore[index]  # noqa: SIM118
        target = getattr(target, "item", None)

    def make(leaf: object) -> object:
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            return leaf
        return jax.device_put(hollow.zeros(leaf.shape, leaf.dtype), leaf.sharding)

    return jax.tree.map(make, target)
