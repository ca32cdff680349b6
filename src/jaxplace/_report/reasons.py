"""Puts into words why a dry run could not tell, and what it did in place of the real thing."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxplace._cost import causes, coverage, doubts
from jaxplace._findings import find
from jaxplace._findings.accidental_broadcast import summed_squares
from jaxplace._model import events, reasons
from jaxplace._model.causes import BROADCAST
from jaxplace._model.recording import Recording, Trial
from jaxplace._model.sites import Site
from jaxplace._model.verdict import Remark, Verdict
from jaxplace._report import absent, overheads
from jaxplace._sizes import format_size
from jaxplace._text import plural

_MOST_NAMED = 3
# For each action that a guard refuses: what to call it, and the flag that allows it.
_GUARDED = {
    events.Refusal.CONNECTION: ("connection", "--allow-network"),
    events.Refusal.WRITE: ("write", "--allow-writes"),
    "": ("write or a connection", "--allow-writes"),
}
_TO_TAKE = "Take that branch unconditionally once, and it will be sized."
_TO_GO_ON = "Raise JAXPLACE_EFFORT to run more of it, or narrow the question with --steps."


def explained(verdict: Verdict, trial: Trial) -> Verdict:
    """Return the verdict of a dry run with its reasons and assumptions in words, and with its findings."""
    recording = trial.recording
    caveats = [Remark("", 0, caveat) for process in recording.processes for caveat in process.caveats]
    assumptions = [*caveats, *remarks(coverage.assumed(recording))]
    for change in trial.changes:
        if _is_cache(Path(change.path)):
            continue
        verb = "written" if change.action == "write" else "removed"
        message = f"{change.path} was not {verb}, though the program saw it so."
        assumptions.append(Remark(change.file, change.line, message))
    is_lost = verdict.fits and any(recording.tallies(reasons.DoubtLost))
    lost = "if the made-up values that it reads back decide no shape or branch" if is_lost else ""
    found = causes.with_accidents(verdict.causes, summed_squares(recording))
    if found and found[0].cause == BROADCAST:  # The call that runs out may be far from it.
        site = found[0].site
        verdict = dataclasses.replace(verdict, peak_site=site, failure_site=verdict.failure_site and site)
    return dataclasses.replace(
        verdict,
        causes=found,
        reason="" if verdict.doubt is None else why_unsure(verdict.doubt, recording),
        condition=" and ".join(filter(None, [condition(verdict.skipped), lost])),
        unsized=list(dict.fromkeys(remarks(coverage.unsized(recording)))),
        assumptions=list(dict.fromkeys([*assumptions, *verdict.assumptions])),
        findings=overheads.with_cost_of_idling(overheads.priced(find(recording), verdict.forecast), verdict),
    )


def _is_cache(path: Path) -> bool:
    """Return whether a path is among a library's caches and settings, such as ~/.cache and ~/.keras."""
    if path.is_relative_to(Path.cwd()) and Path.cwd() != Path.home():
        return "__pycache__" in path.parts
    return any(part.startswith(".") or "cache" in part.lower() for part in path.parts)


def why_unsure(reason: reasons.Reason, recording: Recording) -> str:
    """Return the sentences that follow "could not tell"."""
    match reason:
        case reasons.Interrupted(by):
            return f"It was stopped by {by} before the program's end."
        case reasons.NoTrace():
            return "The program left no trace."
        case reasons.NoAccelerator():
            return f"The program never used the accelerator.{absent.cause(recording)}"
        case reasons.Unfinished():
            failure = doubts.failures(recording, "sized")[reason.excused]
            return failure + absent.cause(recording) + _our_part(recording)
        case reasons.WorkerDied():
            return f"{_place(reason.site)}: {describe(reason)}{absent.cause(recording)}"
        case reasons.OffTheAccelerator():
            return doubts.why_unchecked(recording, "sized")
        case reasons.NoRealWork(uncalled) if uncalled:
            names = ", ".join(uncalled)
            return (
                f"The program ended before any real work: it never called {names}.{absent.cause(recording)}"
            )
        case reasons.NoRealWork():
            return "The program ended before any real work."
    return f"{_place(reason.site)}: {describe(reason)}" if reason.site.file else describe(reason)


def _our_part(recording: Recording) -> str:
    """Return a sentence to follow a crash's reason, if a guard or a cut loop may be its cause."""
    for _, crash in recording.tallies(events.CrashAtGuard):
        noun, flag = _GUARDED[crash.event.action]
        if crash.event.target:
            return f" jaxplace refused its {noun} to {crash.event.target}; {flag} allows it."
        return f" jaxplace may have refused a {noun}; {flag} allows it."
    for _, loop in recording.tallies(events.ShortenedLoop):
        return f" The cause may be that the loop at {_place(loop.site)} was cut short. {_TO_GO_ON}"
    return ""


def _place(site: Site) -> str:
    return f"{site.path or site.file}:{site.line}"


def describe(event: events.Event) -> str:
    """Return what an event of a dry run means for its verdict."""
    match event:
        case events.Unsized() | events.Assumption() | events.MadeUpRead():
            return event.message
        case reasons.ShapeFromMadeUp(source=source):
            return (
                f"A shape here was decided by a value made up at {_place(source)}. Give it as a number, or "
                "compute it with NumPy from real data, and it will be sized."
            )
        case reasons.BranchNotTaken(source=source) if source:
            return (
                f"Work on the accelerator here did not run, because of a value made up at {_place(source)}. "
                + _TO_TAKE
            )
        case reasons.BranchNotTaken():
            return f"Work on the accelerator here did not run before its loop was cut short. {_TO_TAKE}"
        case reasons.LoopEndedByMadeUp(source=source):
            return (
                f"A value made up at {_place(source)} ended this loop. Test it with `if` and `break` instead."
            )
        case reasons.ShapeFromSkipped(loop=loop):
            return f"A shape here follows the loop at {_place(loop)}, which was cut short. {_TO_GO_ON}"
        case reasons.GrowsWithoutEnd(rate=rate, full_at=full_at):
            return (
                f"This loop keeps {format_size(rate)} more at each iteration, and its length is not known. "
                f"The device would be full at iteration {full_at:,}. Give it a length, or use --steps."
            )
        case reasons.OutgrowsTheRun(rate=rate, full_at=full_at):
            return (
                f"This line keeps {format_size(rate)} more at each step, so the device would be full at step "
                f"{full_at:,}, before --total-steps. Keep less, or declare the data at its real size."
            )
        case reasons.RareGrowth():
            return (
                "More of this line's arrays are kept each time that a rare branch runs, in a loop that was "
                f"cut short. {_TO_GO_ON}"
            )
        case reasons.ShapesKeepGrowing():
            return (
                "The arrays in this loop get larger as it goes on, so its later programs were not sized. "
                "Allocate them at their final size, or start the run at that size."
            )
        case reasons.WorkerDied(is_task=is_task, exception=exception, path=path):
            who = "A task in a pool" if is_task else "A thread"
            return (
                f"{who} raised {exception}{path and f' for {path}'}, so the work that depends on it was not "
                "sized. Fix that, or declare the data that it lacked with --data."
            )
        case reasons.ChildFailed(status=status):
            return f"A child process from this line exited with status {status}, before its work was done."
        case reasons.CheckWaived(source=source) if source:
            return f"This check was taken to pass, as it depends on a value made up at {_place(source)}."
        case reasons.CheckWaived():
            return "This check failed after a loop was cut short, and was taken to pass."
        case reasons.ExitRefused(source=source):
            return (
                f"A value made up at {_place(source)} decides if the loop ends here, so it went on. A real "
                "run may be shorter."
            )
        case reasons.DoubtLost(source=source):
            return (
                f"Values that were made up from {_place(source)} on may come back here, from a file, a "
                "process or another library. They are taken to be real."
            )
        case reasons.BranchForced():
            return (
                "This branch was taken by force, as the iterations that come to it were skipped. Its time is "
                "left out of those."
            )
        case events.EarlyEnd(reason=events.EarlyEnd.STEPS, steps=steps):
            return f"Stopped after {plural(steps, 'step')}, as --steps asks. Leave that out to size the rest."
        case events.EarlyEnd():
            return "It was stopped, as the program's own data was filling this machine's memory."
        case events.HarmlessCrash():
            return "The program ended here with an error. Nothing after it uses the accelerator."
        case events.NeverCalled(function=function):
            return f"{function} was jitted and never called. Run the program so that it is."
        case events.StepOnCpu(function=function, argument=argument):
            return f"{function} runs on the CPU, where `{argument}` is committed. Its time is left out."
        case events.DataServed() | events.DataDeclared():
            return absent.describe(event)
        case events.Refusal(action=action, target=target):
            noun, flag = _GUARDED[action]
            return f"A {noun} to {target} was refused. {flag} allows it."
    raise AssertionError(event)


def remarks(found: Sequence[events.Event]) -> Iterator[Remark]:
    """Yield a remark for each event. The functions that were jitted on import and never called share one."""
    imported = [event for event in found if isinstance(event, events.NeverCalled) and event.on_import]
    yield from (Remark(*event.site.location, describe(event)) for event in found if event not in imported)
    if imported:
        names = list(dict.fromkeys(function.function for function in imported))
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        message = f"{plural(len(imported), 'function')} jitted on import went uncalled: {listed}"
        yield Remark(*imported[0].site.location, message)


def condition(skipped: reasons.Skipped | None) -> str:
    """Return what a verdict rests on if loops were cut short, to follow a comma."""
    if skipped is None:
        return ""
    unit = "steps" if skipped.are_steps else "iterations"
    rest = f"its later {unit}" if skipped.others is None else f"the other {skipped.others:,} {unit}"
    return f"if {rest} are like these {skipped.ran:,}"
