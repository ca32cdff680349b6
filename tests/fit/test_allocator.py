"""JAX's allocator, what lies outside its pool, and the margin that a verdict rests on."""

import jax
import jax.numpy as jnp
import pytest
from jax._src.lib import xla_client

import jaxplace
from jaxplace._cost import margins
from jaxplace._hardware import allocator
from jaxplace._hardware.chips import parse
from jaxplace._ledger import footprint
from jaxplace._model.memory import Memory
from jaxplace._model.programs import Program
from jaxplace._model.recording import Planned, Process, Recording, Scratch
from jaxplace._model.sites import UNKNOWN

GIB = 2**30
H100 = parse("h100x8")
WHOLE = H100.chip.memory
FRACTION, KIND = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"


@pytest.mark.parametrize(
    ("environment", "grows", "reserved", "cap"),
    [
        ({}, False, 0.75, 0.75),
        ({}, True, 0.75, 1),
        ({FRACTION: "0.9"}, True, 0.9, 0.9),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, True, 0, 0.75),
        ({"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.5-0.85", FRACTION: "0.9"}, True, 0.5, 0.85),
        ({"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers_in_default_space=true"}, True, 0.75, 0.75),
        ({KIND: "address"}, True, 0, 1),
        ({KIND: "vmm"}, True, 0, 0.75),
        ({KIND: "cuda_async", FRACTION: "0.5"}, False, 0.5, 1),
        ({"TF_FORCE_UNIFIED_MEMORY": "1", FRACTION: "4"}, True, 0, 4),
    ],
)
def test_the_pool(environment, grows, reserved, cap):
    pool = allocator.pool(H100.chip, environment, grows)
    assert (pool.reserved, pool.cap) == (int(reserved * WHOLE), int(cap * WHOLE))
    assert pool.limit() == (WHOLE - GIB // 2 if cap == 1 else pool.cap)


def test_it_grows_if_the_installed_jax_says_so(monkeypatch):
    for name in allocator.FRACTIONS:
        monkeypatch.delenv(name, raising=False)
    policy = xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction_policy")
    assert allocator.grows_by_default() == (policy == "0.75+")


@pytest.mark.parametrize(
    ("environment", "says"),
    [
        ({FRACTION: "90%"}, r"such as 0\.9"),
        (dict.fromkeys(allocator.FRACTIONS, "0.5"), "Set only the first"),
        ({"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.9-0.5"}, r"0\.75-0\.9"),
    ],
)
def test_bad_settings(environment, says):
    with pytest.raises(jaxplace.PlaceError, match=says):
        allocator.pool(H100.chip, environment)


@pytest.mark.parametrize(
    ("text", "visible"), [("0,1", [0, 1]), ("3, 1,9,2", [3, 1]), ("", []), ("-1", []), ("GPU-8932f9", [0])]
)
def test_visible_gpus(text, visible):
    assert allocator.visible_gpus(text, 8) == visible


def process(gibibytes, temporaries=0, environment=(), during=(0, 9), plan=Planned("cuda"), **fields):  # noqa: B008
    return Process(
        started=during[0],
        updated=during[1],
        compiler="cuda",
        pool=allocator.pool(H100.chip, dict(environment), grows=True),
        memory={"gpu:0": Memory(peak=int(gibibytes * GIB), peak_program=1)},
        programs={1: Program("step", UNKNOWN, temporary_bytes=temporaries * GIB)},
        plans={1: plan},
        **fields,
    )


def margin(*processes):
    return margins.measure(H100, Recording(list(processes)))


def test_the_context_and_nccl_need_room_outside_the_pool():
    alone, two_axes = margin(process(79.0)), margin(process(70, communicators=3))
    assert alone.peak > alone.limit == WHOLE - GIB // 2
    assert two_axes.limit == alone.limit - 6 * 10**9
    assert two_axes.nvidia_smi == 70.5 * GIB + 6 * 10**9
    assert margin(process(1)).nvidia_smi == int(0.75 * WHOLE) + GIB // 2
    assert margin(process(1, environment={FRACTION: "0.99"}, communicators=1)).near


def test_the_range_follows_what_is_uncertain():
    assert not margin(process(75)).near, "arguments and results are exact"
    assert not margin(process(75, temporaries=40)).near
    assert margin(process(75, temporaries=40, plan=Planned("cuda", is_rematerialised=True))).near
    assert margin(process(75, temporaries=40, plan=Planned("cpu"))).near
    library = margin(process(70, temporaries=10, plan=Planned("cuda", Scratch(0, 10 * GIB, 20 * GIB))))
    assert (library.least, library.most // GIB, library.near) == (60 * GIB, 80, True)


def test_processes_that_share_a_device_add_up():
    first = process(45)
    assert margin(first, process(45, during=(1, 5))).peak == 90 * GIB
    assert margin(first, process(45, during=(10, 15))).peak == 45 * GIB
    assert margin(first, process(45, visible=[3])).peak == 45 * GIB
    squeezed = margin(process(1), process(30, during=(1, 5)))
    assert squeezed.peak > squeezed.limit, "the first has reserved 75%"


def test_under_cuda_async_the_compilers_budget_is_the_fraction():
    assert allocator.pool(H100.chip, {KIND: "cuda_async", FRACTION: "0.5"}).budget == WHOLE // 2


def test_four_bit_arrays_take_half_a_byte_an_element():
    sizes = [footprint.of_array(jnp.zeros(1024, dtype)).shard_bytes for dtype in ("int4", "int8", "bool")]
    assert sizes == [512, 1024, 1024]


def test_a_librarys_workspace_is_among_the_temporaries():
    def extra(function, shape):
        x = jax.ShapeDtypeStruct(shape, "complex64")
        return jaxplace.estimate(function, x, hardware="t4").temporary_bytes / (8 * x.size)

    assert 1 <= extra(jnp.fft.fft, (16, 2**20)) < 2
    assert 4 <= extra(jnp.fft.fft, (16, 1_000_003)) < 5, "a large prime"
    assert 4 <= extra(jnp.linalg.eigh, (4096, 4096)) < 8
