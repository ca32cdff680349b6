"""`cpu`: advises the CPU for a compiled loop whose kernels are so small that it only waits for launches."""

from collections.abc import Iterator

from jaxplace._fixes import timed
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import kernels

FIX = "cpu"

# One modest core, as estimates. They only decide whether the advice is given.
_BYTES_A_SECOND = 5e9
_OPERATIONS_A_SECOND = 2e9
_FLOPS = 2e10
_KERNEL = 2e-7
_CLEAR_WIN = 4
_MESSAGE = (
    "This function's kernels are too small for an accelerator, which mostly waits for their launches. Run "
    "it on the CPU, by putting its arguments there. If it is all of the work, rent no accelerator."
)
_CODE = 'arguments = jax.device_put(arguments, jax.local_devices(backend="cpu")[0])'


def propose(case: Case) -> Iterator[Proposal]:
    forecast = case.verdict.forecast
    if forecast is None:
        return
    for stage in (each for each in forecast.stages if each.loops and (each.in_step or not forecast.step)):
        programs = (p for p in case.verdict.programs if (p.function, p.site) == (stage.function, stage.site))
        schedules = [program.kernels for program in programs if program.kernels]
        if schedules and _CLEAR_WIN * max(map(_on_one_core, schedules)) < stage.seconds:
            seconds = stage.seconds if forecast.step else stage.seconds * stage.calls
            place = case.original(stage.site.location)
            yield Proposal(FIX, *place, 0, (Variant(_MESSAGE),), seconds=seconds, code=_CODE)


def _on_one_core(schedule: kernels.Schedule) -> float:
    seconds = 0.0
    for entry, runs in timed.entries(schedule):
        if entry.kind in (kernels.RUN, kernels.START):
            work = schedule.works[entry.links[0]]
            computing = (
                work.flops / _FLOPS + sum(count for _, count in work.operations) / _OPERATIONS_A_SECOND
            )
            seconds += runs * (_KERNEL + computing + (work.read + work.written) / _BYTES_A_SECOND)
    return seconds
