"""Builds the edits of the linter's fixes. Those of `fit`, which are larger, come from `editor`."""

import ast

from jaxplace._model.findings import Edit, Fix
from jaxplace._source.module import Module, once, remembered
from jaxplace._source.tree import end, start


def insert(before: ast.AST, text: str) -> Edit:
    return Edit(start(before), start(before), text)


def statement_after(module: Module, statement: ast.stmt, text: str) -> Edit:
    """Adds a statement: on a line of its own if `statement` has its lines to itself."""
    lines = module.source.lines
    indent = lines[statement.lineno - 1][: module.source.column(start(statement))]
    last = lines[end(statement)[0] - 1].rstrip("\r\n")
    rest = last[module.source.column(end(statement)) :].strip()
    if indent.strip() or rest[:1] not in ("", "#"):
        return Edit(end(statement), end(statement), f"; {text}")
    line_end = end(statement)[0], len(last.encode())
    return Edit(line_end, line_end, f"\n{indent}{text}")


def spell(module: Module, name: str, at: ast.AST) -> tuple[str, list[Edit]] | None:
    """How to write the dotted `name` at `at`, with the import that it needs. `None` if that is taken."""
    package, _, rest = name.partition(".")
    for local in _aliases(module, package):
        bindings = module.names.reaching(local, at)
        if bindings and all(
            module.qualified(binding) == package and _is_in_force(module, binding, at) for binding in bindings
        ):
            return f"{local}.{rest}", []
    if any(module.qualified(binding) != package for binding in module.names.bindings(package)):
        return None
    visible = (alias for alias in _jax_imports(module) if _is_in_force(module, alias, at))
    if (first := next(visible, None)) is None:
        return None
    return name, [
        statement_after(module, _last_of_group(module, module.statement(first)), f"import {package}")
    ]


def rename(module: Module, call: ast.Call, name: str, *more: Edit, safe: bool = False) -> Fix | None:
    """A fix that makes `call` call the function `name`."""
    spelled = spell(module, name, call)
    if spelled is None or not is_located(module, call):
        return None
    text, imports = spelled
    return Fix(f"Use `{name}`", (Edit(start(call.func), end(call.func), text), *more, *imports), safe)


def is_located(module: Module, node: ast.expr) -> bool:
    """Whether `node` is where `ast` says. Python 3.11 misplaces some expressions inside f-strings.

    See https://github.com/python/cpython/issues/104608, which Python 3.12's new grammar for them closed.
    """
    if not any(isinstance(owner, ast.JoinedStr) for owner, _ in module.above(node)):
        return True
    try:
        found = ast.parse(f"({module.source.between(start(node), end(node))})", mode="eval")
    except (SyntaxError, IndexError):
        return False
    return ast.dump(found.body) == ast.dump(node)


def _is_in_force(module: Module, alias: ast.AST, at: ast.AST) -> bool:
    """Whether an import has run by the time that `at` does. One under `try` is taken to succeed."""
    scope = module.scope(alias)
    conditions = {slot for slot in module.branches(alias) if not isinstance(slot[0], ast.Try)}
    return (
        not isinstance(scope, ast.ClassDef)
        and module.contains(scope, at)
        and conditions <= set(module.above(at))
        and (end(alias) <= start(at) or module.function(at) is not module.function(alias))
    )


@remembered(unknown=[])
def _aliases(module: Module, package: str) -> list[str]:
    return [
        package,
        *(alias.asname for alias in module.all(ast.alias) if alias.name == package and alias.asname),
    ]


@once
def _jax_imports(module: Module) -> list[ast.alias]:
    aliases = sorted(module.all(ast.alias), key=start)
    return [alias for alias in aliases if module.imported(alias).partition(".")[0] == "jax"]


@remembered(unknown=None)
def _last_of_group(module: Module, statement: ast.stmt) -> ast.stmt:
    """The last of the `import jax...` lines that start at `statement`, after which `jaxplace` sorts."""
    block = getattr(*module.slot(statement))
    for following in block[block.index(statement) + 1 :]:
        if not (isinstance(following, ast.Import) and following.names[0].name.partition(".")[0] == "jax"):
            break
        statement = following
    return statement
