"""Finds work for the CPU whose inputs were made on the accelerator."""

import collections
from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule
from jaxplace._model.events import Call, Detour, Upload
from jaxplace._model.findings import Related
from jaxplace._model.recording import Recording, Tally
from jaxplace._model.sites import Line, Site
from jaxplace._model.steps import count_steps

_FEWEST_DETOURS = 8
_SHARE_OF_STEPS = 0.25  # Less is an evaluation or a log.
_SECONDS_A_DETOUR = 2e-4  # For ranking only.


def _by_start(recording: Recording) -> dict[Site, list[Tally[Detour]]]:
    """Return the frequent detours, by the line on which each starts.

    That is the first line of its route that runs about as often as the detour. Earlier lines are set-up.
    """
    runs = collections.Counter[Line]()
    for kind in (Call, Upload):
        for _, tally in recording.tallies(kind):
            runs[tally.site.location] += tally.count
    starts: dict[Line, Site] = {}
    found = collections.defaultdict(list)
    for _, detour in recording.tallies(Detour):
        start = next((s for s in detour.event.route if 2 * runs[s.location] >= detour.count), detour.site)
        found[starts.setdefault(start.location, start)].append(detour)
    fewest = max(_FEWEST_DETOURS, _SHARE_OF_STEPS * count_steps(recording))
    return {start: tallies for start, tallies in found.items() if sum(t.count for t in tallies) >= fewest}


def detect(recording: Recording) -> Iterator[Evidence]:
    for start, tallies in _by_start(recording).items():
        count = sum(tally.count for tally in tallies)
        end = tallies[0].site
        message = (
            f"{count:,} arrays were made on the accelerator here, only to be fetched for work on the CPU."
        )
        related = () if end.location == start.location else (Related.at(end, "fetched by"),)
        yield Evidence(start, message, count, sum(tally.nbytes for tally in tallies), related=related)


def misplaced(recording: Recording, is_reported: bool) -> set[Line]:
    """Return the lines that fetch the detours' arrays."""
    return {tally.site.location for tallies in _by_start(recording).values() for tally in tallies}


RULE = Rule(
    name="accelerator-detour",
    summary=(
        "Work that ends on the CPU passes through the accelerator: its indices, constants or a loader's "
        "steps."
    ),
    why=(
        "An operation follows its committed inputs, but JAX prepares indices and constants on the default "
        "device first. The host then waits for the accelerator to send them back, behind whatever it is "
        "running."
    ),
    remedy='Run these lines inside `jaxplace.on("cpu")`, or wrap the loader in `jaxplace.pipeline(...)`.',
    bad='table = jaxplace.numpy.ones((64, 8), device="cpu")\n'
    "rows = [table[np.array([i, 0])] for i in range(20)]",
    good='table = jaxplace.numpy.ones((64, 8), device="cpu")\nwith jaxplace.on("cpu"):\n'
    "    rows = [table[np.array([i, 0])] for i in range(20)]",
    detect=detect,
    cost=lambda finding: finding.count * _SECONDS_A_DETOUR,
    gives_way_to=("step-on-host",),
    misplaced=misplaced,
)
