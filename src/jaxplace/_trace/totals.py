"""Sums over a recording: for the whole run, and for each line."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxplace._model.events import Call, Compile, Event, Traffic
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.programs import Collective
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Line, Site
from jaxplace._model.steps import count_steps


@dataclass(eq=False)
class Totals(Mapping[str, Any]):
    """The sums of a run, as attributes or as a mapping. Only an accelerator's transfers count."""

    syncs: int = 0
    sync_seconds: float = 0.0
    to_host_bytes: int = 0
    to_device_bytes: int = 0
    between_devices_bytes: int = 0
    peak_accelerator_bytes: int = 0
    accelerator_computations: int = 0
    host_computations: int = 0
    steps: int = 0
    compiles: int = 0
    compile_seconds: float = 0.0
    collective_bytes: int = 0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def _add(self, tally: Tally[Event], process: Process) -> None:
        match tally.event:
            case Call(devices=devices, program=number) if on_accelerator(devices):
                self.accelerator_computations += tally.count
                if program := process.programs.get(number or 0):
                    self.collective_bytes += tally.count * program.collective_bytes
            case Call():
                self.host_computations += tally.count
            case Compile():
                self.compiles += tally.count
                self.compile_seconds += tally.seconds
            case Traffic(source=source, target=target):
                if tally.syncs:
                    self.syncs += tally.syncs
                    self.sync_seconds += tally.seconds
                if way := direction(source, target):
                    vars(self)[f"{way}_bytes"] += tally.nbytes


def totals(recording: Recording) -> Totals:
    """Return the sums of all the processes, and the peak of the fullest accelerator."""
    result = Totals(steps=count_steps(recording))
    for process, tally in recording.tallies(Event):
        result._add(tally, process)
    for process in recording.processes:
        for device, memory in process.memory.items():
            if on_accelerator(device):
                result.peak_accelerator_bytes = max(result.peak_accelerator_bytes, memory.peak)
    return result


def traffic_inside(recording: Recording) -> list[Collective]:
    """Return what the programs' collectives and offloads sent in the run, by kind and line, most first."""
    sums: dict[tuple[str, Line], Collective] = {}
    for process, tally in recording.tallies(Call):
        program = process.programs.get(tally.event.program or 0)
        if program is None or not on_accelerator(tally.event.devices):
            continue
        for kind, site, nbytes, runs in program.collectives:
            site = site if site.file else tally.site  # XLA adds some that no line asked for.
            before = sums.get((kind, site.location), Collective(kind, site, 0, 0))
            sums[kind, site.location] = Collective(
                kind, site, before.nbytes + tally.count * nbytes, before.runs + tally.count * runs
            )
    return sorted(sums.values(), key=lambda collective: -collective.nbytes)


def by_line(recording: Recording) -> list[tuple[Site, Totals]]:
    """Return each line's totals, busiest first. Its peak is its share of an accelerator's peak."""
    lines: dict[Line, tuple[Site, Totals]] = {}

    def of(site: Site) -> Totals:
        return lines.setdefault(site.location, (site, Totals()))[1]

    for process, tally in recording.tallies(Event):
        if isinstance(tally.event, Call | Compile | Traffic):
            of(tally.site)._add(tally, process)
    for process in recording.processes:
        for device, memory in process.memory.items():
            if not on_accelerator(device):
                continue
            held = collections.Counter[Line]()
            for holder in memory.holders:
                held[holder.site.location] += holder.nbytes
                line = of(holder.site)
                line.peak_accelerator_bytes = max(line.peak_accelerator_bytes, held[holder.site.location])

    def activity(line: tuple[Site, Totals]) -> tuple[int, int, int]:
        _, sums = line
        return sums.syncs, sums.to_host_bytes + sums.to_device_bytes, sums.peak_accelerator_bytes

    return sorted(lines.values(), key=activity, reverse=True)
