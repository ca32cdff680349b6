"""Times collectives and other copies between devices, as NCCL runs them.

This has the form of NCCL's own model, in its `tuning.cc`. Each of three protocols has a share of the
bandwidth, and a latency that grows with the steps of the ring. The quickest is used. Within a host the
constants are fitted to measurements. Those of the network are NCCL's.
"""

import collections
import math
from collections.abc import Mapping, Sequence

from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._model.kernels import Work

NETWORK = "the network"
# For each protocol: the seconds of a step between hosts, the least of a step beside one, and its share of the
# network's bandwidth.
_PROTOCOLS = {"LL": (2.7e-6, 1e-6, 0.25), "LL128": (4e-6, 1e-6, 0.92), "Simple": (14e-6, 3e-6, 1.0)}
_PAYLOAD = 0.92  # Of a network's line rate, which also carries headers. An estimate.
# Estimates for a TPU's links, which nothing has checked.
_TPU_HOP = 2e-6
_TPU_SHARE = 0.8


def bandwidth(chip: Chip, devices: int = 2, kind: str = "all-gather") -> float:
    """Return the bytes a second that each of so many devices of one host sends to the next."""
    if chip.platform == "tpu":
        return chip.link_bandwidth * _TPU_SHARE
    fitted = _fitted(kind, chip)
    # PCIe devices share switches and the host's memory, and a few NVLink devices do not fill their links.
    doublings = min(max(math.log2(devices), 1), 3)
    fewer, more = (fitted[f"share of {2 ** rounded(doublings)}"] for rounded in (math.floor, math.ceil))
    share: float = fewer * (more / fewer) ** (doublings % 1)
    return share * (chip.host_bandwidth if chip.link == "PCIe" else chip.link_bandwidth)


def family(kind: str) -> str:
    """Return the collective whose constants serve for this one."""
    return next((name for name in ("all-reduce", "all-to-all") if kind.endswith(name)), "all-gather")


def _fitted(kind: str, chip: Chip) -> Mapping[str, float]:
    if chip.link == "PCIe":  # That depends on the host more than on the chip.
        return rates.own(f"PCIe {family(kind)}", chip) or rates.of(f"PCIe {family(kind)}")
    return rates.of_chip(f"NVLink {family(kind)}", chip)


def time(work: Work, group: Sequence[int], hardware: Hardware) -> tuple[str, float]:
    """Return the link that limits a collective, and its seconds."""
    chip = hardware.chip
    hosts = [member // hardware.linked_devices for member in group]
    size = len(group)
    host_count = len(set(hosts))
    per_host = min(collections.Counter(hosts).values())
    passes = 2 if work.kind == "all-reduce" else 1  # It is a reduce-scatter and then an all-gather.
    # What each device sends. A ring leaves a host once, and NCCL has a ring for each member there.
    link_bytes = passes * work.read * (size - 1) / size
    network_bytes = link_bytes / per_host if host_count > 1 else 0.0
    steps = size - 1.0
    crossings = host_count - 1.0
    if work.kind == "all-reduce":  # Over many hosts, a tree takes fewer steps.
        trays = max(size // chip.per_host, host_count)
        steps = min(steps, size / trays - 1 + 3 * math.log2(trays))
        crossings = min(crossings, 2 * math.log2(host_count))
    elif work.kind.endswith("all-to-all"):
        network_bytes = work.read * (size - per_host) / size
        crossings = min(crossings, 1)
    elif work.kind == "collective-permute":  # Its group is sources and targets, in turn.
        crossings = hosts[::2] != hosts[1::2]
        link_bytes = work.read if group[::2] != group[1::2] else 0
        network_bytes = work.read * crossings
        steps = 1
        per_host = 2
    if chip.platform == "tpu":
        return chip.link, _on_a_torus(link_bytes, size, hardware) + passes * math.log2(size + 1) * _TPU_HOP
    fitted = _fitted(work.kind, chip)
    on_link = link_bytes / bandwidth(chip, per_host, work.kind)
    on_network = network_bytes / (chip.network_bandwidth * _PAYLOAD)
    options = []
    for name, (crossing, least_step, share) in _PROTOCOLS.items():
        step = max(fitted[f"{name} step"], least_step if crossings else 0)
        latency = fitted[f"{name} start"] + passes * (max(steps - crossings, 0) * step + crossings * crossing)
        options.append(latency + max(on_link / fitted.get(f"{name} share", 1), on_network / share))
    return NETWORK if on_network > on_link else chip.link, min(options)


def _on_a_torus(nbytes: float, size: int, hardware: Hardware) -> float:
    """Return the seconds to send within a TPU slice. Each doubling of a group's side brings one more axis."""
    axes = len(hardware.grid)
    used = math.ceil(math.log(size, max(hardware.grid[-1], 2)) - 1e-9)
    return nbytes * axes / min(axes, max(used, 1)) / bandwidth(hardware.chip)
