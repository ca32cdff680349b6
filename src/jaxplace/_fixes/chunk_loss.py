"""`chunk-loss`: advises computing a language model's logits and loss for a few positions at a time."""

from collections.abc import Iterator

from jaxplace._fixes.case import Case, total
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._model import causes
from jaxplace._sizes import format_size

FIX = "chunk-loss"
_CHUNKS = 8

CHUNKED_LOSS = f'''def chunked_loss(head, hidden, labels, chunks={_CHUNKS}):
    """Return the mean cross-entropy of `head(hidden)`, a chunk of positions at a time."""

    @jax.checkpoint
    def loss(chunk):
        logits = head(chunk[0]).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, chunk[1]).mean()

    split = [jax.numpy.stack(jax.numpy.split(x, chunks, axis=1)) for x in (hidden, labels)]
    return jax.lax.map(loss, split).mean()'''


def propose(case: Case) -> Iterator[Proposal]:
    logits = case.causes(causes.LOGITS)
    if not logits or not logits[0].site.is_users or any("/while/" in cause.operation for cause in logits):
        return
    saving = total(logits) - total(logits) // _CHUNKS
    message = (
        f"The logits take {format_size(total(logits))}, and in {_CHUNKS} chunks would take about "
        f"{format_size(total(logits) / _CHUNKS)}. Have the model return its last hidden states, and pass "
        "them with its output layer to this function:"
    )
    yield advice(FIX, *case.original(logits[0].site.location), saving, message, CHUNKED_LOSS)
