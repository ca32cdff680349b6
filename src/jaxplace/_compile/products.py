"""Has a compile with no device give matrix products to cuBLAS, as a real GPU's autotuner would.

XLA fuses each product with the casts around it, and then times Triton's kernels for that fusion against
splitting it up again around a call of cuBLAS. With no device it always takes Triton. Splitting makes real
buffers of the casts, and moves the schedule. Turning Triton off is no substitute, as other fusions then form:
one program was planned at 1.86 times its real temporaries.
"""

import math
import re
from collections.abc import Mapping

# Multiply-adds for each element that a product reads or writes. Of 230 different products on an H200,
# cuBLAS won 141 of the 165 from this figure up, and 18 of the 65 below it. It also won every large
# product in float64.
_CUBLAS_WINS = 64
_LEAST_WORK = 2**30  # Multiply-adds. Below that, cuBLAS's workspace would be most of the difference.
_PRODUCT = re.compile(
    r"stablehlo\.dot_general (?:.*?batching_dims = \[([\d, ]*)\])?.*"
    r": \(tensor<([\dx]*)[^>]*>, tensor<([\dx]*)[^>]*>\) -> tensor<([\dx]*)(f64)?"
)
_WORKSPACE = 32 * 2**20  # What every call of cuBLAS had on an H200.
_SPLIT = f"backend: CUBLASLT_FISSION backend_config {{ gemm {{ autotune_workspace_size: {_WORKSPACE} }} }}"
# XLA's options to that end, of which a release knows one. They apply to every product or to none, and fail
# on one that cuBLAS lacks. From JAX 0.12 on they also fail beside a convolution or a complex product.
TO_CUBLAS: tuple[dict[str, object], ...] = (
    {"xla_force_config": _SPLIT, "xla_gpu_autotune_level": 0},  # Level 0 leaves all else to the defaults.
    {
        "xla_gpu_experimental_autotune_backends": "CUBLASLT_FISSION,CUBLASLT,CUDNN",
        "xla_gpu_experimental_enable_fusion_autotuner": False,
    },
)
_NO_TIMING = re.compile(
    r"xla_gpu_autotune_level=0\b|xla_gpu_(?:deterministic_ops|exclude_nondeterministic_ops)(?!=(?:false|0))",
    re.IGNORECASE,
)


def is_autotuned(flags: str, overrides: Mapping[str, object]) -> bool:
    """Return whether a real compile with these XLA_FLAGS and compiler options would time its kernels."""
    settings = (f"{name}={value}" for name, value in overrides.items())
    return not _NO_TIMING.search(" ".join([flags, *settings]))


def would_use_cublas(stablehlo: str) -> bool:
    """Return whether a program has a large product that is limited by arithmetic, and not by memory."""
    for batch_axes, *shapes, is_float64 in _PRODUCT.findall(stablehlo):
        left, right, result = ([int(size) for size in shape.split("x") if size] for shape in shapes)
        batch = math.prod(left[int(axis)] for axis in re.findall(r"\d+", batch_axes))
        sizes = [math.prod(shape) for shape in (left, right, result)]
        work = math.sqrt(math.prod(sizes) / batch) if batch else 0
        if work >= _LEAST_WORK and (is_float64 or work >= _CUBLAS_WINS * sum(sizes)):
            return True
    return False
