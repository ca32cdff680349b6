"""Collects the edits of one change to one file, with the imports and functions that it needs."""

import ast
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._model.findings import Edit
from jaxplace._source.module import Module
from jaxplace._source.tree import end, start

# How these modules are imported where a file does not have them yet.
_USUAL_IMPORTS = {
    "jax.numpy": ("import jax.numpy as jnp", "jnp"),
    "flax.linen": ("import flax.linen as nn", "nn"),
    "flax.nnx": ("from flax import nnx", "nnx"),
    "equinox": ("import equinox as eqx", "eqx"),
}
JAX_PACKAGES = {"jax", "flax", "equinox", "keras", "optax"}  # Importing any of these imports JAX.
_DOTTED_NAME = re.compile(r"\$([\w.]*\w)")


class Change(NamedTuple):
    """Edits of one file. Changes may share imports and helpers, which are then added once."""

    file: str
    edits: tuple[Edit, ...]
    imports: tuple[str, ...] = ()  # Whole statements.
    helpers: tuple[str, ...] = ()  # Definitions of functions, to go below the imports.


class Addition(Edit):
    """An insertion that means the same beside any other at its position, given their order by `rank`."""

    rank = 0  # That of any other edit.


class _LinesAbove(Addition):
    rank = -1


class _Keyword(Addition):
    rank = 1


class _LinesBelow(Addition):
    rank = 2


class Editor:
    """Builds a `Change`. It inserts around the user's text, so that changes to nested code combine."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._edits: list[Edit] = []
        self._imports: list[str] = []
        self._helpers: list[str] = []
        self._names: set[str] = set()

    def change(self) -> Change:
        imports = tuple(dict.fromkeys(self._imports))
        return Change(str(self.module.path), tuple(self._edits), imports, tuple(self._helpers))

    def text(self, node: ast.AST) -> str:
        """Return a node's source, with plain line ends."""
        return re.sub(r"\r\n?", "\n", self.module.source.between(start(node), end(node)))

    def operand(self, node: ast.AST) -> str:
        """Return a node's source in a form that an operator or an attribute can follow."""
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        return self.text(node) if is_atom else f"({self.text(node)})"

    def indentation(self, statement: ast.stmt) -> str:
        line = self.module.source.lines[statement.lineno - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def spell(self, name: str) -> str:
        """Return a dotted name as this file would write it, and import it if the file does not."""
        imported = {
            self.module.qualified(alias): alias.asname or alias.name.partition(".")[0]
            for statement in _usable_imports(self.module)
            for alias in statement.names
            if len(self.module.names.bindings(alias.asname or alias.name.partition(".")[0])) == 1
            or not alias.asname
        }
        for prefix in sorted(imported, key=len, reverse=True):
            if prefix and f"{name}.".startswith(f"{prefix}.") and prefix != "flax":
                return imported[prefix] + name.removeprefix(prefix)
        package = name.partition(".")[0]
        for prefix, (statement, local) in _USUAL_IMPORTS.items():
            if name.startswith(f"{prefix}.") and not self.module.names.bindings(local):
                self._imports.append(statement)
                return local + name.removeprefix(prefix)
        self._imports.append(f"import {package}")
        return name

    def fill(self, template: str) -> str:
        """Return a template with each `$dotted.name` spelled for this file."""
        return _DOTTED_NAME.sub(lambda match: self.spell(match[1]), template)

    def define(self, template: str) -> str:
        """Add a function to the file, unless it has it already, and return the name to call it by."""
        name = template.removeprefix("def ").partition("(")[0]
        docstring = template.split('"""')[1]
        while bindings := self.module.names.bindings(name):
            if isinstance(bindings[0], ast.FunctionDef) and ast.get_docstring(bindings[0]) == docstring:
                return name
            template = template.replace(f"def {name}(", f"def {name}_(", 1)
            name += "_"
        self._helpers.append(self.fill(template))
        return name

    def new_name(self, name: str) -> str:
        """Return a name like this one that neither the file nor this change has yet."""
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(each for each in names if not (self.module.names.bindings(each) or each in self._names))
        self._names.add(name)
        return name

    def add(self, edit: Edit) -> None:
        self._edits.append(edit)

    def replace(self, node: ast.AST, text: str) -> None:
        self.add(Edit(start(node), end(node), text))

    def wrap(self, node: ast.AST, before: str, after: str) -> None:
        self.add(Edit(start(node), start(node), before))
        self.add(Edit(end(node), end(node), after))

    def set_keyword(self, call: ast.Call, name: str, value: str) -> None:
        """Pass `name=value` in a call, in place of any value that it has."""
        for keyword in call.keywords:
            if keyword.arg == name:
                self.replace(keyword.value, value)
                return
        line, column = end(call)
        closing = line, column - 1
        given: list[ast.AST] = [*call.args, *call.keywords]
        if not given:
            self.add(Edit(closing, closing, f"{name}={value}"))
            return
        last = max(given, key=end)
        if ")" in re.sub("#.*", "", self.module.source.between(end(last), closing)).partition(",")[0]:
            # The last argument is in brackets, which `ast` leaves out of its span.
            has_comma = "," in self.module.source.between(end(last), closing)
            self.add(Edit(closing, closing, f"{'' if has_comma else ','} {name}={value}"))
            return
        margin = self.module.source.between((start(last)[0], 0), start(last))
        separator = ", " if margin.strip() or len(given) == 1 else f",\n{margin}"
        self.add(_Keyword(end(last), end(last), f"{separator}{name}={value}"))

    def wrap_in_block(
        self, statements: Sequence[ast.stmt], header: Sequence[str], footer: Sequence[str]
    ) -> None:
        """Indent statements by one level, between new lines that start at their present level."""
        margin = self.indentation(statements[0])
        level = self.indent_unit(statements[0])
        first = self.first_line(statements[0])
        lines = self.module.source.lines
        for number in range(first, end(statements[-1])[0] + 1):
            opening = "".join(f"{margin}{line}\n" for line in header) if number == first else ""
            if lines[number - 1].strip():
                self.add(Edit((number, 0), (number, 0), opening + level))
        self.add_below(statements[-1], footer)

    def first_line(self, statement: ast.stmt) -> int:
        """Return the line on which a statement starts, with its decorators and the comment above it."""
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
        while first > 1 and self.module.source.lines[first - 2].lstrip().startswith("#"):
            first -= 1
        return first

    def add_above(self, statement: ast.stmt, lines: Sequence[str]) -> None:
        """Add lines before a statement, at its level."""
        margin = self.indentation(statement)
        position = self.first_line(statement), 0
        self.add(
            _LinesAbove(position, position, "".join(f"{margin}{line}\n" if line else "\n" for line in lines))
        )

    def add_below(self, statement: ast.stmt, lines: Sequence[str]) -> None:
        """Add lines after a statement, at its level."""
        margin = self.indentation(statement)
        last = end(statement)[0]
        position = last, len(self.module.source.lines[last - 1].rstrip("\r\n").encode())
        self.add(
            _LinesBelow(position, position, "".join(f"\n{margin}{line}" if line else "\n" for line in lines))
        )

    def indent_unit(self, statement: ast.stmt) -> str:
        """Return the indentation that a statement has beyond its parent's."""
        parent = self.module.parent(statement)
        outer = self.indentation(parent) if isinstance(parent, ast.stmt) else ""
        return self.indentation(statement).removeprefix(outer) or "    "

    def remove(self, statement: ast.stmt) -> None:
        """Remove a statement that has its lines to itself. A comment at its end stays."""
        line, column = end(statement)
        rest = self.module.source.lines[line - 1][self.module.source.column((line, column)) :]
        if rest.strip():
            self.add(Edit(start(statement), (line, column + len(rest) - len(rest.lstrip())), ""))
        else:
            self.add(Edit((statement.lineno, 0), (line + 1, 0), ""))


def has_own_lines(module: Module, statement: ast.stmt) -> bool:
    """Return whether no other code is on a statement's first and last lines."""
    source = module.source
    before = source.between((statement.lineno, 0), start(statement))
    after = source.lines[end(statement)[0] - 1][source.column(end(statement)) :]
    return not before.strip() and after.strip()[:1] in ("", "#")


def _imports_jax(module: Module, statement: ast.Import | ast.ImportFrom) -> bool:
    return any(module.imported(alias).partition(".")[0] in JAX_PACKAGES for alias in statement.names)


def late_imports_of_jax(module: Module) -> list[ast.Import | ast.ImportFrom]:
    """Return the imports of JAX in a file that has none at its top, as when a function first sets JAX up."""
    if any(_imports_jax(module, statement) for statement in leading_imports(module)):
        return []
    statements: list[ast.Import | ast.ImportFrom] = [*module.all(ast.Import), *module.all(ast.ImportFrom)]
    return [statement for statement in statements if _imports_jax(module, statement)]


def _usable_imports(module: Module) -> list[ast.Import | ast.ImportFrom]:
    return [*leading_imports(module), *late_imports_of_jax(module)]


def leading_imports(module: Module) -> list[ast.Import | ast.ImportFrom]:
    """Return a file's top-level imports, up to the first code that follows an import of JAX or its like.

    Settings often stand above JAX's import, and must stay there to have any effect.
    """
    found: list[ast.Import | ast.ImportFrom] = []
    has_jax = False
    for statement in module.root.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            found.append(statement)
            has_jax |= _imports_jax(module, statement)
        elif has_jax or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            break
    return found
