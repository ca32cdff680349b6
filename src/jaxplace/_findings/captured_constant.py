"""Finds large arrays that were compiled into a program as constants."""

from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FIXING, Evidence, Rule, groups, held_cost
from jaxplace._model.events import Constants
from jaxplace._model.recording import Recording
from jaxplace._sizes import format_size


def detect(recording: Recording) -> Iterator[Evidence]:
    large = (
        (process, tally)
        for process, tally in recording.tallies(Constants)
        if tally.nbytes >= WORTH_FIXING * tally.count
    )
    for group in groups(large):
        largest = max(group.tallies, key=lambda tally: tally.nbytes / tally.count)
        event = largest.event
        nbytes = largest.nbytes // largest.count
        names = ", ".join(f"`{name}`" for name in event.variables) or "arrays that it closes over"
        message = (
            f"{format_size(nbytes)} is built into {event.function} as constants: {names}. "
            "Each compilation copies them, and each device holds them whole."
        )
        if event.site.library is None or event.variables:
            yield Evidence(event.site, message, group.count, nbytes)


RULE = Rule(
    name="captured-constant",
    summary="Large arrays were built into a compiled program, in place of being its arguments.",
    why=(
        "Before JAX 0.12, or with `jax_use_simplified_jaxpr_constants` off, an array that a jitted function "
        "closes over becomes part of the program. That slows compiling, and the array cannot be sharded or "
        "freed."
    ),
    remedy="Pass them to the function as arguments, after one `jax.device_put`.",
    bad="table = np.arange(2.0**21, dtype=np.float32)\n"
    "jax.jit(lambda rows: jnp.take(table, rows))(np.arange(4))",
    good=(
        "table = jax.device_put(np.arange(2.0**21, dtype=np.float32))\njax.jit(jnp.take)(table, np.arange(4))"
    ),
    detect=detect,
    cost=held_cost,
)
