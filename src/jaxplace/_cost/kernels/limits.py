"""A chip's own limits. Each kind of kernel is timed as an efficiency against them."""

from jaxplace._hardware.chips import Chip

SECTOR = 32  # Bytes, which is the least that a read takes from memory.
_TPU_LANES = (
    1024  # Its vector unit is taken for multiprocessors, one for this many FLOP/s of float32 a cycle.
)
_BYTES = {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "int8": 1}


def peak(chip: Chip, precision: str) -> float:
    """Return the FLOP/s of products of a type. One that the chip has no unit for runs as a wider one."""
    half = chip.float16_flops
    rate = {
        "float64": chip.float64_flops or chip.float32_flops / 64,
        "tf32": chip.tf32_flops,
        "float16": half,
        "bfloat16": half if chip.tf32_flops else 0,  # Both came with compute capability 8.0.
        "fp8": chip.fp8_flops or half,
        "int8": chip.int8_flops or half,
    }.get(precision)
    return rate or chip.float32_flops


def quick_peak(chip: Chip, precision: str) -> float:
    """Return the peak that a product is held against: its type's, or the 16-bit one if that is higher."""
    return max(peak(chip, precision), peak(chip, "float16"))


def width(precision: str) -> int:
    """Return the bytes of an operand's element."""
    return _BYTES[precision]


def clock(chip: Chip) -> float:
    """Return the cycles a second of one multiprocessor."""
    return chip.clock_ghz * 1e9


def cycles(chip: Chip) -> float:
    """Return the cycles a second of all the multiprocessors together."""
    if chip.platform == "tpu":
        return chip.float32_flops / _TPU_LANES
    return chip.multiprocessors * clock(chip)


def cached(nbytes: float, chip: Chip, share: float) -> float:
    """Return how much of some data stays in the L2 cache, if `share` of the cache holds about half of it."""
    return 1 / (1 + (nbytes / (share * chip.l2_cache)) ** 3)


def overlapped(first: float, second: float, sharpness: float) -> float:
    """Return the time of two things at once. It goes from their sum, at a `sharpness` of 1, to the longer."""
    longer = max(first, second)
    return longer and float(longer * (1 + (min(first, second) / longer) ** sharpness) ** (1 / sharpness))
