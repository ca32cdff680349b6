"""`memory-fraction`: advises raising the cap on JAX's pool, where the GPU itself has room."""

from collections.abc import Iterator

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, advice

FIX = "memory-fraction"


def propose(case: Case) -> Iterator[Proposal]:
    verdict = case.verdict
    if verdict.allocator_advice:
        # It costs nothing and is enough by itself, so it counts as answering the whole peak.
        yield advice(FIX, "", 0, verdict.peak_bytes, " ".join(verdict.allocator_advice))
