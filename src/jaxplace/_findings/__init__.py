"""The findings. Each has a module with its explanation, its remedy, and its detector.

A finding is something that a competent engineer would change. Its detector is a function of a recording's
tallies and of nothing else, so it gives the same answer on a stored trace, and its test needs no JAX. `run`,
`fit`, `lint`, `explain` and the manual all take their words from here. `rule` says what a module defines.
"""

import importlib

from jaxplace._findings.rule import Rule
from jaxplace._model.findings import Finding
from jaxplace._model.recording import Recording
from jaxplace._model.suppressions import silences

_MODULES = (
    "scope_lost",
    "worker_opened_accelerator",
    "import_time_array",
    "late_platform_setting",
    "remote_device",
    "staged_allocation",
    "sync_in_loop",
    "repeated_upload",
    "round_trip",
    "step_on_host",
    "unchecked_copy",
    "out_of_memory",
    "recompile",
    "missing_donation",
    "replicated_state",
    "reshard_in_loop",
    "growing_memory",
    "captured_constant",
    "eager_loop",
    "idle_devices",
    "accidental_broadcast",
    "accelerator_detour",
    "incompatible_devices",
    "offloaded_operand",
    "missing_cpu_backend",
    "absent_device",
)

RULES: dict[str, Rule] = {
    rule.name: rule for rule in (importlib.import_module(f"{__name__}.{name}").RULE for name in _MODULES)
}


def find(recording: Recording) -> list[Finding]:
    """Return the findings, worst first, without those that a comment silences or another one explains."""
    found = [finding for rule in RULES.values() for finding in rule.findings(recording)]
    found = [finding for finding in found if not silences(finding.site.ignores, finding.rule)]
    misplaced = {
        line
        for rule in RULES.values()
        if rule.misplaced
        for line in rule.misplaced(recording, any(finding.rule == rule.name for finding in found))
    }
    causes = {(finding.rule, finding.file, finding.line) for finding in found}

    def is_symptom(finding: Finding) -> bool:
        rule = RULES[finding.rule]
        line = finding.file, finding.line
        explained = any((cause, *line) in causes for cause in rule.gives_way_to)
        return explained or (rule.follows_misplacement and line in misplaced)

    def order(finding: Finding) -> tuple[int, float, str, int]:
        rule = RULES[finding.rule]
        return rule.rank, -rule.cost(finding), finding.file, finding.line

    return sorted((finding for finding in found if not is_symptom(finding)), key=order)
