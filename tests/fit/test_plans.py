"""Where a compile with no device is made to plan as a real GPU's does."""

import jax
import jax.numpy as jnp
import pytest

import jaxplace
from jaxplace._compile import products

MIB = 2**20


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("left", "right", "to_cublas"),
    [
        ((4096, 4096), (4096, 4096), True),
        ((32, 4096), (4096, 4096), False),
        ((64, 512, 512), (64, 512, 512), True),
        ((4096, 64, 64), (4096, 64, 64), False),
        ((2**20,), (2**20,), False),
        ((0, 512), (512, 512), False),
    ],
)
def test_cublas_gets_the_products_that_arithmetic_limits(left, right, to_cublas):
    text = jax.jit(jnp.matmul).lower(shaped(*left), shaped(*right)).as_text()
    assert products.would_use_cublas(text) == to_cublas


@pytest.mark.parametrize(
    ("flags", "overrides", "is_autotuned"),
    [
        ("--xla_gpu_autotune_level=3 --xla_gpu_deterministic_ops=false", {}, True),
        ("--xla_gpu_autotune_level=0", {}, False),
        ("--xla_gpu_deterministic_ops", {}, False),
        ("", {"xla_gpu_exclude_nondeterministic_ops": True}, False),
        ("", {"xla_gpu_deterministic_ops": False}, True),
    ],
)
def test_settings_that_turn_autotuning_off(flags, overrides, is_autotuned):
    assert products.is_autotuned(flags, overrides) == is_autotuned


def temporaries(function, *arguments):
    return jaxplace.estimate(function, *arguments, hardware="h200").temporary_bytes / MIB


@pytest.mark.compilers
def test_a_cast_is_a_buffer_before_cublas_and_not_before_a_thin_product():
    def project(x, weights):
        return x @ weights.astype(x.dtype)

    weights = shaped(16384, 16384, dtype="int8")
    assert temporaries(project, shaped(4096, 16384, dtype="bfloat16"), weights) >= 512
    assert temporaries(project, shaped(16, 16384, dtype="bfloat16"), weights) < 64


@pytest.mark.compilers
def test_a_product_that_cublas_lacks_still_gets_a_plan():
    x = shaped(2048, 2048, dtype="int32")
    assert jaxplace.estimate(jnp.matmul, x, x, hardware="h200").compiler == "cuda"


@pytest.mark.compilers
@pytest.mark.parametrize(
    ("function", "argument", "measured"),  # The MiB that an H200 took besides the argument and the result.
    [
        (jnp.sort, shaped(25_696_143), 395.9),
        (jnp.argsort, shaped(325, 136_348), 1352.3),
        (jnp.sort, shaped(287_881, 16), 17.6),
        (jnp.sort, shaped(10**8, dtype="int32"), 394.6),
        (jnp.fft.fft2, shaped(8192, 8192, dtype="complex64"), 512),
        (jnp.fft.fftn, shaped(400, 400, 400, dtype="complex64"), 0),
        (jnp.linalg.eigh, shaped(1865, 1865), 67.4),
        (jax.lax.linalg.lu, shaped(7401, 7401), 209.2),
    ],
)
def test_libraries_take_what_they_took_on_an_h200(function, argument, measured):
    assert temporaries(function, argument) == pytest.approx(measured, rel=0.05, abs=1)


@pytest.mark.parametrize(("gibibytes", "fits"), [(17, True), (24, False)])
def test_estimate_counts_the_autotuner(gibibytes, fits, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    sizes = jaxplace.estimate(jnp.dot, shaped(gibibytes * 2**16, 4096), shaped(4096, 4096), hardware="h100")
    assert (sizes.peak_bytes < sizes.limit_bytes, sizes.fits) == (True, fits)
