"""Proposes edits that would lower a peak or save time. Each fix is a module with a function `propose`.

An `Edit` replaces a range of text, and a `Change` is the edits of one file. A `Variant` is the changes for
one strength of a fix, and a `Proposal` is the variants for one place. `_search/fixing.py` tries them.
"""

from jaxplace._fixes import (
    accumulate,
    allocator,
    checkpoint,
    chunk,
    chunk_loss,
    cpu,
    data_parallel,
    donate,
    fused_attention,
    jit,
    keep_less,
    less_checkpoint,
    libraries,
    mesh,
    offload,
    precision,
    prefetch,
    read_less,
    shard,
    smaller_batch,
    unroll,
)
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal

_MODULES = (
    donate,
    fused_attention,
    shard,
    data_parallel,
    mesh,
    checkpoint,
    chunk,
    jit,
    precision,
    unroll,
    less_checkpoint,
    read_less,
    prefetch,
    cpu,
    allocator,
    chunk_loss,
    accumulate,
    keep_less,
    offload,
    smaller_batch,
)


def propose(case: Case) -> list[Proposal]:
    """Return the fixes that apply, in the order in which to try them.

    If the program needs room, edits that cost no time come first, and then those that could save most
    memory. If it has room, they are ranked by the time that their cause takes.
    """
    options = list(libraries.propose(case))
    covered = {option.fix for option in options}  # A library's own option takes the place of general advice.
    general = (proposal for module in _MODULES for proposal in module.propose(case))
    proposals = [*options, *(each for each in general if each.is_edit or each.fix not in covered)]
    has_room = case.verdict.has_room

    def applies(proposal: Proposal) -> bool:
        if case.verdict.fits is not False and case.is_worth_speeding_up(proposal.seconds):
            return True
        saves = proposal.fix == donate.FIX or case.is_worth_fixing(proposal.nbytes)
        return saves and (proposal.costs_no_time or not has_room)

    def rank(proposal: Proposal) -> tuple[bool, bool, bool, tuple[float, float]]:
        nbytes = proposal.nbytes / 2 if proposal.fallback else proposal.nbytes
        weights = (-proposal.seconds, -nbytes) if has_room else (-nbytes, -proposal.seconds)
        return proposal.is_last_resort, not proposal.is_edit, not proposal.costs_no_time, weights

    return sorted(filter(applies, proposals), key=rank)
