"""Gives a saved notebook the surroundings that a kernel would, and runs it."""

import __future__

import ast
import asyncio
import builtins
import collections
import contextlib
import io
import linecache
import os
import re
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from jaxplace._dry_run.program import loading, rewriting
from jaxplace._model import events
from jaxplace._model.sites import cell_name
from jaxplace._runtime import children, stack
from jaxplace._source.notebook import Notebook
from jaxplace._source.source import split_lines
from jaxplace._watch import session

# Any cell may have such an import, but a module only at its top.
_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+", re.MULTILINE)
_RUNS_PYTHON = re.compile(r"(?:%?run|%%python\d?|%%px)\b|.*\bpython[\d.]* +(?!-m +pip|-V|--version)")


def main() -> None:
    """Run the notebook that is the first argument, with the rest as its `sys.argv`."""
    del sys.argv[0]
    file = os.path.abspath(sys.argv[0])
    places = [file, loading.edited_copy(file) or file]
    children.hand_down(__name__, lambda: children.Inheritance(__name__, places, passes_on=True))
    notebook = inherit(places)
    _list_passed_over(file, notebook)
    source = "".join(linecache.getlines(file))
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if any("annotations" in line for line in _FUTURE_IMPORT.findall(notebook.code)):
        flags |= __future__.annotations.compiler_flag
    is_dry_run = hasattr(builtins, rewriting.RUNTIME)
    code = rewriting.compile_rewritten(source, file, flags) if is_dry_run else None
    try:
        if coroutine := eval(code or compile(source, file, "exec", flags), vars(_become_kernel(file))):
            asyncio.run(coroutine)
    except Exception as error:
        error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)  # Without this frame.
        with contextlib.redirect_stderr(io.StringIO()):  # Python 3.12's own hook would quote the JSON.
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(_traceback(error, file, notebook))


def _traceback(error: Exception, file: str, notebook: Notebook) -> str:
    """Format an error as Python does, but with the lines of cells."""

    def in_cell(match: re.Match[str]) -> str:
        return 'File "{}", line {}'.format(*notebook.shown(file, int(match[1])))

    text = "".join(traceback.format_exception(error))
    return re.sub(rf'File "{re.escape(file)}", line (\d+)', in_cell, text).rstrip()


def inherit(places: list[str]) -> Notebook:
    """Put a notebook's code and cells into `linecache`. `places` is its path, and the file to read for it."""
    file, content = places
    notebook = Notebook(Path(content).read_bytes())
    texts = collections.defaultdict(list, {file: split_lines(_FUTURE_IMPORT.sub("", notebook.code))})
    for number, line in enumerate(notebook.lines, 1):
        texts[notebook.shown(file, number)[0]].append(line)
    for name, lines in texts.items():
        linecache.cache[name] = (0, None, lines, name)  # With no time, it is never checked against the file.
    stack.notebooks[file] = notebook.shown
    return notebook


def _list_passed_over(file: str, notebook: Notebook) -> None:
    """Record the magics and shell commands that are not run. One that starts Python leaves work unsized."""
    for cell, lines in notebook.passed_over.items():
        name = cell_name(file, cell)
        programs = {number: text for number, text in lines.items() if _RUNS_PYTHON.match(text)}
        for number, text in programs.items():
            message = f"`{text}` was passed over. To size the program that it runs, give that to `fit`."
            session.record_once(events.Unsized(stack.at(name, number), message))
        if others := {number: f"`{text}`" for number, text in lines.items() if number not in programs}:
            message = f"Passed over {', '.join(others.values())}."
            session.record_once(events.Assumption(stack.at(name, min(others)), message))


def _become_kernel(file: str) -> ModuleType:
    """Move to the notebook's folder, and return a new main module for its cells."""
    sys.path[0] = os.path.dirname(file)
    os.chdir(sys.path[0])
    os.environ["MPLBACKEND"] = "agg"  # Or `plt.show()` would open a window, and wait.
    vars(builtins).update(display=lambda *values, **options: print(*values), get_ipython=lambda: None)
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = file
    module.__spec__ = ModuleSpec("__main__", None)  # A spawned worker then does not run the file again.
    return module
