import collections
import math
import re
from collections.abc import Iterator, Sequence

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import (
    AllocationFailure,
    Upload,
)
from jaxplace._model.findings import Related
from jaxplace._model.memory import Holder, Memory
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line
from jaxplace._sizes import format_size

_LARGE_SHARE = 0.2  # Of all that was needed. Less is not worth advising on.


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(AllocationFailure)):
        (process, tally), failure = group.members[0], group.first
        if failure.message:
            message = f"The accelerator filled up: {failure.message}"
        else:
            message = (
                f"The simulated {failure.device}, of {format_size(process.capacity or 0)}, had no room for "
                f"{format_size(tally.nbytes / tally.count)} more."
            )
        if "device" in failure.site.names_before("="):
            message += " JAX builds an array on the default device before it applies `device=`."
        holders = tuple(
            Related.at(held.site, f"{format_size(held.nbytes)} held by") for held in failure.holders
        )
        if failure.raised_at and failure.raised_at.location != failure.site.location:
            holders = (Related.at(failure.raised_at, "the error came only at"), *holders)
        if process.dry:  # It went on, so the true peak is known.
            peak = max(process.memory.values(), key=lambda memory: memory.peak, default=Memory())
            advice = remedies(
                peak.peak, process.capacity or 0, peak.holders, process.programs.get(peak.peak_program or 0)
            )
        else:
            advice = _remedies_at(failure, tally.nbytes // tally.count, process)
        yield group.evidence(message)._replace(related=holders, remedy=" ".join(advice))


def _remedies_at(failure: AllocationFailure, wanted: int, process: Process) -> Iterator[str]:
    program, needed = failure.program, failure.held + wanted
    if not process.capacity or not (failure.held or program or not failure.holders):
        return
    uploaded = collections.Counter[Line]()
    for upload in process.of(Upload):
        uploaded[upload.site.location] += upload.nbytes
    data = [h.nbytes for h in failure.holders if 0 < h.nbytes <= uploaded[h.site.location]]
    data += [wanted] if program is None else [a.nbytes for a in program.arguments if not a.sharding]
    if 2 * max(data, default=0) >= needed:
        yield (
            f"{format_size(max(data))} is uploaded whole. If it is a data set, keep it on the host as a "
            "NumPy array, and upload one batch at a time, as `jaxplace.pipeline` does. Put weights "
            "straight onto a sharding."
        )
    elif program and 2 * (program.output_bytes - program.aliased_bytes) >= needed:
        yield (
            f"The result of {program.function} alone is {format_size(program.output_bytes)}. Make it "
            "smaller, or create it on the CPU or over several devices, with `jaxplace.numpy`'s `device=` or "
            "`jaxplace.create`."
        )
    else:
        yield from remedies(needed, process.capacity, failure.holders, program)


def remedies(
    needed: int, limit: int, holders: Sequence[Holder], program: Program | None, advised: int = 0
) -> Iterator[str]:
    """What would free enough to matter, with figures. Other advice already saves `advised` by sharding."""
    excess, temporaries = needed - limit, program.temporary_bytes if program else 0
    if program and temporaries >= _LARGE_SHARE * needed:
        advice = f"{format_size(temporaries)} is the temporaries of {program.function}."
        if batch := _batch(program):
            advice += f" They grow with the first dimension of `{batch.path}`, now {batch.shape[0]}"
            if fitting := int(batch.shape[0] * max(0, temporaries - excess) / temporaries):
                advice += f": about {fitting} would fit"
            advice += "."
        yield (
            f"{advice} Work in smaller batches, as `jax.lax.map(..., batch_size=)` does, or use "
            "`jax.checkpoint`."
        )
    whole = sum(a.nbytes for a in program.arguments if a.replicas == program.devices > 1) if program else 0
    if program and whole - advised >= _LARGE_SHARE * needed:
        saved = format_size(whole - whole / program.devices)
        yield (
            f"{format_size(whole)} of its arguments is whole on every device. Sharding that would save "
            f"{saved}."
        )
    for site, nbytes, is_temporary in holders[:2]:
        if not is_temporary and nbytes >= _LARGE_SHARE * needed and site.file:
            yield (
                f"Free, donate, shard or offload the {format_size(nbytes)} that {site.path}:{site.line} made."
            )


def _batch(program: Program) -> Argument | None:
    """The argument whose first dimension, on one device, is in the shapes of the largest temporaries."""
    shapes = [
        [int(size) for size in re.findall(r"\d+", t.shape.partition("[")[2])]
        for t in program.largest_temporaries
    ]

    def likeness(argument: Argument) -> tuple[float, int]:
        parts = program.devices // argument.replicas if argument.sharding else 1
        rows = argument.shape[0] // max(parts, 1) or argument.shape[0]
        sizes = {rows, rows * math.prod(argument.shape[1:2]), rows * (math.prod(argument.shape[1:2]) - 1)}
        matches = (
            sum(bool(shape) and shape[0] in sizes for shape in shapes)
            + sum(rows in shape for shape in shapes) / 10
        )
        return matches, len(argument.shape)

    # Weights come in trees, or are donated. A batch is usually an argument of its own, or nearly.
    candidates = [a for a in program.arguments if a.shape and a.shape[0] > 1 and a.path and not a.donated]
    by_root = collections.Counter(argument.root for argument in program.arguments)
    best = max(reversed([a for a in candidates if by_root[a.root] <= 4]), key=likeness, default=None)
    return best if best and likeness(best)[0] else None


RULE = Rule(
    name="out-of-memory",
    summary="The accelerator filled up.",
    why="The arrays that were alive, with the new one and the program's temporaries, did not fit. The "
    "line that failed is often not the one that holds the memory.",
    remedy="Free, donate, shard or offload what the largest holders keep alive.",
    bad="history = [jnp.ones((2048, 2048)) for _ in range(8)]",
    good='history = [jaxplace.numpy.ones((2048, 2048), device="cpu") for _ in range(8)]',
    detect=detect,
    rank=0,
)
