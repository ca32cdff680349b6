"""Works out the `--data` that would let a program go on, when it dies for want of a file or a download."""

import ast
import contextlib
import glob
import inspect
import linecache
import os
import re
import sys
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_tb
from types import FrameType, ModuleType
from typing import Any

from jaxplace._dry_run.data import declared, known
from jaxplace._dry_run.data.declared import DeclarationError
from jaxplace._dry_run.guards import audit, refusals
from jaxplace._dry_run.program import syntax
from jaxplace._model import declarations
from jaxplace._model.events import MissingData, MissingPackage
from jaxplace._runtime import patches, stack

_LONGEST_MESSAGE = 300  # Characters.
_ABSENT = re.compile(r"NotFound|Offline|Connection|URLError|Download")  # In the name of an exception's class.
_SHAPES_BY_SUFFIX = {
    ".npy": "DTYPE[SHAPE]",
    ".npz": "{COLUMN: DTYPE[SHAPE]}",
    ".safetensors": "{COLUMN: DTYPE[SHAPE]}",
    ".txt": "str[LENGTH]",
}
_STAND_INS = [f"{__package__}.{name}" for name in ("sequences", "text", "tfds")]
_PARSERS = re.compile(r"\b(?:json|pickle)\.load\(")
_start_folder = os.getcwd()
_globs: dict[str, MissingData] = {}  # By pattern, those that the program has listed itself.


def install() -> None:
    """From now on, look into an exception that ends this process or one of its threads."""
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Hydra would otherwise swallow the exception.
    patches.apply([patches.on_crash(lambda error, _: _diagnose(error))])
    patches.apply([patches.before(threading, "excepthook", lambda failure: _diagnose(failure.exc_value))])
    audit.listen(("glob.glob", "pathlib.Path.glob"), _note_glob)


def _note_glob(event: str, args: tuple[Any, ...]) -> None:
    """Remember a glob of the user's, since a program seldom fails just where it finds no files."""
    site = stack.here()
    if site.is_users and not site.library and len(_globs) < 100:
        pattern = os.fsdecode(args[0]) if event == "glob.glob" else os.path.join(args[0], args[1])
        _globs[os.path.abspath(pattern)] = MissingData(site, "", _relative(pattern), "")


def _diagnose(error: BaseException) -> None:
    """Record the package or the data that the program lacked, if that is what an exception shows."""
    with contextlib.suppress(Exception):  # A program's own objects may raise anything when looked at.
        lines = [pair for pair in walk_tb(error.__traceback__) if _is_users(pair[0])]
        if not lines:
            return
        site = stack.site_of(*lines[-1])
        if isinstance(error, ModuleNotFoundError) and error.name:
            declared.record(MissingPackage(site, error.name))
        elif found := _declaration(error, [frame for frame, _ in lines]):
            message = textwrap.shorten(
                f"{type(error).__name__}: {error}", _LONGEST_MESSAGE, placeholder="..."
            )
            declared.record(MissingData(site, message, *found))


def _is_users(frame: FrameType) -> bool:
    return stack.owner(stack.file_of(frame)) is stack.Owner.USER


def _declaration(error: BaseException, frames: list[FrameType]) -> tuple[str, str] | None:
    """Return the name and the shapes to declare, or None if data is not what the program lacked."""
    frame = frames[-1]
    call = _FailedCall(error, frame)
    causes = list(refusals.causes(error))
    if builder := _unprepared_builder(error):
        function = (
            call.name if call.name.startswith("tensorflow_datasets.") else "tensorflow_datasets.builder"
        )
        return function, known.of_builder(builder)
    missing = next((cause for cause in causes if isinstance(cause, FileNotFoundError)), None)
    if missing and (found := _of_file(missing.filename or call.argument(0), call, frame)):
        return found
    if missing or any(_ABSENT.search(kind.__name__) for cause in causes for kind in type(cause).__mro__):
        parameters = stack.variables(call.frames[0]) if call.frames else {}
        if shapes := known.of_function(call.name, call.argument(0, "path"), parameters, _source(frame)):
            return call.name, shapes
        return _enclosing(frames) or (call.name, "SHAPES")
    if _is_unserved(error, call):
        return _enclosing(frames) or ("", "")
    return next(((each.name, each.shapes) for each in empty_listings()), None)


def empty_listings() -> Iterator[MissingData]:
    """Yield the declaration for each of the program's globs that finds no file."""
    for pattern, listing in list(_globs.items()):
        if not glob.glob(pattern, recursive=True):
            shapes = _SHAPES_BY_SUFFIX.get(Path(pattern).suffix, "DTYPE[SHAPE]")
            yield MissingData(listing.site, f"No file matches {listing.name}", listing.name, f"N * {shapes}")


def _is_unserved(error: BaseException, call: "_FailedCall") -> bool:
    """Return whether the program asked more of declared data than its stand-in can do."""
    first = call.argument(0)
    given = first if isinstance(first, list) else [first]
    if isinstance(error, AttributeError):
        return str(type(error.obj).__module__).startswith(str(__package__))
    return (
        isinstance(error, DeclarationError)
        or any(type(each).__module__ in _STAND_INS for each in given)
        or any(frame.f_globals.get("__name__") in _STAND_INS for frame in call.frames)
    )


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _of_file(path: object, call: "_FailedCall", frame: FrameType) -> tuple[str, str] | None:
    """Return the declaration of a missing file, if a declared file can serve the call that failed."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        return None
    name = _relative(path)
    suffix = Path(name).suffix
    if call.name in ("numpy.memmap", "numpy.fromfile"):
        dtype = call.argument(1, "dtype") or ("uint8" if call.name == "numpy.memmap" else float)
        alike = set(re.findall(rf"[\w}}]+{re.escape(suffix)}['\"]", _source(frame)))
        if suffix and (len(alike) > 1 or "}" in "".join(alike)):  # As train.bin and val.bin, or {split}.bin.
            name = os.path.join(os.path.dirname(name), f"*{suffix}")
        with contextlib.suppress(TypeError):
            return name, f"{sys.modules['numpy'].dtype(dtype).name}[N]"
        return name, "DTYPE[N]"
    if call.name in ("os.listdir", "os.scandir") or call.name.endswith("Path.iterdir"):
        suffix = next((each for each in (*_SHAPES_BY_SUFFIX, ".bin") if each in _source(frame)), "")
        return os.path.join(name, f"*{suffix}"), f"N * {_SHAPES_BY_SUFFIX.get(suffix, 'DTYPE[SHAPE]')}"
    if call.name.startswith(("numpy.", "jax.numpy.", "safetensors.")):
        return name, _SHAPES_BY_SUFFIX.get(suffix if suffix != ".txt" else "", "DTYPE[SHAPE]")
    if call.name.endswith(("open", "read_text", "getsize", "stat")) and not call.name.startswith("PIL."):
        if suffix in (".json", ".pkl", ".pickle") and _PARSERS.search(_source(frame)):
            return name, "{COLUMN: SHAPES}"
        if suffix in _SHAPES_BY_SUFFIX or (suffix == ".bin" and re.search("memmap|fromfile", _source(frame))):
            return name, _SHAPES_BY_SUFFIX.get(suffix, "DTYPE[N]")
    return None


def _relative(path: "str | os.PathLike[str]") -> str:
    """Return a path as `--data` takes it. The program may have changed its folder since it started."""
    full = Path(os.path.abspath(path))
    return str(full.relative_to(_start_folder) if full.is_relative_to(_start_folder) else full)


def _enclosing(frames: list[FrameType]) -> tuple[str, str] | None:
    """Return the name and placeholder for the user's innermost function that is not the whole program."""
    for frame in reversed(frames):
        code = frame.f_code
        module = frame.f_globals.get("__name__", "__main__")
        module = Path(code.co_filename).stem if module == "__main__" else module
        if name := declarations.function_to_declare(module, code.co_qualname):
            return name, "N * SHAPES" if code.co_flags & inspect.CO_GENERATOR else "SHAPES"
    return None


def _unprepared_builder(error: BaseException) -> object:
    """Return the TensorFlow Datasets builder that lacked its data, if that library raised."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not any(str(frame.f_globals.get("__name__")).startswith("tensorflow_datasets.") for frame in frames):
        return None
    kind = sys.modules["tensorflow_datasets"].core.DatasetBuilder
    values: Iterator[Any] = (value for frame in reversed(frames) for value in stack.visible(frame).values())
    return next((each for each in values if kind in type(each).__mro__ and not each.info.splits), None)


class _FailedCall:
    """The user's call that failed, as far as it can be evaluated again without running anything."""

    def __init__(self, error: BaseException, frame: FrameType) -> None:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame is not frame:
            traceback = traceback.tb_next
        assert traceback is not None
        self.frames = [each for each, _ in walk_tb(traceback.tb_next)]
        # Calls in a chain start at one place, so go by the end. An instruction has two bytes.
        _, line, _, column = list(frame.f_code.co_positions())[traceback.tb_lasti // 2]
        calls = syntax.of_file(frame.f_code.co_filename).all(ast.Call)
        ending_here = (call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column))
        self._node = next(ending_here, ast.Call(ast.Constant(None), [], []))
        self._visible = vars(sys.modules["builtins"]) | stack.visible(frame)
        self.keywords = {each.arg: self._value(each.value) for each in self._node.keywords if each.arg}
        self.name = self._name(self._node.func)

    def argument(self, position: int, keyword: str = "") -> object:
        if position < len(self._node.args):
            return self._value(self._node.args[position])
        return self.keywords.get(keyword)

    def _value(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                return self._visible.get(name)
            case ast.Attribute(value=inner, attr=name):
                return getattr(self._value(inner), name, None)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(self._value, items))
        return None

    def _name(self, node: ast.expr) -> str:
        """Return the dotted name by which `--data` can reach an expression's value, or "" for none."""
        if isinstance(node, ast.Attribute):
            return (owner := self._name(node.value)) and f"{owner}.{node.attr}"
        # The result of a call is taken to be an instance of what was called, as in `Checkpointer().restore`.
        value = self._value(node.func if isinstance(node, ast.Call) else node)
        if isinstance(value, ModuleType):
            return value.__name__
        named: Any = value if hasattr(value, "__name__") else type(value)
        exporters = (
            name for name in _packages(named.__module__) if hasattr(sys.modules[name], named.__name__)
        )
        return "" if value is None else f"{next(exporters, named.__module__)}.{named.__name__}"


def _packages(module: str) -> Iterator[str]:
    """Yield the packages around a module, outermost first, and then the module."""
    parts = module.split(".")
    return (".".join(parts[: end + 1]) for end in range(len(parts)))
