"""Says why a program needs a larger pool than its arrays and temporaries ever take."""

from jaxplace._model.memory import Bottleneck, BottleneckKind
from jaxplace._model.sites import Site
from jaxplace._report import wording
from jaxplace._sizes import format_size
from jaxplace._trace.answers import Answer

_WORTH_SAYING = 0.05  # Of the limit, in a program that fits.


def as_json(bottleneck: Bottleneck | None) -> dict[str, object] | None:
    """Return the `bottleneck` of a result of `fit --format json`."""
    if bottleneck is None:
        return None
    return {
        "kind": bottleneck.kind.value,
        "file": bottleneck.site.file,
        "line": bottleneck.site.line,
        "bytes": bottleneck.nbytes,
        "in_use_bytes": bottleneck.in_use,
        "largest_free_bytes": bottleneck.largest_free,
        "message": describe(bottleneck),
    }


def is_worth_saying(answer: Answer) -> bool:
    """Return whether a bottleneck decides the verdict, or takes much of the room that seems to be left."""
    if answer.fits:
        return answer.needed_bytes - answer.peak_bytes > _WORTH_SAYING * answer.limit_bytes
    return answer.fits is False and (answer.needed_bytes == answer.peak_bytes or answer.near)


def describe(bottleneck: Bottleneck) -> str:
    """Return the sentences that explain a bottleneck."""
    wanted = format_size(bottleneck.nbytes)
    in_use = format_size(bottleneck.in_use)
    needed = format_size(bottleneck.needed)
    if bottleneck.kind == BottleneckKind.PINNED:
        return "Those sizes are of the host's pinned memory, which XLA limits for each device."
    if bottleneck.kind == BottleneckKind.GROWTH:
        return (
            "JAX's pool may grow past that limit, but by XLA's source what it adds is a separate piece, "
            "which this program could not use. That has not been checked on a GPU."
        )
    if bottleneck.tuning:
        verb = "times" if bottleneck.tuning.is_certain else "probably times"
        return (
            f"It needs {needed} while it compiles: XLA {verb} kernels for {_place(bottleneck.source)} on "
            f"{wanted} of copies of their arrays, beside the {in_use} in use."
        )
    request = f"{_place(bottleneck.site)} asks for {wanted}"
    if bottleneck.is_collective and bottleneck.largest_hole:
        why = (
            f"of temporaries, with {in_use} in use. A program on all the GPUs cannot put those in a hole, "
            "but only in the unused end of the pool"
        )
    elif 0 < bottleneck.largest_hole < bottleneck.nbytes:
        hole = format_size(bottleneck.largest_hole)
        why = f"in one piece, with {in_use} in use and no hole larger than {hole}"
    else:
        return f"It needs a pool of {needed}, as the allocator rounds blocks up: {request} beside {in_use}."
    return (
        f"It needs a pool of {needed}, as the free memory is in pieces: {request} {why}. "
        f"The arrays of {_place(bottleneck.source)} left the holes."
    )


def _place(site: Site) -> str:
    return wording.location(*site.location) if site.file else "an unknown line"
