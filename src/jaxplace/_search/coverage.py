"""Says how much of the program a dry run covered, and so whether a low peak means that it fits."""

import collections
from collections.abc import Iterator

from jaxplace._model import events, steps
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line, Site
from jaxplace._model.verdict import Loop, Remark
from jaxplace._search.trial import Trial
from jaxplace._text import plural
from jaxplace._trace import doubts

_MOST_NAMED = 3
# For each action that a guard refuses: what to call it, and the flag that allows it.
_GUARDED = {
    events.Refusal.CONNECTION: ("connection", "--allow-network"),
    events.Refusal.WRITE: ("write", "--allow-writes"),
    "": ("write or a connection", "--allow-writes"),
}


def early_end(recording: Recording) -> events.EarlyEnd | None:
    """Return the event with which `fit` ended the program early, if it did."""
    return next((tally.event for _, tally in recording.tallies(events.EarlyEnd)), None)


def why_unsure(trial: Trial) -> str:
    """Return why the dry run cannot speak for the whole program, or "" if it can."""
    recording = trial.recording
    if trial.interruption:
        return f"It was stopped by {trial.interruption} before the program's end."
    if not recording.processes:
        return "The program left no trace."
    for _, tally in recording.tallies(events.Unsized):
        if tally.event.decisive:
            return f"{_prefix(tally.site)}{tally.event.message}"
    if not recording.saw_accelerator and not any(p.failure or p.status for p in recording.processes):
        return "The program never used the accelerator."
    reasons = doubts.failures(recording) if doubts.committed_to_cpu(recording) else doubts.doubts(recording)
    if any(recording.tallies(events.HarmlessCrash)):
        reasons = reasons[1:]  # The crash is the first of them.
    if reasons:
        return reasons[0].replace("was checked", "was sized") + _hint(recording)
    end = early_end(recording)
    if end and end.reason == end.HOST_MEMORY:
        return (
            f"{_prefix(end.site)}It was stopped, as the program's own data was filling this machine's memory."
        )
    return "" if end else _why_no_real_work(recording)


def _prefix(site: Site) -> str:
    """Return "file:line: " to put before a message, or "" if the site is not known."""
    return f"{site.path or site.file}:{site.line}: " if site.file else ""


def _hint(recording: Recording) -> str:
    """Return a sentence to follow a crash's reason, if a refused write or connection may be its cause."""
    for _, crash in recording.tallies(events.CrashAtGuard):
        noun, flag = _GUARDED[crash.event.action]
        if crash.event.target:
            return f" jaxplace refused its {noun} to {crash.event.target}; {flag} allows it."
        return f" jaxplace may have refused a {noun}; {flag} allows it."
    return ""


def refusals(recording: Recording) -> Iterator[Remark]:
    """Yield each connection or write that a guard refused."""
    for _, tally in recording.tallies(events.Refusal):
        noun, flag = _GUARDED[tally.event.action]
        yield Remark(*tally.site.location, f"A {noun} to {tally.event.target} was refused. {flag} allows it.")


def _why_no_real_work(recording: Recording) -> str:
    """Return why the program showed nothing, if it only set things up, and otherwise ""."""
    uncalled = [t.event.function for _, t in recording.tallies(events.NeverCalled) if not t.event.on_import]
    has_calls = bool(doubts.committed_to_cpu(recording))
    for process in recording.processes:
        if steps.main_loop(process):
            return ""
        for tally in process.of(events.Call):
            program = process.programs.get(tally.event.program or 0)
            if steps.may_be_step(tally.event) and program and program.argument_bytes >= events.LARGE:
                return ""
            has_calls |= on_accelerator(tally.event.devices)
    if uncalled:
        return (
            f"The program ended before any real work: it never called {', '.join(dict.fromkeys(uncalled))}."
        )
    return "" if has_calls else "The program ended before any real work."


def shortened_loops(recording: Recording) -> list[Loop]:
    """Return each loop that was shortened, with its longest run and its greatest growth."""
    by_line: dict[Line, list[events.ShortenedLoop]] = collections.defaultdict(list)
    for _, tally in recording.tallies(events.ShortenedLoop):
        by_line[tally.site.location].append(tally.event)
    loops = []
    for line, runs in by_line.items():
        longest = max(runs, key=lambda run: (run.length or 0, run.ran))
        loops.append(Loop(*line, longest.length, longest.ran, max(run.growth_bytes for run in runs)))
    return sorted(loops, key=lambda loop: loop[:2])


def unsized(recording: Recording) -> Iterator[Remark]:
    """Yield what was not sized, each with how to reach it. Those that rule out "fits" come first."""
    gaps = [tally.event for _, tally in recording.tallies(events.Unsized)]
    for gap in sorted(gaps, key=lambda gap: not gap.decisive):
        yield Remark(*gap.site.location, gap.message)
    for call in doubts.committed_to_cpu(recording):
        message = (
            f"{call.function} runs on the CPU, where `{call.argument}` is committed. Its time is left out."
        )
        yield Remark(*call.site.location, message)
    end = early_end(recording)
    if end and end.reason == end.STEPS:
        message = (
            f"Stopped after {plural(end.steps, 'step')}, as --steps asks. Leave that out to size the rest."
        )
        yield Remark(*end.site.location, message)
    for _, crash in recording.tallies(events.HarmlessCrash):
        message = "The program ended here, at a refused connection. Nothing after it uses the accelerator."
        yield Remark(*crash.site.location, message)
    uncalled = [tally.event for _, tally in recording.tallies(events.NeverCalled)]
    for function in (function for function in uncalled if not function.on_import):
        message = f"{function.function} was jitted and never called. Run the program so that it is."
        yield Remark(*function.site.location, message)
    if imported := [function for function in uncalled if function.on_import]:
        names = list(dict.fromkeys(function.function for function in imported))
        listed = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += ", ..."
        message = f"{plural(len(imported), 'function')} jitted on import went uncalled: {listed}"
        yield Remark(*imported[0].site.location, message)
