"""`jax.distributed` on loopback, and the stand-in's part in a job of several processes."""

import atexit
import contextlib
import socket
import sys
from collections.abc import Callable

from jaxplace._jax import private
from jaxplace._jax.types import Internal
from jaxplace._runtime import patches

_LOOPBACK = "127.0.0.1"
_NEVER = 10**6  # Seconds. `jaxplace run` watches the processes itself, so heartbeats need not.
_EXIT_GRACE_MS = 1000

_state = private.lookup("distributed", "global_state")
_runtime = private.lookup("lib", "_jax")
_wait_for_all = private.lookup("lib", "xla_client.batched_block_until_ready")
_local_coordinators: list[str] = []  # The host's and the stand-in's, under `jaxplace run --processes`.


def process_index() -> int | None:
    """This process's index in its job, or None outside one. Starts no backend."""
    return None if _state.client is None else int(_state.process_id)


def coordinator() -> str:
    """What all the processes of this job know it by."""
    return str(_state.coordinator_address or "")


def serve(processes: int, host: str = _LOOPBACK) -> tuple[str, Internal]:
    """Start a coordination service on a free port. It runs for as long as the second result is kept."""
    with socket.socket() as probe:
        probe.bind((host, 0))
        address = f"{host}:{probe.getsockname()[1]}"
    return address, _runtime.get_distributed_runtime_service(address, processes, heartbeat_timeout=_NEVER)


def _connect(address: str, index: int) -> Internal:
    client = _runtime.get_distributed_runtime_client(
        address, index, init_timeout=300, heartbeat_timeout=_NEVER, shutdown_on_destruction=False
    )
    client.connect()
    return client


def _collectives(client: Internal) -> Internal:
    local = _state.coordinator_address.startswith((_LOOPBACK, "localhost"))
    return _runtime.make_gloo_tcp_collectives(client, hostname=_LOOPBACK if local else None)


def prepare_local_job(index: int, processes: int, coordinators: list[str]) -> Callable[[], None]:
    """Point `jax.distributed.initialize`, whatever it is given, at our job. Returns what joins it."""
    _local_coordinators[:] = coordinators
    bridge = private.lookup("xla_bridge")

    def join(*args: object, **kwargs: object) -> None:
        if _state.client is not None:
            return
        _state.coordinator_address, _state.process_id, _state.num_processes = (
            coordinators[0],
            index,
            processes,
        )
        _state.client = _connect(coordinators[0], index)
        _state.preemption_sync_manager = _PreemptionOnDemand()

    def make_cpu_client() -> Internal:
        return bridge.make_cpu_client(_collectives(_state.client))

    replacements = {"State.initialize": lambda _: join, "State.shutdown": lambda _: _leave}
    patches.apply(private.patch("distributed", name, wrap) for name, wrap in replacements.items())
    bridge.register_backend_factory("cpu", make_cpu_client, priority=0, fail_quietly=False)
    atexit.register(_finish)
    return join


class _PreemptionOnDemand:
    """JAX's own takes SIGTERM for a notice and carries on. Only a program that asks for notices does."""

    def reached_sync_point(self, step: int) -> bool:
        _state.preemption_sync_manager = None
        _state.initialize_preemption_sync_manager()
        return bool(_state.preemption_sync_manager.reached_sync_point(step))

    def shutdown(self) -> None:
        """Nothing was started."""


def _finish() -> None:
    """JAX would wait minutes for the others at exit, which hides a failure. Wait only for our own share."""
    if _state.client is not None and not hasattr(sys, "last_value"):  # Set by an uncaught exception.
        with contextlib.suppress(RuntimeError):
            for client in private.lookup("xla_bridge", "_backends").values():
                _wait_for_all(client.live_arrays())
            _state.client.wait_at_barrier("jaxplace/exit", _EXIT_GRACE_MS)


def _leave(state: Internal) -> None:
    if state.preemption_sync_manager is not None:
        state.preemption_sync_manager.shutdown()
        state.preemption_sync_manager = None


def store() -> Internal:
    """The job's key-value store."""
    return _state.client


def stand_in_arguments() -> dict[str, Internal]:
    """What makes the stand-in span the job. Two CPU clients collide on one coordinator, so it has its own."""
    if _state.client is None:
        return {}
    if not _local_coordinators:
        client = _connect(_start_second_coordinator(), _state.process_id)
        atexit.register(client.shutdown)
    else:
        client = _connect(_local_coordinators[1], _state.process_id)
    return {
        "distributed_client": client,
        "node_id": _state.process_id,
        "num_nodes": _state.num_processes,
        "collectives": _collectives(client),
    }


def _start_second_coordinator() -> str:
    key = "jaxplace/stand-in"
    if _state.process_id == 0:
        address, service = serve(_state.num_processes, _state.coordinator_address.rpartition(":")[0])
        atexit.register(service.shutdown)
        _state.client.key_value_set(key, address)
    return str(_state.client.blocking_key_value_get(key, 300_000))
