"""`smaller-batch`: finds where the batch size is set, so that smaller ones can be tried."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._model import causes
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import last_name

FIX = "smaller-batch"
_BATCH = re.compile(r"batch|^-*bs$|^-?b$", re.IGNORECASE)
_STATE = (causes.PARAMETERS, causes.OPTIMISER_STATE, causes.GRADIENTS, causes.NEW_STATE, causes.KEPT_ARRAYS)
_MOST_SIZES = 256
_UNTRIED = "Use a smaller batch. `--diff` finds the largest that fits."
_CAUTION = "That changes what each step computes."


def rows_on_each_device(case: Case) -> tuple[int, int]:
    """Return the rows of a step's batch on each device, and the number of parts that the batch is in."""
    forecast = case.verdict.forecast
    program = case.verdict.peak_program
    if not forecast or not forecast.examples or not program:
        return 0, 1
    leaves = [leaf for leaf in program.arguments if forecast.examples_from in (leaf.parameter, leaf.root)]
    if not leaves:
        return 0, 1
    stacked = (cause.dimensions[:1] for cause in case.verdict.causes if "/while/" in cause.operation)
    if [forecast.examples] in stacked and len(leaves[0].shape) > 2:  # The first axis is time, as for an RNN.
        return 0, 1
    parts = program.devices // leaves[0].replicas if leaves[0].sharding else program.devices
    return forecast.examples // parts, parts


def propose(case: Case) -> Iterator[Proposal]:
    rows, parts = rows_on_each_device(case)
    verdict = case.verdict
    nbytes = sum(cause.nbytes for cause in verdict.causes if cause.cause not in _STATE)
    if rows < 2 or verdict.peak_site is None or verdict.peak_bytes - nbytes > verdict.limit_bytes:
        return
    where = case.original(verdict.peak_site.location)
    stride = max(rows // _MOST_SIZES, 1)
    smaller = range((rows - 1) // stride * stride, 0, -stride)
    for scale in dict.fromkeys((parts, 1)):  # The setting is for all the devices, or for each.
        sizes = [size * scale for size in smaller]
        if variants := _on_the_command_line(case, rows * scale, sizes):
            yield Proposal(FIX, *where, nbytes, variants, is_last_resort=True, untried=_UNTRIED)
            return
        constants = [(m, node) for m in case.modules() for node in _constants(m, rows * scale)]
        if len(constants) == 1:
            module, node = constants[0]
            variants = tuple(_in_the_source(module, node, size) for size in sizes)
            yield Proposal(
                FIX, str(module.path), node.lineno, nbytes, variants, is_last_resort=True, untried=_UNTRIED
            )
            return
    multiple = f", in multiples of {parts}" if parts > 1 else ""
    message = f"Use fewer than {rows * parts:,} rows in a batch{multiple}."
    if verdict.search is None:
        message += " Once that number is an argument of the program, `--largest` finds the largest that fits."
    yield replace(advice(FIX, *where, nbytes, message), is_last_resort=True)


def _on_the_command_line(case: Case, size: int, sizes: list[int]) -> tuple[Variant, ...]:
    for position, word in enumerate(case.command[2:], 2):
        name, equals, value = word.rpartition("=")
        flag = name or case.command[position - 1]
        if value.removesuffix(".0") == str(size) and _BATCH.search(flag):
            return tuple(
                Variant(
                    f"Pass `{flag}{equals or ' '}{each}` in place of {size}. {_CAUTION}",
                    arguments=((position, f"{name}{equals}{each}"),),
                )
                for each in sizes
            )
    return ()


def _constants(module: Module, size: int) -> Iterator[ast.Constant]:
    """Yield each place where the number is given a name that speaks of a batch."""
    for name in [*module.all(ast.Name), *module.all(ast.Attribute)]:
        value = module.assigned(name)
        if isinstance(value, ast.Constant) and value.value == size and _BATCH.search(last_name(name)):
            yield value
    for keyword in module.all(ast.keyword):
        call = module.parent(keyword)
        flags = [str(module.constant(each)) for each in getattr(call, "args", ())]
        names = flags if keyword.arg == "default" else [keyword.arg or ""]
        is_chunk = last_name(getattr(call, "func", call)) in ("map", "vmap_in_batches")
        is_named = any(map(_BATCH.search, names)) and not is_chunk
        if is_named and isinstance(keyword.value, ast.Constant) and keyword.value.value == size:
            yield keyword.value


def _in_the_source(module: Module, node: ast.Constant, size: int) -> Variant:
    editor = Editor(module)
    editor.replace(node, str(size))
    return Variant(f"Use a batch of {size:,} in place of {editor.text(node)}. {_CAUTION}", (editor.change(),))
