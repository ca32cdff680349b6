"""The phrases that the text and HTML reports share."""

import os
from collections.abc import Sequence

from jaxplace._model.events import Assumption, BackendStart, Event, MadeUpRead, Traffic
from jaxplace._model.findings import Finding
from jaxplace._model.labels import on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import installed_path
from jaxplace._sizes import format_size
from jaxplace._text import plural
from jaxplace._trace import windows
from jaxplace._trace.doubts import doubts
from jaxplace._trace.totals import Totals, totals, traffic_inside

_RATES = {
    "compiles": "compiles",
    "syncs": "syncs",
    "to_device_bytes": "up",
    "to_host_bytes": "down",
    "between_devices_bytes": "between devices",
    "collective_bytes": "in collectives",
}
_COMPILERS = {"cuda": "XLA's GPU compiler", "tpu": "XLA's TPU compiler", "cpu": "XLA's CPU compiler"}
_MOST_COLLECTIVES = 4


def answer(fits: bool | None, near: bool) -> str:
    if fits is None:
        return "could not tell"
    return ("probably " if near else "") + ("fits" if fits else "does not fit")


def tone(fits: bool | None, near: bool) -> str:
    if fits is None or near:
        return "warn"
    return "good" if fits else "bad"


def scope(fits: bool | None, number: int | None, steps: int | None) -> str:
    """Return what narrows a verdict: the number that `--largest` tried, and the steps of `--steps`."""
    words = "" if number is None else f" at {number}"
    if fits and steps:
        words += f" for its first {plural(steps, 'step')}"
    return words


def margin(peak: int, limit: int) -> str:
    """Say how far a peak is from its limit, as in `2.0 GiB to spare`."""
    if peak <= limit:
        return f"{format_size(limit - peak)} to spare"
    return f"{format_size(peak - limit)} too much"


def besides_verdict(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that a verdict does not state already, which are all but `out-of-memory`."""
    return [finding for finding in findings if finding.rule != "out-of-memory"]


def compiler(name: str) -> str:
    return _COMPILERS.get(name, name)


def location(file: str, line: int) -> str:
    """`file:line`, shortened for a file below the working folder or in an installed package."""
    if not file:
        return "(before watching, or by JAX itself)"
    return f"{installed_path(file) or shorten(file)}:{line}"


def shorten(text: str) -> str:
    """Without the working folder, if `text` starts with a path below it."""
    try:
        return text.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return text


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def hardware(recording: Recording) -> str:
    """What the run was on, such as `a simulated gpu (2 devices), 2 worker processes`."""
    devices = max((process.accelerators for process in recording.processes), key=len, default=[])
    if not devices:
        return "no accelerator"
    parts = [f"a {'simulated' if recording.simulated else 'real'} {devices[0].partition(':')[0]}"]
    if named := next((process.hardware for process in recording.processes if process.hardware), ""):
        parts = [f"a simulated {named}{', in a dry run' * any(p.dry for p in recording.processes)}"]
    elif len(devices) > 1:
        parts[0] += f" ({len(devices)} devices)"
    workers = sum(process.worker for process in recording.processes)
    if len(recording.processes) - workers > 1:
        parts.append(f"{len(recording.processes) - workers} processes")
    if workers:
        parts.append(plural(workers, "worker"))
    return ", ".join(parts)


def notices(recording: Recording) -> list[str]:
    return doubts(recording) + recording.notes


def assumptions(recording: Recording) -> list[str]:
    """Where the stand-in, passing for hardware, did something else."""
    found = [caveat for process in recording.processes for caveat in process.caveats]
    found += [f"{location(*t.site.location)}  {t.event.message}" for _, t in recording.tallies(Assumption)]
    found += [f"{location(*t.site.location)}  {MadeUpRead.message}" for _, t in recording.tallies(MadeUpRead)]
    return list(dict.fromkeys(found))


def ends(event: Event) -> tuple[str, str]:
    """Where an event on the timeline came from, and where it went."""
    if isinstance(event, Traffic):
        return event.source, event.target
    return "", event.platform if isinstance(event, BackendStart) else ""


def fullest(recording: Recording) -> tuple[str, Memory, Process] | None:
    """The accelerator with the highest peak, with its name and its process."""
    several = len(recording.processes) > 1
    candidates = [
        (f"{device} of {process.label}" if several and process.label != "main" else device, memory, process)
        for process in recording.processes
        for device, memory in process.memory.items()
        if on_accelerator(device)
    ]
    return max(candidates, key=lambda pair: pair[1].peak, default=None)


def phases(recording: Recording) -> dict[str, str]:
    """Start-up and the steady state, in a line each."""
    steady = windows.steady(recording)
    if steady is None:
        return {}

    def listed(sums: Totals, steps: int) -> list[str]:
        return [
            f"{format_size(rate) if name.endswith('_bytes') else f'{round(rate, 2):,g}'} "
            + words.removesuffix("s" * (rate == 1 and not name.endswith("_bytes")))
            for name, words in _RATES.items()
            if (rate := sums[name] / steps) >= (1 if name.endswith("_bytes") else 0.005)
        ]

    timed = [] if any(p.dry for p in recording.processes) else [duration(steady.seconds / steady.steps)]
    each = [*timed, *listed(totals(steady.recording), steady.steps)] or ["no traffic"]
    return {
        "start-up": ", ".join([f"to step {steady.first - 1}", *listed(totals(steady.start_up), 1)]),
        "then a step": ", ".join(each),
    }


def figures(recording: Recording) -> dict[str, list[str]]:
    """Return the totals as the text and the page both show them: each heading, with its rows."""
    sums = totals(recording)
    moved = f"{format_size(sums.to_device_bytes)} to the accelerator"
    moved += f", {format_size(sums.to_host_bytes)} to the host"
    if sums.between_devices_bytes:
        moved += f", {format_size(sums.between_devices_bytes)} between devices"
    rows = {
        "syncs": f"{sums.syncs:,}, waiting {duration(sums.sync_seconds)}",
        "transfers": moved,
        "computations": f"{sums.accelerator_computations:,} on the accelerator, "
        f"{sums.host_computations:,} on the CPU",
    }
    if sums.compiles:
        rows["compiles"] = f"{sums.compiles:,}, taking {duration(sums.compile_seconds)}"
    if sums.steps:
        rows |= {"steps": f"{sums.steps:,}", **phases(recording)}
    found = {name: [row] for name, row in rows.items()}
    traffic = traffic_inside(recording)
    for kind, site, nbytes, _ in traffic[:_MOST_COLLECTIVES]:
        if 50 * nbytes >= traffic[0].nbytes:
            size = f"{format_size(nbytes / sums.steps)} a step" if sums.steps else format_size(nbytes)
            found.setdefault("in programs", []).append(f"{size}, {kind} at {location(*site.location)}")
    if device := fullest(recording):
        name, memory, _ = device
        found["peak memory"] = [f"{format_size(memory.peak)} on {name}{own_figure(memory)}"]
    return found


def own_figure(memory: Memory) -> str:
    """The peak that a real device reports, to stand beside ours."""
    peak = memory.reported.get("peak_bytes_in_use")
    return "" if peak is None else f"; the device itself reports {format_size(peak)}"
