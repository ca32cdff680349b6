"""Writes `jax.checkpoint` around a function or some statements, in the spelling of the code's library.

`checkpoint.py` decides where. JAX keeps the trace of each function that is checkpointed, and with it every
setting that the function read. So the function here is made anew at each call, and closes over its inputs in
place of taking them. Its Python then runs as often as before, and sees the same flags, numbers and dicts.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._fixes import jits, purity
from jaxplace._source.editor import Editor, has_own_lines
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, last_name, run_by, start


class Library(NamedTuple):
    """How one library rematerialises."""

    remat: str
    passes_modules: bool = False  # The transform must be given each module that the function calls.
    takes_options_alone: bool = False  # `@remat(policy=...)` needs no `partial`.
    has_policies: bool = True


JAX = Library("jax.checkpoint")
LINEN = Library("flax.linen.remat", passes_modules=True)
NNX = Library("flax.nnx.remat", passes_modules=True, takes_options_alone=True)
EQUINOX = Library("equinox.filter_checkpoint", takes_options_alone=True)
HAIKU = Library("haiku.remat")
KERAS = Library("keras.remat", has_policies=False)
_BY_PACKAGE = {"flax.linen": LINEN, "flax.nnx": NNX, "equinox": EQUINOX, "haiku": HAIKU, "keras": KERAS}

KEEP_PRODUCTS = "jax.checkpoint_policies.dots_with_no_batch_dims_saveable"
_REMAT_NAMES = ("checkpoint", "remat", "filter_checkpoint")
_INNER_FUNCTION = "rematerialised"


class Wrapped(NamedTuple):
    """What crosses the transform that a writer put around some code."""

    passes_modules: bool
    doubt: str  # Why its results may not come out as they went in.


def library_of(module: Module, node: ast.AST) -> Library:
    """Return the library of the class that a node is in, or else of its file."""
    owner = next((each for each, _ in module.above(node) if isinstance(each, ast.ClassDef)), None)
    for base in _bases(module, owner) if owner else ():
        for package, library in _BY_PACKAGE.items():
            if module.qualified(base).startswith(f"{package}."):
                return library
    packages = ["flax.nnx", "equinox", "haiku"]  # Their modules may be passed to any function.
    if owner:
        packages += ["flax.linen", "keras"]  # These can only transform a method.
    imported = [f"{module.imported(alias)}." for alias in module.all(ast.alias)]
    for package in packages:
        if any(name.startswith(f"{package}.") for name in imported):
            return _BY_PACKAGE[package]
    return JAX


def _bases(module: Module, owner: ast.ClassDef) -> Iterator[ast.expr]:
    """Yield a class's bases, and theirs if they are defined earlier in the same file."""
    for base in owner.bases:
        yield base
        parent = module.origin(base)
        if isinstance(parent, ast.ClassDef) and parent.lineno < owner.lineno:
            yield from _bases(module, parent)


def has_policy(module: Module, node: ast.AST) -> bool:
    """Return whether a node is the transform itself with a `policy`, and not a call of what it returns."""
    return isinstance(node, ast.Call) and argument(node, "policy") is not None and takes_policy(module, node)


def takes_policy(module: Module, node: ast.AST) -> bool:
    """Return whether a node is a library's checkpoint, bare or with arguments. Keras's takes no policy."""
    transform = jits.transform_of(module, node)
    return (
        transform.startswith(("jax.", "flax.", "equinox.", "haiku."))
        and transform.rpartition(".")[2] in _REMAT_NAMES
    )


def is_remat(node: ast.AST) -> bool:
    """Return whether an expression is a rematerialising transform, with or without its arguments."""
    if isinstance(node, ast.Call):
        return is_remat(node.func) or (
            last_name(node.func) == "partial" and any(map(is_remat, node.args[:1]))
        )
    return last_name(node) in _REMAT_NAMES


def has_remat(statements: Sequence[ast.AST]) -> bool:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    decorators = [each for node in nodes for each in getattr(node, "decorator_list", ())]
    return any(map(is_remat, [*decorators, *(node for node in nodes if isinstance(node, ast.Call))]))


def policy_option(editor: Editor, policy: str) -> str:
    return f", policy={editor.spell(policy)}" if policy else ""


def _decorator(editor: Editor, library: Library, policy: str) -> str:
    remat = editor.spell(library.remat)
    if not policy:
        return remat
    if library.takes_options_alone:
        return f"{remat}(policy={editor.spell(policy)})"
    return f"{editor.spell('functools.partial')}({remat}{policy_option(editor, policy)})"


def _names(nodes: Sequence[ast.AST]) -> list[ast.Name]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)]


def _can_be_moved(module: Module, statements: Sequence[ast.stmt]) -> bool:
    return can_be_indented(module, statements) and not purity.has_effects(module, statements)


def can_be_indented(module: Module, statements: Sequence[ast.stmt]) -> bool:
    """Return whether the text of statements means the same once it is indented into a function."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    strings = [node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]
    return (
        bool(statements)
        and has_own_lines(module, statements[0])
        and has_own_lines(module, statements[-1])
        and not any(isinstance(node, ast.Delete | ast.NamedExpr) for node in nodes)
        and all(node.lineno == node.end_lineno for node in strings)
        and not any(isinstance(node, ast.Name) and node.id == "super" for node in nodes)
    )


def _reassigned(module: Module, statements: Sequence[ast.stmt]) -> list[str]:
    """Return the variables that statements read and then assign, as `x = f(x)` does."""
    inside = {node for statement in statements for node in ast.walk(statement)}
    names = sorted(_names(statements), key=start)
    scope = module.scope(statements[0])
    stored = {name.id for name in names if isinstance(name.ctx, ast.Store) and module.scope(name) is scope}
    found = []
    for name in names:
        is_read = isinstance(name.ctx, ast.Load) or isinstance(module.parent(name), ast.AugAssign)
        if is_read and name.id in stored:
            bindings = module.names.reaching(name.id, name)
            if bindings is None or not inside.issuperset(bindings):
                found.append(name.id)
    return list(dict.fromkeys(found))


def wrap_body(editor: Editor, function: ast.FunctionDef, policy: str) -> Wrapped | None:
    """Move a function's body into an inner function, or return `None` if it cannot be moved."""
    module = editor.module
    library = library_of(module, function)
    body = function.body[ast.get_docstring(function) is not None :]
    if not _can_be_moved(module, body):
        return None
    modules = _modules(library, body, function.args)
    if library.passes_modules and isinstance(module.parent(function), ast.ClassDef):
        modules = list(dict.fromkeys(["self", *modules]))
    header = _header(editor, library, policy, modules, _reassigned(module, body))
    editor.wrap_in_block(body, header, ["", f"return {_INNER_FUNCTION}({', '.join(modules)})"])
    return Wrapped(bool(modules) or not library.passes_modules, purity.doubt_of_returns(module, function))


def _header(
    editor: Editor, library: Library, policy: str, modules: list[str], carried: list[str]
) -> list[str]:
    """Return the lines that start the inner function. A default gives it a variable that it also assigns."""
    parameters = [*modules, *(f"{name}={name}" for name in carried if name not in modules)]
    return [f"@{_decorator(editor, library, policy)}", f"def {_INNER_FUNCTION}({', '.join(parameters)}):"]


def wrap_loop_body(editor: Editor, loop: ast.For, policy: str) -> Wrapped | None:
    """Make each iteration of a Python loop a rematerialised call, or return `None` if that cannot be."""
    module = editor.module
    library = library_of(module, loop)
    leaves = (ast.Break, ast.Continue, ast.Return)
    if not _can_be_moved(module, loop.body) or any(isinstance(node, leaves) for node in run_by(loop.body)):
        return None
    modules = _modules(library, loop.body, loop.target)
    passed = ", ".join(modules)
    is_complete = bool(modules) or not library.passes_modules
    match loop.body:
        case [ast.Assign(value=value)] if not isinstance(value, ast.Tuple):
            before = f"{editor.spell(library.remat)}({f'lambda {passed}'.strip()}: "
            editor.wrap(value, before, f"{policy_option(editor, policy)})({passed})")
            return Wrapped(is_complete, purity.doubt_of_results(module, [value]))
    inside = set(_names(loop.body))
    stores = [name for name in sorted(inside, key=start) if isinstance(name.ctx, ast.Store)]
    read_later = [name for name in stores if may_be_read_outside(module, name, inside)]
    carried = _reassigned(module, loop.body)
    # A variable that only some iterations assign keeps its value in the others.
    certain = {name.id for name in stores if module.parent(module.statement(name)) is loop}
    carried += dict.fromkeys(name.id for name in read_later if name.id not in {*certain, *carried})
    results = ", ".join(dict.fromkeys([*carried, *(name.id for name in read_later)]))
    if not results:
        return None
    editor.wrap_in_block(
        loop.body,
        _header(editor, library, policy, modules, carried),
        [
            f"{editor.indent_unit(loop.body[0])}return {results}",
            "",
            f"{results} = {_INNER_FUNCTION}({passed})",
        ],
    )
    last = {name.id: module.assigned(name) for name in stores if name.id in results.split(", ")}
    return Wrapped(is_complete, purity.doubt_of_results(module, list(last.values())))


def may_be_read_outside(module: Module, store: ast.Name, inside: set[ast.Name]) -> bool:
    for name in module.all(ast.Name):
        is_read = isinstance(name.ctx, ast.Load) or isinstance(module.parent(name), ast.AugAssign)
        if is_read and name.id == store.id and name not in inside:
            bindings = module.names.reaching(name.id, name)
            is_unknown = bindings is None and module.scope(name) is module.scope(store)
            if is_unknown or store in (bindings or ()):
                return True
    return False


def _modules(library: Library, statements: Sequence[ast.stmt], given: ast.AST) -> list[str]:
    """Return the variables through which statements call Flax modules: `self`, or those that are `given`."""
    if not library.passes_modules:
        return []
    candidates = {getattr(node, "arg", "") or last_name(node) for node in ast.walk(given)}
    found = []
    for call in (node for node in run_by(statements) if isinstance(node, ast.Call)):
        root: ast.AST = call.func
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        # A parameter whose method is called may be anything, such as an array or the settings.
        is_layer = root is call.func or not isinstance(given, ast.arguments)
        if isinstance(root, ast.Name) and (root.id == "self" or (root.id in candidates and is_layer)):
            found.append(root.id)
    if library is LINEN:  # It lifts its first argument, and new submodules need that to be their parent.
        return ["self"] if "self" in found or not found or isinstance(given, ast.arguments) else found[:1]
    return sorted({*found, *(name.id for name in _names(statements) if name.id == "rngs")})
