"""Says how far a real run's temporaries may be from a plan's. docs/accuracy.md has the measurements."""

import enum

from jaxplace._model.recording import Planned

# The least and the most that a real run's temporaries are taken to be, for each byte that a compiler planned.
_BY_COMPILER = {"cuda": (0.89, 1.02), "tpu": (0.95, 1.05), "cpu": (0.5, 2.0)}
_WITHOUT_CUBLAS = (0.89, 1.13)
# Where XLA rematerialises, a small difference in its input changes what it chooses to recompute.
# The worse of two such runs on an H200 was 2% off, or 48% when planned with Triton.
_REMATERIALISED = (0.89, 1.1)
_REMATERIALISED_WITHOUT_CUBLAS = (0.89, 1.5)
_CUBLAS_WORKSPACE = 32 * 2**20  # As on an H200. Whether any product has one is up to the autotuner.
_OFFLOADING = (0.7, 1.15)  # Plans for JAX's guide to offloading were from 12% under to 40% over its figures.


class Outlook(enum.Enum):
    """The three ways in which a run is costed: at the two ends of its range, and as it will likely go."""

    LEAST = 0
    LIKELY = 1
    MOST = 2

    def temporaries(self, nbytes: int, plan: Planned) -> int:
        """Return a call's temporaries, given those of its plan with the libraries' estimate."""
        if self == Outlook.LIKELY:
            return nbytes
        planned = nbytes - plan.scratch.estimate
        low, high = _factors(plan)
        if plan.on_host:
            low, high = min(low, _OFFLOADING[0]), max(high, _OFFLOADING[1])
        workspace = _CUBLAS_WORKSPACE if plan.compiler == "cuda" else 0
        if self == Outlook.LEAST:
            return max(0, int(planned * low) - workspace) + plan.scratch.least
        return int(planned * high) + workspace + plan.scratch.most


def _factors(plan: Planned) -> tuple[float, float]:
    if plan.is_rematerialised:
        return _REMATERIALISED_WITHOUT_CUBLAS if plan.lacks_cublas else _REMATERIALISED
    return _WITHOUT_CUBLAS if plan.lacks_cublas else _BY_COMPILER[plan.compiler]
