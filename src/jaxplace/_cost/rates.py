"""Says how long one kernel or collective takes on some hardware. All the model's constants are here.

docs/time.md says which published runs they were set on.
"""

import collections
import math
from collections.abc import Sequence

from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._model import times
from jaxplace._model.times import Task

# Shares of the rate that the chip sustains in a large matrix product.
_SHARES = {times.PRODUCT: 1.0, times.ATTENTION: 0.65, times.CONVOLUTION: 0.55, times.SOLVER: 0.3}
MEMORY_SHARE = 0.8  # Of the memory's bandwidth.
ELEMENTWISE_SHARE = 0.7  # Of the rate of additions.
UNHIDDEN = 0.75  # Of a kernel's arithmetic and traffic, this share of the shorter adds to the longer.
LINK_SHARE = 0.8  # Of the bandwidth of a link, or of the way to the host.
NETWORK_SHARE = 0.5
PCIE_SHARE = 0.5  # Between devices, which share switches or go through the host's memory.
CONTENTION = 0.3  # Kernels lose this share of the time that a collective runs beside them.
LAUNCH = 3e-6  # Seconds for each kernel.
HOP = 2e-6  # Seconds for each round of a collective over NVLink or a TPU's links.
SLOW_HOP = 10e-6  # Over PCIe or the network.
DISPATCH = 30e-6  # Seconds for the host to start a program or a transfer.
ARGUMENT = 1e-6  # And more for each array that it passes.
ROUND_TRIP = 20e-6  # Seconds for the host to learn of a result.
SPREAD = (0.85, 1.5)  # The range of a prediction, as factors.
ROUGH_SPREAD = (0.4, 2.0)  # From the CPU compiler's schedule, or for a TPU.


def peak(chip: Chip, precision: str) -> float:
    """Return the FLOP/s of a type. One that the chip has no unit for runs as the next wider."""
    half = chip.float16_flops
    bfloat16 = half if chip.tf32_flops else 0  # Both came with compute capability 8.0.
    rate = {
        "float64": chip.float64_flops or chip.float32_flops / 64,
        "tf32": chip.tf32_flops,
        "float16": half,
        "bfloat16": bfloat16,
        "fp8": chip.fp8_flops or half,
        "int8": chip.int8_flops or half,
    }.get(precision)
    return rate or chip.float32_flops


def kernel(task: Task, chip: Chip) -> tuple[str, float]:
    """Return what limits a kernel, and its seconds without its launch."""
    if task.precision == "float64":
        additions = min(peak(chip, "float64"), chip.float32_flops / 2) / 2
    elif chip.platform == "tpu":
        additions = chip.float32_flops / 8
    else:  # A data sheet counts a fused multiply-add as two FLOPs.
        additions = chip.float32_flops / 2
    computing = task.operations / (additions * ELEMENTWISE_SHARE)
    if task.flops:
        rate = peak(chip, task.precision)
        share = _SHARES[task.kind]
        if task.kind == times.CONVOLUTION and rate <= chip.float32_flops:
            share = 1.0  # The ordinary units are easy to keep busy, and cuDNN saves FLOPs on them.
        computing += task.flops / (rate * chip.sustained * share)
    moving = task.nbytes / (chip.memory_bandwidth * MEMORY_SHARE)
    seconds = max(computing, moving) + UNHIDDEN * min(computing, moving)
    limit = times.ARITHMETIC if computing > moving else times.MEMORY
    return limit, seconds


def to_host(nbytes: float, chip: Chip) -> float:
    """Return the seconds for one device to send or receive that much."""
    return nbytes / (chip.host_bandwidth * LINK_SHARE)


def between_devices(chip: Chip) -> float:
    """Return the bytes a second that one device sends to others of its host."""
    if chip.link == "PCIe":
        return chip.host_bandwidth * PCIE_SHARE
    return chip.link_bandwidth * LINK_SHARE


def collective(task: Task, group: Sequence[int], hardware: Hardware) -> tuple[str, float]:
    """Return the link that limits a collective, and its seconds."""
    chip = hardware.chip
    hosts = [member // hardware.linked_devices for member in group]
    network = chip.network_bandwidth * NETWORK_SHARE
    size = len(group)
    crosses_hosts = len(set(hosts)) > 1
    per_host = min(collections.Counter(hosts).values())
    rounds = math.ceil(math.log2(size))
    # What each device sends over the link, and over the network.
    link_bytes = task.nbytes * (size - 1) / size
    network_bytes = 0.0
    if crosses_hosts:  # A ring leaves a host once, and NCCL has a ring for each member there.
        network_bytes = link_bytes / per_host
    if task.kind.endswith("all-to-all"):
        network_bytes = task.nbytes * (size - per_host) / size
        rounds = 1
    elif task.kind == "collective-permute":  # Its group is sources and targets, in turn.
        crosses_hosts = hosts[::2] != hosts[1::2]
        link_bytes = task.nbytes if group[::2] != group[1::2] else 0
        network_bytes = task.nbytes if crosses_hosts else 0
        rounds = 1
    if chip.platform == "tpu" and size > 1:
        # Each doubling of a group's side brings one more axis of the torus, up to all of them.
        axes = len(hardware.grid)
        link_bytes *= axes / min(axes, math.ceil(math.log(size, max(hardware.grid[-1], 2)) - 1e-9))
    on_link = link_bytes / between_devices(chip)
    on_network = network_bytes / network
    hop = SLOW_HOP if crosses_hosts or chip.link == "PCIe" else HOP
    seconds = max(on_link, on_network) + rounds * hop
    if task.kind == "all-reduce":  # It is a reduce-scatter and then an all-gather.
        seconds *= 2
    limit = "the network" if on_network > on_link else chip.link
    return limit, LAUNCH + seconds
