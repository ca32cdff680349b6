"""Proposes edits that would lower a peak. Each kind of fix has a module with a function `propose`.

An `Edit` replaces a range of text, and a `Change` is the edits of one file. A `Variant` is the changes for
one strength of a fix, and a `Proposal` is the variants for one place. `_search/fixing.py` tries them.
"""

from jaxplace._fixes import (
    accumulate,
    allocator,
    checkpoint,
    chunk,
    chunk_loss,
    donate,
    fused_attention,
    keep_less,
    libraries,
    offload,
    shard,
    smaller_batch,
)
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal

_MODULES = (
    donate,
    fused_attention,
    shard,
    checkpoint,
    chunk,
    allocator,
    chunk_loss,
    accumulate,
    keep_less,
    offload,
    smaller_batch,
)


def propose(case: Case) -> list[Proposal]:
    """Return the fixes that apply, in the order in which to try them.

    Edits that cost no time come first, then those that could save most. A smaller batch comes last.
    """
    options = list(libraries.propose(case))
    covered = {option.fix for option in options}  # A library's own option takes the place of general advice.
    general = (proposal for module in _MODULES for proposal in module.propose(case))
    proposals = [*options, *(each for each in general if each.is_edit or each.fix not in covered)]
    worthwhile = [each for each in proposals if each.fix == donate.FIX or case.is_worth_fixing(each.nbytes)]

    def rank(proposal: Proposal) -> tuple[bool, bool, bool, float]:
        weight = proposal.nbytes / 2 if proposal.fallback else proposal.nbytes
        return proposal.fix == smaller_batch.FIX, not proposal.is_edit, not proposal.costs_no_time, -weight

    return sorted(worthwhile, key=rank)
