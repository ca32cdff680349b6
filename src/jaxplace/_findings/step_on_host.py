"""Finds jitted work that a committed input took to the CPU."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import StepOnCpu
from jaxplace._model.recording import Recording
from jaxplace._text import plural


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(StepOnCpu), lambda step: (step.site.location, step.function)):
        step_on_cpu = next((tally.event for tally in group.tallies if tally.event.is_accidental), None)
        if step_on_cpu is None:
            continue
        message = (
            f"{step_on_cpu.function} ran on the CPU {plural(group.count, 'time')}, "
            f"because `{step_on_cpu.argument}` was committed there."
        )
        yield group.evidence(message, "committed by", step_on_cpu.committed_at)


RULE = Rule(
    name="step-on-host",
    summary="Jitted work ran on the CPU because an input was committed there, with no scope asking for it.",
    why="A computation follows its committed inputs. One batch that is committed to the CPU, by "
    "`from_dlpack` or `device_put`, takes the whole step there, and every other input with it.",
    remedy='Move that input first, with `jaxplace.put(x, "accelerator")`, or run the call inside '
    '`jaxplace.on("cpu")` if the CPU is meant.',
    bad="weights, batch = jnp.ones((512, 512)), jnp.from_dlpack(np.ones((8, 512), np.float32))\n"
    "jax.jit(lambda w, x: x @ w)(weights, batch)",
    good="weights, batch = jnp.ones((512, 512)), jnp.from_dlpack(np.ones((8, 512), np.float32))\n"
    'jax.jit(lambda w, x: x @ w)(weights, jaxplace.put(batch, "accelerator"))',
    detect=detect,
    rank=3,
)
