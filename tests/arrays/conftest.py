import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@pytest.fixture(autouse=True)
def _under_the_guard(transfer_guard):
    pass


@pytest.fixture(scope="session")
def mesh(four_devices):
    return Mesh(np.array(four_devices), ("x",))


@pytest.fixture(scope="session")
def split(mesh):
    return NamedSharding(mesh, P("x"))


@pytest.fixture(scope="session")
def everywhere(mesh):
    return NamedSharding(mesh, P())


@pytest.fixture(scope="session", params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def either_split(request, four_devices):
    return NamedSharding(Mesh(np.array(four_devices), ("x",), axis_types=(request.param,)), P("x"))


@pytest.fixture(scope="session")
def pointers():
    """The address of an array's buffer on each device."""

    def pointers(array):
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        return {shard.device: shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}

    return pointers


@pytest.fixture(scope="session")
def aligned():
    """Makes a NumPy array that starts `offset` bytes after a 64-byte boundary."""

    def aligned(shape, dtype=np.float32, offset=0):
        value = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        block = np.empty(value.nbytes + 128, np.uint8)
        start = -block.ctypes.data % 64 + offset
        array = block[start : start + value.nbytes].view(dtype).reshape(shape)
        array[...] = value
        return array

    return aligned


@pytest.fixture
def compilations():
    """The list of compilations since the test began."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
