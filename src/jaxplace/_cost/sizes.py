"""Finds the largest arrays inside a program, and what its collectives send."""

import collections
from collections.abc import Iterator

from jaxplace._model.hlo import Computation, HloModule, Instruction
from jaxplace._model.programs import Collective, Temporary
from jaxplace._model.sites import Line, Site

_CONTROL = ("while", "conditional", "call")
# These make no buffer of their own.
_VIEWS = {"parameter", "tuple", "get-tuple-element", "bitcast", "constant", "opt-barrier", "add-dependency"}
_VIEWS |= {"dynamic-update-slice", *_CONTROL}
_MOST = 8


def largest_temporaries(module: HloModule, at_most: int) -> tuple[Temporary, ...]:
    """Return the largest array that each line of source makes inside the program, and does not return."""
    entry = module.computations[module.entry]
    results = set(_results(entry, entry.root)) if entry.root else set()
    largest: dict[Line, Temporary] = {}
    for instruction in _instructions(module, module.entry):
        site = instruction.site
        if instruction.opcode in _VIEWS or instruction.opcode.endswith("-start") or not site.file:
            continue
        for index, array in enumerate(instruction.arrays):
            is_result = not results.isdisjoint({(instruction.name, None), (instruction.name, index)})
            if not is_result and not array.on_host and 64 * array.nbytes >= at_most >= array.nbytes:
                known = largest.get(site.location)
                if known is None or array.nbytes > known.nbytes:
                    largest[site.location] = Temporary(site, array.nbytes, str(array))
    return tuple(sorted(largest.values(), key=lambda found: -found.nbytes)[:_MOST])


def _results(entry: Computation, name: str) -> Iterator[tuple[str, int | None]]:
    """Yield each instruction whose buffer is behind this one, with the index if that is one of several."""
    instruction = entry.instructions[name]
    if instruction.opcode in ("tuple", "bitcast"):
        for operand in instruction.operands:
            yield from _results(entry, operand)
    elif instruction.opcode == "get-tuple-element":
        yield instruction.operands[0], int(instruction.find(r"index=(\d+)"))
    else:
        yield name, None


def _instructions(module: HloModule, name: str) -> Iterator[Instruction]:
    """Yield a computation's instructions, and those of its loops, branches and calls."""
    body = module.computations[name].instructions
    for instruction in body.values():
        if instruction.opcode.endswith("-done") and not instruction.site.file:
            yield instruction._replace(site=body[instruction.operands[0]].site)
        else:
            yield instruction
        if instruction.opcode in _CONTROL:
            for callee in instruction.callees:
                yield from _instructions(module, callee)


def collectives(module: HloModule) -> tuple[Collective, ...]:
    """Return what each line sends in one call, most first.

    A loop of unknown length counts once, and of a conditional's branches only the one that sends most.
    """
    sums: dict[tuple[str, Site], list[int]] = collections.defaultdict(lambda: [0, 0])
    for kind, site, nbytes, runs in _collectives(module, module.entry):
        sums[kind, site][0] += nbytes
        sums[kind, site][1] += runs
    found = (Collective(kind, site, *total) for (kind, site), total in sums.items())
    return tuple(sorted(found, key=lambda collective: -collective.nbytes))


def _collectives(module: HloModule, name: str) -> list[Collective]:
    """Return the collectives of a computation and of those that it calls, multiplied by their trips."""
    computation = module.computations[name]
    payloads = computation.payloads()
    found = []
    for instruction in computation.instructions.values():
        if instruction.name in payloads:
            kind = instruction.opcode.removesuffix("-start")
            found.append(Collective(kind, instruction.site, payloads[instruction.name], 1))
        elif instruction.opcode != "fusion" or instruction.find(r"kind=(kCustom)"):
            inner = [_collectives(module, callee) for callee in instruction.callees]
            if instruction.opcode == "conditional":
                inner = [max(inner, key=lambda branch: sum(each.nbytes for each in branch))]
            trips = 1 if instruction.trips is None else instruction.trips
            for callee in inner:
                found += [
                    each._replace(nbytes=trips * each.nbytes, runs=trips * each.runs) for each in callee
                ]
    return found
