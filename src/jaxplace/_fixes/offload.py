"""`offload`: advises keeping the optimiser's state in the host's memory."""

from collections.abc import Iterator

from jaxplace._fixes.case import Case, total
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._model import causes
from jaxplace._sizes import format_size

FIX = "offload"
_LARGE_SHARE = 0.25  # Of the peak.

_CODE = """moments = jaxplace.create(optimiser.init, params, to="pinned_host")
# Then, in the jitted update of each part:
moment = jax.device_put(moment, jax.memory.Space.Device)
...
return weight, jax.device_put(moment, jax.memory.Space.Host)"""


def propose(case: Case) -> Iterator[Proposal]:
    state = case.causes(causes.OPTIMISER_STATE)
    if total(state) >= _LARGE_SHARE * case.verdict.peak_bytes > 0:
        message = (
            f"Keep the optimiser's {format_size(total(state))} in the host's memory, and update one part of "
            "the model at a time. Every step then moves it over PCIe and back."
        )
        yield advice(FIX, *case.original(state[0].site.location), total(state), message, _CODE)
