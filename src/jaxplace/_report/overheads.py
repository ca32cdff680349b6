"""Says what each finding adds to the predicted time of a step, and what idle devices add to the cost."""

import dataclasses

from jaxplace._hardware.chips import Hardware
from jaxplace._model.findings import Finding
from jaxplace._model.times import Forecast
from jaxplace._model.verdict import Verdict
from jaxplace._report.times import dollars, duration

_SLOW_THE_STEP = ("sync-in-loop", "repeated-upload", "round-trip", "reshard-in-loop", "eager-loop")
_NEGLIGIBLE = 0.01  # Of a step.
_WORTH_QUOTING = 0.1  # Dollars.


def priced(findings: list[Finding], forecast: Forecast | None) -> list[Finding]:
    """Say what each finding adds to a step. Sort those by that cost, and drop the negligible."""
    step = forecast.known_step if forecast else None
    if not (forecast and step):
        return findings
    costs = {index: cost for index, found in enumerate(findings) if (cost := _cost(found, forecast))}
    ranked = iter(sorted(costs, key=lambda index: -costs[index]))
    order = [next(ranked) if index in costs else index for index in range(len(findings))]
    order = [index for index in order if costs.get(index, step) >= _NEGLIGIBLE * step]
    return [_with_cost(findings[i], costs[i], step) if i in costs else findings[i] for i in order]


def with_cost_of_idling(findings: list[Finding], verdict: Verdict) -> list[Finding]:
    """Add to `idle-devices` what the same work costs on the devices that it uses."""
    return [_with_saving(each, verdict) if each.rule == "idle-devices" else each for each in findings]


def _with_saving(finding: Finding, verdict: Verdict) -> Finding:
    rented = verdict.hardware
    counts = range(rented.devices - finding.count, rented.devices)
    smaller = next((each for each in (Hardware(rented.chip, n) for n in counts) if each.exists), None)
    forecast = verdict.forecast
    if not (verdict.fits and smaller and forecast):
        return finding
    cost = forecast.cost(forecast.run or 1000 * (forecast.step or 0))
    if cost and cost >= _WORTH_QUOTING:
        subject = "The same run costs" if forecast.run else "The same 1,000 steps cost"
        lower = dollars(cost * smaller.devices / rented.devices, forecast.is_floor)
        saving = f"{subject} {lower} on {smaller.name}, in place of {dollars(cost, forecast.is_floor)}."
    else:
        saving = f"The same work takes as long on {smaller.name}."
    return dataclasses.replace(finding, message=f"{finding.message} {saving}")


def _cost(finding: Finding, forecast: Forecast) -> float:
    if finding.rule not in _SLOW_THE_STEP:
        return 0.0
    lines = {(finding.file, finding.line), *((other.file, other.line) for other in finding.related)}
    seconds = sum(forecast.overheads.get(line, 0.0) for line in lines)
    # After a wait, nothing hides the program's own work on the host.
    return seconds + forecast.slow_host * (forecast.waits and finding.rule == "sync-in-loop")


def _with_cost(finding: Finding, seconds: float, step: float) -> Finding:
    share = seconds / step
    part = f"or {share:.0%} of it" if share < 1 else "which is most of it"
    cost = f"Here that costs up to {duration(seconds)} a step, {part}."
    return dataclasses.replace(finding, message=f"{finding.message} {cost}")
