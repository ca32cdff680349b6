"""Has Python run the rewritten form of the user's modules, and of libraries' training loops."""

import importlib.machinery
import linecache
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import CodeType, FrameType

from jaxplace._dry_run.loops import rewriting
from jaxplace._dry_run.source import modules
from jaxplace._runtime import patches, stack
from jaxplace._runtime.patches import Patch

# Rewriting every library would take many seconds. A loop that this misses is found as it runs.
_DRIVES_STEPS = re.compile(
    rb"^ *(?:for|while) [^\n]*(?:step|epoch)|\btqdm\b|(?:step|epoch|batch)\w*(?: \+ 1\))? % ", re.MULTILINE
)

MISSED = "missed-loops"  # A file in the scratch folder, with the libraries to rewrite in the next try.

rewritten: set[str] = set()  # Files.


def install(libraries: Collection[str], edited: Mapping[str, str]) -> None:
    """Rewrite modules as they are loaded.

    `libraries` are files to rewrite whatever they look like. `edited` has copies to load in place of files.
    """

    def rewrite(code: CodeType | None) -> CodeType | None:
        if code is None or (owner := stack.owner(file := code.co_filename)) is stack.Owner.PLUMBING:
            return code
        try:
            source = _source(file, edited)
        except OSError:  # As for a program on standard input.
            return code
        if owner is stack.Owner.LIBRARY and file not in libraries and not _looks_like_a_trainer(file, source):
            return code
        rewritten.add(file)
        return rewriting.compile_rewritten(source, file)

    def wrap_get_code(original: Callable[..., CodeType | None]) -> Callable[..., CodeType | None]:
        return lambda *args: rewrite(original(*args))

    patches.apply([Patch(importlib.machinery.SourceFileLoader, "get_code", wrap_get_code)])
    if sys.argv[0] not in ("", "-", "-c", "-m"):
        sys.setprofile(lambda frame, event, _: _replace_script(frame, rewrite) if event == "call" else None)


def _source(file: str, edited: Mapping[str, str]) -> bytes:
    """Return a file's source, or that of its edited copy, which every reader of its lines then gets too."""
    copy = edited.get(os.path.realpath(file)) if edited else None
    if copy is None:
        return Path(file).read_bytes()
    lines = linecache.getlines(copy)
    for name in (file, os.path.abspath(file)):
        linecache.cache[name] = (0, None, lines, name)  # With no time, it is never checked against the file.
    return Path(copy).read_bytes()


def libraries_in_a_loop() -> list[str]:
    """Return the files of the libraries' loops on this stack, up to the innermost loop that is rewritten."""
    files = []
    for frame in stack.frames(stack.Owner.USER, stack.Owner.LIBRARY):
        file = frame.f_code.co_filename
        module = modules.of_file(file)
        statement = module.statement_on(frame.f_lineno)
        if statement is not None and module.loop_of(statement) is not None:
            if file in rewritten:
                break
            files.append(file)
    return files


def _looks_like_a_trainer(file: str, source: bytes) -> bool:
    return (b"jax" in source or "/keras/" in file) and _DRIVES_STEPS.search(source) is not None


def _replace_script(frame: FrameType, rewrite: Callable[[CodeType], CodeType | None]) -> None:
    """Run the rewritten script just as Python is about to run the original, and then exit.

    A script passes through no loader. Starting it by a launcher of ours would change `sys.argv`, `sys.path`
    and `__main__`, and would miss the scripts that the program starts itself.
    """
    if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") != "__main__":
        return
    sys.setprofile(None)
    code = rewrite(frame.f_code)
    if code is None or code is frame.f_code or frame.f_code.co_filename not in rewritten:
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
