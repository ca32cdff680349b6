"""A process's part of a trace as lines of JSON. A later record replaces an earlier one with its key."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

from jaxplace._errors import TraceError
from jaxplace._trace.model import Holder, Memory, Process, Site, Span, Tally

FORMAT = "jaxplace-trace"
VERSION = 1
HEADER = {"format": FORMAT, "version": VERSION}

Record = dict[str, Any]

_SEPARATE = ("tallies", "spans", "memory")
_PROCESS_FIELDS = [field.name for field in dataclasses.fields(Process) if field.name not in _SEPARATE]
_TALLY_FIELDS = [field.name for field in dataclasses.fields(Tally)]


def encode(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()


def process_record(process: Process) -> Record:
    return {"record": "process", **{name: getattr(process, name) for name in _PROCESS_FIELDS}}


def tally_record(number: int, tally: Tally) -> Record:
    return {"record": "tally", "id": number, **{name: getattr(tally, name) for name in _TALLY_FIELDS}}


def spans_record(spans: list[Span]) -> Record:
    return {"record": "spans", "spans": spans}


def memory_record(device: str, memory: Memory) -> Record:
    return {"record": "memory", "device": device, **vars(memory)}


def check_header(line: bytes, name: str) -> None:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise TraceError(f"{name} is not a jaxplace trace. Give the folder that `jaxplace run` wrote.")
    if header.get("version") != VERSION:
        raise TraceError(
            f"{name} is in trace format version {header.get('version')}, and this jaxplace reads up to "
            f"version {VERSION}. Upgrade jaxplace to open it."
        )


def decode(lines: Iterable[bytes], name: str) -> Process:
    """The process that the lines after the header describe. Damage leaves it marked incomplete."""
    process, damaged = Process(), 0
    for line in lines:
        try:
            _apply(process, json.loads(line))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            damaged += 1
    process.spans = [span for span in process.spans if span.tally in process.tallies]
    if damaged:
        process.complete = False
        process.problems.append(f"{name}: skipped {damaged} cut-off or damaged record(s)")
    return process


def _apply(process: Process, record: Record) -> None:
    match record["record"]:
        case "process":
            fields = {name: record[name] for name in _PROCESS_FIELDS}
            fields["started_at"] = fields["started_at"] and _site(fields["started_at"])
            for name in ("rank", "capacity"):
                fields[name] = None if fields[name] is None else int(fields[name])
            for name in ("accelerators", "problems"):
                fields[name] = list(map(str, fields[name]))
            vars(process).update(_typed(fields, Process()))
        case "tally":
            fields = {name: record[name] for name in _TALLY_FIELDS}
            fields["site"], fields["origin"] = (
                _site(fields["site"]),
                fields["origin"] and _site(fields["origin"]),
            )
            process.tallies[int(record["id"])] = Tally(**_typed(fields, Tally("", Site())))
        case "spans":
            process.spans += [
                Span(_finite(time), _finite(seconds), int(tally), str(thread), int(nbytes))
                for time, seconds, tally, thread, nbytes in record["spans"]
            ]
        case "memory":
            process.memory[str(record["device"])] = Memory(
                int(record["live"]),
                int(record["peak"]),
                _finite(record["peak_time"]),
                [Holder(_site(site), int(nbytes), bool(temp)) for site, nbytes, temp in record["holders"]],
                [(_finite(time), int(nbytes)) for time, nbytes in record["series"]],
                {str(name): int(value) for name, value in record["reported"].items()},
            )


def _typed(fields: Record, defaults: object) -> Record:
    """`fields`, with each plain value converted to the type of its default."""
    casts: dict[type, Any] = {str: str, int: int, bool: bool, float: _finite}
    return {
        name: casts.get(type(getattr(defaults, name)), lambda same: same)(value)
        for name, value in fields.items()
    }


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def _site(values: list[Any]) -> Site:
    return Site(**_typed(dict(zip(Site._fields, values, strict=True)), Site()))
