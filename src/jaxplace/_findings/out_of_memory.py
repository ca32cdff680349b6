from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import (
    AllocationFailure,
)
from jaxplace._model.findings import Related
from jaxplace._model.recording import Recording
from jaxplace._sizes import format_size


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
        yield group.evidence(message)._replace(related=holders)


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
