"""Runs `jax.distributed` on loopback, and gives the stand-in its part in a job of several processes."""

import atexit
import contextlib
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Protocol

import jax

from jaxplace import _protobuf as protobuf
from jaxplace._jax import backends, private
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

LOOPBACK = "127.0.0.1"
_NEVER = 10**6  # Seconds. `jaxplace run` watches the processes itself, so heartbeats need not.
_EXIT_GRACE_MS = 1000
_IDS_PER_PROCESS = 2048  # XLA numbers the CPU devices of process N from N times this.

_state = private.lookup("distributed", "global_state")
_runtime = private.lookup("lib", "_jax")
_wait_for_all = private.lookup("lib", "xla_client.batched_block_until_ready")
_local_coordinators: list[str] = []  # The host's and the stand-in's, under `jaxplace run --processes`.


class Store(Protocol):
    """A job's key-value store, which is a client of its coordination service."""

    def key_value_set(self, key: str, value: str, /) -> None: ...
    def blocking_key_value_get(self, key: str, timeout_in_ms: int, /) -> str | bytes: ...
    def key_value_delete(self, key: str, /) -> None: ...


def process_id() -> int:
    """Return this process's index in its job, without starting a backend as `jax.process_index` would."""
    return int(_state.process_id)


def coordinator() -> str:
    """Return the coordinator's address, which identifies the job in all its processes."""
    return str(_state.coordinator_address or "")


def set_job(store: Store, address: str, index: int, processes: int, preemption_manager: object) -> None:
    """Record a job in JAX's global state, as `jax.distributed.initialize` does once it has connected."""
    _state.coordinator_address = address
    _state.process_id = index
    _state.num_processes = processes
    _state.client = store
    _state.preemption_sync_manager = preemption_manager


def replace_initialize(initialize: Callable[..., None]) -> Iterator[Patch]:
    """Yield patches that replace `jax.distributed.initialize`, and make `shutdown` do nothing."""
    for owner in (jax.distributed, private.lookup("distributed")):
        yield Patch(owner, "initialize", lambda _: initialize)
        yield Patch(owner, "shutdown", lambda _: lambda: None)


def patch_allgather(multihost_utils: ModuleType, wrap: Callable[[Wrapped], object]) -> Patch:
    """Return a patch of the function of `(leaf, tiled)` that `process_allgather` maps over its tree."""
    return Patch(multihost_utils, "_handle_array_process_allgather", wrap)


def serve(processes: int, host: str = LOOPBACK) -> tuple[str, object]:
    """Start a coordination service on a free port. Return its address, and the object that keeps it alive."""
    with socket.socket() as probe:
        probe.bind((host, 0))
        address = f"{host}:{probe.getsockname()[1]}"
    return address, _runtime.get_distributed_runtime_service(address, processes, heartbeat_timeout=_NEVER)


def _connect(address: str, index: int) -> Internal:
    """Connect to a coordination service as the process of this index, and return the client."""
    client = _runtime.get_distributed_runtime_client(
        address, index, init_timeout=300, heartbeat_timeout=_NEVER, shutdown_on_destruction=False
    )
    client.connect()
    return client


def _collectives(client: Internal) -> Internal:
    """Return Gloo collectives, bound to loopback if the job's coordinator is."""
    is_local = _state.coordinator_address.startswith((LOOPBACK, "localhost"))
    hostname = LOOPBACK if is_local else None
    return _runtime.make_gloo_tcp_collectives(client, hostname=hostname)


def prepare_local_job(index: int, processes: int, coordinators: list[str]) -> Callable[[], None]:
    """Point `jax.distributed.initialize`, whatever it is given, at our job. Return a function that joins."""
    _local_coordinators[:] = coordinators

    def join(*args: object, **kwargs: object) -> None:
        if _state.client is None:
            address = coordinators[0]
            set_job(_connect(address, index), address, index, processes, _PreemptionOnDemand())

    def make_cpu_client() -> Internal:
        return private.lookup("xla_bridge", "make_cpu_client")(_collectives(_state.client))

    replacements = {"State.initialize": lambda _: join, "State.shutdown": lambda _: _leave}
    patches.apply(private.patch("distributed", name, wrap) for name, wrap in replacements.items())
    backends.register("cpu", make_cpu_client, priority=0)
    atexit.register(_finish)
    return join


class _PreemptionOnDemand:
    """Starts JAX's manager of preemption notices only if the program asks for a notice.

    That manager takes SIGTERM for a notice and carries on, so the process could not be ended with it.
    """

    def reached_sync_point(self, step: int) -> bool:
        _state.preemption_sync_manager = None
        _state.initialize_preemption_sync_manager()
        return bool(_state.preemption_sync_manager.reached_sync_point(step))

    def shutdown(self) -> None:
        """Do nothing, as nothing was started."""


def _finish() -> None:
    """Wait at exit for this process's own work, and only briefly for the other processes.

    JAX would wait minutes for them, which hides a failure.
    """
    if _state.client is not None and not hasattr(sys, "last_value"):  # Set by an uncaught exception.
        with contextlib.suppress(RuntimeError):
            for client in private.lookup("xla_bridge", "_backends").values():
                _wait_for_all(client.live_arrays())
            _state.client.wait_at_barrier("jaxplace/exit", _EXIT_GRACE_MS)


def _leave(state: Internal) -> None:
    """Do `jax.distributed.shutdown` without its barrier, which would wait for processes that have failed."""
    if state.preemption_sync_manager is not None:
        state.preemption_sync_manager.shutdown()
        state.preemption_sync_manager = None


def store() -> Store:
    """Return the job's key-value store."""
    client: Store = _state.client
    return client


def stand_in_arguments() -> dict[str, object]:
    """Return the arguments that make a new CPU client span the job, if there is one.

    Two CPU clients collide on one coordinator's keys, so the stand-in has a coordinator of its own.
    """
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
    """Start the stand-in's coordinator in process 0, and return its address in every process."""
    key = "jaxplace/stand-in"
    if _state.process_id == 0:
        service: Internal
        address, service = serve(_state.num_processes, _state.coordinator_address.rpartition(":")[0])
        atexit.register(service.shutdown)
        _state.client.key_value_set(key, address)
    return str(_state.client.blocking_key_value_get(key, 300_000))


@contextlib.contextmanager
def absent_arguments(processes: int, devices: int) -> Iterator[dict[str, object]]:
    """Yield the arguments that give a new CPU client the devices of processes that are not there.

    The client looks those devices up in a real store, so one runs for the length of the block.
    """
    # A Unix socket needs no network, not even loopback. Its name has to be short.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        address = f"unix:{folder}/s"
        if sys.platform == "linux":
            address = f"unix-abstract:{folder[-100:]}"
        service = _runtime.get_distributed_runtime_service(address, 1, heartbeat_timeout=_NEVER)
        stack.callback(service.shutdown)
        client = _connect(address, 0)
        stack.callback(client.shutdown)
        for process in range(1, processes):
            client.key_value_set_bytes(f"cpu:local_topology/cpu/{process}", _topology(process, devices))
        # XLA compiles for several processes only with some collectives. These are never started, or used.
        collectives = _runtime.make_mpi_collectives()
        yield {"distributed_client": client, "num_nodes": processes, "collectives": collectives}


def _topology(process: int, devices: int) -> bytes:
    """Encode XLA's LocalTopologyProto: a node's number and boot id, and each device's place, name and id."""
    message = protobuf.field(1, process) + protobuf.field(2, b"host-%d" % process)
    for ordinal in range(devices):
        number = _IDS_PER_PROCESS * process + ordinal
        message += protobuf.field(
            3, protobuf.field(1, ordinal) + protobuf.field(2, b"cpu") + protobuf.field(4, number)
        )
    return message
