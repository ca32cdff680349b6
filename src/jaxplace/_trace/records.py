"""A process's part of a trace as lines of JSON. A later record replaces an earlier one with its key."""

import json
from collections.abc import Iterable, Iterator

from jaxplace._errors import TraceError
from jaxplace._model.events import Call, Event
from jaxplace._model.memory import Memory, MemoryRequest
from jaxplace._model.programs import Program, Step
from jaxplace._model.recording import Process, Span, Tally
from jaxplace._trace import version_1
from jaxplace._trace.schema import DAMAGE, plain, typed

FORMAT = "jaxplace-trace"
VERSION = 2

Record = dict[str, object]  # An object of JSON. `typed` checks each value as it is read.

HEADER: Record = {"format": FORMAT, "version": VERSION}
_CONTENTS = ("tallies", "programs", "steps", "spans", "memory", "requests")
_encode = json.JSONEncoder(separators=(",", ":"), default=plain, check_circular=False).encode


def encode(records: Iterable[Record]) -> bytes:
    """Return `records` as lines of JSON."""
    return "".join(_encode(record) + "\n" for record in records).encode()


def state(process: Process) -> Record:
    """Return the record of a process's own fields, without its tallies, programs, steps and memory."""
    return {
        "record": "process",
        **{name: value for name, value in vars(process).items() if name not in _CONTENTS},
    }


def contents(process: Process) -> Iterator[Record]:
    """Yield the records of a process's programs, tallies, spans, steps and memory."""
    for number, program in process.programs.items():
        yield {"record": "program", "id": number, **vars(program)}
    for number, tally in process.tallies.items():
        sums = {
            name: getattr(tally, name) for name in ("count", "nbytes", "syncs", "seconds", "first", "last")
        }
        yield {"record": "tally", "id": number, "event": tally.event, **sums}
    if process.spans:
        yield {"record": "spans", "spans": process.spans}
    if process.steps:
        yield {"record": "steps", "steps": process.steps}
    if process.requests:
        yield {"record": "requests", "requests": process.requests}
    for device, memory in process.memory.items():
        yield {"record": "memory", "device": device, **vars(memory)}


def version_of(line: str, name: str) -> int:
    """Return the format version in `line`, which is the first of the file `name`."""
    # A full disk cuts a file short, and a power cut fills it with zeros. Either may reach the header.
    up_to_version = encode([HEADER]).decode().removesuffix(f"{VERSION}}}\n")
    surviving = line.rstrip("\0")[:-2]  # Less a line end, and perhaps the version's digit.
    if up_to_version.startswith(surviving) and "}" not in line:
        return VERSION
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise TraceError(f"{name} is not a jaxplace trace. Give the folder that `jaxplace run` wrote.")
    if header.get("version") not in range(1, VERSION + 1):
        raise TraceError(
            f"{name} is in trace format version {header.get('version')}, and this jaxplace reads up to "
            f"version {VERSION}. Upgrade jaxplace to open it."
        )
    return int(header["version"])


def decode(lines: Iterable[str | bytes], name: str, version: int = VERSION) -> Process:
    """Return the process that the lines after the header describe. Damage marks it as incomplete."""
    process = Process()
    damaged = 0
    for line in lines:
        try:
            record = json.loads(line)
            if version == 1:
                record = version_1.upgrade_record(record)
            _apply(process, record)
        except DAMAGE:
            damaged += 1
    if version == 1:
        version_1.upgrade_process(process)
    calls = {number for number, tally in process.tallies.items() if isinstance(tally.event, Call)}
    process.steps = [step for step in process.steps if step.tally in calls]
    process.spans = [span for span in process.spans if span.tally in process.tallies]
    if damaged:
        process.complete = False
        process.problems.append(f"{name}: skipped {damaged} cut-off or damaged record(s)")
    return process


def _apply(process: Process, record: Record) -> None:
    """Check one record, and add it to `process`."""
    match record["record"]:
        case "process":
            fields = vars(typed(Process, record))
            vars(process).update({name: fields[name] for name in fields if name not in _CONTENTS})
        case "exit":
            process.status = typed(int, record["status"])
        case "program":
            process.programs[typed(int, record["id"])] = typed(Program, record)
        case "tally":
            count, nbytes, syncs = (typed(int, record[name]) for name in ("count", "nbytes", "syncs"))
            seconds, first, last = (typed(float, record[name]) for name in ("seconds", "first", "last"))
            tally = Tally(typed(Event, record["event"]), count, nbytes, syncs, seconds, first, last)
            process.tallies[typed(int, record["id"])] = tally
        case "spans":
            process.spans += typed(list[Span], record["spans"])
        case "steps":
            process.steps += typed(list[Step], record["steps"])
        case "requests":
            process.requests += typed(list[MemoryRequest], record["requests"])
        case "memory":
            process.memory[typed(str, record["device"])] = typed(Memory, record)
