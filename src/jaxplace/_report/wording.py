"""The phrases that the text and HTML reports share."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._cost.doubts import doubts
from jaxplace._model.events import Assumption, BackendStart, Event, MadeUpRead, Traffic
from jaxplace._model.findings import Finding
from jaxplace._model.labels import on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import installed_path
from jaxplace._sizes import format_size
from jaxplace._text import plural
from jaxplace._trace import windows
from jaxplace._trace.answers import Answer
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
_TRIVIAL_SHARE = 0.001  # Of the limit.
_URGENT = ("accidental-broadcast", "idle-devices")  # These findings call the verdict itself into question.


class DeviceMemory(NamedTuple):
    """One process's view of one device."""

    name: str
    memory: Memory
    process: Process


def answer(fits: bool | None, near: bool) -> str:
    """Word a verdict, as in "probably fits"."""
    if fits is None:
        return "could not tell"
    words = "fits" if fits else "does not fit"
    return f"probably {words}" if near else words


def tone(fits: bool | None, near: bool) -> str:
    """Return a verdict's colour: "good", "warn" or "bad"."""
    if fits is None or near:
        return "warn"
    return "good" if fits else "bad"


def scope(result: Answer) -> str:
    """Return what narrows a verdict: the values of `--vary` and `--largest`, and the steps of `--steps`."""
    variant = " ".join(f"{name}={value}" for name, value in result.variant.items())
    words = variant and f" with {variant}"
    if result.number is not None:
        words += f" at {result.number}"
    if result.fits and result.steps:
        words += f" for its first {plural(result.steps, 'step')}"
    return words


def margin(peak: int, limit: int, needed: int = 0) -> str:
    """Say how far a peak is from its limit, as in `2.0 GiB to spare`. The pool `needed` may be larger."""
    if peak <= limit:
        return f"{format_size(limit - max(peak, needed))} to spare"
    return f"{format_size(peak - limit)} too much"


def standing(result: Answer) -> str:
    """Return a peak against its limit, with the margin and the condition if there is a verdict."""
    sizes = f"{format_size(result.peak_bytes)} of {format_size(result.limit_bytes)} a device"
    spare = result.fits is not None and margin(result.peak_bytes, result.limit_bytes, result.needed_bytes)
    return ", ".join(part for part in (sizes, spare, result.condition) if part)


def doubt(result: Answer) -> str:
    """Return the sentences that follow "could not tell"."""
    sizes = f"{format_size(result.peak_bytes)} of {format_size(result.limit_bytes)}"
    return (result.reason or "") + f" Until then the peak was {sizes}." * is_worth_breaking_down(result)


def by_urgency(findings: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Return the findings that go straight after a verdict, and the others that it does not state already."""
    urgent = [finding for finding in findings if finding.rule in _URGENT]
    return urgent, [finding for finding in findings if finding.rule not in (*_URGENT, "out-of-memory")]


def is_worth_breaking_down(result: Answer) -> bool:
    """Return whether a peak is worth showing. That of a run which ended as it began says nothing."""
    return result.fits is not None or result.peak_bytes >= max(_TRIVIAL_SHARE * result.limit_bytes, 1)


def compiler(name: str) -> str:
    """Return the full name of a platform's compiler."""
    return _COMPILERS.get(name, name)


def location(file: str, line: int) -> str:
    """Return `file:line`, shortened for a file below the working folder or in an installed package."""
    if not file:
        return "(before watching, or by JAX itself)"
    return f"{installed_path(file) or shorten(file)}:{line}"


def shorten(text: str) -> str:
    """Remove the working folder from the start of `text`."""
    try:
        return text.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return text


def duration(seconds: float) -> str:
    """Format a measured time."""
    if seconds >= 1:
        return f"{seconds:.1f} s"
    decimals = 0 if seconds >= 0.01 else 1
    return f"{seconds * 1000:.{decimals}f} ms"


def is_timed(recording: Recording) -> bool:
    """Return whether a run's own times mean anything. Those of a dry run do not."""
    return not any(process.dry for process in recording.processes)


def hardware(recording: Recording) -> str:
    """Say what the run was on, as in `a simulated gpu (2 devices), 2 workers`."""
    devices = max((process.accelerators for process in recording.processes), key=len, default=[])
    if not devices:
        return "no accelerator"
    if named := next((process.hardware for process in recording.processes if process.hardware), ""):
        parts = [f"a simulated {named}"]
        if not is_timed(recording):
            parts.append("in a dry run")
    else:
        kind = "simulated" if recording.simulated else "real"
        count = f" ({len(devices)} devices)" if len(devices) > 1 else ""
        parts = [f"a {kind} {devices[0].partition(':')[0]}{count}"]
    workers = sum(process.worker for process in recording.processes)
    if len(recording.processes) - workers > 1:
        parts.append(f"{len(recording.processes) - workers} processes")
    if workers:
        parts.append(plural(workers, "worker"))
    return ", ".join(parts)


def notices(recording: Recording) -> list[str]:
    """Return the doubts about a run, and the notes on what its report leaves out."""
    return doubts(recording) + recording.notes


def assumptions(recording: Recording) -> list[str]:
    """List where the stand-in did something other than the hardware would."""
    found = [caveat for process in recording.processes for caveat in process.caveats]
    found += [f"{location(*t.site.location)}  {t.event.message}" for _, t in recording.tallies(Assumption)]
    found += [f"{location(*t.site.location)}  {MadeUpRead.message}" for _, t in recording.tallies(MadeUpRead)]
    return list(dict.fromkeys(found))


def source_and_target(event: Event) -> tuple[str, str]:
    """Return the labels of the places that an event on the timeline came from and went to."""
    if isinstance(event, Traffic):
        return event.source, event.target
    if isinstance(event, BackendStart):
        return "", event.platform
    return "", ""


def fullest(recording: Recording) -> DeviceMemory | None:
    """Return the accelerator with the highest peak."""
    devices = []
    for process in recording.processes:
        owner = f" of {process.label}" if len(recording.processes) > 1 and process.label != "main" else ""
        for name, memory in process.memory.items():
            if on_accelerator(name):
                devices.append(DeviceMemory(name + owner, memory, process))
    return max(devices, key=lambda device: device.memory.peak, default=None)


def _phases(recording: Recording) -> dict[str, str]:
    """Return a row of the totals for start-up, and one for a step of the steady state."""
    steady = windows.steady(recording)
    if steady is None:
        return {}
    start_up = [f"to step {steady.first - 1}", *_rates(totals(steady.start_up), 1)]
    each_step = list(_rates(totals(steady.recording), steady.steps))
    if is_timed(recording):
        each_step.insert(0, duration(steady.seconds / steady.steps))
    return {"start-up": ", ".join(start_up), "then a step": ", ".join(each_step) or "no traffic"}


def _rates(sums: Totals, steps: int) -> Iterator[str]:
    """Yield each figure for one step, as in `2 syncs`, unless it rounds to nothing."""
    for name, words in _RATES.items():
        rate = sums[name] / steps
        if name.endswith("_bytes"):
            if rate >= 1:
                yield f"{format_size(rate)} {words}"
        elif rate == 1:
            yield f"1 {words.removesuffix('s')}"
        elif rate >= 0.005:
            yield f"{round(rate, 2):,g} {words}"


def figures(recording: Recording) -> dict[str, list[str]]:
    """Return the totals as the text and the page both show them: each heading, with its rows."""
    sums = totals(recording)
    moved = f"{format_size(sums.to_device_bytes)} to the accelerator"
    moved += f", {format_size(sums.to_host_bytes)} to the host"
    if sums.between_devices_bytes:
        moved += f", {format_size(sums.between_devices_bytes)} between devices"
    rows = {
        "syncs": f"{sums.syncs:,}" + f", waiting {duration(sums.sync_seconds)}" * is_timed(recording),
        "transfers": moved,
        "computations": f"{sums.accelerator_computations:,} on the accelerator, "
        f"{sums.host_computations:,} on the CPU",
    }
    if sums.compiles:
        taking = f", taking {duration(sums.compile_seconds)}" if is_timed(recording) else ""
        rows["compiles"] = f"{sums.compiles:,}{taking}"
    if sums.steps:
        rows |= {"steps": f"{sums.steps:,}", **_phases(recording)}
    found = {name: [row] for name, row in rows.items()}
    traffic = traffic_inside(recording)
    for kind, site, nbytes, _ in traffic[:_MOST_COLLECTIVES]:
        if 50 * nbytes >= traffic[0].nbytes:
            size = f"{format_size(nbytes / sums.steps)} a step" if sums.steps else format_size(nbytes)
            found.setdefault("in programs", []).append(f"{size}, {kind} at {location(*site.location)}")
    if device := fullest(recording):
        peak = format_size(device.memory.peak)
        found["peak memory"] = [f"{peak} on {device.name}{own_figure(device.memory)}"]
    return found


def own_figure(memory: Memory) -> str:
    """Return a clause with the peak that a real device reports, to follow ours."""
    peak = memory.reported.get("peak_bytes_in_use")
    return "" if peak is None else f"; the device itself reports {format_size(peak)}"
