"""Says how much of the program a dry run covered, and so whether a low peak means that it fits."""

import collections
from collections.abc import Iterator
from pathlib import PurePath

from jaxplace._cost import doubts
from jaxplace._model import declarations, events, reasons, steps
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line
from jaxplace._model.verdict import ShortLoop


def _events(recording: Recording, *kinds: type[events.Event]) -> list[events.Event]:
    return [tally.event for kind in kinds for _, tally in recording.tallies(kind)]


def early_end(recording: Recording) -> events.EarlyEnd | None:
    """Return the event with which `fit` ended the program early, if it did."""
    return next((tally.event for _, tally in recording.tallies(events.EarlyEnd)), None)


def _obstacles(recording: Recording) -> list[events.Event]:
    decisive = [tally.event for _, tally in recording.tallies(events.Unsized) if tally.event.decisive]
    return [*decisive, *_events(recording, reasons.Obstacle), *_outgrown(recording)]


def _outgrown(recording: Recording) -> Iterator[reasons.OutgrowsTheRun]:
    """Yield each line whose growth would fill the device within the steps that `--total-steps` adds."""
    for process in recording.processes:
        main = steps.main_loop(process)
        total = steps.total_steps(process)
        if not (main and total and process.capacity):
            continue
        samples = sorted((tally.event for tally in process.of(events.Growth)), key=lambda each: each.step)
        for growth in {each.site: each for each in samples if each.function == main.function}.values():
            full_at = growth.step + (process.capacity - growth.level) // growth.rate
            if not growth.most_items and 2 * growth.step >= main.steps and main.steps < full_at < total:
                yield reasons.OutgrowsTheRun(growth.site, growth.rate, full_at)


def why_unsure(recording: Recording, interruption: str) -> reasons.Reason | None:
    """Return why the dry run cannot speak for the whole program, or None if it can."""
    if interruption:
        return reasons.Interrupted(interruption)
    if not recording.processes:
        return reasons.NoTrace()
    for obstacle in _obstacles(recording):
        return obstacle
    if not recording.saw_accelerator and not any(p.failure or p.status for p in recording.processes):
        return reasons.NoAccelerator()
    excused = int(any(recording.tallies(events.HarmlessCrash)))
    if len(doubts.failures(recording)) > excused:
        return reasons.Unfinished(excused)
    if not early_end(recording) and (
        unmatched := [each for each in _unmatched(recording) if each.is_required]
    ):
        return unmatched[0]
    if doubts.why_unchecked(recording) and not doubts.committed_to_cpu(recording):
        return reasons.OffTheAccelerator()
    if end := early_end(recording):
        return end if end.reason == end.HOST_MEMORY else None
    return _no_real_work(recording)


def _unmatched(recording: Recording) -> list[events.DataDeclared]:
    """Return the declarations of data that the program never asked for."""
    served = {tally.event.name for _, tally in recording.tallies(events.DataServed)}
    return [t.event for _, t in recording.tallies(events.DataDeclared) if t.event.name not in served]


def missing_data(recording: Recording) -> list[events.MissingData]:
    """Return what to declare so that the program goes on."""
    found = [tally.event for _, tally in recording.tallies(events.MissingData) if tally.event.name]
    served = {tally.site.location for _, tally in recording.tallies(events.DataServed)}
    for _, tally in recording.tallies(reasons.ShapeFromMadeUp):  # Its function's result has real shapes.
        site = tally.site
        name = declarations.function_to_declare(PurePath(site.file).stem, site.function)
        if name and site.is_users and tally.event.source.location in served:
            found.append(events.MissingData(site, "", name, "SHAPES"))
    return list({each.name: each for each in found}.values())


def _no_real_work(recording: Recording) -> reasons.NoRealWork | None:
    """Return the reason, if the program only set things up."""
    uncalled = [t.event.function for _, t in recording.tallies(events.NeverCalled) if not t.event.on_import]
    has_calls = bool(doubts.committed_to_cpu(recording))
    for process in recording.processes:
        if steps.main_loop(process):
            return None
        for tally in process.of(events.Call):
            program = process.programs.get(tally.event.program or 0)
            if steps.may_be_step(tally.event) and program and program.argument_bytes >= events.LARGE:
                return None
            has_calls |= on_accelerator(tally.event.devices)
    return reasons.NoRealWork(tuple(dict.fromkeys(uncalled))) if uncalled or not has_calls else None


def short_loops(recording: Recording) -> list[ShortLoop]:
    """Return each loop that was cut short, with its longest run and its greatest growth."""
    by_line: dict[Line, list[events.ShortenedLoop]] = collections.defaultdict(list)
    for _, tally in recording.tallies(events.ShortenedLoop):
        by_line[tally.site.location].append(tally.event)
    loops = []
    for line, runs in by_line.items():
        longest = max(runs, key=lambda run: (run.length or 0, run.ran))
        loops.append(ShortLoop(*line, longest.length, longest.ran, max(run.growth_bytes for run in runs)))
    return sorted(loops, key=lambda loop: loop[:2])


def skipped(recording: Recording) -> reasons.Skipped | None:
    """Return how many steps ran and how many did not, or None if every iteration of every loop ran."""
    for process in recording.processes:
        main = steps.main_loop(process)
        if main and (others := (steps.total_steps(process) or 0) - main.steps) > 0:
            return reasons.Skipped(main.steps, others, are_steps=True)
    loops = short_loops(recording)
    if not loops:
        return None
    is_endless = any(tally.event.length is None for _, tally in recording.tallies(events.ShortenedLoop))
    for process in recording.processes:
        if main := steps.main_loop(process):
            others = sum(tally.count for tally in process.of(events.SkippedCall) if main.makes(tally.event))
            if others or is_endless:
                return reasons.Skipped(main.steps, None if is_endless else others, are_steps=True)
    longest = max(loops, key=lambda loop: loop.length or 0)
    return reasons.Skipped(
        longest.ran, None if is_endless else (longest.length or 0) - longest.ran, are_steps=False
    )


def unsized(recording: Recording) -> list[events.Event]:
    """Return what was not sized. Those that rule out "fits" come first."""
    end = early_end(recording)
    found = [
        *_obstacles(recording),
        *_events(recording, events.Unsized),
        *doubts.committed_to_cpu(recording),
        *([end] if end and end.reason == end.STEPS else []),
        *_events(recording, events.HarmlessCrash),
        *_never_called(recording),
    ]
    return list(dict.fromkeys(found))


def _never_called(recording: Recording) -> list[events.NeverCalled]:
    """Return the jitted functions that no process called. A spawned worker jits them all again."""
    by_process = [
        ({tally.event.function for tally in process.of(events.Call)}, list(process.of(events.NeverCalled)))
        for process in recording.processes
    ]
    return [
        tally.event
        for own, uncalled in by_process
        for tally in uncalled
        if not any(tally.event.function in called for called, _ in by_process if called is not own)
    ]


def assumed(recording: Recording) -> list[events.Event]:
    """Return what the dry run did in place of the real thing."""
    served = {tally.event.name: tally.event for _, tally in recording.tallies(events.DataServed)}
    kinds = reasons.Override, reasons.DoubtLost, events.Assumption, events.MadeUpRead, events.Refusal
    # A program that died of something else may not have come to its data.
    has_come = missing_data(recording) or not doubts.failures(recording)
    return [*served.values(), *(_unmatched(recording) if has_come else ()), *_events(recording, *kinds)]
