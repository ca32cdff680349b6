"""Reads the verdict from a dry run's recording."""

import math
import os
from collections.abc import Iterator

from jaxplace._cost import causes, coverage, margins, remedies, runs
from jaxplace._hardware import allocator
from jaxplace._hardware.chips import PRESETS, Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model import events
from jaxplace._model.memory import Named
from jaxplace._model.programs import Program
from jaxplace._model.recording import Process, Recording, Trial
from jaxplace._model.steps import main_loop
from jaxplace._model.verdict import Remark, Verdict
from jaxplace._sizes import format_size


def judge(hardware: Hardware, trial: Trial, price: Price | None) -> Verdict:
    """Return the verdict's figures, and its reasons as types. `_report` adds words and findings."""
    recording = trial.recording
    margin = margins.measure(hardware, recording)
    process = margin.use.process
    memory = margin.use.memory
    overflows = margin.peak > margin.limit
    end = coverage.early_end(recording)
    doubt = coverage.why_unsure(recording, trial.interruption)
    reason = None if overflows else doubt
    missing = [] if reason is None else coverage.missing_data(recording)
    loops = coverage.short_loops(recording)
    # An overflow holds whatever was skipped, unless it counts memory that skipped iterations would keep.
    is_conditional = reason is None and (
        not overflows or any(loop.growth_bytes >= events.LARGE for loop in loops)
    )
    program = process.programs.get(memory.peak_program or 0)
    stepping = _stepping_process(recording)
    forecast = runs.forecast(stepping, hardware, price, is_finished=doubt is None) if stepping else None
    return Verdict(
        hardware=hardware,
        compiler=process.compiler or "cpu",
        fits=not overflows if reason is None else None,
        reason="",
        doubt=reason,
        skipped=coverage.skipped(recording) if is_conditional else None,
        peak_bytes=margin.peak,
        limit_bytes=margin.limit,
        near=reason is None and margin.near,
        least_bytes=margin.least,
        most_bytes=margin.most,
        in_use_bytes=margin.in_use,
        needed_bytes=margin.needed,
        bottleneck=margin.bottleneck,
        nvidia_smi_bytes=margin.nvidia_smi,
        peak_site=memory.peak_site,
        failure_site=margin.failure
        or next((tally.site for tally in process.of(events.AllocationFailure)), None),
        peak_program=program,
        programs=sorted(process.programs.values(), key=lambda each: -each.touched_bytes),
        holders=memory.named or [Named("", *holder) for holder in memory.holders],
        jax=process.jax,
        steps=end.steps if end and end.reason == end.STEPS else None,
        loops=loops,
        assumptions=[Remark("", 0, remark) for remark in margin.remarks],
        changes=[(change.action, change.path) for change in trial.changes],
        causes=causes.of_peak(margin),
        advice=list(_other_hardware(hardware, margin, program)) if overflows and margin.in_use else [],
        remedies=list(remedies.of(hardware.chip, margin)) if overflows else [],
        declarations=[f"{each.name}={each.shapes}" for each in missing],
        interruption=trial.interruption,
        forecast=forecast,
        process=stepping,
    )


def _stepping_process(recording: Recording) -> Process | None:
    """Return the process that took the steps, if any used an accelerator."""
    busy = [process for process in recording.processes if process.accelerators]
    return max(busy, key=lambda p: (main_loop(p) is not None, not p.worker, len(p.programs)), default=None)


def _other_hardware(hardware: Hardware, margin: margins.Margin, program: Program | None) -> Iterator[str]:
    """Yield what more devices would leave on each, and the first chip that has enough memory."""
    memory = margin.use.memory
    limit = margin.limit
    split = (
        sum(a.nbytes for a in program.arguments if a.sharding and a.replicas < program.devices)
        if program
        else 0
    )
    if program and split and memory.peak > limit and (room := limit - (memory.peak - split)) > 0:
        needed = 2 ** math.ceil(math.log2(hardware.devices * split / room))
        yield (
            f"{format_size(split)} of it is sharded. Over {needed} devices, with the same batch on each, "
            f"the peak would be about {format_size(memory.peak - split + split * hardware.devices / needed)}."
        )
    for chip in PRESETS.values():
        other = Hardware(chip, hardware.devices)
        if chip.platform == hardware.chip.platform and other.exists:
            nccl = margin.use.nccl_bytes(chip)
            pool = allocator.pool(chip, os.environ)
            allowed = pool.limit(nccl)
            if allowed > margin.most and margin.use._replace(pool=pool).has_room(nccl):
                yield f"{other.name} allows {format_size(allowed)} a device."
                return
