"""Describes a call of a compiled program, and a compiler's plan for it, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._hardware.chips import Hardware


class Operand(NamedTuple):
    """One input or output of a call."""

    shape: tuple[int, ...]
    dtype: str
    sharding: str  # Its PartitionSpec. Empty if the compiler chooses.
    host_bytes: int = 0  # What each device keeps of it in the host's memory.
    donated: bool = False


@dataclass(frozen=True)
class Call:
    """All that a compiler needs to size one program."""

    name: str
    platform: str  # What the module was lowered for: "cuda", "tpu" or "cpu".
    module: bytes = field(repr=False)  # StableHLO's bytecode, with its source lines.
    devices: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    # XLA's CompileOptions, into which JAX has put `compiler_options`, `jax.config` and XLA_FLAGS.
    options: bytes = field(repr=False)

    @property
    def needs_python(self) -> bool:
        """Whether compiling it calls a function of the process that lowered it, to partition it."""
        return b"CustomSPMDPartitioning" in self.module


class Target(NamedTuple):
    """What a call is compiled for."""

    hardware: Hardware
    budget: int  # The bytes that the allocator tells the compiler it has, on each device.


@dataclass(frozen=True)
class Plan:
    """A compiler's answer. Its fields are JSON's types, so that it can be stored."""

    compiler: str  # "cuda", "tpu" or "cpu".
    statistics: dict[str, int]  # As `memory_analysis()` names them.
    text: str = field(default="", repr=False)  # The optimised HLO.
    interface: dict[str, list[str] | None] = field(default_factory=dict)  # Shardings, layouts, memory kinds.
    total: int = 0  # All that the program needs, where that is more than its arrays' plain sizes suggest.
    lines: list[int] = field(default_factory=list)  # The numbers of the module's source lines, by their rank.
    # Worked out from the text once, so that a second run need not read it.
    library: str = ""  # The one of NVIDIA's whose workspace is the largest.
    scratch: list[int] = field(default_factory=list)  # That workspace's fields, as a `Scratch` has them.
    communicators: list[list[int]] = field(default_factory=list)  # The groups of devices that communicate.
    unknown_calls: list[str] = field(default_factory=list)  # Foreign functions that the compiler lacks.
    is_autotuned: bool = False  # Whether a real compile would time its kernels.
    lacks_cublas: bool = False  # Whether it has Triton's kernels where a real compile would call cuBLAS.
