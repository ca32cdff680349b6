"""Describes the kernels that XLA writes itself: what each reads, writes and computes.

A fusion computes only what its results need. So each instruction's share is worked out from the root
backwards: a slice needs a part of its operand, and an operand that is read at two different indices, as in a
stencil, is computed twice.
"""

import collections
import math
import re

from jaxplace._cost import name_stacks
from jaxplace._cost.kernels import limits
from jaxplace._model import kernels
from jaxplace._model.hlo import Array, Computation, Instruction
from jaxplace._model.kernels import Lookup, Work

_CLASSES = {
    opcode: name
    for name, opcodes in {
        "simple": "add subtract multiply maximum minimum clamp floor ceil sign round-nearest-even",
        "logic": "compare select and or xor not shift-left shift-right-logical shift-right-arithmetic",
        "convert": "convert reduce-precision",
        "divide": "divide remainder sqrt",
        "exponential": "exponential rsqrt logistic",
        "series": "log log-plus-one exponential-minus-one tanh erf sine cosine",
        "power": "power tan atan2 cbrt",
        "index": "broadcast slice dynamic-slice reverse iota transpose reshape copy",
        "choice": "pad concatenate dynamic-update-slice",
    }.items()
    for opcode in opcodes.split()
}
_FUNCTIONS = ("divide", "exponential", "series", "power")
_MOVES = {"slice", "dynamic-slice", "dynamic-update-slice", "copy"}
_PASSES_ON = ("tuple", "bitcast", "get-tuple-element")
_CHANGES_INDEX = {
    "broadcast",
    "slice",
    "dynamic-slice",
    "reverse",
    "transpose",
    "pad",
    "concatenate",
    "gather",
}
_MOST_INDICES = 32  # That one instruction is followed at. XLA does not fuse what it would repeat more often.
_UNROLL = 4  # Elements for each thread, if they divide evenly.
_FEWEST_UNROLLED = 2**18
_SHORTEST_SHARED = 17  # A shorter reduction is a loop in one thread.

_Shares = dict[int, float]  # For each index at which an instruction is needed, the share of its elements.


def alone(instruction: Instruction, computation: Computation) -> Computation:
    """Return an instruction that XLA left unfused as the body of a fusion."""
    operands = (computation.instructions[name] for name in instruction.operands)
    body = {each.name: each._replace(opcode="parameter", operands=()) for each in operands}
    return Computation(body | {instruction.name: instruction}, instruction.name)


def describe(body: Computation, emitter: str) -> Work:
    """Return the work of a fusion. `emitter` is XLA's kind for it, such as `kLoop`."""
    roots = _roots(body, body.root)
    needed: dict[str, _Shares] = collections.defaultdict(dict, {root.name: {0: 1.0} for root in roots})
    counts: dict[str, float] = collections.defaultdict(float)
    used = []
    lookups = []
    read = written = 0.0
    for each in reversed(list(body.instructions.values())):
        if not (shares := needed[each.name]) or not each.arrays:
            continue
        used.append(each)
        share = sum(shares.values())
        inputs = body.inputs(each)
        in_place = each.opcode in ("dynamic-update-slice", "scatter") and each in roots
        if each in roots and each.opcode != "scatter":
            written += inputs[1].nbytes if in_place else each.nbytes
        if each.opcode == "parameter":
            read += min(share, 1) * each.nbytes
        if each.opcode == "gather":
            lookups.append(_lookup(each, inputs[0], share))
        if not in_place:
            _count(each, inputs, share, counts)
        for position, name in enumerate(each.operands):
            if position or not in_place:
                _pass_back(each, position, inputs, shares, needed[name])
    kind, form, shape, dtype = _kind(used or roots, roots, body, emitter)
    operations = tuple(sorted((name, round(count)) for name, count in counts.items() if count >= 1))
    return Work(kind, form, shape, dtype, round(read), round(written), 0, operations, tuple(lookups))


def _roots(body: Computation, name: str) -> list[Instruction]:
    """Return the instructions whose results a fusion writes."""
    instruction = body.instructions[name]
    if instruction.opcode not in _PASSES_ON:
        return [instruction]
    return list({root.name: root for each in instruction.operands for root in _roots(body, each)}.values())


def _pass_back(user: Instruction, position: int, inputs: list[Array], shares: _Shares, into: _Shares) -> None:
    """Add what `user` needs of its operand at `position` to what is needed of that already."""
    factor = 1.0
    result = user.arrays[0]
    if not position and user.opcode in ("slice", "dynamic-slice", "gather"):
        factor = result.size / max(inputs[0].size, 1)
        if user.opcode != "gather" and 0 < _contiguous(result, inputs[0]) * result.bits < 8 * limits.SECTOR:
            factor = min(1, factor * 8 * limits.SECTOR / (_contiguous(result, inputs[0]) * result.bits))
    step = 0
    if user.opcode in _CHANGES_INDEX:
        step = hash((user.opcode, position, user.attributes.partition("metadata=")[0]))
    for index, share in shares.items():
        key = hash((index, step)) if step else index
        if len(into) < _MOST_INDICES:
            into[key] = max(into.get(key, 0), share * factor)


def _contiguous(part: Array, whole: Array) -> int:
    """Return how many elements of a slice lie side by side in the array that it is from."""
    length = 1
    for taken, available in zip(reversed(part.shape), reversed(whole.shape), strict=True):
        length *= taken
        if taken != available:
            break
    return length


def _lookup(gather: Instruction, table: Array, share: float) -> Lookup:
    row = math.prod(gather.numbers("slice_sizes"))
    return Lookup(round(share * gather.arrays[0].size / max(row, 1)), row * table.bits // 8, table.nbytes)


def _count(instruction: Instruction, inputs: list[Array], share: float, counts: dict[str, float]) -> None:
    """Add the scalar operations of `share` of an instruction to `counts`."""
    opcode = instruction.opcode
    result = instruction.arrays[0]
    count = share * result.size
    name = _CLASSES.get(opcode, "")
    if opcode == "parameter":
        name = "load"
    elif opcode == "gather":
        name = "gather"
    elif opcode in ("reduce", "select-and-scatter"):
        name = "reduce" if len(instruction.arrays) == 1 else "search"
        count = share * inputs[0].size
    elif opcode == "reduce-window":
        name = "window"
        count *= math.prod(map(int, re.findall(r"\d+", instruction.find(r"window=\{size=([\dx]+)"))))
    elif opcode == "broadcast" and not inputs[0].shape:
        return
    elif name == "simple" or name in _FUNCTIONS:
        if result.dtype.startswith("c"):
            count *= 2 if opcode in ("add", "subtract") else 4
        if result.dtype in ("f64", "c128"):
            name = "double" if name == "simple" else "double function"
        elif result.bits < 32:
            counts["narrow"] += count
    if name:
        counts[name] += count


def _kind(
    used: list[Instruction], roots: list[Instruction], body: Computation, emitter: str
) -> tuple[str, str, tuple[int, ...], str]:
    """Return a fusion's kind, form, shape and type, from the instruction that sets its loops."""
    by_opcode = collections.defaultdict(list)
    for each in used:
        by_opcode[each.opcode].append(each)
    result = max((array for root in roots for array in root.arrays), key=lambda a: a.size, default=None)
    if result is None:
        return kernels.ELEMENTWISE, "", (1,), "f32"
    for scatter in by_opcode["scatter"]:
        updates = body.inputs(scatter)[-1]
        width = max(math.prod(updates.shape[axis] for axis in scatter.numbers("update_window_dims")), 1)
        form = "gradient" if name_stacks.is_backward(scatter.operation) else "add"
        if name_stacks.primitive(scatter.operation).startswith("select_and_scatter"):
            form = "pooling"
        elif (
            "unique_indices=true" in scatter.attributes
            or name_stacks.primitive(scatter.operation) == "scatter"
        ):
            form = "set"
        return (
            kernels.SCATTER,
            form,
            (updates.size // width, width, scatter.arrays[0].size // width),
            updates.dtype,
        )
    for reduce in sorted(by_opcode["reduce"], key=lambda each: -body.inputs(each)[0].size):
        operand = body.inputs(reduce)[0]
        results = max(reduce.arrays[0].size, 1)
        if emitter != "kLoop" and operand.size >= results * _SHORTEST_SHARED:
            form = "row" if operand.minor + len(operand.shape) in reduce.numbers("dimensions") else "column"
            return kernels.REDUCTION, form, (results, operand.size // results), operand.dtype
    for transpose in by_opcode["transpose"] if emitter != "kLoop" else ():
        (operand,), (turned,) = body.inputs(transpose), transpose.arrays
        if transpose.numbers("dimensions")[-1] != len(turned.shape) - 1:
            return kernels.TRANSPOSE, "", (turned.size, operand.shape[-1], turned.shape[-1]), turned.dtype
    if roots[0].opcode == "dynamic-update-slice":
        result = body.inputs(roots[0])[1]
    working = [each for each in used if each.arrays[0].shape and each.opcode not in ("parameter", "bitcast")]
    if len(working or roots) == 1 and (working or roots)[0].opcode in _MOVES:
        return kernels.COPY, "", (), result.dtype
    is_unrolled = result.size >= _FEWEST_UNROLLED and not by_opcode["reduce-window"]
    threads = result.size // math.gcd(result.size, _UNROLL) if is_unrolled else result.size
    return kernels.ELEMENTWISE, "", (threads,), result.dtype
