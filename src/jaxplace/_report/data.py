"""The report as JSON."""

import json
from collections.abc import Mapping

from jaxplace._cost.doubts import doubts
from jaxplace._findings import find
from jaxplace._model.findings import Finding
from jaxplace._model.memory import Memory, Named
from jaxplace._model.programs import Program
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Site, file_and_cell
from jaxplace._report import holdings, wording
from jaxplace._trace import windows
from jaxplace._trace.summary import PEAK
from jaxplace._trace.totals import by_line, totals, traffic_inside

_KEYS = ("rule", "file", "line", "message", "source", "remedy", "count", "nbytes", "seconds", "library")


def describe(finding: Finding) -> dict[str, object]:
    """Return a finding as the JSON formats give it."""
    related = [other._asdict() for other in finding.related]
    return {**{key: getattr(finding, key) for key in _KEYS}, "related": related}


def describe_program(program: Program) -> dict[str, object]:
    return {
        "name": program.function,
        **place_keys(program.site),
        "argument_bytes": program.argument_bytes,
        "output_bytes": program.output_bytes,
        "aliased_bytes": program.aliased_bytes,
        "temporary_bytes": program.temporary_bytes,
        "largest_temporaries": [
            {**place_keys(t.site), "shape": t.shape, "bytes": t.nbytes} for t in program.largest_temporaries
        ],
        "collectives": [
            {"kind": c.kind, **place_keys(c.site), "bytes": c.nbytes} for c in program.collectives
        ],
    }


def describe_holder(holder: Named) -> dict[str, object]:
    group = holdings.group_of(holder)
    return {"name": holder.name or group, "group": group, **place_keys(holder.site), "bytes": holder.nbytes}


def place_keys(site: Site) -> dict[str, object]:
    """Return the keys that say where something is."""
    return {"file": site.file, "line": site.line}


def _steady(steady: windows.Steady) -> dict[str, object]:
    """Return the steady state's range, and its totals for one step."""
    sums = {name: value for name, value in totals(steady.recording).items() if name not in (PEAK, "steps")}
    per_step = {name: value / steady.steps for name, value in (sums | {"seconds": steady.seconds}).items()}
    return {"first_step": steady.first, "last_step": steady.last, "per_step": per_step}


def render(recording: Recording) -> str:
    """Return what `report --format json` prints."""
    sums = totals(recording)
    steady = windows.steady(recording)
    report = {
        "version": 1,
        "findings": [describe(finding) for finding in find(recording)],
        "totals": dict(sums),
        "start_up": steady and dict(totals(steady.start_up)),
        "steady_state": steady and _steady(steady),
        "notes": recording.notes,
        "complete": recording.complete,
        "simulated": recording.simulated,
        "problems": recording.problems,
        "doubts": doubts(recording),
        "assumptions": wording.assumptions(recording),
        "collectives": [
            {"kind": kind, **place_keys(site), "bytes": nbytes, "bytes_per_step": nbytes // (sums.steps or 1)}
            for kind, site, nbytes, _ in traffic_inside(recording)
        ],
        "lines": [{**place_keys(site), **own} for site, own in by_line(recording)],
        "processes": [_describe_process(process) for process in recording.processes],
    }
    return dumped(report)


def dumped(report: Mapping[str, object]) -> str:
    """Return a report's JSON, in which a place in a notebook has `file`, `cell` and `line`, as for `lint`."""

    def with_cell(keys: dict[str, object]) -> dict[str, object]:
        file, cell = file_and_cell(str(keys.get("file")))
        return keys | {"file": file, "cell": cell} if cell else keys

    return json.dumps(json.loads(json.dumps(report), object_hook=with_cell), indent=2) + "\n"


def _describe_process(process: Process) -> dict[str, object]:
    return {
        "name": process.label,
        "worker": process.worker,
        "accelerators": process.accelerators,
        "hardware": process.hardware or None,
        "programs": [describe_program(program) for program in process.programs.values()],
        "memory": {device: _describe_memory(memory) for device, memory in process.memory.items()},
    }


def _describe_memory(memory: Memory) -> dict[str, object]:
    return {
        "live_bytes": memory.live,
        "peak_bytes": memory.peak,
        "memory_stats": memory.reported or None,
        "named_holders": [describe_holder(holder) for holder in memory.named],
        "holders": [
            {**place_keys(site), "nbytes": nbytes, "temporaries": temporaries}
            for site, nbytes, temporaries in memory.holders
        ],
    }
