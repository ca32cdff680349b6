"""Defines `%%jaxplace`, which reports on a notebook's cell."""

import ast
import functools
from typing import Any, TypeAlias

from jaxplace._errors import JaxplaceError

Shell: TypeAlias = Any  # IPython's `InteractiveShell`. IPython is no dependency, so it cannot be named.


def register(shell: Shell) -> None:
    """Add the cell magic to `shell`."""
    magic = functools.wraps(_watch_cell)(functools.partial(_watch_cell, shell))  # Its docstring is the help.
    shell.register_magic_function(magic, "cell", "jaxplace")


def _watch_cell(shell: Shell, options: str, cell: str) -> object:
    """Run this cell inside `jaxplace.watch()`, and show the report."""
    from jaxplace._watch.watching import watch

    if options.partition("#")[0].strip():
        raise JaxplaceError(
            "%%jaxplace takes no options. For a stand-in, call jaxplace.simulate() in a cell above."
        )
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
