"""Describes a GPU to XLA's compiler, which then needs no device."""

import json

from jaxplace._hardware.architectures import ARCHITECTURES
from jaxplace._hardware.chips import Chip

_OLDEST = "7.5"  # CUDA 13's assembler refuses anything older.
_CUDA = 13  # Told of no version, XLA widens fp8 products to 16 bits.


def compiled_capability(chip: Chip) -> str:
    """Return the compute capability that XLA compiles for. It is the chip's own, except on a V100."""
    return max(chip.capability, _OLDEST, key=float)


def target_config(chip: Chip) -> str:
    """Return XLA's `GpuTargetConfigProto` for a GPU, as text that JAX 0.10 and later accept."""
    capability = compiled_capability(chip)
    major, minor = map(int, capability.split("."))
    limits = ARCHITECTURES[capability]
    # A real device of Hopper or later reports this, and without it XLA uses none of the newer instructions.
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024
          threads_per_warp: 32
          shared_memory_per_block: {48 * 1024}
          shared_memory_per_block_optin: {limits.shared_memory_per_block * 1024}
          shared_memory_per_core: {limits.shared_memory * 1024}
          threads_per_core_limit: {limits.threads}
          core_count: {chip.multiprocessors}
          fpus_per_core: {limits.float32_units}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          memory_bandwidth: {chip.memory_bandwidth}
          l2_cache_size: {chip.l2_cache}
          clock_rate_ghz: {chip.clock_ghz}
          device_memory_size: {chip.memory}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        }}
        platform_name: "CUDA"
        runtime_version {{ major: {_CUDA} }}
        device_description_str: {json.dumps(chip.kind, ensure_ascii=False)}
    """
