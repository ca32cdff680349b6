"""Traces a real out-of-memory error to its allocation.

A GPU reports it late: the call returns arrays that hold the error, as does all work on them, and a later read
raises it.
"""

import collections
import math
import re
from typing import NamedTuple

import jax

from jaxplace._jax import backends
from jaxplace._jax.arrays import is_poisoned
from jaxplace._ledger import bookkeeper
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Account, Entry, Ledger
from jaxplace._model.events import LARGE
from jaxplace._model.labels import on_accelerator
from jaxplace._model.sites import Site

_OF_A_KERNEL = re.compile(r"shared memory|\b[vs]mem\b", re.IGNORECASE)  # No array of the program's is there.
_WANTED = re.compile(r"allocat\w* (?:request for )?([\d.]+) ?(?:([KMGT])i?B?|bytes|B)\b")
_MOST_REMEMBERED = 4096


class Cause(NamedTuple):
    site: Site | None  # Of the allocation, unless that is the line that raised.
    held: dict[Account, int]  # Without the arrays that never came to be.


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, jax.errors.JaxRuntimeError | ValueError) else ""
    if bookkeeper.SIMULATED in text or _OF_A_KERNEL.search(text.partition("\n")[0]):
        return False
    # The stand-in's own client has other words for it.
    return "RESOURCE_EXHAUSTED" in text or (backends.simulated() and "Out of memory allocating" in text)


class Failures:
    def __init__(self) -> None:
        self._requests: collections.deque[tuple[int, Site]] = collections.deque(maxlen=_MOST_REMEMBERED)

    def note(self, launch: Launch) -> None:
        if launch.producer.location.accelerator:
            sizes = {launch.temporary_bytes, *(origin.shard_bytes for origin in launch.origins)}
            self._requests.extend((nbytes, launch.producer.site) for nbytes in sizes if nbytes >= LARGE)

    def cause(self, error: BaseException, ledger: Ledger) -> Cause:
        poisoned = [entry for entry in list(ledger.entries.values()) if _is_poisoned(entry)]
        held = collections.Counter(ledger.held)
        for entry in poisoned:
            held[entry.origin.account] -= entry.origin.shard_bytes
        if not poisoned:
            return Cause(None, held)
        # The array that failed may be gone by now, so go by the size in the message too.
        match = _WANTED.search(str(error))
        wanted = float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") if match else 0
        asked = [site for nbytes, site in self._requests if math.isclose(nbytes, wanted, rel_tol=0.01)]
        sites = [entry.origin.site for entry in poisoned]  # Oldest first.
        return Cause([*(site for site in sites if site in asked), *asked[-1:], *sites][0], +held)


def _is_poisoned(entry: Entry) -> bool:
    array = entry()
    return (
        isinstance(array, jax.Array) and on_accelerator(entry.footprint.location.label) and is_poisoned(array)
    )
