"""What `jaxplace doctor` runs in a process of its own: each hook, against a result known in advance."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxplace
from jaxplace._devices.labels import device_label
from jaxplace._jax import backends

Trial = tuple[str, Callable[[], object], object]  # A name, what to run, and what that must return.

_SIZE = 4096  # Bytes in each array.


def _total(name: str, action: Callable[[], object]) -> Callable[[], int]:
    """Return a function that runs `action` in a watch, and gives the total called `name`."""

    def measure() -> int:
        with jaxplace.watch() as trace:
            action()
        return int(trace.totals[name])

    return measure


def _peak_of(action: Callable[[], object]) -> int:
    """Return the bytes that `action` adds to the peak."""
    before = _total("peak_accelerator_bytes", lambda: None)()
    return _total("peak_accelerator_bytes", action)() - before


def _open_backends() -> list[str]:
    jnp.zeros(1)
    return list(backends.clients())


def _in_thread() -> bool:
    with jaxplace.on("cpu"), ThreadPoolExecutor(1) as pool:
        return bool(pool.submit(jnp.ones, 1).result().device == jaxplace.device("cpu"))


def _in_process() -> list[str]:
    with jaxplace.on("cpu"), multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(_open_backends).get(120)


def _check_fires() -> bool:
    try:
        jaxplace.jit(lambda x: jaxplace.check(x > 0, "not positive"))(jnp.zeros(()))
        jaxplace.flush()
    except jaxplace.CheckError:
        return True
    return False


def _trials() -> Iterator[Trial]:
    data = np.ones(_SIZE // 4, np.float32)
    double = jax.jit(lambda x: x + x)
    array = jax.device_put(data)
    yield "first calls", _total("to_device_bytes", lambda: double(data)), _SIZE
    yield "warm calls", _total("to_device_bytes", lambda: double(data)), _SIZE
    yield "device_put", _total("to_device_bytes", lambda: jax.device_put(data)), _SIZE
    yield "moves", _total("to_host_bytes", lambda: jax.device_put(array, jaxplace.device("cpu"))), _SIZE
    yield "reads by Python", _total("to_host_bytes", lambda: double(array).tolist()), _SIZE
    yield "reads by NumPy", _total("to_host_bytes", lambda: np.asarray(double(array))), _SIZE
    yield "waits", _total("syncs", lambda: (array.block_until_ready(), jax.block_until_ready([array] * 2))), 2
    yield "callbacks", _total("to_host_bytes", lambda: _call_back(array)), _SIZE
    yield "memory", lambda: _peak_of(lambda: jax.device_put(data)), _SIZE
    yield "scopes in threads", _in_thread, True
    yield "scopes in processes", _in_process, ["cpu"]
    yield "checks", _check_fires, True


def _call_back(array: jax.Array) -> None:
    jax.jit(lambda x: jax.debug.callback(lambda _: None, x))(array)
    jax.effects_barrier()


def run(simulated: bool) -> tuple[list[str], bool]:
    """Run every trial. Return the lines to print, and whether all passed."""
    lines: list[str] = []
    passed = True
    if simulated:
        jaxplace.simulate()
    else:
        jax.local_devices()
        devices = (device for client in backends.clients().values() for device in client.local_devices())
        lines += [f"{device_label(device)}  {device.device_kind}" for device in devices]
        if not backends.has_accelerator():
            return [*lines, "No accelerator. `jaxplace run --simulate` gives a program a stand-in."], True
    for name, attempt, expected in _trials():
        try:
            seen = attempt()
        except Exception as error:
            seen = error
        if seen == expected:
            lines.append(f"ok      {name}")
        else:
            lines.append(f"FAILED  {name}: expected {expected}, got {seen!r}")
            passed = False
    return lines, passed
