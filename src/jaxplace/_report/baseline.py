"""Summarises a run, to compare it with another or to write it as a baseline."""

from jaxplace._findings import RULES, find
from jaxplace._model.recording import Recording
from jaxplace._trace import summary


def summarise(recording: Recording) -> summary.Summary:
    return summary.of(recording, find(recording), [name for name, rule in RULES.items() if rule.run])


def render(recording: Recording) -> str:
    return summary.encode(summarise(recording))
