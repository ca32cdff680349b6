"""What JAX's allocator lets a program have of a device's memory, and what is needed outside its pool.

The rules are those of `generate_pjrt_gpu_plugin_options` in jaxlib and of XLA's docs/gpu_bfc_growth.md.
docs/memory.md gives the sources of the figures.
"""

import contextlib
import enum
import functools
import importlib.metadata
import math
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from jaxplace._errors import PlaceError

CONTEXT_BYTES = 512 * 2**20  # CUDA's context, with the kernels and the libraries' handles.
FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
FRACTION = FRACTIONS[1]  # The name that JAX's manual uses.
KIND = "XLA_PYTHON_CLIENT_ALLOCATOR"
PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # In GiB, for each device.
_DEFAULT_PINNED_LIMIT = 64
_DEFAULT_FRACTION = 0.75
_FIRST_TO_GROW = (0, 12, 1)  # The release of jaxlib.
_FIRST_PARTITIONED = (0, 11)
_NCCL = (0, 1_600_000_000, 3_800_000_000, 6_000_000_000)  # By the number of communicators.
_NCCL_ALL_TO_ALL = 3_300_000_000  # It connects every pair of devices.
_POLICY = re.compile(r"([\d.]+)(?:(\+)|-([\d.]+))?")


class Accelerator(Protocol):
    """The parts of a `Chip` that the allocator depends on."""

    @property
    def platform(self) -> str: ...
    @property
    def memory(self) -> int: ...


class PoolLayout(enum.StrEnum):
    """Where an allocator turns when none of its holes is large enough."""

    NO_POOL = "none"  # It has no holes. CUDA maps pages for each request, and a TPU's runtime compacts.
    ONE_REGION = "one-region"  # Nowhere. The unused end of the pool is a hole like any other.
    PARTITIONED = "partitioned"  # To the unused end of the pool, which it keeps for last.
    REGIONS = "regions"  # To CUDA, for a new region, which never merges with another.


class Pool(NamedTuple):
    """One process's allocator on one device. Sizes are bytes."""

    memory: int  # The whole device's.
    reserved: int  # What it takes as it starts.
    cap: int  # The most that it hands out.
    context: int = 0  # What the process takes of the device besides.
    layout: PoolLayout = PoolLayout.NO_POOL
    pinned: int = 0  # The limit on the device's pinned memory on the host, if there is one.
    stated: int = 0  # What it gives as `bytes_limit`, if that is not its cap.

    @property
    def budget(self) -> int:
        """Its `bytes_limit`, which the compiler is told to stay within."""
        return self.stated or self.cap

    def limit(self, outside: int = 0) -> int:
        """Return the most that arrays can take, if others need `outside` bytes of the device."""
        if self.cap > self.memory:  # Unified memory, which spills to the host.
            return self.cap
        return max(0, min(self.cap, self.memory - self.context - outside))

    def footprint(self, peak: int) -> int:
        """Return what nvidia-smi shows for the process, less NCCL's buffers, if the pool wastes nothing."""
        return max(self.reserved, peak) + self.context


@functools.cache
def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("jaxlib"))[:3]))


def grows_by_default() -> bool:
    """Return whether the installed JAX lets its pool grow past the 75% that it starts with."""
    return _release() >= _FIRST_TO_GROW


def pool(chip: Accelerator, environment: Mapping[str, str], grows: bool | None = None) -> Pool:
    """Return the allocator of a program with this environment. `grows` is by default the installed JAX's."""
    memory = chip.memory
    if chip.platform == "tpu":
        return Pool(memory, memory, memory)
    if grows is None:
        grows = grows_by_default()
    kind = environment.get(KIND, "default").lower()
    preallocates = environment.get("XLA_PYTHON_CLIENT_PREALLOCATE", "") not in ("false", "False", "0")
    flags = environment.get("XLA_FLAGS", "")
    given = _fraction(environment)
    start = given or _DEFAULT_FRACTION  # The pool starts with this share, and may grow to `end`.
    end = 1.0 if grows and given is None else start
    whole = Pool(memory, 0, memory, CONTEXT_BYTES, pinned=_pinned_limit(environment))
    if kind in ("platform", "address"):
        return whole
    if kind == "cuda_async":  # The fraction is only how much it keeps of what has been freed.
        share = int(memory * min(start, 1))
        return whole._replace(reserved=share if preallocates else 0, stated=share)
    if kind == "vmm":
        return whole._replace(cap=int(memory * min(start, 1)))
    if environment.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true"):
        return whole._replace(cap=int(memory * max(start, 1)))
    if policies := re.findall(r"--xla_gpu_memory_fraction_policy=(\S+)", flags):
        start, end = _policy(policies[-1])
    share = int(memory * min(start, 1))
    if not preallocates:
        return whole._replace(cap=share, layout=PoolLayout.REGIONS)
    is_off = re.search(r"--xla_gpu_enable_allocator_spatial_partitioning=(false|0)", flags)
    if is_off or not (grows or _release() >= _FIRST_PARTITIONED):
        return whole._replace(reserved=share, cap=share, layout=PoolLayout.ONE_REGION)
    if re.search(r"--xla_gpu_enable_nccl_user_buffers_in_default_space(=true|=1|\s|$)", flags):
        end = start
    return whole._replace(reserved=share, cap=int(memory * min(end, 1)), layout=PoolLayout.PARTITIONED)


def _pinned_limit(environment: Mapping[str, str]) -> int:
    """Return the bytes of pinned memory that each device may have. XLA ignores an unreadable value."""
    text = environment.get(PINNED_LIMIT, "").strip()
    return max(1, (int(text) if text.isdecimal() else _DEFAULT_PINNED_LIMIT) * 2**30)


def _fraction(environment: Mapping[str, str]) -> float | None:
    """Return the share of memory that the environment gives JAX, or None if it sets none."""
    names = [name for name in FRACTIONS if environment.get(name)]
    if len(names) > 1:
        raise PlaceError(f"JAX refuses {' together with '.join(names)}. Set only the first.")
    if not names:
        return None
    text = environment[names[0]]
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share < math.inf:
        raise PlaceError(f"{names[0]} is {text!r}. Set it to a share of the GPU's memory, such as 0.9.")
    return share


def _policy(text: str) -> tuple[float, float]:
    """Return the shares that the pool starts with and may grow to, from `START`, `START+` or `START-CAP`."""
    start = end = math.nan
    if match := _POLICY.fullmatch(text):
        with contextlib.suppress(ValueError):
            start = float(match[1])
            end = 1.0 if match[2] else float(match[3] or start)
    if not 0 < start <= end:
        raise PlaceError(f"--xla_gpu_memory_fraction_policy is {text!r}. Write it as 0.9, 0.75+ or 0.75-0.9.")
    return start, end


def nccl_bytes(chip: Accelerator, communicators: int, has_all_to_all: bool = False) -> int:
    """Estimate NCCL's buffers on each device, given how many different groups of devices communicate."""
    if chip.platform == "tpu":
        return 0
    return max(_NCCL[min(communicators, len(_NCCL) - 1)], _NCCL_ALL_TO_ALL if has_all_to_all else 0)


def visible_gpus(text: str, count: int) -> list[int]:
    """Return which of a host's GPUs CUDA_VISIBLE_DEVICES leaves. CUDA stops at the first wrong entry."""
    found: list[int] = []
    for position, entry in enumerate(part.strip() for part in text.split(",")):
        if entry.startswith(("GPU-", "MIG-")):  # Any one will do.
            entry = str(position)
        if not entry.isdecimal() or int(entry) >= count or int(entry) in found:
            break
        found.append(int(entry))
    return found
