"""Starts the copies that bring checks' records from a real accelerator to the host.

Copying and reading even a few bytes takes the host longer than it takes to launch a small step. So records
that come in quick succession are reduced on the device to one word, which says whether all of them passed.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jaxplace._checks.record import Record
from jaxplace._jax import internals
from jaxplace._jax.hooks.reads import unwatched

MOST_UNSENT = 32
# Seconds. On an H200, checks cost the host 350 µs a call, which is under 1% of this.
INTERVAL = 0.05


@dataclass(slots=True)
class Pending:
    """The record of one call, which has not been read yet."""

    record: Record
    function: str | None
    call: int  # Its number among the calls of that function.
    # What the host reads first: the record's own words, or the maximum of several. A pass starts with 0.
    summary: jax.Array | None = None  # None until it is sent.


class Outbox:
    """Holds records back until there are many, or until none has been sent for a while."""

    def __init__(self) -> None:
        self._unsent: list[Pending] = []
        self._due = -math.inf

    def add(self, pending: Pending) -> None:
        self._unsent.append(pending)
        if len(self._unsent) >= MOST_UNSENT or time.monotonic() >= self._due:
            self.send()

    def send(self) -> None:
        """Start one copy for each kind of record that is held."""
        kinds: dict[Hashable, list[Pending]] = {}
        for pending in self._unsent:
            kinds.setdefault((pending.record.words.shape, pending.record.words.sharding), []).append(pending)
        for group in kinds.values():
            summary = _summary([pending.record.words for pending in group])
            start_copy(summary)
            for pending in group:
                pending.summary = summary
        self._unsent.clear()
        self._due = time.monotonic() + INTERVAL

    def clear(self) -> None:
        """Forget what is held. The next record is sent at once."""
        self._unsent.clear()
        self._due = -math.inf


def start_copy(array: jax.Array) -> None:
    """Start to copy an array to the host. Otherwise reading it would begin that, and wait for it."""
    with internals.explicit_get():
        array.copy_to_host_async()


def _summary(records: list[jax.Array]) -> jax.Array:
    """Return an array whose first word is 0 only if that of every record is."""
    if len(records) == 1:
        return records[0]
    padding = records[:1] * (MOST_UNSENT - len(records))  # So that there is one program to compile.
    with internals.eagerly():
        return unwatched(_summariser(records[0].sharding), *records, *padding)


@functools.lru_cache(maxsize=64)
def _summariser(sharding: Sharding) -> Callable[..., jax.Array]:
    def summarise_checks(*records: jax.Array) -> jax.Array:
        return functools.reduce(jnp.maximum, records)

    return jax.jit(summarise_checks, out_shardings=sharding)
