"""The accelerators that a program can be sized for, and the hosts that they come in."""

import dataclasses
import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxplace._errors import PlaceError
from jaxplace._hardware import settings, spellings

MOST_DEVICES = 4096  # Each stand-in has threads of its own.
_SLICES_2D = (1, 4, 8, 16, 32, 64, 128, 256)  # The chips in each slice of v5e or v6e.
_SLICES_3D = (4, 8, 16, 32, *range(64, MOST_DEVICES + 1, 64))  # Of v4 or v5p: from 64 on, whole cubes.
_NEEDED_FOR_A_TPU = ("memory", "memory-bandwidth", "tflops")
_NEEDED_FOR_A_GPU = ("memory", "capability", "multiprocessors", "memory-bandwidth", "tflops")


@dataclass(frozen=True)
class Chip:
    """One accelerator. Every field is a string or a number, because it reaches child processes as JSON.

    Bandwidths are bytes a second, for one device and in one direction.
    """

    name: str
    kind: str  # As `device.device_kind` has it.
    memory: int
    source: str  # Of the memory figure.
    memory_bandwidth: int
    capability: str = ""  # A GPU's compute capability.
    family: str = ""  # A TPU's, in the name of a topology.
    multiprocessors: int = 1
    clock_ghz: float = 1.7
    l2_cache: int = 6 * 2**20
    # The peak rates of dense matrix products, or 0 where the chip has no unit for the type.
    float64_flops: float = 0
    float32_flops: float = 0
    tf32_flops: float = 0
    float16_flops: float = 0  # Also that of bfloat16, from compute capability 8.0 on.
    fp8_flops: float = 0
    int8_flops: float = 0
    sustained: float = 0  # The share of those that it keeps up within its power, or 0 for the fitted one.
    link: str = "PCIe"  # What joins the devices of a host.
    link_bandwidth: int = 0  # Not used for PCIe, which has `host_bandwidth`.
    host_bandwidth: int = 32 * 10**9
    network_bandwidth: int = 15 * 10**8  # 100 Gb/s, shared by eight devices.
    per_host: int = 8  # The most GPUs that a host has.
    linked: int = 0  # How many devices the link joins, if that is more than a host's.
    instance: str = ""  # The cloud's instance whose `per_host` and network these are, if one was named.

    @property
    def platform(self) -> str:
        return "tpu" if self.family else "gpu"

    @property
    def cores(self) -> int:
        """The cores of one chip, which is what the name of a TPU slice counts."""
        return 2 if self.family in ("v4", "v5p") else 1

    @property
    def slices(self) -> tuple[int, ...]:
        """The numbers of chips that a TPU's slices have."""
        return _SLICES_3D if self.cores == 2 else _SLICES_2D

    @property
    def compiled_as(self) -> str:
        """The GPU whose compute capability XLA compiles for, if CUDA 13 has dropped this one's."""
        return "Tesla T4" if self.capability == "7.0" else ""


@dataclass(frozen=True)
class Hardware:
    """A number of chips of one kind, spread evenly over as few hosts as can hold them."""

    chip: Chip
    devices: int = 1

    @property
    def name(self) -> str:
        if self.chip.platform == "tpu":
            return f"{self.chip.name}-{self.devices * self.chip.cores}"
        if self.chip.instance and self.hosts > 1 and self.devices_per_host == self.chip.per_host:
            return f"{self.chip.instance}x{self.hosts}"
        return f"{self.chip.name}x{self.devices}"

    @property
    def exists(self) -> bool:
        """Whether it can be rented. Any number of GPUs can, but only some slices of a TPU."""
        return self.chip.platform == "gpu" or self.devices in self.chip.slices

    @property
    def devices_per_host(self) -> int:
        most = self.chip.per_host
        if self.chip.platform == "tpu":  # Only the eight-chip slices of v5e and v6e have a larger host.
            most = 8 if (self.devices, self.chip.cores) == (8, 1) else 4
        return max(count for count in range(1, min(most, self.devices) + 1) if self.devices % count == 0)

    @property
    def hosts(self) -> int:
        return self.devices // self.devices_per_host

    @property
    def linked_devices(self) -> int:
        """How many devices in a row reach each other over the chip's link, and not over the network."""
        if self.chip.platform == "tpu":
            return self.devices
        return min(self.devices, max(self.chip.linked, self.devices_per_host))

    @property
    def grid(self) -> tuple[int, ...]:
        """A TPU slice's shape, as near to a square or a cube as it can be."""
        sides = [1, 1, 1] if self.chip.cores == 2 else [1, 1]
        left = self.devices
        while left > 1:
            factor = next(n for n in range(2, left + 1) if left % n == 0)
            sides[sides.index(min(sides))] *= factor
            left //= factor
        if sides == [2, 2, 1]:  # The smallest slice is written so. All others have their sides in order.
            return (2, 2, 1)
        return tuple(sorted(sides))


def describe(name: str, table: Mapping[str, object], known: Mapping[str, Chip], source: str) -> Chip:
    """Make a chip from its table of settings, in which `like` may name one of those `known`.

    Raises:
        ValueError: A setting is wrong or missing.
    """
    fields = settings.fields({"source": source} | {key: table[key] for key in table if key != "like"})
    if "like" in table:
        like = parse(str(table["like"]), known).chip
        chip = dataclasses.replace(like, name=name, instance="", **fields)  # type: ignore[arg-type]
    else:
        needed = _NEEDED_FOR_A_TPU if "family" in table else _NEEDED_FOR_A_GPU
        if missing := [key for key in needed if key not in table]:
            raise ValueError(f'give {", ".join(missing)}, or start from a preset, as in like = "h100".')
        chip = Chip(**{"name": name, "kind": name, **fields})  # type: ignore[arg-type]
    if not chip.float32_flops:
        raise ValueError("tflops needs a rate for float32, as in { float32 = 67, float16 = 989 }.")
    if chip.link != "PCIe" and not chip.link_bandwidth:
        raise ValueError(f'{chip.link} needs a link-bandwidth, such as "450GB/s".')
    return chip


def parse(text: str, chips: Mapping[str, Chip] | None = None) -> Hardware:
    """Read a name such as `h100x8`, `8xH100`, `a100-40`, `p5.48xlarge`, or the TPU slice `v5e-16`."""
    chips = PRESETS if chips is None else chips
    by_key = {other: chips[name] for other, name in spellings.OTHER_NAMES.items() if name in chips}
    by_key |= {spellings.key(chip.kind): chip for chip in reversed(list(chips.values()))}
    by_key |= {spellings.key(name): chip for name, chip in chips.items()}
    readings = list(spellings.readings(str(text)))
    for reading in readings:
        chip = chips.get(reading.chip) or by_key.get(spellings.key(reading.chip))
        if chip and (chip.platform == "tpu" or not reading.is_slice):
            if reading.instance:
                network = spellings.network_of(reading.instance) or chip.network_bandwidth
                chip = dataclasses.replace(
                    chip, instance=reading.instance, per_host=reading.per_instance, network_bandwidth=network
                )
            return _with_count(text, chip, reading)
    stem = readings[-1].chip
    alike = [name for name in chips if name.startswith(stem)]
    alike = sorted(alike, key=len) or difflib.get_close_matches(stem, chips, cutoff=0.5)
    advice = f"Did you mean {' or '.join(alike[:4])}? " if alike and stem else ""
    raise PlaceError(
        f"There is no hardware named {text!r}. {advice}Give a GPU and a count, as h100x8, or a TPU slice, as "
        "v5e-16. `jaxplace hardware` lists them."
    )


def of_kind(kind: str, devices: int) -> Hardware | None:
    """Return the hardware that real devices are, if their `device_kind` is a preset's."""
    return next((Hardware(chip, devices) for chip in PRESETS.values() if chip.kind == kind), None)


def _with_count(text: str, chip: Chip, reading: spellings.Reading) -> Hardware:
    """Return as many of `chip` as `reading` gives, or raise an error about `text` if that cannot be."""
    if reading.count_given is None:
        fewest = chip.slices[0] if chip.platform == "tpu" else 1
        return Hardware(chip, fewest)
    per_device = chip.cores if reading.is_slice else 1
    devices, odd = divmod(reading.count_given, per_device)
    if odd:
        raise PlaceError(f"{text!r} is no slice: a {chip.name}'s name counts two cores for each chip.")
    if not 1 <= devices <= MOST_DEVICES:
        raise PlaceError(f"{text!r} has {devices:,} devices. Give from 1 to {MOST_DEVICES:,}.")
    hardware = Hardware(chip, devices)
    if not hardware.exists:
        below = [count for count in chip.slices if count < devices][-1:]
        above = [count for count in chip.slices if count > devices][:1]
        nearest = " or ".join(Hardware(chip, count).name for count in below + above)
        raise PlaceError(f"There is no TPU slice {text!r}. The nearest is {nearest}.")
    return hardware


def _presets() -> dict[str, Chip]:
    """Read presets.toml, and return its chips by platform and then by memory."""
    chips: dict[str, Chip] = {}
    for name, table in tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8")).items():
        chips[name] = describe(name, table, chips, "")
    return dict(sorted(chips.items(), key=lambda item: (item[1].platform, item[1].memory)))


PRESETS: Mapping[str, Chip] = _presets()
