"""Makes processes compare each batch, so that a disagreement is an error and not a hang in a collective.

The first process collects everyone's word through the job's key-value store, and publishes them all.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Sequence

from jaxplace._devices.processes import process_index
from jaxplace._errors import PlaceError
from jaxplace._jax import distributed

ENDED, FAILED, _LEFT = "the end of its data", "an error", "left the loop"
_PATIENCE_MS = 200

# Every process starts the same passes in the same order, so this count names a pass among them.
_passes: collections.Counter[tuple[int, ...]] = collections.Counter()


class Agreement:
    def __init__(self, processes: Sequence[int], stop: threading.Event) -> None:
        _passes[tuple(processes)] += 1
        self._name = f"jaxplace/batches/{hash(tuple(processes))}/{_passes[tuple(processes)]}"
        self._processes, self._stop, self._step = processes, stop, 0

    def require(self, ours: str) -> None:
        """Raise `PlaceError` unless every process has come to the same thing as `ours`."""
        store, me, (first, *others) = distributed.store(), process_index(), self._processes
        step, self._step = f"{self._name}/{self._step}", self._step + 1
        if me == first:
            words = [ours, *(self._take(f"{step}/from/{other}", other) or _LEFT for other in others)]
            # One process for each different word is enough to name the disagreement.
            verdict = json.dumps(dict(reversed(list(zip(words, self._processes, strict=True)))))
            for other in others:
                store.key_value_set(f"{step}/to/{other}", verdict)
        else:
            store.key_value_set(f"{step}/from/{me}", ours)
            verdict = self._take(f"{step}/to/{me}", first) or json.dumps({_LEFT: first, ours: me})
        speakers = json.loads(verdict)
        if len(speakers) > 1 and ours != FAILED:
            found = "; ".join(
                f"process {speakers[word]} has {word}" for word in sorted(speakers, key=speakers.get)
            )
            raise PlaceError(
                f"The processes disagree at batch {self._step - 1} of this pass: {found}. Give each the same "
                "number of batches of the same shape, for instance with drop_remainder=True."
            )

    def leave(self) -> None:
        """Tell the others, who may still ask for a batch that this process will never match."""
        with contextlib.suppress(RuntimeError):  # The job may be over.
            distributed.store().key_value_set(f"{self._name}/left/{process_index()}", "yes")

    def _take(self, key: str, sender: int) -> str | None:
        """What `sender` has put under `key`, or None if it has left without doing so."""
        has_left = False
        while not self._stop.is_set():
            if (value := _get(key, _PATIENCE_MS)) is not None:
                distributed.store().key_value_delete(key)
                return value
            if has_left:
                return None
            has_left = _get(f"{self._name}/left/{sender}", _PATIENCE_MS // 10) is not None
        raise InterruptedError("The pipeline was closed.")


def _get(key: str, milliseconds: int) -> str | None:
    try:
        return str(distributed.store().blocking_key_value_get(key, milliseconds))
    except RuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None
