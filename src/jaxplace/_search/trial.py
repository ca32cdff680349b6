"""One dry run of the user's program."""

import functools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from jaxplace._compile import cache
from jaxplace._cost.trips import GivenTrips
from jaxplace._dry_run.guards import guard
from jaxplace._dry_run.guards.overlay import Change, Overlay
from jaxplace._dry_run.program import loading
from jaxplace._dry_run.settings import Settings
from jaxplace._hardware.chips import Hardware
from jaxplace._model.declarations import Declaration
from jaxplace._model.recording import Recording
from jaxplace._runtime import children
from jaxplace._search import hosts, supervision
from jaxplace._search.progress import StatusLine
from jaxplace._simulate import simulator
from jaxplace._trace import folder
from jaxplace._watch import session


class Trial(NamedTuple):
    recording: Recording
    changes: list[Change]  # To files, which were not made.
    status: int
    interruption: str = ""  # What stopped it, if `fit` did: "--timeout", or a signal's name.


@dataclass
class Options:
    """What all the dry runs of one command have in common."""

    steps: int | None = None
    allow_writes: bool = False
    deadline: float = math.inf  # By `time.monotonic`.
    interruption: str = ""  # Once one has been stopped, no other is started.
    libraries: list[str] = field(default_factory=list)  # Files whose loops must be rewritten.
    effort: float = 1.0  # A factor on the work after which loops are cut short.
    allow_network: bool = False  # `allow_writes` implies it.
    trips: list[GivenTrips] = field(default_factory=list)
    data: list[Declaration] = field(default_factory=list)


class Subject(NamedTuple):
    """The program that a dry run is of."""

    command: list[str]
    sources: Mapping[str, bytes] = MappingProxyType({})  # Content to run in place of some of its files.
    is_quiet: bool = False  # Its own output is dropped, and does not go to standard error.


def run(subject: Subject, hardware: Hardware, options: Options, output: Path | None = None) -> Trial:
    """Make a dry run of a program. `output` gets the trace."""
    if output:
        folder.prepare(output)
    with tempfile.TemporaryDirectory(prefix="jaxplace-", ignore_cleanup_errors=True) as name:
        done = hosts.run(hardware, functools.partial(_run_as_hosts, subject, hardware, options, Path(name)))
        # Only now: the guard leaves the trace's folder open, and `output` may hold the user's files.
        if output and done.recording.processes:
            for file in Path(name).glob(f"*/trace/{done.recording.processes[0].run}*{folder.SUFFIX}"):
                shutil.copy(file, output)
        return done


def _run_as_hosts(
    subject: Subject, hardware: Hardware, options: Options, parent: Path, host_count: int
) -> Trial:
    """Run the program, and again whenever it meets a library's loop that was not rewritten."""
    while not options.interruption:
        scratch = Path(tempfile.mkdtemp(dir=parent))
        done = _run_once(subject, hardware.name, host_count, options, scratch)
        options.interruption = done.interruption
        if done.interruption or not (missed := scratch / loading.MISSED).exists():
            return done
        options.libraries += missed.read_text().splitlines()
        print("jaxplace: starting again, to shorten a library's loop", file=sys.stderr, flush=True)
    return Trial(Recording([]), [], 0, options.interruption)


def _run_once(subject: Subject, hardware: str, host_count: int, options: Options, scratch: Path) -> Trial:
    stand_in = replace(simulator.describe(None, None, "gpu", hardware, dry=True), hosts=host_count)
    run = folder.new_run()
    trace = scratch / "trace"
    folder.prepare(trace)
    status_line = StatusLine(scratch, hardware) if sys.stderr.isatty() else None
    edited = {}
    for number, (file, content) in enumerate(subject.sources.items()):
        copy = scratch / f"edited-{number}.py"
        copy.write_bytes(content)
        edited[os.path.realpath(file)] = str(copy)
    settings = Settings(
        str(scratch),
        options.steps,
        bool(status_line),
        options.libraries,
        edited,
        options.effort,
        options.trips,
        options.data,
    )
    parts = [
        None if options.allow_writes else guard.part(scratch, trace, allows_network=options.allow_network),
        cache.part(scratch),
        simulator.part(stand_in, stand_in),
        session.part(session.Order(str(trace), run)),
        settings.part(),
    ]
    base = dict(os.environ)
    simulator.forget_platforms(base)
    # Ending early leaves a loader's semaphores to the tracker, which frees them and need not say so.
    quiet = "ignore:resource_tracker:UserWarning"
    base["PYTHONWARNINGS"] = ",".join(filter(None, [base.get("PYTHONWARNINGS"), quiet]))
    environment = children.environment(base, list(filter(None, parts)))
    status, pid, interruption = supervision.run(
        subject.command, environment, options.deadline, status_line, subject.is_quiet
    )
    cache.collect(scratch)
    if status:
        folder.note_exit(trace, run, pid, status)
    changes = list(Overlay(str(scratch.resolve())).changes())
    return Trial(folder.load(trace, run), changes, status, interruption)
