"""Migrates format version 1, which knew nothing of programs, steps or compilations."""

import collections
import dataclasses
import os
import re
from typing import Any

from jaxplace._model.events import MOST_IN_A_ROW, AllocationFailure
from jaxplace._model.memory import Holder
from jaxplace._model.recording import Process
from jaxplace._model.sites import installed_path
from jaxplace._model.suppressions import names_in

Record = dict[str, Any]
_Site = tuple[str, int, str, str, str, bool]

# The findings that its events can show.
RULES = (
    *("scope-lost", "worker-opened-accelerator", "import-time-array", "remote-device", "staged-allocation"),
    *("sync-in-loop", "repeated-upload", "round-trip", "step-on-host", "out-of-memory"),
)
_HELD = "held"  # Stands for the message of a failure that is only one holder of another.


def upgrade_record(record: Record) -> Record:
    """Return a record of version 1 as version 2 would have stored it."""
    match record["record"]:
        case "process":
            return record | {"started_at": record["started_at"] and _site(record["started_at"])}
        case "memory":
            return record | {"holders": [[_site(site), *rest] for site, *rest in record["holders"]]}
        case "tally":
            return record | {"event": _event(record), "last": 0.0}
    return record


def upgrade_process(process: Process) -> None:
    """Move the holders of each allocation failure, which were tallies of their own, into its event."""
    process.migrated = True
    holders = collections.defaultdict(list)
    for number, tally in list(process.tallies.items()):
        if isinstance(tally.event, AllocationFailure) and tally.event.message == _HELD:
            del process.tallies[number]
            if tally.count > 0 and tally.event.holders:
                holders[tally.site].append(Holder(tally.event.holders[0].site, tally.nbytes // tally.count))
    for tally in process.of(AllocationFailure):
        largest = sorted(holders[tally.site], key=lambda holder: -holder.nbytes)
        tally.event = dataclasses.replace(tally.event, holders=tuple(largest))


def _event(tally: Record) -> Record:
    """Return a tally's event. Version 1 stored only what passed its thresholds, so these values pass too."""
    site = _site(tally["site"])
    origin = _site(tally["origin"] or ("", 0, "", "", "", False))
    kind, source, target, name = (tally[key] for key in ("kind", "source", "target", "name"))
    if kind == _HELD:
        return {"kind": "full", "site": origin, "device": target, "message": _HELD, "holders": [[site, 0]]}
    stall = {"function": name, "called_at": origin, "jitted": True, "passes": 1, "in_a_row": MOST_IN_A_ROW}
    fields: dict[str, Record] = {
        "compute": {"function": name, "devices": target},
        "backend": {"platform": target},
        "import": {"platform": target, "imports": name.split(" > ")},
        "lost": {"scope": origin, "requested": source, "devices": target},
        "staged": {"moved_at": origin, "source": source, "target": target},
        "stall": stall,
        "return": {"uploaded_at": origin},
        "pulled": {"function": name, "argument": source, "committed_at": origin, "fetched_bytes": 2**20},
        "remote": {"device": target},
        "full": {"device": target, "message": name},
    }
    return {"kind": kind, "site": site, **fields.get(kind, {"source": source, "target": target})}


def _site(old: _Site) -> list[object]:
    """Return the fields of a `Site`, from the six that version 1 had."""
    file, line, function, source, library, is_users = old
    frame = re.fullmatch(r"(.*):(\d+) in (.*)", library)
    path = installed_path(file) or os.path.basename(file)  # The project's root was not stored.
    return [
        file,
        line,
        function,
        source,
        frame and [frame[1], int(frame[2]), frame[3]],
        is_users,
        path,
        0,
        names_in(source),
    ]
