"""Why the absence of findings in a recording would prove nothing."""

from jaxplace._model.events import Call, Move, StepOnCpu, Traffic
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Process, Recording
from jaxplace._model.steps import main_loop
from jaxplace._text import signal_name

_CALLS_OF_A_LOOP = 8  # Calls by one line.
_HOW_WORK_MISSES_THE_STAND_IN = (
    'A program keeps off it by setting `jax_platforms` or `jax_platform_name` to "cpu", and by '
    '`jax.devices(jax.default_backend())`, because the plain stand-in\'s platform is "cpu".'
)


def doubts(recording: Recording) -> list[str]:
    """Return what a reader must know before trusting the report, most important first."""
    found = failures(recording)
    unchecked = why_unchecked(recording)
    # With no accelerator at all, the remedy is worth giving whatever else happened.
    if unchecked and (not found or not any(p.simulated or p.accelerators for p in recording.processes)):
        found.append(unchecked)
    return found


def failures(recording: Recording, verb: str = "checked") -> list[str]:
    """Return the ways in which the program or its trace fell short of the end."""
    found = [text for process in recording.processes if (text := _ending(process, verb))][:3]
    if not recording.complete:
        cut = ", ".join(process.label for process in recording.processes if not process.complete)
        found.append(
            f"The trace is incomplete ({cut}): the run was killed, is still going, or could not write."
        )
    return found + [f"{problem[0].upper()}{problem[1:]}" for problem in recording.problems if problem]


def committed_to_cpu(recording: Recording) -> list[StepOnCpu]:
    """Return the jitted calls on the CPU, if they are the main work and the program asked for each of them.

    Committing every input there is how one asks, and the real hardware would do the same.
    """
    calls = [tally.event for _, tally in recording.tallies(StepOnCpu)]
    is_asked_for = all(call.argument and not call.is_accidental for call in calls)
    return calls if is_asked_for and not any(map(main_loop, recording.processes)) else []


def _ending(process: Process, verb: str) -> str:
    """Say how a process failed, or return "" if it did not."""
    who = "The program" if process.label == "main" else process.label.capitalize()
    if process.failure:
        site = process.failure.site
        place = f" at {site.path or site.file}:{site.line}" if site.file else ""
        how = f"raised {process.failure.exception}{place}"
    elif process.status < 0:
        how = f"was killed by {signal_name(-process.status)}"
    elif process.status:
        how = f"exited with status {process.status}"
    else:
        return ""
    return f"{who} {how}, so only what ran before that was {verb}."


def _scoped_to_cpu(process: Process) -> Call | None:
    """Return a repeated jitted call that a scope put on the CPU, and whose inputs had to follow it."""
    fetched = {move.site.location for move in process.of(Move) if not on_accelerator(move.event.target)}
    calls = (call for call in process.of(Call) if call.count > 1 and call.site.location in fetched)
    return next((c.event for c in calls if c.event.jitted and c.event.scoped), None)


def why_unchecked(recording: Recording, verb: str = "checked") -> str:
    """Say why the run shows little or nothing about the accelerator, or return "" if it does."""
    if not recording.saw_accelerator:
        if any(process.simulated for process in recording.processes):
            return (
                f"Nothing was {verb}, so there are no findings: the program never opened the simulated "
                "accelerator."
            )
        return (
            "There was nothing to see: no accelerator was opened. Use `jaxplace run --simulate`, or "
            "`jaxplace.simulate()`, for a stand-in."
        )
    is_plain = any(process.simulated and not process.hardware for process in recording.processes)
    hint = f" {_HOW_WORK_MISSES_THE_STAND_IN}" if is_plain else ""
    calls = [tally.event for _, tally in recording.tallies(Call)]
    in_a_loop = any(
        tally.event.scoped and tally.count >= _CALLS_OF_A_LOOP for _, tally in recording.tallies(Call)
    )
    computed = any(on_accelerator(call.devices) for call in calls)
    if not computed and (in_a_loop or not any(recording.tallies(Traffic))):
        message = f"Nothing was {verb}: no work reached the accelerator."
        return message + hint if calls else message
    if not any(call.jitted for call in calls):
        return ""
    for process in recording.processes:
        if main_loop(process) is not None:
            continue
        for tally in process.of(StepOnCpu):
            if tally.count > 1 or not any(call.jitted and on_accelerator(call.devices) for call in calls):
                ran = f"{tally.event.function} ran on the CPU"
                return f"Little was {verb}: {ran}, and no loop ran on the accelerator.{hint}"
        if step := _scoped_to_cpu(process):
            return (
                f"Little was {verb}: a scope took {step.function} and its state from the accelerator to the "
                "CPU, and no loop ran on the accelerator. If the scope is meant for the loader, put it "
                "around that alone, or use `jaxplace.pipeline`."
            )
    return ""
