"""`mesh`: other splits of the devices among the axes of the program's mesh, within and across hosts."""

import ast
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import times
from jaxplace._model.programs import Argument, Program
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import argument, last_name

FIX = "mesh"

_MOST_SPLITS = 32  # Each takes a dry run. Three axes split 64 devices in 28 ways.
_COUNT_CALLS = ("jax.device_count", "jax.local_device_count", "jax.process_count", "len")
# With these, what a program computes, or which data each host must supply, can depend on the split.
_FOLLOWS_THE_SPLIT = (
    r"(?i)shard_map|axis_index|axis_size|mesh\w*\.(shape|devices|axis_names|local)|\.shape\[['\"]"
    r"|process_(index|local)|host_local|addressable|single_device_arrays|rbg['\"]|threefry_partitionable"
)

Split = dict[str, int]  # The size of each axis. Devices along the last are neighbours, and so on one host.


class _Spelling(NamedTuple):
    """The call that makes a mesh, and its parts."""

    module: Module
    call: ast.Call
    names: ast.expr
    grid: ast.Call  # The call that takes the sizes, which is `call` itself or arranges the devices for it.
    sizes: Sequence[ast.expr]  # A tuple of them, or each by itself, as in `reshape(2, 4)`.
    across: ast.expr | None = None  # The sizes across hosts, of a hybrid mesh. `sizes` are then within one.


def propose(case: Case) -> Iterator[Proposal]:
    forecast = case.verdict.forecast
    programs = [each for each in case.verdict.programs if any(len(leaf.mesh) > 1 for leaf in each.arguments)]
    if not programs or forecast is None:
        return
    step = max(programs, key=lambda program: program.argument_bytes + program.temporary_bytes)
    present = dict(max(step.arguments, key=lambda leaf: (len(leaf.mesh) > 1, leaf.nbytes)).mesh)
    leaves = [leaf for leaf in step.arguments if dict(leaf.mesh) == present]
    spelling = _spelling(case, list(present))
    splits = _splits(case, step, leaves, present, may_reorder=bool(spelling and _may_reorder(spelling)))
    if not splits:
        return
    seconds = sum(part.seconds for part in forecast.parts if part.kind == times.COLLECTIVES)
    nbytes = max(_bytes(leaves, present) - min(_bytes(leaves, split) for split in splits), 0)
    others = f"Split the devices in another way than {_describe(present)}."
    if spelling is None:
        message = f"{others} Once the sizes are arguments of the program, `--vary` compares them."
        yield Proposal(FIX, *case.original(step.site.location), nbytes, (Variant(message),), seconds=seconds)
        return
    yield Proposal(
        FIX,
        str(spelling.module.path),
        spelling.call.lineno,
        nbytes,
        tuple(_variant(case, spelling, present, split) for split in splits),
        seconds=seconds,
        is_unordered=True,
        untried=f"{others} `--diff` compares {len(splits)}.",
    ).safe_unless(_doubt(case, spelling))


def _splits(
    case: Case, step: Program, leaves: list[Argument], present: Split, may_reorder: bool
) -> list[Split]:
    """Return the other splits that divide the step's arguments and have room for them, likeliest first."""
    hardware = case.verdict.hardware
    batch = case.verdict.forecast.examples_from if case.verdict.forecast else ""
    for_rows = {axis for leaf in leaves if leaf.parameter == batch for axes in leaf.spec[:1] for axis in axes}
    for_state = {axis for leaf in leaves if leaf.parameter != batch for axes in leaf.spec for axis in axes}
    names = list(present)
    if may_reorder and step.devices > hardware.linked_devices:
        # An axis that splits a layer talks most, one that gathers weights less, and one that only sums
        # gradients least. So they stay within a host in that order.
        names.sort(key=lambda axis: (axis not in for_rows, axis in for_state))
    splits = [
        dict(zip(names, sizes, strict=True)) for sizes in _factors(math.prod(present.values()), len(names))
    ]
    splits = [
        split
        for split in splits
        if _layout(split) != _layout(present)
        and all(_divides(leaf, split) for leaf in leaves)
        and _bytes(leaves, split) <= case.verdict.limit_bytes
    ]

    def rank(split: Split) -> tuple[bool, int]:
        within_layers = math.prod(size for axis, size in split.items() if axis not in for_rows)
        return within_layers > hardware.linked_devices, len(_layout(split))

    return sorted(splits, key=rank)[:_MOST_SPLITS]


def _factors(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Yield each way to write a number as a product of so many factors."""
    if count == 1:
        yield (number,)
        return
    for first in (factor for factor in range(1, number + 1) if number % factor == 0):
        yield from ((first, *rest) for rest in _factors(number // first, count - 1))


def _layout(split: Split) -> list[tuple[str, int]]:
    """Return what tells two splits apart. An axis of one device may stand anywhere."""
    return [(axis, size) for axis, size in split.items() if size > 1]


def _parts(leaf: Argument, split: Split) -> list[int]:
    return [math.prod(split.get(axis, 1) for axis in axes) for axes in leaf.spec]


def _divides(leaf: Argument, split: Split) -> bool:
    return all(size % parts == 0 for size, parts in zip(leaf.shape, _parts(leaf, split), strict=False))


def _bytes(leaves: list[Argument], split: Split) -> int:
    """Return what each device would hold of these arguments."""
    return sum(
        leaf.nbytes * math.prod(_parts(leaf, dict(leaf.mesh))) // math.prod(_parts(leaf, split))
        for leaf in leaves
    )


def _describe(split: Split) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in split.items())


def _spelling(case: Case, axes: list[str]) -> _Spelling | None:
    """Return the one expression in the user's source that can have made a mesh with these axes."""
    found = []
    for module in case.imported_modules():
        calls = module.calls("jax.make_mesh", "jax.sharding.Mesh", "keras.distribution.DeviceMesh")
        for spelling in filter(None, (_parse(module, call) for call in calls)):
            written = [module.constant(name) for name in getattr(module.origin(spelling.names), "elts", ())]
            if set(written) == set(axes) or not (written and all(written)):
                found.append(spelling)
    # An earlier run of this fix has left the original beside its own, for other numbers of devices.
    count = case.verdict.hardware.devices
    ours = [each for each in found if _is_only_for(each, count)]
    found = ours or [each for each in found if not _is_only_for(each)]
    return found[0] if len(found) == 1 else None


def _is_only_for(spelling: _Spelling, count: int | None = None) -> bool:
    """Return whether a mesh is made only if there are so many devices, or any one number of them."""
    match spelling.module.slot(spelling.call):
        case ast.IfExp(
            test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant() as right])
        ), "body":
            return spelling.module.callee(left) == "jax.device_count" and count in (None, right.value)
    return False


def _parse(module: Module, call: ast.Call) -> _Spelling | None:
    given = _arguments(call)
    names = argument(call, "axis_names", 1)
    if names is None or not (call.args or given[1:2] == [names]):
        return None
    if module.callee(call) != "jax.sharding.Mesh":
        return _Spelling(module, call, names, call, given[:1])
    grid = module.origin(given[0])
    if not isinstance(grid, ast.Call) or not (given := _arguments(grid)):
        return None
    match last_name(grid.func):
        case "create_device_mesh":
            return _Spelling(module, call, names, grid, given[:1])
        case "create_hybrid_device_mesh" if across := argument(grid, "dcn_mesh_shape", 1):
            return _Spelling(module, call, names, grid, given[:1], across)
        case "reshape" if grid.args and not grid.keywords:
            return _Spelling(module, call, names, grid, given[module.callee(grid) == "numpy.reshape" :])
    return None


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _may_reorder(spelling: _Spelling) -> bool:
    """Return whether nothing else in the call goes by the position of an axis. In Keras the batch does."""
    types = argument(spelling.call, "axis_types", 2)
    kinds = (
        {ast.unparse(kind) for kind in getattr(spelling.module.origin(types), "elts", ())} if types else set()
    )
    return len(kinds) <= 1 and last_name(spelling.call.func) != "DeviceMesh"


def _variant(case: Case, spelling: _Spelling, present: Split, split: Split) -> Variant:
    """Write the split in place of sizes that are plain numbers, and otherwise only for this many devices."""
    module, call = spelling.module, spelling.call
    hardware = case.verdict.hardware
    editor = Editor(module)
    sizes = tuple(split.values())
    across: tuple[int, ...] = ()
    if spelling.across:
        within = _within_a_host(sizes, hardware.linked_devices)
        sizes, across = within, tuple(size // part for size, part in zip(sizes, within, strict=True))
    texts: dict[ast.expr, str] = {}
    if list(split) != list(present):
        texts[spelling.names] = "(" + ", ".join(f'"{axis}"' for axis in split) + ")"
    items = [
        item
        for each in filter(None, [*spelling.sizes, spelling.across])
        for item in getattr(each, "elts", [each])
    ]
    if all(isinstance(item, ast.Constant) for item in items):
        for node, text in (texts | dict(zip(items, map(str, sizes + across), strict=True))).items():
            editor.replace(node, text)
    else:
        texts |= dict.fromkeys(spelling.sizes, "") | {spelling.sizes[0]: str(sizes)}
        texts |= {spelling.across: str(across)} if spelling.across else {}
        if spelling.grid is not call:
            texts[_arguments(call)[0]] = _with_arguments(editor, spelling.grid, texts)
        test = f"{editor.spell('jax.device_count')}() == {hardware.devices}"
        opening, closing = ("", "") if isinstance(module.parent(call), ast.stmt) else ("(", ")")
        editor.wrap(call, f"{opening}{_with_arguments(editor, call, texts)} if {test} else ", closing)
    where = " The last axes stay within a host." * (hardware.devices > hardware.linked_devices)
    message = f"Split the devices as {_describe(split)}, in place of {_describe(present)}.{where}"
    return Variant(message, (editor.change(),))


def _within_a_host(sizes: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """Return how much of each axis lies among the devices of one host, which the last axes fill first."""
    parts: list[int] = []
    for size in reversed(sizes):
        parts.insert(0, math.gcd(size, devices // math.prod(parts)))
    return tuple(parts)


def _with_arguments(editor: Editor, call: ast.Call, texts: dict[ast.expr, str]) -> str:
    """Return a call's source with other text for some of its arguments. An empty text leaves one out."""
    words = [texts.get(each, editor.text(each)) for each in call.args]
    words += [f"{k.arg}={texts[k.value]}" if k.value in texts else editor.text(k) for k in call.keywords]
    return f"{editor.text(call.func)}({', '.join(filter(None, words))})"


def _doubt(case: Case, spelling: _Spelling) -> str:
    module = spelling.module
    is_inspected = any(isinstance(module.parent(use), ast.Attribute) for use in module.uses(spelling.call))
    if is_inspected or case.mentions(_FOLLOWS_THE_SPLIT):
        return "this program asks how its arrays or devices are split, so its results may depend on that"
    if not all(
        _is_safe_to_override(module, size) for size in [*spelling.sizes, *filter(None, [spelling.across])]
    ):
        return "it overrides the settings that give the mesh its sizes, which other code may still go by"
    return ""


def _is_safe_to_override(module: Module, node: ast.expr) -> bool:
    """Return whether sizes use only literals, counts of devices, and variables that nothing else reads."""
    match node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return all(_is_safe_to_override(module, item) for item in items)
        case ast.BinOp(left=left, right=right):
            return _is_safe_to_override(module, left) and _is_safe_to_override(module, right)
        case ast.Name(id=name) if isinstance(origin := module.origin(node), ast.expr) and origin is not node:
            reads = [
                each for each in module.all(ast.Name) if each.id == name and isinstance(each.ctx, ast.Load)
            ]
            is_private = all(module.statement(each) is module.statement(node) for each in reads)
            return module.callee(origin) in _COUNT_CALLS or (
                is_private and _is_safe_to_override(module, origin)
            )
    return (module.number(node) is not None and not isinstance(node, ast.Name)) or module.callee(
        node
    ) in _COUNT_CALLS
