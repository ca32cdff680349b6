"""The limits that all NVIDIA GPUs of one compute capability share."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """The resources of one streaming multiprocessor."""

    shared_memory: int  # KiB.
    shared_memory_per_block: int  # KiB, for a kernel that opts in to all that it may have.
    threads: int
    float32_units: int


ARCHITECTURES = {
    "7.0": Architecture(96, 96, 2048, 64),
    "7.5": Architecture(64, 64, 1024, 64),
    "8.0": Architecture(164, 163, 2048, 64),
    "8.6": Architecture(100, 99, 1536, 128),
    "8.7": Architecture(164, 163, 1536, 128),
    "8.9": Architecture(100, 99, 1536, 128),
    "9.0": Architecture(228, 227, 2048, 128),
    "10.0": Architecture(228, 227, 2048, 128),
    "10.3": Architecture(228, 227, 2048, 128),
    "12.0": Architecture(100, 99, 1536, 128),
    "12.1": Architecture(100, 99, 1536, 128),
}
