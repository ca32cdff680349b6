"""`accumulate`: advises taking the gradient of one part of the batch at a time."""

import ast
from collections.abc import Iterator

from jaxplace._fixes.case import Case, is_for_gradient, total
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._fixes.smaller_batch import rows_on_each_device
from jaxplace._model import causes
from jaxplace._sizes import format_size

FIX = "accumulate"


def propose(case: Case) -> Iterator[Proposal]:
    verdict = case.verdict
    saved = [cause for cause in verdict.causes if is_for_gradient(cause)]
    rows, parts = rows_on_each_device(case)
    if not saved or rows < 2 or verdict.peak_site is None:
        return
    nbytes = total(saved) + total(case.causes(causes.LOGITS))
    running_sum = total(case.causes(causes.PARAMETERS))
    excess = verdict.peak_bytes - verdict.limit_bytes
    counts = [count for count in range(2, min(rows, 1024) + 1) if rows % count == 0] or [rows]
    count = next((each for each in counts if nbytes - nbytes / each - running_sum > excess), counts[-1])
    saving = nbytes - nbytes // count - running_sum
    message = (
        f"Split each batch into {count:,} of {rows * parts // count:,} rows, and update once for them all. "
        f"That would save up to {format_size(max(saving, 0))}, after the running sum of gradients."
    )
    code = ""
    if any(module.imported(alias) == "optax" for module in case.modules() for alias in module.all(ast.alias)):
        code = f"optimiser = optax.MultiSteps(optimiser, every_k_schedule={count})"
    yield advice(FIX, *case.original(verdict.peak_site.location), saving, message, code)
