"""Makes dry runs of the user's program, as many at once as this machine has room for."""

import contextlib
import itertools
import math
import os
import resource
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxplace._compile import cache
from jaxplace._cost.trips import GivenTrips
from jaxplace._dry_run.guards import guard
from jaxplace._dry_run.guards.overlay import Overlay
from jaxplace._dry_run.program import loading
from jaxplace._dry_run.settings import Settings
from jaxplace._launch import hosts, supervision
from jaxplace._launch.progress import StatusLine
from jaxplace._model.declarations import Declaration
from jaxplace._model.recording import Recording, Trial
from jaxplace._runtime import children
from jaxplace._runtime.cores import usable_cores
from jaxplace._search.dry_runs import Job
from jaxplace._simulate import simulator
from jaxplace._trace import folder
from jaxplace._watch import session

_BRIEF = 0.05  # A brief dry run's share of the effort, which pays for about a second of its loops.
_OUTPUT = "output.txt"
_MOST_AT_ONCE = 8  # A search seldom knows more of its next candidates than this.


@dataclass
class Options:
    """What all the dry runs of one command have in common."""

    steps: int | None = None
    allow_writes: bool = False
    deadline: float = math.inf  # By `time.monotonic`.
    interruption: str = ""  # Once one has been stopped, no other is started.
    has_run: bool = False  # Whether any has ended. Until then, the memory that one takes is not known.
    libraries: list[str] = field(default_factory=list)  # Files whose loops must be rewritten.
    effort: float = 1.0  # A factor on the work after which loops are cut short.
    allow_network: bool = False  # `allow_writes` implies it.
    trips: list[GivenTrips] = field(default_factory=list)
    data: list[Declaration] = field(default_factory=list)
    total_steps: int | None = None


def run(options: Options, jobs: Iterator[Job]) -> dict[Job, Trial]:
    """Make the first of the dry runs, and as many of the next as there is room for beside it."""
    chosen = itertools.islice(jobs, _most_at_once(options))
    trials = _run_together(options, {job: job.candidate.hardware.hosts for job in chosen})
    crashed = [job for job in trials if hosts.may_need_one_process(job.candidate.hardware, trials[job])]
    for job, second in _run_together(options, dict.fromkeys(crashed, 1)).items():
        trials[job] = hosts.better(job.candidate.hardware, trials[job], second)
    return trials


def _most_at_once(options: Options) -> int:
    """Return how many dry runs this machine has cores and memory for, going by the largest so far."""
    unit = 1 if sys.platform == "darwin" else 1024  # Of `ru_maxrss`, in bytes.
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    # Programs that may reach real files or servers could get in each other's way.
    if not options.has_run or options.allow_writes or options.allow_network:
        return 1
    # Each has a compiler's process too, and half the memory is left for everything else.
    by_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (4 * largest)
    return max(1, min(usable_cores(), by_memory, _MOST_AT_ONCE))


def _run_together(options: Options, host_counts: Mapping[Job, int]) -> dict[Job, Trial]:
    """Run each as the first of so many hosts, and again if a library's loop has to be rewritten."""
    if options.interruption or not host_counts:
        return dict.fromkeys(host_counts, Trial(Recording([]), interruption=options.interruption))
    with tempfile.TemporaryDirectory(prefix="jaxplace-", ignore_cleanup_errors=True) as parent:
        scratches = {job: Path(parent, str(number)) for number, job in enumerate(host_counts)}
        for scratch in scratches.values():
            scratch.mkdir()
        runs = {job: folder.new_run() for job in host_counts}
        first = next(iter(host_counts))
        status_line = StatusLine(scratches[first], first.candidate.name) if sys.stderr.isatty() else None
        with contextlib.ExitStack() as files:
            commands = []
            for job, scratch in scratches.items():
                env = _environment(job, host_counts[job], options, scratch, runs[job])
                # The user sees the first one's output now, another's later, and none of an edited program's.
                log = os.devnull if job.candidate.sources else scratch / _OUTPUT
                is_shown = job is first and not job.candidate.sources
                output = None if is_shown else files.enter_context(open(log, "wb"))
                commands.append(supervision.Command(job.candidate.command, env, output))
            endings = supervision.run(commands, options.deadline, status_line)
        options.has_run = True
        options.interruption = max(ending.interruption for ending in endings)
        trials = {
            job: _gather(scratches[job], runs[job], end) for job, end in zip(runs, endings, strict=True)
        }
        missed = {
            job: file for job in trials if (file := scratches[job] / loading.MISSED_LOOPS_FILE).exists()
        }
        options.libraries += [line for file in missed.values() for line in file.read_text().splitlines()]
    if missed and not options.interruption:
        print("jaxplace: starting again, to shorten a library's loop", file=sys.stderr, flush=True)
    return trials | _run_together(options, {job: host_counts[job] for job in missed})


def _gather(scratch: Path, run: str, ending: supervision.Ending) -> Trial:
    """Return all that a dry run has left in its scratch folder."""
    trace = scratch / "trace"
    cache.collect(scratch)
    if ending.status:
        folder.note_exit(trace, run, ending.pid, ending.status)
    return Trial(
        recording=folder.load(trace, run),
        changes=list(Overlay(str(scratch.resolve())).changes()),
        interruption=ending.interruption,
        output=(scratch / _OUTPUT).read_bytes() if (scratch / _OUTPUT).exists() else b"",
        trace={file.name: file.read_bytes() for file in trace.glob(f"{run}*{folder.SUFFIX}")},
    )


def _environment(job: Job, host_count: int, options: Options, scratch: Path, run: str) -> dict[str, str]:
    """Set the scratch folder up, and return the environment that makes a program's run a dry one."""
    hardware = job.candidate.hardware.name
    stand_in = replace(simulator.describe(None, None, "gpu", hardware, dry=True), hosts=host_count)
    trace = scratch / "trace"
    folder.prepare(trace)
    edited = {}
    for number, (file, content) in enumerate(job.candidate.sources):
        copy = scratch / f"edited-{number}.py"
        copy.write_bytes(content)
        edited[os.path.realpath(file)] = str(copy)
    settings = Settings(
        str(scratch),
        options.steps,
        sys.stderr.isatty(),
        options.libraries,
        edited,
        options.effort * (_BRIEF if job.is_brief else 1),
        options.trips,
        options.data,
        options.total_steps,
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
    return children.environment(base, list(filter(None, parts)))
