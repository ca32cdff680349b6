"""Makes the stand-in fail where an accelerator of its size would."""

import functools
from collections.abc import Sequence

from jaxplace._ledger import bookkeeper
from jaxplace._ledger.ledger import Ledger
from jaxplace._model.labels import on_accelerator
from jaxplace._sizes import format_size


@functools.cache
def _ledger() -> Ledger:
    return bookkeeper.shared.acquire().ledger  # For good.


def impose(capacity: int | None) -> None:
    if capacity is not None:
        _ledger().admit = functools.partial(_admit, _ledger(), capacity)
    elif bookkeeper.shared.value is not None:
        bookkeeper.shared.value.ledger.admit = None


def _admit(ledger: Ledger, capacity: int, memories: Sequence[str], nbytes: int) -> None:
    for memory in memories:
        if ledger.level[memory] + nbytes > capacity and on_accelerator(memory):
            message = (
                f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {nbytes} bytes "
                f"({format_size(nbytes)}). {bookkeeper.SIMULATED} {memory} holds "
                f"{format_size(ledger.level[memory])} of {format_size(capacity)}."
            )
            raise bookkeeper.NoRoom(message, memory, nbytes)
