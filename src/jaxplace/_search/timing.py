"""Adds the predicted time and cost to a verdict, and says what its findings cost."""

import dataclasses
from collections.abc import Mapping

from jaxplace._cost import runs
from jaxplace._hardware.prices import Price
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._model.steps import main_loop
from jaxplace._model.times import Forecast
from jaxplace._model.verdict import Verdict
from jaxplace._report.times import duration
from jaxplace._search import coverage

_SLOW_THE_STEP = ("sync-in-loop", "repeated-upload", "round-trip", "reshard-in-loop", "eager-loop")
_NEGLIGIBLE = 0.01  # Of a step.


def add_to(verdict: Verdict, recording: Recording, prices: Mapping[str, Price]) -> Verdict:
    """Return the verdict with the forecast for the process that took the steps."""
    busy = [process for process in recording.processes if process.accelerators]
    if not busy:
        return verdict
    process = max(busy, key=lambda each: (main_loop(each) is not None, not each.worker, len(each.programs)))
    forecast = runs.forecast(process, verdict.hardware, prices.get(verdict.hardware.chip.name))
    if coverage.why_unsure(recording, verdict.interruption) is not None:  # The dry run did not see all of it.
        forecast = dataclasses.replace(forecast, steps=None, run=None)
    findings = priced(verdict.findings, forecast)
    return dataclasses.replace(verdict, forecast=forecast, findings=findings, process=process)


def priced(findings: list[Finding], forecast: Forecast) -> list[Finding]:
    """Say what each finding adds to a step. Those are then ranked by it, and the negligible come last."""
    step = forecast.known_step
    if not step:
        return findings
    costs = {index: cost for index, found in enumerate(findings) if (cost := _cost(found, forecast))}
    ranked = iter(sorted(costs, key=lambda index: -costs[index]))
    order = [next(ranked) if index in costs else index for index in range(len(findings))]
    order.sort(key=lambda index: costs.get(index, step) < _NEGLIGIBLE * step)
    return [_with_cost(findings[i], costs[i], step) if i in costs else findings[i] for i in order]


def _cost(finding: Finding, forecast: Forecast) -> float:
    if finding.rule not in _SLOW_THE_STEP:
        return 0.0
    lines = {(finding.file, finding.line), *((other.file, other.line) for other in finding.related)}
    seconds = sum(forecast.overheads.get(line, 0.0) for line in lines)
    # After a wait, nothing hides the program's own work on the host.
    return seconds + forecast.slow_host * (forecast.waits and finding.rule == "sync-in-loop")


def _with_cost(finding: Finding, seconds: float, step: float) -> Finding:
    share = seconds / step
    if share < _NEGLIGIBLE:
        amount = "under 0.1%" if share < 0.001 else f"{share:.1%}"
        cost = f"Here that costs {amount} of a step, which is hardly worth fixing."
    elif share < 1:
        cost = f"Here that costs up to {duration(seconds)} a step, or {share:.0%} of it."
    else:
        cost = f"Here that costs up to {duration(seconds)} a step, which is most of it."
    return dataclasses.replace(finding, message=f"{finding.message} {cost}")
