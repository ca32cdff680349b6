"""Gives the predicted time of a step's programs by line, as a baseline keeps it."""

from jaxplace._model.events import Call
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line, Site


def seconds_by_line(steady: Recording, steps: int) -> list[tuple[Site, float]]:
    """Return each line's seconds in a step of the slowest process, from a window of so many steps.

    It is empty unless the stand-in passed for hardware. A program that skips most steps is left out, so that
    the figure does not depend on the length of the run.
    """
    slowest: list[tuple[Site, float]] = []
    for process in steady.processes:
        calls = [tally for tally in process.of(Call) if on_accelerator(tally.event.devices)]
        counts: dict[Line, int] = {}
        for tally in calls:
            counts[tally.site.location] = counts.get(tally.site.location, 0) + tally.count
        lines: dict[Line, tuple[Site, float]] = {}
        for tally in calls:
            program = process.programs.get(tally.event.program or 0)
            if program is None or program.timing is None or 2 * counts[tally.site.location] < steps:
                continue
            for part in program.timing.parts:
                site = part.site if part.site.file and tally.event.jitted else tally.site
                _, before = lines.get(site.location, (site, 0.0))
                lines[site.location] = site, before + part.seconds * tally.count / steps
        slowest = max(slowest, list(lines.values()), key=lambda found: sum(pair[1] for pair in found))
    return slowest
