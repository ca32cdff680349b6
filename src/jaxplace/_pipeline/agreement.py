"""Makes processes compare each batch, so that a disagreement is an error and not a hang in a collective.

The first process collects the others' descriptions through the job's key-value store, and publishes them.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Sequence

from jaxplace._devices.processes import process_index
from jaxplace._errors import PlaceError
from jaxplace._jax import distributed

# What a process may have in place of a batch. Each follows "process 1 has".
ENDED = "the end of its data"
FAILED = "an error"
_LEFT = "left the loop"
_POLL_MS = 200

# Every process starts the same passes in the same order, so this count names a pass among them.
_passes: collections.Counter[tuple[int, ...]] = collections.Counter()


class Agreement:
    """Compares the batches of one pass among these processes, until `stop` is set."""

    def __init__(self, processes: Sequence[int], stop: threading.Event) -> None:
        _passes[tuple(processes)] += 1
        self._name = f"jaxplace/batches/{hash(tuple(processes))}/{_passes[tuple(processes)]}"
        self._processes = processes
        self._stop = stop
        self._step = 0

    def require(self, ours: str) -> None:
        """Raise `PlaceError` unless every process describes its next batch as `ours` does."""
        store = distributed.store()
        me = process_index()
        first, *others = self._processes
        step = f"{self._name}/{self._step}"
        self._step += 1
        if me == first:
            descriptions = [ours, *(self._take(f"{step}/from/{other}", other) or _LEFT for other in others)]
            # The lowest process with each description is enough to name the disagreement.
            verdict = json.dumps(dict(reversed(list(zip(descriptions, self._processes, strict=True)))))
            for other in others:
                store.key_value_set(f"{step}/to/{other}", verdict)
        else:
            store.key_value_set(f"{step}/from/{me}", ours)
            verdict = self._take(f"{step}/to/{me}", first) or json.dumps({_LEFT: first, ours: me})
        process_with = json.loads(verdict)
        if len(process_with) > 1 and ours != FAILED:
            in_order = sorted(process_with, key=process_with.get)
            found = "; ".join(f"process {process_with[text]} has {text}" for text in in_order)
            raise PlaceError(
                f"The processes disagree at batch {self._step - 1} of this pass: {found}. Give each the same "
                "number of batches of the same shape, for instance with drop_remainder=True."
            )

    def leave(self) -> None:
        """Tell the others, who may still ask for a batch that this process will never match."""
        with contextlib.suppress(RuntimeError):  # The job may be over.
            distributed.store().key_value_set(f"{self._name}/left/{process_index()}", "yes")

    def _take(self, key: str, sender: int) -> str | None:
        """Return what `sender` has put under `key`, or None if it has left without doing so."""
        has_left = False
        while not self._stop.is_set():
            if (value := _get(key, _POLL_MS)) is not None:
                distributed.store().key_value_delete(key)
                return value
            if has_left:
                return None
            has_left = _get(f"{self._name}/left/{sender}", _POLL_MS // 10) is not None
        raise InterruptedError("The pipeline was closed.")


def _get(key: str, milliseconds: int) -> str | None:
    """Return the value of a key in the job's store, or None if it is not set within this time."""
    try:
        return str(distributed.store().blocking_key_value_get(key, milliseconds))
    except RuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None
