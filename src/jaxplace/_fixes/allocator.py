"""Advises on the allocator and the autotuner, where the GPU itself has room for the program's arrays."""

import os
from collections.abc import Iterator

from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._hardware import allocator
from jaxplace._model.memory import RemedyKind
from jaxplace._sizes import format_size

_SETTINGS = {
    RemedyKind.FRACTION: ("memory-fraction", "{fraction}={value} would give it a pool of {size}."),
    RemedyKind.PREALLOCATE: (
        "memory-fraction",
        "XLA_PYTHON_CLIENT_PREALLOCATE=true, with {fraction}={value}, would give it a pool of {size} in one "
        "piece.",
    ),
    RemedyKind.NO_POOL: (
        "allocator",
        f"{allocator.KIND}={{value}} leaves placing arrays to CUDA, which can join free pieces, and allows "
        "{size}.",
    ),
    RemedyKind.PINNED_LIMIT: (
        "pinned-limit",
        f"{allocator.PINNED_LIMIT}={{value}} would allow it, if the host has that much for each device.",
    ),
}
_COMPILE_FIRST = (
    "Compile this call before the large arrays are made, from their shapes, so that the autotuner has the "
    "pool to itself. The call then finds its kernels chosen. Turning autotuning off would make them several "
    "times slower."
)
_AHEAD_OF_TIME = """\
# In place of each array, give a `jax.ShapeDtypeStruct` with its sharding.
function.lower(*shapes).compile()
"""


def propose(case: Case) -> Iterator[Proposal]:
    verdict = case.verdict
    # JAX refuses its two names for the fraction together, so name the one that is set already.
    fraction = next((name for name in allocator.FRACTIONS if os.environ.get(name)), allocator.FRACTION)
    # Each costs nothing and is enough by itself, so it counts as answering the whole peak.
    for remedy in verdict.remedies:
        if remedy.kind in _SETTINGS:
            fix, text = _SETTINGS[remedy.kind]
            message = text.format(fraction=fraction, value=remedy.value, size=format_size(remedy.limit))
            yield advice(fix, "", 0, verdict.peak_bytes, message)
        elif verdict.bottleneck:
            place = case.original(verdict.bottleneck.site.location)
            yield advice("compile-first", *place, verdict.peak_bytes, _COMPILE_FIRST, _AHEAD_OF_TIME)
