"""Defines `%%jaxplace`, which reports on a cell of a live notebook."""

import ast
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, TypeAlias

from jaxplace._errors import JaxplaceError

Shell: TypeAlias = Any  # IPython's `InteractiveShell`. IPython is no dependency, so it cannot be named.
Outcome: TypeAlias = Any  # Its `ExecutionResult`.

_DRY_CELL = re.compile(r"\s*%%jaxplace[ \t]+[^#\s]")  # A cell with options goes to `fit`, not the kernel.
_LOG_LINES = 30


def register(shell: Shell) -> None:
    """Add the cell magic to `shell`."""
    # The cells that raised, by their number. IPython has kept its own list since 9.1.
    failed = set(getattr(shell.history_manager, "exceptions", ()))

    def note_failure(result: Outcome) -> None:
        if result and not result.success:
            failed.add(result.execution_count)

    def magic(options: str, cell: str) -> object:
        """Run this cell inside `jaxplace.watch()`, and show the report.

        With options of `jaxplace fit`, as in `%%jaxplace --as h100`, make a dry run in its place: of the
        cells that have run so far, and then of this one.
        """
        if words := shlex.split(options, comments=True):
            _fit_session(shell, words, cell, failed)
            return None
        return _watch_cell(shell, cell)

    shell.events.register("post_run_cell", note_failure)
    shell.register_magic_function(magic, "cell", "jaxplace")


def _fit_session(shell: Shell, options: list[str], cell: str, failed: set[int]) -> None:
    """Save the session as a notebook, and print what `fit` says of it.

    That takes another process: JAX may have started in this one, and cannot then change its devices.
    """
    if "--fix" in options or "--diff" in options:
        raise JaxplaceError("--fix and --diff edit files. Save the notebook, and give it to `jaxplace fit`.")
    shell.compile.ast_parse(shell.transform_cell(cell))  # So that a syntax error is shown as in any cell.
    history = shell.history_manager.input_hist_raw[:-1]  # The first is empty, and the last is this cell.
    cells = ["" if n in failed or _DRY_CELL.match(text) else text for n, text in enumerate(history)]
    cells[:1] = [f"import os, sys; os.chdir({str(shell.starting_dir)!r}); sys.path[:] = {sys.path!r}"]
    cells.append("\n" + cell)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "session.ipynb")
        file.write_text(json.dumps({"cells": [{"cell_type": "code", "source": text} for text in cells]}))
        report, log, status = _output_of([sys.executable, "-m", "jaxplace", "fit", *options, str(file)])

    def named_as_in_kernel(text: str) -> str:
        saved_cell = rf"(?:{re.escape(folder)}/)?{file.name}:cell\s+(\d+)"
        return re.sub(saved_cell, lambda match: f"Cell In[{int(match[1]) - 1}]", text)

    if status not in (0, 1):  # The log has the error, after what the cells have printed once already.
        print(named_as_in_kernel("\n".join(log.splitlines()[-_LOG_LINES:])), file=sys.stderr, flush=True)
    print(named_as_in_kernel(report), end="")
    raised = [f"In[{n}]" for n, text in enumerate(history) if n in failed and not _DRY_CELL.match(text)]
    if raised and report:
        print(f"  Cells that raised an error were left out: {', '.join(raised)}.")


def _output_of(command: list[str]) -> tuple[str, str, int]:
    """Run `fit` to its end, or until the kernel is interrupted. It then reports what it knows so far."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        process_group=0,  # Jupyter interrupts the kernel's whole group, and a second signal would end `fit`.
    ) as process:
        try:
            return *process.communicate(), process.returncode
        except KeyboardInterrupt:
            process.terminate()
            return *process.communicate(), process.returncode


def _watch_cell(shell: Shell, cell: str) -> object:
    from jaxplace._watch.watching import watch

    source = "\n" + shell.transform_cell(cell)  # So that the lines keep their numbers.
    source = "\n" * (len(cell) - len(cell.lstrip("\n"))) + source  # IPython drops blank ones at the top.
    name = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1)
    module = ast.parse(source, name)
    last = None  # An expression that ends the cell, and so gives its value.
    if module.body and isinstance(module.body[-1], ast.Expr):
        last = module.body.pop()
    trace = None
    try:
        with watch() as trace:
            exec(compile(module, name, "exec"), shell.user_ns)
            if isinstance(last, ast.Expr):
                return eval(compile(ast.Expression(last.value), name, "eval"), shell.user_ns)
            return None
    finally:
        if trace is not None:
            shell.display_pub.publish(*shell.display_formatter.format(trace))
