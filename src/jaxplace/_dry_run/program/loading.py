"""Has Python run the rewritten form of the user's modules, and of the parts of libraries that need it."""

import functools
import gc
import importlib.machinery
import linecache
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType

from jaxplace._dry_run.program import rewriting, syntax
from jaxplace._dry_run.state import dry_run
from jaxplace._model.sites import installed_path
from jaxplace._runtime import patches, stack
from jaxplace._runtime.patches import Patch

# Libraries' files that have a training loop. Any other is found as it runs, at the cost of starting again.
_TRAINERS = (
    "keras/src/backend/jax/trainer.py",
    "keras/src/trainers/epoch_iterator.py",
    "numpyro/util.py",
    "numpyro/infer/svi.py",
)

MISSED_LOOPS_FILE = (
    "missed-loops"  # A file in the scratch folder, with the libraries to rewrite in the next try.
)

_tried: set[str] = set()  # Files, whether or not they could be rewritten.
_edited: dict[str, str] = {}


def install(libraries: Collection[str], edited: Mapping[str, str]) -> None:
    """Rewrite the user's modules and the files in `libraries` as they are loaded.

    `edited` has copies to load in place of files.
    """
    _edited.update(edited)

    def rewrite(code: CodeType | None) -> CodeType | None:
        if code is None or (owner := stack.owner(file := code.co_filename)) is stack.Owner.PLUMBING:
            return code
        if owner is stack.Owner.LIBRARY and file not in libraries and installed_path(file) not in _TRAINERS:
            return code
        try:
            source = _source(file)
        except OSError:  # As for a program on standard input.
            return code
        _tried.add(file)
        return rewriting.compile_rewritten(source, file) or compile(source, file, "exec", dont_inherit=True)

    def wrap_get_code(original: Callable[..., CodeType | None]) -> Callable[..., CodeType | None]:
        return lambda *args: rewrite(original(*args))

    patches.apply([Patch(importlib.machinery.SourceFileLoader, "get_code", wrap_get_code)])
    if sys.argv[0] not in ("", "-", "-c", "-m"):
        sys.setprofile(lambda frame, event, _: _replace_script(frame, rewrite) if event == "call" else None)


def is_rewritten(code: CodeType) -> bool:
    return rewriting.RUNTIME in code.co_names


def edited_copy(file: str) -> str | None:
    """Return the copy to run in place of a file, if an edit of it is being tried."""
    return _edited.get(os.path.realpath(file)) if _edited else None


def _source(file: str) -> bytes:
    """Return a file's source, or that of its edited copy, which every reader of its lines then gets too."""
    copy = edited_copy(file)
    if copy is None:
        return Path(file).read_bytes()
    lines = linecache.getlines(copy)
    for name in (file, os.path.abspath(file)):
        linecache.cache[name] = (0, None, lines, name)  # With no time, it is never checked against the file.
    return Path(copy).read_bytes()


def rewrite_for_later_calls(frame: FrameType) -> None:
    """Rewrite the library's file that a frame is in, because it has met a made-up value."""
    rewrite_library(frame.f_code.co_filename, frame.f_globals, frame.f_back)


def rewrite_library(file: str, namespace: dict[str, object], caller: FrameType | None) -> None:
    """Rewrite the functions of a library's module. Those that are running stay as they are.

    It is left alone unless it is part of a library for JAX or is called from a loop of the user's: in a plot,
    say, a doubtful value decides nothing that matters.
    """
    if file in _tried or stack.owner(file) is not stack.Owner.LIBRARY:
        return
    is_called_by_user = caller is not None and stack.owner(caller.f_code.co_filename) is stack.Owner.USER
    if not uses_jax(namespace) and not (is_called_by_user and dry_run.running_loops):
        return
    _tried.add(file)
    module = rewriting.compile_rewritten("".join(linecache.getlines(file)), file)
    rewritten = {(code.co_qualname, code.co_firstlineno): code for code in code_in(module)} if module else {}
    for function in gc.get_referrers(namespace):
        if type(function) is FunctionType and (old := function.__code__).co_filename == file:
            new = rewritten.get((old.co_qualname, old.co_firstlineno))
            if new is not None and new.co_freevars == old.co_freevars and old.co_name != "<lambda>":
                function.__code__ = new


def code_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


def uses_jax(namespace: Mapping[str, object]) -> bool:
    """Return whether the module with these globals is of a package that is JAX, or has imported it."""
    return _package_uses_jax(str(namespace.get("__name__", "")).partition(".")[0])


@functools.cache
def _package_uses_jax(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    members = (member for module in modules for member in list(getattr(module, "__dict__", {}).values()))
    imported = {member.__name__.partition(".")[0] for member in members if type(member) is ModuleType}
    return not {"jax", "jaxlib"}.isdisjoint({package, *imported})


def loops_not_rewritten() -> list[str]:
    """Return the files of the libraries' loops on this stack, up to the innermost loop that is rewritten."""
    files = []
    for frame in filter(_is_in_a_loop, stack.frames(stack.Owner.USER, stack.Owner.LIBRARY)):
        if is_rewritten(frame.f_code) or stack.owner(frame.f_code.co_filename) is stack.Owner.USER:
            break
        files.append(frame.f_code.co_filename)
    return files


def _is_in_a_loop(frame: FrameType) -> bool:
    file = syntax.of_file(frame.f_code.co_filename)
    node = file.running(frame)
    return node is not None and file.loop_around(node) is not None


def _replace_script(frame: FrameType, rewrite: Callable[[CodeType], CodeType | None]) -> None:
    """Run the rewritten script just as Python is about to run the original, and then exit.

    A script passes through no loader. Starting it by a launcher of ours would change `sys.argv`, `sys.path`
    and `__main__`, and would miss the scripts that the program starts itself.
    """
    if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") != "__main__":
        return
    sys.setprofile(None)
    code = rewrite(frame.f_code)
    if code is None or code is frame.f_code:
        return
    try:
        sys.call_tracing(exec, (code, frame.f_globals))
    except SystemExit:
        raise
    except BaseException as error:
        traceback = error.__traceback__ and error.__traceback__.tb_next  # Without this function's frame.
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        raise SystemExit(1) from None
    raise SystemExit(0)
