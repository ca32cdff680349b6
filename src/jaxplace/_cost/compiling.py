"""Gives a rough figure for the time that a real GPU's compile takes, most of which is autotuning."""

from jaxplace._hardware import rates
from jaxplace._model import kernels
from jaxplace._model.kernels import Schedule


def seconds(schedule: Schedule) -> float:
    """Return the seconds to trace, compile and autotune a program. Kernels that are alike are tuned once."""
    fitted = rates.of("compile")
    tuned = sum(fitted.get(work.kind, fitted["fusion"]) for work in schedule.works)
    # The autotuner runs each product and convolution a few hundred times.
    runs = sum(work.flops for work in schedule.works if work.kind in (kernels.PRODUCT, kernels.CONVOLUTION))
    return (
        fitted["program"] + fitted["kernel"] * sum(map(len, schedule.blocks)) + tuned + fitted["flop"] * runs
    )
