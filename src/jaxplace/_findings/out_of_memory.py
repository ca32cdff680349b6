"""Reports an allocation that failed, with what held the memory."""

import collections
from collections.abc import Iterator, Sequence

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import AllocationFailure, Upload
from jaxplace._model.findings import Related
from jaxplace._model.memory import Holder, Memory
from jaxplace._model.programs import Program
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line
from jaxplace._sizes import format_size

_LARGE_SHARE = 0.2  # Of all that was needed. Less is not worth advising on.


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(AllocationFailure)):
        process, tally = group.members[0]
        failure = group.first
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
            advice = _largest_parts(peak.peak, peak.holders, process.programs.get(peak.peak_program or 0))
        else:
            advice = _remedies_at(failure, tally.nbytes // tally.count, process)
        yield group.evidence(message)._replace(related=holders, remedy=" ".join(advice))


def _remedies_at(failure: AllocationFailure, wanted: int, process: Process) -> Iterator[str]:
    program = failure.program
    needed = failure.held + wanted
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
        yield from _largest_parts(needed, failure.holders, program)


def _largest_parts(needed: int, holders: Sequence[Holder], program: Program | None) -> Iterator[str]:
    """Say what takes most of the memory. Which edit helps is for `fit` to find, by trying it."""
    if program and program.temporary_bytes >= _LARGE_SHARE * needed:
        yield f"{format_size(program.temporary_bytes)} is the temporaries of {program.function}."
    whole = sum(a.nbytes for a in program.arguments if a.replicas == program.devices > 1) if program else 0
    if program and whole >= _LARGE_SHARE * needed:
        saved = format_size(whole - whole / program.devices)
        yield (
            f"{format_size(whole)} of its arguments is whole on every device. Sharding that would save "
            f"{saved}."
        )
    for site, nbytes, is_temporary in holders[:2]:
        if not is_temporary and nbytes >= _LARGE_SHARE * needed and site.file:
            yield f"{site.path}:{site.line} made {format_size(nbytes)} that the program still holds."
    yield "`jaxplace fit --diff` says why the memory is held, and tries the edits that would free it."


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
