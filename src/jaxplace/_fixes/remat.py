"""Writes `jax.checkpoint` around a function or some statements, in the spelling of the code's library.

`checkpoint.py` decides where. Each writer here returns False, and edits nothing, if it cannot do so safely.
"""

import ast
import re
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
_STATIC_NAME = re.compile(
    r"train|determin|infer|config|cfg|mode|^n_|^num_|^is_|^use_|_fn$|activation|index|idx"
)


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
    if not isinstance(node, ast.Call) or argument(node, "policy") is None:
        return False
    transform = jits.transform_of(module, node)
    return transform.startswith(("jax.", *_BY_PACKAGE)) and transform.rpartition(".")[2] in _REMAT_NAMES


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


def decorate(editor: Editor, function: ast.FunctionDef, policy: str) -> bool:
    """Put the transform on a function, if every argument looks as if it can be traced."""
    module = editor.module
    library = library_of(module, function)
    is_method = isinstance(module.parent(function), ast.ClassDef)
    if library is KERAS or (is_method and library in (JAX, HAIKU)):
        return False
    if not purity.can_reuse_its_trace(module, function) or purity.depends_on_key_order(function):
        return False
    if library is not EQUINOX and _has_static_arguments(function):
        return False
    compact = next((each for each in function.decorator_list if last_name(each) == "compact"), None)
    editor.decorate(function, _decorator(editor, library, policy), above=compact)
    return True


def _has_static_arguments(function: ast.FunctionDef) -> bool:
    """Return whether a parameter looks like a Python value that tracing would spoil, such as a flag."""
    parameters = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
    names = {parameter.arg for parameter in parameters} - {"self"}
    defaults = [*function.args.defaults, *function.args.kw_defaults]
    if function.args.kwarg or any(isinstance(d, ast.Constant) and d.value is not None for d in defaults):
        return True
    if any(
        re.search(r"\b(bool|int|str|Callable)\b", ast.unparse(p.annotation))
        for p in parameters
        if p.annotation
    ):
        return True
    tests = [node.test for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp | ast.While)]
    tested = {node.id for test in tests if " None" not in ast.unparse(test) for node in _names([test])}
    return bool(names & tested) or any(map(_STATIC_NAME.search, names))


def _names(nodes: Sequence[ast.AST]) -> list[ast.Name]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)]


def _can_be_moved(module: Module, statements: Sequence[ast.stmt]) -> bool:
    """Return whether statements mean the same once they are indented into a function."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    strings = [node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]
    return (
        bool(statements)
        and has_own_lines(module, statements[0])
        and has_own_lines(module, statements[-1])
        and not purity.has_effects(statements)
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


def wrap_body(editor: Editor, function: ast.FunctionDef, policy: str) -> bool:
    """Move a function's body into an inner function, which sees flags and settings without tracing them."""
    module = editor.module
    library = library_of(module, function)
    body = function.body[ast.get_docstring(function) is not None :]
    if not _can_be_moved(module, body):
        return False
    parameters = _reassigned(module, body)
    if library.passes_modules and isinstance(module.parent(function), ast.ClassDef):
        parameters.insert(0, "self")
    call = f"{_INNER_FUNCTION}({', '.join(parameters)})"
    editor.wrap_in_block(
        body, [f"@{_decorator(editor, library, policy)}", f"def {call}:"], ["", f"return {call}"]
    )
    return True


def wrap_loop_body(editor: Editor, loop: ast.For, policy: str) -> bool:
    """Make each iteration of a Python loop a rematerialised call."""
    module = editor.module
    library = library_of(module, loop)
    leaves = (ast.Break, ast.Continue, ast.Return)
    if not _can_be_moved(module, loop.body) or any(isinstance(node, leaves) for node in run_by(loop.body)):
        return False
    carried = _reassigned(module, loop.body)
    if any(_counts_in_python(module, loop, name) for name in carried):
        return False
    parameters = ", ".join([*_modules_called(library, loop), *carried])
    remat = editor.spell(library.remat)
    match loop.body:
        case [ast.Assign(value=value)] if not isinstance(value, ast.Tuple) and parameters:
            editor.wrap(
                value, f"{remat}(lambda {parameters}: ", f"{policy_option(editor, policy)})({parameters})"
            )
            return True
    inside = set(_names(loop.body))
    stores = [name for name in sorted(inside, key=start) if isinstance(name.ctx, ast.Store)]
    read_later = [name.id for name in stores if _may_be_read_outside(module, name, inside)]
    results = ", ".join(dict.fromkeys([*carried, *read_later]))
    if not results:
        return False
    call = f"{_INNER_FUNCTION}({parameters})"
    editor.wrap_in_block(
        loop.body,
        [f"@{_decorator(editor, library, policy)}", f"def {call}:"],
        [f"{editor.indent_unit(loop.body[0])}return {results}", "", f"{results} = {call}"],
    )
    return True


def _counts_in_python(module: Module, loop: ast.For, name: str) -> bool:
    """Return whether a variable enters a loop as a Python integer, which the transform would make an int32.

    A sum that starts at 0 is taken to be of arrays.
    """
    values = (module.constant(module.assigned(each)) for each in module.names.reaching(name, loop) or ())
    return any(isinstance(value, int) and value != 0 for value in values)


def _may_be_read_outside(module: Module, store: ast.Name, inside: set[ast.Name]) -> bool:
    for name in module.all(ast.Name):
        is_read = isinstance(name.ctx, ast.Load) or isinstance(module.parent(name), ast.AugAssign)
        if is_read and name.id == store.id and name not in inside:
            bindings = module.names.reaching(name.id, name)
            is_unknown = bindings is None and module.scope(name) is module.scope(store)
            if is_unknown or store in (bindings or ()):
                return True
    return False


def _modules_called(library: Library, loop: ast.For) -> list[str]:
    """Return the variables through which a loop's body calls Flax modules."""
    if not library.passes_modules:
        return []
    targets = {"self", *(name.id for name in _names([loop.target]))}
    found = []
    for node in run_by(loop.body):
        root: ast.AST = node.func if isinstance(node, ast.Call) else node
        while isinstance(node, ast.Call) and isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if root is not node and isinstance(root, ast.Name) and root.id in targets:
            found.append(root.id)
    if library is LINEN:  # It lifts its first argument, and new submodules need that to be their parent.
        return ["self"] if "self" in found or not found else found[:1]
    return sorted(set(found))
