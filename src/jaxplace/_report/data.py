"""The report as JSON."""

import json

from jaxplace._findings import find
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._trace.doubts import doubts
from jaxplace._trace.totals import by_line, totals

_KEYS = ("rule", "file", "line", "message", "source", "remedy", "count", "nbytes", "seconds", "library")


def describe(finding: Finding) -> dict[str, object]:
    related = [other._asdict() for other in finding.related]
    return {**{key: getattr(finding, key) for key in _KEYS}, "related": related}


def render(recording: Recording) -> str:
    report = {
        "version": 1,
        "findings": [describe(finding) for finding in find(recording)],
        "totals": dict(totals(recording)),
        "complete": recording.complete,
        "simulated": recording.simulated,
        "problems": recording.problems,
        "doubts": doubts(recording),
        "lines": [{"file": site.file, "line": site.line, **sums} for site, sums in by_line(recording)],
        "processes": [
            {
                "name": process.label,
                "worker": process.worker,
                "accelerators": process.accelerators,
                "memory": {
                    device: {
                        "live_bytes": memory.live,
                        "peak_bytes": memory.peak,
                        "memory_stats": memory.reported or None,
                        "holders": [
                            {
                                "file": site.file,
                                "line": site.line,
                                "nbytes": nbytes,
                                "temporaries": temporaries,
                            }
                            for site, nbytes, temporaries in memory.holders
                        ],
                    }
                    for device, memory in process.memory.items()
                },
            }
            for process in recording.processes
        ],
    }
    return json.dumps(report, indent=2) + "\n"
