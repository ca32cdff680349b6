"""`keep-less`: advises on arrays that the program itself chooses to keep."""

from collections.abc import Iterator

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._model import causes
from jaxplace._sizes import format_size

FIX = "keep-less"
_LARGE_SHARE = 0.2  # Of the peak.
_ADVICE = {
    causes.SCAN_OUTPUTS: (
        "This scan keeps {size}, an output for each step. Return `None` in its place and reduce in the "
        "carry, or return only every Nth step, from an outer scan around an inner one of N steps."
    ),
    causes.CACHE: (
        "This cache takes {size}. It shrinks in step with its length, its batch and its dtype's width."
    ),
    causes.KEPT_ARRAYS: (
        "This line made {size}{shape} that the program still holds. Delete what is no longer needed, or "
        "keep it on the host, as `jax.device_get` returns it, and upload a part at a time."
    ),
    causes.EXPERT_COPIES: (
        "XLA gives this `ragged_dot` a copy of every token for every expert: {size}{shape}. Give each expert "
        "a fixed number of tokens and use a batched `einsum`, or use a grouped kernel from Pallas."
    ),
    causes.WEIGHTS_COPY: (
        "This line made a second copy of the weights, of {size}. Keep one: `del` the one that the step does "
        "not take, or make it in the type and place in which it is used."
    ),
    causes.EQUAL_ARRAYS: (
        "This line made {size} of equal arrays{shape}. Make one and share it, or make it where it is used, "
        "at the size that is needed there."
    ),
    causes.BATCH: (
        "This line put {size} of data on the device. If that is a whole data set, keep it on the host as a "
        "NumPy array, and upload one batch at a time, as `jaxplace.pipeline` does."
    ),
    causes.TEMPORARIES: (
        "This line makes {size} of intermediate values{shape}. Compute it for a part of one axis at a time, "
        "with `jax.lax.map(f, rows, batch_size=...)`."
    ),
}


def propose(case: Case) -> Iterator[Proposal]:
    for cause in case.causes(*_ADVICE):
        if cause.cause == causes.TEMPORARIES and "/while/" in cause.operation:
            continue  # A loop's steps depend on each other.
        if cause.site.is_users and cause.nbytes >= _LARGE_SHARE * case.verdict.peak_bytes:
            shape = f", as {cause.shape}" if cause.shape else ""
            if shape and cause.cause == causes.KEPT_ARRAYS:
                shape += ","
            message = _ADVICE[cause.cause].format(size=format_size(cause.nbytes), shape=shape)
            yield advice(FIX, *case.original(cause.site.location), cause.nbytes, message)
