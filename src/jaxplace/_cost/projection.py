"""Costs a recorded run for as many of another chip, without running it again.

The program's requests go through that chip's allocator, and its kernels through that chip's rates. But XLA
may plan otherwise for it, and the program may ask what it runs on. So a projection never says "fits".
"""

import dataclasses
import os

from jaxplace._cost import margins, runs
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import Pool
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model.recording import Recording
from jaxplace._model.verdict import Verdict

_REMATERIALISED = 1.25  # XLA may bring a peak that is this far over a limit back under it, by recomputing.


def project(verdict: Verdict, recording: Recording, hardware: Hardware, price: Price | None) -> Verdict:
    """Return what the dry run behind `verdict` implies for `hardware`."""
    processes = [
        dataclasses.replace(process, pool=_pool(process.pool, verdict.hardware.chip, hardware.chip))
        for process in recording.processes
    ]
    margin = margins.measure(hardware, Recording(processes))
    forecast = None
    if verdict.process and verdict.forecast:
        forecast = runs.forecast(verdict.process, hardware, price)
        if verdict.forecast.run is None:
            forecast = dataclasses.replace(forecast, steps=None, run=None)
    has_failed_with_more = verdict.fits is False and margin.limit <= verdict.limit_bytes
    return Verdict(
        hardware=hardware,
        compiler=verdict.compiler,
        fits=None,
        reason="",
        peak_bytes=margin.peak,
        limit_bytes=margin.limit,
        forecast=forecast,
        projected_from=verdict.hardware.name,
        is_ruled_out=has_failed_with_more or margin.peak > _REMATERIALISED * margin.limit,
    )


def _pool(recorded: Pool | None, source: Chip, chip: Chip) -> Pool | None:
    """Return the allocator on `chip` under the program's own settings, or None if it has made none."""
    if recorded is None or recorded == allocator.pool(source, os.environ):
        return None
    shares = recorded.reserved, recorded.cap, recorded.stated
    reserved, cap, stated = (size * chip.memory // source.memory for size in shares)
    return recorded._replace(memory=chip.memory, reserved=reserved, cap=cap, stated=stated)
