"""Says which process of a job this is, and lets a dry run pose as the first while the others are absent."""

import threading
from collections.abc import Sequence

import jax

from jaxplace._jax import distributed


def process_index() -> int | None:
    """Return this process's index in its job, or None if there is no other process. Starts no backend."""
    if not jax.distributed.is_initialized() or others_are_absent():
        return None
    return distributed.process_id()


def others_are_absent() -> bool:
    """Return whether this is a dry run of a job whose other processes are not there."""
    return isinstance(distributed.store(), _LoneStore)


def be_first_of(processes: int) -> None:
    """Leave JAX as `jax.distributed.initialize` would in process 0, with no one to wait for."""
    store = distributed.store() if others_are_absent() else _LoneStore()
    distributed.set_job(store, f"{distributed.LOOPBACK}:0", 0, processes, _NeverPreempted())


class _NeverPreempted:
    """Stands in for JAX's manager of preemption notices."""

    def reached_sync_point(self, step: int) -> bool:
        return False

    def shutdown(self) -> None:
        """Do nothing, as nothing was started."""


class _LoneStore:
    """Stands in for a job's key-value store. The other processes are always at a barrier already."""

    def __init__(self) -> None:
        self._values: dict[str, str | bytes] = {}
        self._changed = threading.Condition()

    def key_value_set(self, key: str, value: str | bytes, allow_overwrite: bool = False) -> None:
        with self._changed:
            if key in self._values and not allow_overwrite:
                raise jax.errors.JaxRuntimeError(f"ALREADY_EXISTS: Config key {key} already exists.")
            self._values[key] = value
            self._changed.notify_all()

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str | bytes:
        with self._changed:
            if not self._changed.wait_for(lambda: key in self._values, timeout_in_ms / 1000):
                raise jax.errors.JaxRuntimeError(f"DEADLINE_EXCEEDED: No process has set the key {key}.")
            return self._values[key]

    def key_value_try_get(self, key: str) -> str | bytes:
        with self._changed:
            if key not in self._values:
                raise jax.errors.JaxRuntimeError(f"NOT_FOUND: Config key {key} not found.")
            return self._values[key]

    def key_value_dir_get(self, key: str) -> list[tuple[str, str | bytes]]:
        with self._changed:
            return sorted(item for item in self._values.items() if item[0].startswith(key.rstrip("/") + "/"))

    def key_value_delete(self, key: str) -> None:
        with self._changed:
            for name in [key, *dict(self.key_value_dir_get(key))]:
                self._values.pop(name, None)

    key_value_set_bytes = key_value_set
    blocking_key_value_get_bytes = blocking_key_value_get
    key_value_try_get_bytes = key_value_try_get
    key_value_dir_get_bytes = key_value_dir_get

    def wait_at_barrier(self, barrier_id: str, timeout_in_ms: int, process_ids: object = None) -> None:
        """Return at once."""

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        return dict.fromkeys(process_ids, 0)

    def shutdown(self) -> None:
        """Do nothing, as nothing was started."""
