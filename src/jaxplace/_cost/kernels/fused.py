"""Times the kernels that XLA writes itself: elementwise work, reductions, transposes, gathers and scatters.

Such a kernel waits for the memory, or for the multiprocessors to issue its instructions, or for its blocks of
threads to be started.
"""

import math
import re

from jaxplace._cost.kernels import limits
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Chip
from jaxplace._model import kernels
from jaxplace._model.kernels import Work

_LANES = 128  # The instructions that a multiprocessor issues in a cycle, and the threads in a block.
_LINE = 128
_WARP = 32
_LONGEST_ROW = 2**14  # That a block keeps in its registers.
_L1_CACHE = 2**17


def seconds(work: Work, chip: Chip, footprint: int) -> tuple[float, float, float]:
    """Return a kernel's latency, and the seconds of its instructions and of its memory traffic."""
    fitted = rates.of("fusion")
    issuing = instructions(work, chip)
    latency = fitted["latency"]
    traffic = work.read + fitted["write"] * work.written
    efficiency = fitted["memory"]
    threads = math.inf
    if work.kind == kernels.COPY:
        efficiency = fitted["copy"]
    elif work.kind == kernels.ELEMENTWISE:
        threads = work.shape[0]
        if chip.platform == "gpu":
            issuing = max(issuing, threads / _LANES * fitted["block"] / limits.clock(chip))
    elif work.kind == kernels.REDUCTION:
        results, length = work.shape
        threads = results * min(length, fitted["reducers"])
        latency += fitted[f"{work.form} latency"]
        efficiency = fitted[f"{work.form} memory"]
        if (
            work.form == "row"
        ):  # Its threads share the indices of a row, but run out of registers for a long one.
            issuing *= fitted["row instructions"] + min(length, _LONGEST_ROW) / fitted["long row"]
        issuing += results * fitted["result"] / limits.cycles(chip)
    elif work.kind == kernels.TRANSPOSE:
        elements, *sides = work.shape
        each = fitted["ragged transpose" if any(side % _WARP for side in sides) else "transpose"]
        issuing += elements * each / limits.cycles(chip)
    elif work.kind == kernels.SCATTER:
        atomics, missed = _scatter(work, chip)
        issuing = limits.overlapped(issuing, atomics, fitted["sharpness"])
        traffic += missed
    for rows, row_bytes, table_bytes in work.lookups:
        counted = min(table_bytes, rows * row_bytes)
        traffic += _missed(table_bytes, chip) * (rows * max(row_bytes, fitted["least read"]) - counted)
        if table_bytes > _L1_CACHE:
            issuing += rows * fitted["lookup"] / limits.cycles(chip)
    # With few threads, each one's instructions wait for one another.
    latency += fitted["serial"] * instructions(work, chip) * chip.multiprocessors * _LANES / max(threads, 1)
    from_memory = chip.memory_bandwidth * efficiency
    from_cache = max(fitted["cache feed"] * limits.cycles(chip), from_memory)
    # About half of its arrays come from the kernel before it, and the rest from its own last run.
    cached = (
        sum(limits.cached(nbytes, chip, fitted["cache"]) for nbytes in (work.read + work.written, footprint))
        / 2
    )
    latency += (1 - cached) * min(traffic / from_memory, fitted["filling"])
    return latency, issuing, traffic * (cached / from_cache + (1 - cached) / from_memory)


def instructions(work: Work, chip: Chip) -> float:
    """Return the seconds for which the scalar operations of a kernel keep the multiprocessors busy."""
    weights = rates.of("operations")
    issued = _LANES * limits.cycles(chip)
    # A data sheet counts a fused multiply-add as two FLOPs, and gives the float64 rate of the matrix units.
    singles = min(chip.float32_flops / 2, issued)
    doubles = min(limits.peak(chip, "float64"), singles) / 2
    units = {"simple": singles, "double": doubles, "double function": doubles}
    return sum(count * weights[name] / units.get(name, issued) for name, count in work.operations)


def _scatter(work: Work, chip: Chip) -> tuple[float, float]:
    """Return the seconds of a scatter's writes in the L2 cache, and the bytes that go on to the memory.

    Additions to one line of the cache take turns. The indices are not known, so they are taken to be spread
    evenly, but in two cases where real ones seldom are.
    """
    fitted = rates.of("scatter")
    updates, width, slots = work.shape
    element = max(int(re.sub(r"\D*(\d*).*", r"\1", work.dtype) or 0) // 8, 1)
    table_bytes = max(slots * width * element, 1)
    sectors = math.ceil(width * element / limits.SECTOR)
    each = sectors * fitted["sector"]
    if work.form != "set":
        each += sectors * fitted["crowding"] / max(table_bytes / _LINE, 1) ** fitted["spreading"]
        if element < 4 and width > 1:  # A thread has to try again if its neighbour in the word came first.
            each += width * (fitted["retry"] + fitted["crowded retry"] * _LINE / table_bytes)
        if width == 1:  # As in a segment sum, the indices are in order, so neighbouring threads collide.
            each = max(each, fitted["collision"] * min(updates / max(slots, 1), _WARP))
        elif work.form == "gradient" and 1 < updates < slots:  # Of a vocabulary, whose ids follow Zipf's law.
            each = max(each, fitted["crowding"] * _WARP / math.log(slots))
    missed = _missed(table_bytes, chip)
    nbytes = (1 if work.form == "set" else 2) * missed * updates * (width * element + fitted["least update"])
    if work.form == "pooling":  # Its updates go through the table in order.
        nbytes = 2 * table_bytes
    return updates * each / limits.cycles(chip), nbytes


def _missed(table_bytes: int, chip: Chip) -> float:
    """Return the share of the accesses to random places in a table that the L2 cache cannot serve."""
    return 1 - min(1, rates.of("fusion")["table"] * chip.l2_cache / max(table_bytes, 1))
