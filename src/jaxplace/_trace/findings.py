"""Weighs a recording's tallies, and reports what a competent engineer would change."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxplace._catalogue import RULES
from jaxplace._frames import installed_path
from jaxplace._sizes import format_size
from jaxplace._text import plural, suppresses
from jaxplace._trace.model import Kind, Process, Recording, Site, Tally, on_accelerator

_WORTH_MENDING = 4 * 2**20  # Bytes, over all the times that a line did it.
_FEWEST_STALLS = 8
_SHARE_OF_STEPS = 0.05  # Below this, the stalls were a warm-up and not the loop.
_FEWEST_REPEATS = 2

# For ranking only: rough seconds that each fault costs on a card, as the stand-in's own times mean nothing.
_SECONDS_A_BYTE = 1 / 10e9
_SECONDS_A_STALL = 1e-4
_FIRST = ("out-of-memory", "remote-device", "worker-opened-accelerator", "step-on-host", "scope-lost")

_CHECK_REMEDY = (
    "Use `jaxplace.check(...)` or `jaxplace.asserts`, inside `jaxplace.jit`: they never wait for the device."
)
# By the library's frame that waits, or by the one that launches the step if the same call does both.
_LIBRARY_REMEDIES = {
    r"equinox/_jit\.py": "`equinox.filter_jit`, which Diffrax uses too, waits at every call. Make the "
    "outermost call a `jax.jit` (with `equinox.partition` for modules), or replace the loop with `vmap`.",
    r"keras/.*/trainer\.py": "Keras waits at every batch for a callback with batch hooks, and at "
    "every call of `predict` or `train_on_batch`. Give one call more batches, use epoch hooks, or compile "
    "with `steps_per_execution`.",
    r"numpyro/.* in (run|fori_collect)$": "Pass `progress_bar=False` to keep the loop on the device.",
    r"numpyro/distributions/": "Outside `jax.jit`, NumPyro waits to validate each distribution. Compile the "
    "step, as in `jax.jit(svi.update)`.",
    "scipy/optimize/": "SciPy's optimisers run on the host. Use one that runs on the device, such as "
    '`optax.lbfgs`, or solve a small problem inside `jaxplace.on("cpu")`.',
}
_ANY_LIBRARY_REMEDY = (
    "The wait is inside a library. Look for an option that turns off its progress reports or checks, or "
    "make the call inside `jax.jit`."
)


class Related(NamedTuple):
    """Another line that has a part in a finding."""

    note: str
    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Finding:
    """A fault, on the user's line. `library` names the frame below it if the cause is in a library."""

    rule: str
    file: str
    line: int
    message: str
    source: str
    remedy: str
    count: int
    nbytes: int
    seconds: float
    library: str
    related: tuple[Related, ...]


class _Group:
    """Tallies that make one finding, earliest first."""

    def __init__(self, members: list[tuple[Process, Tally]]) -> None:
        self.tallies = sorted((tally for _, tally in members), key=lambda tally: tally.first)
        self.processes = list({id(process): process for process, _ in members}.values())
        self.first = self.tallies[0]
        self.count = sum(tally.count for tally in self.tallies)
        self.nbytes = sum(tally.nbytes for tally in self.tallies)

    def finding(self, rule: str, message: str, *related: Related | None, site: Site | None = None) -> Finding:
        site = site or self.first.site
        return Finding(
            rule,
            site.file,
            site.line,
            message,
            site.source,
            RULES[rule].remedy,
            self.count,
            self.nbytes,
            sum(tally.seconds for tally in self.tallies),
            site.library,
            tuple(other for other in related if other is not None),
        )

    def cause(self, note: str) -> Related | None:
        origin = self.first.origin
        return _related(note, origin) if origin and origin[:2] != self.first.site[:2] else None


def _related(note: str, site: Site) -> Related:
    return Related(note, site.file, site.line, site.source)


def _groups(
    members: Iterable[tuple[Process, Tally]], key: Callable[[Tally], Hashable] = lambda tally: tally.site[:2]
) -> list[_Group]:
    grouped = collections.defaultdict(list)
    for process, tally in members:
        grouped[key(tally)].append((process, tally))
    return [_Group(group) for group in grouped.values()]


def _users_line(site: Site, fallback: Site | None) -> Site:
    """`site`, or else the user's line that led there, when only libraries were on the stack."""
    if site.is_users or fallback is None or not fallback.file:
        return site
    if not installed_path(site.file):  # Unknown, or the line that started the thread.
        return fallback._replace(library=site.library)
    return fallback._replace(library=f"{site.file}:{site.line} in {site.function}")


def _scope_lost(recording: Recording) -> Iterator[Finding]:
    def same_function(tally: Tally) -> Hashable:
        return tally.origin, tally.site.file, tally.site.function

    for group in _groups(recording.tallies(Kind.LOST), same_function):
        first = group.first
        workers = sum(process.worker for process in group.processes)
        runner = plural(workers, "worker process", "worker processes") if workers else "another thread"
        lines = len({tally.site.line for tally in group.tallies})
        extent = f" on {lines} lines from here" if lines > 1 else ""
        message = (
            f"{plural(group.count, 'operation')}{extent} ({format_size(group.nbytes)}) "
            f"ran on {first.target}, not {first.source}, in {runner} that never saw the scope."
        )
        site = _users_line(first.site, first.origin)
        yield group.finding(
            "scope-lost", message, group.cause("the scope") if site is first.site else None, site=site
        )


def _backend_starts(recording: Recording) -> Iterator[Finding]:
    opened = [
        (process, tally)
        for process, tally in recording.tallies(Kind.BACKEND)
        if process.worker and not process.wants_accelerator and on_accelerator(tally.target)
    ]
    for group in _groups(opened):
        workers = plural(len(group.processes), "worker process", "worker processes")
        site = _users_line(group.first.site, group.processes[0].started_at)
        message = f"{workers} opened the {group.first.target}."
        yield group.finding("worker-opened-accelerator", message, site=site)
    for group in _groups(pair for pair in recording.tallies(Kind.IMPORT) if not pair[0].worker):
        message = f"An import opened the {group.first.target}. Imported from {group.first.name}."
        yield group.finding("import-time-array", message)


def _stalls(recording: Recording) -> Iterator[Finding]:
    runs: collections.Counter[Hashable] = collections.Counter()
    for _, tally in recording.tallies(Kind.COMPUTE):
        runs[tally.name, tally.site[:2]] += tally.count
    for group in _groups(recording.tallies(Kind.STALL)):
        usual = max(group.tallies, key=lambda tally: tally.count)
        steps = runs[usual.name, (usual.origin or Site())[:2]]
        # Several reads below one line, as in a library's logging call, still stall a step only once.
        by_frame: collections.Counter[Site] = collections.Counter()
        for tally in group.tallies:
            by_frame[tally.site] += tally.count
        ((site, group.count),) = by_frame.most_common(1)
        if group.count / len(group.processes) >= _FEWEST_STALLS and group.count >= _SHARE_OF_STEPS * steps:
            message = f"The host waited for the accelerator here at {plural(group.count, 'step')}."
            finding = group.finding("sync-in-loop", message, site=site)
            yield replace(finding, remedy=_stall_remedy(site, usual.origin or Site()) or finding.remedy)


def _stall_remedy(wait: Site, launch: Site) -> str | None:
    """Advice that fits better than the catalogue's, which is for a read in the user's own loop."""
    one_call = wait.library and launch.library and wait[:2] == launch[:2]
    for frame in (wait.library, launch.library if one_call else ""):
        for pattern, remedy in _LIBRARY_REMEDIES.items():
            if re.match(pattern, frame.replace("\\", "/")):
                return remedy
    if one_call:
        return _ANY_LIBRARY_REMEDY
    return _CHECK_REMEDY if re.match(r"assert\b", wait.source) else None


def _transfers(recording: Recording) -> Iterator[Finding]:
    for group in _groups(recording.tallies(Kind.STAGED)):
        if group.nbytes >= _WORTH_MENDING:
            what = format_size(group.nbytes) + (f" in {group.count:,} arrays" if group.count > 1 else "")
            message = f"{what} was built whole on {group.first.source}, only to go to {group.first.target}."
            yield group.finding("staged-allocation", message, group.cause("moved by"))
    for group in _groups(recording.tallies(Kind.REPEAT)):
        if group.nbytes >= _WORTH_MENDING and group.count >= _FEWEST_REPEATS:
            message = (
                f"The same data was uploaded {group.count:,} more times, {format_size(group.nbytes)} in all."
            )
            yield group.finding("repeated-upload", message)
    for group in _groups(recording.tallies(Kind.RETURN)):
        if group.nbytes >= _WORTH_MENDING:
            message = (
                f"{plural(group.count, 'array')} went to the host and straight back, "
                f"moving {format_size(group.nbytes)}."
            )
            yield group.finding("round-trip", message, group.cause("uploaded again by"))


def _wrong_devices(recording: Recording) -> Iterator[Finding]:
    for group in _groups(recording.tallies(Kind.PULLED)):
        message = (
            f"{group.first.name} ran on the CPU {plural(group.count, 'time')}, "
            f"because `{group.first.source}` was committed there."
        )
        yield group.finding("step-on-host", message, group.cause("committed by"))
    for group in _groups(recording.tallies(Kind.REMOTE)):
        users = ", ".join(process.label for process in group.processes[:4])
        yield group.finding("remote-device", f"{group.first.target} was used as a local device by {users}.")


def _out_of_memory(recording: Recording) -> Iterator[Finding]:
    for group in _groups(recording.tallies(Kind.FULL)):
        first, process = group.first, group.processes[0]
        if first.name:
            message = f"The accelerator filled up: {first.name}"
        else:
            message = (
                f"The simulated {first.target}, of {format_size(process.capacity or 0)}, had no room for "
                f"{format_size(first.nbytes / first.count)} more."
            )
        if "device=" in first.site.source:
            message += " JAX builds an array on the default device before it applies `device=`."
        held = [
            t for t in process.tallies.values() if t.kind == Kind.HELD and t.origin == first.site and t.count
        ]
        held.sort(key=lambda tally: -tally.nbytes / tally.count)
        holders = [_related(f"{format_size(t.nbytes / t.count)} held by", t.site) for t in held]
        yield group.finding("out-of-memory", message, *holders)


def _symptom_of(finding: Finding, causes: Iterable[Finding], lost: set[tuple[str, int]]) -> bool:
    """Whether mending another finding would make this one go away."""
    if finding.rule not in ("sync-in-loop", "repeated-upload", "round-trip", "staged-allocation"):
        return False
    explains = {"step-on-host"}
    if finding.rule == "sync-in-loop":
        explains |= {"round-trip", "staged-allocation"}
    same_line = (other for other in causes if (other.file, other.line) == (finding.file, finding.line))
    return (finding.file, finding.line) in lost or any(other.rule in explains for other in same_line)


def _misplaced_lines(recording: Recording, workers_are_blamed: bool) -> set[tuple[str, int]]:
    """The lines whose work should never have reached the accelerator."""
    lost = {tally.site for _, tally in recording.tallies(Kind.LOST)}
    # Not the function that only started a library's thread: its other lines are no part of that work.
    functions = {(site.file, site.function) for site in lost if site.is_users}
    return {
        tally.site[:2]
        for process, tally in recording.tallies()
        if tally.site in lost
        or (tally.site.file, tally.site.function) in functions
        or (workers_are_blamed and process.worker and not process.wants_accelerator)
    }


def _rank(finding: Finding) -> tuple[int, float]:
    stalls = finding.count if finding.rule == "sync-in-loop" else 0
    cost = finding.nbytes * _SECONDS_A_BYTE + stalls * _SECONDS_A_STALL
    return _FIRST.index(finding.rule) if finding.rule in _FIRST else len(_FIRST), -cost


def find(recording: Recording) -> list[Finding]:
    """The findings, worst first, without those that a comment silences or another finding explains."""
    finders = (_out_of_memory, _wrong_devices, _backend_starts, _scope_lost, _transfers, _stalls)
    found = [finding for finder in finders for finding in finder(recording)]
    found = [finding for finding in found if not suppresses(finding.source, finding.rule)]
    lost = _misplaced_lines(recording, any(f.rule == "worker-opened-accelerator" for f in found))
    kept = [finding for finding in found if not _symptom_of(finding, found, lost)]
    return sorted(kept, key=lambda finding: (*_rank(finding), finding.file, finding.line))
