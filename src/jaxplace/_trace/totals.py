"""Sums over a recording: for the whole run, and for each line."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxplace._trace.model import TRAFFIC, Kind, Recording, Site, Tally, direction, on_accelerator


@dataclass(eq=False)
class Totals(Mapping[str, Any]):
    """Read as attributes or as a mapping. Only work that involves an accelerator counts as traffic."""

    syncs: int = 0
    sync_seconds: float = 0.0
    to_host_bytes: int = 0
    to_device_bytes: int = 0
    between_devices_bytes: int = 0
    peak_accelerator_bytes: int = 0
    accelerator_computations: int = 0
    host_computations: int = 0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def _add(self, tally: Tally) -> None:
        if tally.kind == Kind.COMPUTE:
            side = "accelerator" if on_accelerator(tally.target) else "host"
            vars(self)[f"{side}_computations"] += tally.count
            return
        self.syncs += tally.syncs
        self.sync_seconds += tally.seconds if tally.syncs else 0.0
        if way := direction(tally.source, tally.target):
            vars(self)[f"{way}_bytes"] += tally.nbytes


def totals(recording: Recording) -> Totals:
    result = Totals()
    for _, tally in recording.tallies(Kind.COMPUTE, *TRAFFIC):
        result._add(tally)
    for process in recording.processes:
        for device, memory in process.memory.items():
            if on_accelerator(device):
                result.peak_accelerator_bytes = max(result.peak_accelerator_bytes, memory.peak)
    return result


def by_line(recording: Recording) -> list[tuple[Site, Totals]]:
    """Each line's totals, busiest first. Its peak is what it held when an accelerator was at its fullest."""
    lines: dict[tuple[str, int], tuple[Site, Totals]] = {}
    for _, tally in recording.tallies(Kind.COMPUTE, *TRAFFIC):
        lines.setdefault(tally.site[:2], (tally.site, Totals()))[1]._add(tally)
    for process in recording.processes:
        for device, memory in process.memory.items():
            held: dict[tuple[str, int], int] = {}
            for site, nbytes, _ in memory.holders if on_accelerator(device) else ():
                held[site[:2]] = held.get(site[:2], 0) + nbytes
                line = lines.setdefault(site[:2], (site, Totals()))[1]
                line.peak_accelerator_bytes = max(line.peak_accelerator_bytes, held[site[:2]])

    def business(line: tuple[Site, Totals]) -> tuple[int, int, int]:
        return line[1].syncs, line[1].to_host_bytes + line[1].to_device_bytes, line[1].peak_accelerator_bytes

    return sorted(lines.values(), key=business, reverse=True)
