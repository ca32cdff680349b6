"""The timeline in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator

from jaxplace._model.recording import Process, Recording
from jaxplace._report import wording


def render(recording: Recording) -> str:
    events = [
        event
        for number, process in enumerate(recording.processes, start=1)
        for event in _events(process, number, recording.started)
    ]
    about = {"hardware": wording.hardware(recording), "notices": wording.notices(recording)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}) + "\n"


def _events(process: Process, pid: int, start: float) -> Iterator[dict[str, object]]:
    """Yield one process's names, spans and memory counters. Times count from `start`."""

    def microseconds(time: float) -> float:
        return round(max(0.0, time - start) * 1e6, 1)

    name = f"{process.label} (simulated)" if process.simulated else process.label
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
    threads = {name: tid for tid, name in enumerate(dict.fromkeys(s.thread for s in process.spans), start=1)}
    for name, tid in threads.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
    for span in process.spans:
        tally = process.tallies[span.tally]
        source, target = wording.source_and_target(tally.event)
        yield {
            "ph": "X",
            "name": f"{tally.event.kind} {wording.location(tally.site.file, tally.site.line)}",
            "cat": tally.event.kind,
            "pid": pid,
            "tid": threads[span.thread],
            "ts": microseconds(span.time - span.seconds),
            "dur": round(span.seconds * 1e6, 1),
            "args": {"from": source, "to": target, "bytes": span.nbytes, "code": tally.site.source},
        }
    for device, memory in process.memory.items():
        for time, nbytes in memory.series:
            yield {"ph": "C", "name": device, "pid": pid, "ts": microseconds(time), "args": {"bytes": nbytes}}
