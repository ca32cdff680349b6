"""Reads what an H200 measured, and pairs each kernel's time with the description that jaxplace makes of it.

A record is one run of a program: its real, autotuned HLO, and the profiler's totals for each kernel.
"""

import collections
import json
import lzma
import re
from pathlib import Path
from typing import NamedTuple

from jaxplace._compile import hlo
from jaxplace._cost import host, schedule, trips
from jaxplace._cost import kernels as models
from jaxplace._model import kernels

FOLDER = Path(__file__).with_name("h200")
SINGLES = "kernels"  # The record of single operations, which is no program.
# In a CUDA graph the profiler names a library's kernels, but not the operations that they belong to.
FAMILIES = {
    kernels.COPY: "[Mm]emcpy",
    kernels.ATTENTION: "sdpa|cudnn::fusion",
    kernels.SORT: "cub::|stream_executor",
    kernels.PRODUCT: "nvjet|gemm|gemv|cutlass|splitK",
}
SKIPPED = {*schedule.NO_KERNEL, "conditional", "copy-start", "copy-done", "fusion-done"}
TIMED_WHOLE = 300e-6  # Seconds. A single operation that is longer is not held up by the host.


class Measurement(NamedTuple):
    """The time that some kernels took together."""

    record: str
    label: str
    works: dict  # How often each ran.
    seconds: float
    share: float  # Of its program's time.
    footprint: int = 0  # The bytes that all the kernels of its program touch.


def _segment_sum(name, dtype, bytes_each, seconds):
    work = kernels.Work(kernels.SCATTER, "add", (10**8, 1, 10**6), dtype, bytes_each * 10**8)
    return Measurement(name, "the whole step", {work: 1}, seconds - host.dispatch() - host.read(0), 1)


# These two programs ended before the profiler began. Each step is one scatter, which the host waits for.
UNPROFILED = [
    _segment_sum("full_segment_sum", "f32", 6, 3.628e-3),
    _segment_sum("half_segment_sum", "f16", 6, 2.746e-3),
]


def load(folder=FOLDER):
    """Return each record by its name."""
    paths = sorted(Path(folder).glob("*.json.xz"))
    return {
        path.name.removesuffix(".json.xz"): json.loads(lzma.decompress(path.read_bytes())) for path in paths
    }


def schedules(record):
    """Return the schedule of each of a record's programs, by its name."""
    return {program["name"]: schedule.of(hlo.read(program["hlo"])) for program in record["programs"]}


def steps(record):
    """Yield each schedule that has a loop, or is a whole step that keeps the GPU busy, with its seconds."""
    if "cases" in record:
        programs = {program["name"]: program["hlo"] for program in record["programs"]}
        for case in record["cases"]:
            if re.match("scan of|scan with|while of|searchsorted", case["name"]):
                made = schedule.of(
                    hlo.read(programs[f"jit_case{case['index']}"]), given=[trips.GivenTrips(500)]
                )
                yield made, case["seconds"]
        return
    seconds = [seconds for seconds, count in record["rounds"] if count][-1]
    if len(record["programs"]) == 1 and record["busy_seconds"] > seconds * record["profiled"][1] / 2:
        yield *schedules(record).values(), seconds


def measurements(name, record):
    """Yield a record's measurements."""
    cases = {f"jit_case{case['index']}": case for case in record.get("cases", ())}
    by_program = collections.defaultdict(list)
    for kernel in record.get("kernels", ()):
        by_program[kernel["program"]].append(kernel)
    names = collections.Counter(program["name"] for program in record["programs"] if "hlo" in program)
    for program in record["programs"]:
        ran = by_program[program["name"]]
        if not ran or "hlo" not in program or names[program["name"]] > 1:
            continue
        total = sum(kernel["seconds"] for kernel in ran)
        case = cases.get(program["name"])
        scale = 1
        if case and case["seconds"] > TIMED_WHOLE and " while(" not in program["hlo"]:
            scale = case["seconds"] / total  # A library's kernels may overlap, or wait for the host.
        calls = 1 if case else record["profiled"][1]
        paired = list(_paired(hlo.read(program["hlo"]), ran, calls))
        footprint = 0 if case else sum(work.read + work.written for _, works, _ in paired for work in works)
        for label, works, seconds in paired:
            share = seconds / (total if case else record["busy_seconds"])
            yield Measurement(
                name, f"{case['name']}: {label}" if case else label, works, scale * seconds, share, footprint
            )


def _paired(module, ran, calls):
    """Yield a label, the works and the seconds of each group of kernels that can be told from the others."""
    described = dict(_described(module, module.entry, calls))
    by_kernel = {re.sub(r"\W", "_", name): name for name in described}
    seconds = collections.Counter()
    counts = collections.Counter()
    labels = {}
    others = []
    for kernel in ran:
        name = kernel["op"] if kernel["op"] in described else by_kernel.get(kernel["kernel"])
        if name is None:
            others.append(kernel)
            continue
        work, runs = described[name]
        seconds[work] += kernel["seconds"]
        if kernel["kernel"] in by_kernel:  # Identical fusions share one kernel, and its name.
            counts[work] += kernel["launches"]
        elif name not in labels:
            counts[work] += runs
        labels[name] = work
    for work, label in {work: label for label, work in labels.items()}.items():
        yield label, {work: counts[work]}, seconds[work]
    left = collections.Counter()
    for work, runs in described.values():
        left[work] += runs
    unnamed = collections.defaultdict(dict)
    for work, runs in (left - counts).items():
        unnamed[work.kind][work] = runs
    for kind, pattern in FAMILIES.items():
        # Attention clears its buffers with kernels that have no name of their own.
        pattern += "|Memset" if kind in unnamed and kind == kernels.ATTENTION else ""
        total = sum(kernel["seconds"] for kernel in others if re.search(pattern, kernel["kernel"]))
        others = [kernel for kernel in others if not re.search(pattern, kernel["kernel"])]
        if total and unnamed[kind]:
            yield f"every other {kind}", unnamed[kind], total


def _described(module, name, runs):
    """Yield the name of each instruction that has a kernel, with its work and how often it ran."""
    computation = module.computations[name]
    for instruction in computation.instructions.values():
        if instruction.opcode in ("while", "call"):
            for callee in instruction.callees:
                yield from _described(module, callee, runs * (instruction.trips or 1))
        elif instruction.opcode not in SKIPPED and (
            found := models.describe(instruction, computation, module)
        ):
            yield instruction.name, (found[0], runs)
