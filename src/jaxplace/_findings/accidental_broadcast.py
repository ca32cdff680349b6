"""Finds a column that is broadcast against a vector by mistake, which gives a square."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import Broadcast
from jaxplace._model.findings import Related
from jaxplace._model.recording import Recording
from jaxplace._model.suppressions import silences


def summed_squares(recording: Recording) -> Iterator[Broadcast]:
    """Yield the largest broadcast of each line whose square is put to no use but a sum."""
    for group in groups(recording.tallies(Broadcast)):
        if all(tally.event.is_summed for tally in group.tallies) and not silences(
            group.first.site.ignores, RULE.name
        ):
            yield max((tally.event for tally in group.tallies), key=lambda event: event.length)


def detect(recording: Recording) -> Iterator[Evidence]:
    for event in summed_squares(recording):
        n = event.length
        message = (
            f"A column of shape ({n}, 1) meets a vector of shape ({n},), so they broadcast to ({n}, {n}), "
            "which is then only summed. That compares every element with every other, so the result is "
            "probably wrong, whatever memory it gets."
        )
        column = event.column
        is_elsewhere = column and column.location != event.site.location
        related = (Related.at(column, "the column is from"),) if column and is_elsewhere else ()
        yield Evidence(event.site, message, related=related)


RULE = Rule(
    name="accidental-broadcast",
    summary="A column meets a row of the same length, and the square is only summed.",
    why=(
        "A model's output often has the shape (N, 1), and its targets (N,). Their difference has the shape "
        "(N, N), and its mean is still one number, so nothing fails. But the model learns only the targets' "
        "mean, and the work and the memory grow with the square of N."
    ),
    remedy="Give both the same shape, as with `column[:, 0]`. If all pairs are meant, write `row[None, :]`.",
    bad="x, w, y = jnp.ones((64, 3)), jnp.ones((3, 1)), jnp.ones(64)\nloss = jnp.mean((x @ w - y) ** 2)",
    good="x, w, y = jnp.ones((64, 3)), jnp.ones((3, 1)), jnp.ones(64)\n"
    "loss = jnp.mean(((x @ w)[:, 0] - y) ** 2)",
    detect=detect,
    rank=1,
)
