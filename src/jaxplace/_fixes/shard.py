"""`shard`: splits state that is whole on every device, at the lines that make it."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FREEING
from jaxplace._fixes import jits, purity
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant, advice
from jaxplace._fixes.sharder import SHARD, Sharder
from jaxplace._model import causes
from jaxplace._model.programs import Argument, Program
from jaxplace._sizes import format_size
from jaxplace._source.module import Module

FIX = "shard"

_BY_HAND = "Make the state with `jax.jit(lambda: shard(..., mesh))()`, on a mesh of Auto axes:"
_ROOM_TO_MAKE = 0.5  # The share of a device that state may fill while it is made there, before it is sharded.


def propose(case: Case) -> Iterator[Proposal]:
    program = max(case.verdict.programs, key=lambda each: _bytes(_replicated(each)), default=None)
    if program is None or program.devices == 1:
        return
    leaves = _replicated(program)
    nbytes = _bytes(leaves) - _bytes(leaves) // program.devices
    if nbytes < WORTH_FREEING:
        return
    names = " and ".join(f"`{name}`" for name in dict.fromkeys(leaf.root for leaf in leaves))
    message = (
        f"Shard {names} over the {program.devices} devices, which each hold all "
        f"{format_size(_bytes(leaves))} of it."
    )
    is_wasted = any(finding.rule == "replicated-state" for finding in case.verdict.findings)
    found = None if program.is_pmap else jits.call_of(case, program)
    alternatives = _alternatives(case, program, leaves, *found, message) if found else []
    for number, (variants, doubt) in enumerate(alternatives):
        assert found is not None
        yield Proposal(
            FIX,
            str(found[0].path),
            found[1].lineno,
            nbytes,
            variants,
            costs_no_time=is_wasted,
            fallback=number > 0,
            alternative=number,
            if_dropped=f"{message} The program failed with that edit, so write it by hand. {_BY_HAND}",
            code=SHARD.replace("$", ""),
        ).safe_unless(doubt or _doubt(case, program))
    if not alternatives:
        if program.is_pmap:
            message += " First use `jax.jit` with a mesh in place of `pmap`."
        message += f" {_BY_HAND}"
        yield advice(FIX, *case.original(program.site.location), nbytes, message, SHARD.replace("$", ""))


def _alternatives(
    case: Case, program: Program, leaves: list[Argument], module: Module, call: ast.Call, message: str
) -> list[tuple[tuple[Variant, ...], str]]:
    """Return the edits to try, each with its doubt: sharding the state once it is made, or as it is made."""
    sharders = [Sharder(case, program, leaves, module, call, is_under_jit) for is_under_jit in (False, True)]
    afterwards, under_jit = (Variant(message, sharder.changes()) for sharder in sharders)
    doubt = purity.doubt(case, sharders[1].traced)
    if not afterwards.changes or not under_jit.changes or afterwards == under_jit:
        only = ((afterwards,), "") if afterwards.changes else ((under_jit,), doubt)
        return [only] if only[0][0].changes else []
    # An optimiser's state that is made from sharded weights is sharded from the start.
    separate = {leaf.root for leaf in leaves if causes.of_path(leaf.root) == causes.OPTIMISER_STATE}
    made_whole = _bytes([leaf for leaf in leaves if leaf.root not in separate])
    if 0 < made_whole < _ROOM_TO_MAKE * case.verdict.limit_bytes:
        return [((afterwards,) if doubt else (afterwards, under_jit), ""), ((under_jit,), doubt)]
    return [((under_jit,), doubt), ((afterwards,), "")]


def _doubt(case: Case, program: Program) -> str:
    """Return why code that the dry run did not reach may need the state to be whole."""
    if case.verdict.process and case.verdict.process.hosts > 1:
        return "no host could then read the state by itself, as `jax.device_get` and `np.asarray` do"
    if case.mentions(r"rbg['\"]|threefry_partitionable"):
        return "this program's random numbers may depend on how they are sharded"
    step = jits.jit_of(case, program)
    for module in case.imported_modules():
        for keyword in module.all(ast.keyword):
            if keyword.arg == "in_shardings" and not (step and module.parent(keyword) is step.node):
                file, line = module.source.shown(module.path.name, keyword.lineno)
                return f"the `in_shardings` at {file}:{line} may refuse the sharded state"
    return ""


def _bytes(leaves: list[Argument]) -> int:
    return sum(leaf.nbytes for leaf in leaves)


def _replicated(program: Program) -> list[Argument]:
    """Return the leaves of the parameters that are nearly all whole on every device."""
    by_parameter: dict[tuple[str, int | None], list[Argument]] = defaultdict(list)
    for leaf in program.arguments:
        by_parameter[leaf.parameter, leaf.position].append(leaf)
    found = []
    for leaves in by_parameter.values():
        whole = [leaf for leaf in leaves if leaf.sharding and leaf.replicas == program.devices > 1]
        if _bytes(whole) >= max(0.9 * _bytes(leaves), 0.05 * program.argument_bytes, 1):
            found += whole
    return found
