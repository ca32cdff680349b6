"""The figures and findings of a run that `diff` compares. A baseline is such a summary in a file."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxplace._cost.doubts import doubts
from jaxplace._cost.steps import seconds_by_line
from jaxplace._errors import TraceError
from jaxplace._model.events import Call, Compile, Traffic
from jaxplace._model.findings import Finding
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line, Site
from jaxplace._model.times import MODEL
from jaxplace._trace import version_1, windows
from jaxplace._trace.schema import DAMAGE, typed
from jaxplace._trace.totals import by_line, totals

FORMAT = "jaxplace-baseline"
VERSION = 1
PEAK = "peak_accelerator_bytes"
STEP_SECONDS = "step_seconds"  # Predicted. Only a run on named hardware has it.
RATES = ("syncs", "to_device_bytes", "to_host_bytes", "between_devices_bytes", "collective_bytes", "compiles")
_MOST_LINES = 8  # For each figure.
_LARGEST_BASELINE = 2**24  # Bytes.
_HOW_TO_WRITE_ONE = "Write one with `jaxplace report DIR --format baseline --output FILE`."


@dataclass(frozen=True)
class Entry:
    """A line of the program, named in a way that survives a moved checkout and a line inserted above it."""

    path: str
    function: str
    code: str
    occurrence: int = 0
    rule: str = ""  # Of a finding on it.
    figures: dict[str, float] = field(default_factory=dict)
    first_step: int = 0  # Of a line that does not run at every step: the step by which it had first run.
    # A baseline leaves these out, as they change with every edit and every run.
    line: int = 0
    message: str = ""


@dataclass(frozen=True)
class Summary:
    """A run's findings and its figures for each step, with the lines that add most to each figure."""

    hardware: str
    checked: list[str]  # The findings that it could have had.
    steps: int  # In the steady state. If 0, the rates are for the whole run.
    figures: dict[str, float]
    findings: list[Entry]
    lines: list[Entry]
    # For each rate, what the lines that do not run at every step add when they do.
    bursts: dict[str, float] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    # These say what made the figures of a run for named hardware. The first baselines did not.
    compiler: str = ""  # As "cuda, JAX 0.12.1".
    time_model: int = 1


def of(recording: Recording, findings: Sequence[Finding], rules: Iterable[str]) -> Summary:
    """Summarise a run that was checked for `rules`, and had these `findings`."""
    steady = windows.steady(recording)
    counted = steady.recording if steady else recording
    steps = steady.steps if steady else 1
    sums = totals(counted)
    lines: dict[Line, Entry] = {}
    bursts, first_steps = _bursts(steady) if steady else ({}, {})

    def add_lines(figure: str, amounts: list[tuple[Site, float]]) -> None:
        for site, amount in sorted(amounts, key=lambda pair: -pair[1])[:_MOST_LINES]:
            if amount and site.file:
                entry = dataclasses.replace(_entry(site), first_step=first_steps.get(site.location, 0))
                lines.setdefault(site.location, entry).figures[figure] = _rounded(amount, figure)

    own = by_line(counted)
    for name in RATES:
        add_lines(name, [(site, amounts[name] / steps) for site, amounts in own])
    add_lines(PEAK, [(site, amounts[PEAK]) for site, amounts in by_line(recording)])
    timed = seconds_by_line(counted, steps) if steady else []
    add_lines(STEP_SECONDS, timed)
    figures = {PEAK: totals(recording)[PEAK]} | {name: _rounded(sums[name] / steps) for name in RATES}
    if timed:
        figures[STEP_SECONDS] = _rounded(sum(seconds for _, seconds in timed), STEP_SECONDS)
    timings = [program.timing for process in recording.processes for program in process.programs.values()]
    if any(process.migrated for process in recording.processes):
        rules = version_1.RULES
    return Summary(
        hardware=_hardware(recording),
        checked=sorted(rules),
        steps=steady.steps if steady else 0,
        figures=figures,
        findings=[_entry(f.site, f.rule, f.message) for f in findings],
        lines=list(lines.values()),
        bursts=bursts,
        doubts=doubts(recording),
        compiler=max((f"{p.compiler}, JAX {p.jax}" for p in recording.processes if p.compiler), default=""),
        time_model=min((timing.model for timing in timings if timing), default=MODEL),
    )


def _entry(site: Site, rule: str = "", message: str = "") -> Entry:
    code = site.source.rpartition("  #")[0].rstrip() or site.source
    path = site.path or Path(site.file).name
    return Entry(path, site.function, code, site.occurrence, rule, line=site.line, message=message)


def _rounded(amount: float, figure: str = "") -> float:
    """Round a figure, so that a baseline does not change with every run."""
    if figure == STEP_SECONDS:
        return float(f"{amount:.4g}")
    return round(amount) if amount >= 100 or amount == int(amount) else round(amount, 3)


def _hardware(recording: Recording) -> str:
    """Name what the run was on, and the compiler that sized it."""
    main = max(recording.processes, key=lambda process: len(process.accelerators), default=None)
    if main is None or not main.accelerators:
        return "no accelerator"
    kind = main.device_kind or main.accelerators[0].partition(":")[0]
    name = main.hardware or f"{kind}x{len(main.accelerators)}"
    if main.simulated:
        name = f"simulated {name}"
    if main.compiler:
        name += f", sized by the {main.compiler} compiler"
    return name


def _bursts(steady: windows.Steady) -> tuple[dict[str, float], dict[Line, int]]:
    """Return what the lines that skip some steps add when they run, and the step by which each first ran.

    A log line at every 100th step is no steady rate: a short run may have one more or one fewer.
    """
    occasions = collections.defaultdict[Line, set[int]](set)
    counts = collections.Counter[Line]()
    intervals = 0  # An interval runs from one sampled step to the next.
    numbers: list[int] = []  # Of the steps that end the intervals.
    for process in steady.recording.processes:
        marks = windows.marks(process)
        numbers = max(numbers, sorted(marks), key=len)
        ends = set(marks.values())
        interval = 0
        for index, step in enumerate(process.steps):
            for change in step.changes:
                tally = process.tallies.get(change.tally)
                event = tally and tally.event
                if isinstance(event, Traffic | Compile) or (
                    isinstance(event, Call) and event.program and on_accelerator(event.devices)
                ):
                    occasions[event.site.location].add(interval)
                    counts[event.site.location] += change.count
            if index in ends:
                interval += 1
        intervals = max(intervals, interval)
    bursts = dict.fromkeys(RATES, 0.0)
    first_steps = {}
    for site, amounts in by_line(steady.recording):
        seen = len(occasions[site.location])
        count = counts[site.location]
        if seen and (seen < intervals or count < steady.steps):
            first_steps[site.location] = [*numbers, steady.last][min(occasions[site.location])]
            times = seen if seen < intervals else count
            for name in RATES:
                bursts[name] += amounts[name] / times
    return {name: _rounded(amount) for name, amount in bursts.items() if amount}, first_steps


def encode(summary: Summary) -> str:
    """Return `summary` as the text of a baseline. A run that was not whole is refused."""
    if summary.doubts:
        raise TraceError(f"This run cannot be a baseline. {summary.doubts[0]} Record a whole run.")

    def entries(found: list[Entry]) -> list[dict[str, object]]:
        ordered = sorted(found, key=lambda e: (e.path, e.function, e.code, e.occurrence, e.rule))
        return [
            {
                name: value
                for name, value in vars(entry).items()
                if name in ("path", "function", "code") or (value and name not in ("line", "message"))
            }
            for entry in ordered
        ]

    content = dataclasses.asdict(summary) | {
        "findings": entries(summary.findings),
        "lines": entries(summary.lines),
    }
    del content["doubts"]
    return json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=2) + "\n"


def read(path: Path) -> Summary:
    """Read and check a baseline."""
    if not path.is_file():
        what = "a folder" if path.is_dir() else "not there"
        raise TraceError(f"{path} is {what}, so it is no baseline. {_HOW_TO_WRITE_ONE}")
    if path.stat().st_size > _LARGEST_BASELINE:
        raise TraceError(f"{path} is over 16 MiB, so it is no baseline. {_HOW_TO_WRITE_ONE}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise TraceError(
            f"{path} is not JSON ({error}). Is it cut short, or has it a merge conflict? {_HOW_TO_WRITE_ONE}"
        ) from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise TraceError(f"{path} is not a jaxplace baseline. {_HOW_TO_WRITE_ONE}")
    if content.get("version") != VERSION:
        raise TraceError(
            f"{path} is in baseline format version {content.get('version')}, and this jaxplace reads up to "
            f"version {VERSION}. Upgrade jaxplace to open it."
        )
    try:
        summary = typed(Summary, content)
        if missing := {PEAK, *RATES} - summary.figures.keys():
            raise ValueError(f"it lacks {min(missing)}")
    except DAMAGE as error:
        raise TraceError(
            f"{path} is damaged: a field is missing or wrong ({error}). {_HOW_TO_WRITE_ONE}"
        ) from None
    return summary
