"""`chunk`: maps over an axis a batch at a time, in place of one `vmap` over all of it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jaxplace._fixes import jits, purity
from jaxplace._fixes.case import Case, Frame, is_for_gradient, total
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module

FIX = "chunk"

VMAP_IN_BATCHES = '''def vmap_in_batches(f, in_axes=0, out_axes=0, *, batch_size, checkpoint=False):
    """Map `f` as `jax.vmap` does, over `batch_size` items at a time."""

    def move_to(axis, results):
        return $jax.tree.map(lambda y: y[0] if axis is None else $jax.numpy.moveaxis(y, 0, axis), results)

    def mapped(*args, **kwargs):
        leaves, tree = $jax.tree.flatten((args, kwargs))
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0
        axes = tree.flatten_up_to($jax.tree.broadcast(prefix, (args, kwargs), is_leaf=lambda x: x is None))
        rows = {i: $jax.numpy.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

        def one(row):
            args, kwargs = tree.unflatten([row.get(i, leaf) for i, leaf in enumerate(leaves)])
            return f(*args, **kwargs)

        results = $jax.lax.map($jax.checkpoint(one) if checkpoint else one, rows, batch_size=batch_size)
        return $jax.tree.map(move_to, out_axes, results, is_leaf=lambda x: x is None)

    return mapped
'''
_VMAPS = ("jax.vmap", "equinox.filter_vmap")
_NOT_INTERMEDIATES = (causes.PARAMETERS, causes.OPTIMISER_STATE, causes.BATCH, causes.NEW_STATE, causes.CACHE)
_BY_HAND = "Map over a part of the axis at a time, as `jax.lax.map(f, xs, batch_size=...)` does."
_LONGEST_LIKELY = 2**24  # Of a mapped axis.
_SHARE_OF_ROOM = 0.7  # That the first batch size aims to fill.


@dataclass
class _Map:
    module: Module
    node: ast.expr  # The call of `vmap`, or a decorator.
    is_outermost: bool
    length: int
    nbytes: int = 0
    is_differentiated: bool = False


def propose(case: Case) -> Iterator[Proposal]:
    maps: dict[ast.expr, _Map] = {}
    # The first cause gives the axis's length, and a workspace has no shape to go by.
    for cause in sorted(case.verdict.causes, key=lambda cause: not cause.dimensions):
        if cause.cause in _NOT_INTERMEDIATES:
            continue
        inner = list(_vmaps(case, case.differentiated_stack(cause))) if is_for_gradient(cause) else []
        for depth, (module, node) in enumerate(dict.fromkeys(_vmaps(case, case.stack(cause)))):
            found = maps.setdefault(node, _Map(module, node, depth == 0, _length(case, cause, depth)))
            found.nbytes += cause.nbytes
            found.is_differentiated |= (module, node) in inner and not _maps_a_gradient(module, node)
    if not maps and (mapped := case.causes(causes.MAPPED_AXIS)):
        message = (
            f"This line is mapped over a whole axis at once, in a way that `--fix` cannot split. {_BY_HAND}"
        )
        yield advice(FIX, *case.original(mapped[0].site.location), total(mapped), message)
    verdict = case.verdict
    for found in maps.values():
        room = verdict.limit_bytes - (verdict.peak_bytes - found.nbytes)
        share = _SHARE_OF_ROOM * max(room, verdict.limit_bytes / 8) / found.nbytes
        size = _floor_power_of_two(found.length * min(share, 0.5))
        smaller = {max(size >> shift, 1) for shift in range(0, size.bit_length() + 1, 2)}
        sizes = sorted({2 * size, *smaller} - {found.length}, reverse=True)
        variants = [variant for each in sizes if (variant := _variant(found, each))]
        if variants and size in sizes:
            yield Proposal(
                FIX,
                str(found.module.path),
                found.node.lineno,
                found.nbytes,
                tuple(variants),
                first=sizes.index(size),
                # Under a gradient, checkpointing the mapped function's own blocks is the plainer edit.
                fallback=found.is_differentiated or not found.is_outermost,
                if_dropped=f"The program failed once this `vmap` was split. {_BY_HAND}",
            ).safe_unless(_doubt(case, found))


def _floor_power_of_two(number: float) -> int:
    return 1 << (max(int(number), 1).bit_length() - 1)


def _length(case: Case, cause: Cause, depth: int) -> int:
    """Return the likely length of a mapped axis. It follows those of scans and outer `vmap`s, as a rule."""
    is_stacked = cause.cause in (causes.SAVED_FOR_GRADIENT, causes.SCAN_OUTPUTS)
    scans = cause.operation.count("/while/") if is_stacked else 0
    length = next(iter(cause.dimensions[scans + depth :]), 2)
    # XLA may have merged it with the next axis. It is then the first axis of an argument, if one divides it.
    program = case.verdict.peak_program
    rows = [leaf.shape[0] for leaf in program.arguments if leaf.shape and leaf.shape[0]] if program else []
    if len(cause.dimensions) == 1 or length > _LONGEST_LIKELY:
        return max((each for each in rows if length % each == 0 and each > 2), default=length)
    return length


def _doubt(case: Case, found: _Map) -> str:
    """Return why the results may change. `lax.map` traces the function again for the last, smaller batch."""
    module = found.module
    if case.mentions(r"rbg['\"]"):
        return "the numbers of an `rbg` key depend on how many keys are mapped together"
    owner, field = module.slot(found.node)
    mapped = owner if field == "decorator_list" else found.node
    return purity.doubt(case, [(module, mapped)])


def _maps_a_gradient(module: Module, node: ast.expr) -> bool:
    mapped = [module.origin(each) for each in node.args[:1]] if isinstance(node, ast.Call) else []
    return any("grad" in module.callee(each) for each in mapped)


def _vmaps(case: Case, stack: list[Frame]) -> Iterator[tuple[Module, ast.expr]]:
    """Yield the `vmap`s that a stack passes through, outermost first."""
    for frame in stack:
        module = frame.module
        if function := frame.function:
            yield from ((module, each) for each in function.decorator_list if _is_vmap(module, each))
        direct = [
            node for call in frame.calls for node in _transforms(module, call.func) if _is_vmap(module, node)
        ]
        if function and not any(module.contains(function, node) for node in direct):
            for each in case.modules():
                mapping = (
                    call for call in each.calls(*_VMAPS) if jits.wrapped_name(each, call) == function.name
                )
                yield from ((each, call) for call in mapping if _is_vmap(each, call))
        yield from ((module, node) for node in direct)


def _transforms(module: Module, function: ast.expr) -> Iterator[ast.expr]:
    """Yield the calls that made a function, outermost first: both of those in `jit(vmap(f))`."""
    for _ in range(6):
        made = module.origin(function)
        if not (isinstance(made, ast.Call) and made.args):
            return
        yield made
        function = made.args[0]


def _is_vmap(module: Module, node: ast.expr) -> bool:
    """Return whether a node is a `vmap` that can be split. Collectives over an `axis_name` cannot."""
    if jits.transform_of(module, node) not in _VMAPS:
        return False
    if not isinstance(node, ast.Call):
        return True
    return len(node.args) <= 3 and all(keyword.arg in ("in_axes", "out_axes") for keyword in node.keywords)


def _variant(found: _Map, size: int) -> Variant | None:
    editor = Editor(found.module)
    node = found.node
    # The helper checkpoints a function that is new at each call. JAX would keep the trace of the user's own.
    batch = f"{size}, checkpoint=True" if found.is_differentiated else str(size)
    if found.module.slot(node)[1] == "decorator_list":
        _replace_decorator(editor, node, batch)
    elif isinstance(node, ast.Call) and node.args and found.module.callee(node) in _VMAPS:
        if found.is_differentiated or not _write_lax_map(editor, node, size):
            editor.replace(node.func, editor.define(VMAP_IN_BATCHES))
            editor.set_keyword(node, "batch_size", batch)
    else:
        return None
    message = f"Map over {size:,} at a time, in place of all at once."
    if found.is_differentiated:  # Otherwise the gradient would keep every batch's values all the same.
        message += " Each batch is checkpointed."
    return Variant(message, (editor.change(),))


def _replace_decorator(editor: Editor, node: ast.expr, batch: str) -> None:
    options = [editor.text(keyword) for keyword in node.keywords] if isinstance(node, ast.Call) else []
    arguments = ", ".join([editor.define(VMAP_IN_BATCHES), *options, f"batch_size={batch}"])
    editor.replace(node, f"{editor.spell('functools.partial')}({arguments})")


def _write_lax_map(editor: Editor, vmap: ast.Call, size: int) -> bool:
    """Write a `vmap` over the first axis of one argument as `lax.map`, and return whether it is one."""
    options = [*vmap.args[1:], *(keyword.value for keyword in vmap.keywords)]
    if any(ast.unparse(option) != "0" for option in options):
        return False
    function = editor.text(vmap.args[0])
    call, field = editor.module.slot(vmap)
    if isinstance(call, ast.Call) and field == "func":
        is_plain = len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)
        if not is_plain or call.lineno != call.end_lineno:
            return False
    elif not _takes_one_argument(editor.module.origin(vmap.args[0])):
        return False
    lax_map = editor.spell("jax.lax.map")
    if isinstance(call, ast.Call) and field == "func":
        editor.replace(call, f"{lax_map}({function}, {editor.text(call.args[0])}, batch_size={size})")
    else:
        editor.replace(vmap, f"{editor.spell('functools.partial')}({lax_map}, {function}, batch_size={size})")
    return True


def _takes_one_argument(function: ast.AST) -> bool:
    if not isinstance(function, ast.FunctionDef | ast.Lambda):
        return False
    return sum(isinstance(node, ast.arg) for node in ast.walk(function.args)) == len(function.args.args) == 1
