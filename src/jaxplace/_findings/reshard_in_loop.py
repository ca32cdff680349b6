"""Finds lines that move large arrays between devices at every step."""

from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import Reshard
from jaxplace._model.recording import Recording
from jaxplace._model.steps import main_loop
from jaxplace._sizes import format_size
from jaxplace._text import plural

# A round is all that a line moves between two steps, or before it moves one of its arrays again.
_FEWEST_ROUNDS = 5
_SHARE_OF_STEPS = 0.25  # Less is an evaluation or a checkpoint.
_SMALLEST_ROUND = 2**20  # Bytes.
_REMEDY_FOR_STATE = (
    "Keep both in one sharding: make the array that it is combined with in the sharding that this one has, "
    "or give the step that makes it `out_shardings`."
)


def detect(recording: Recording) -> Iterator[Evidence]:
    for group in groups(recording.tallies(Reshard)):
        process = group.processes[0]
        moves = [tally for owner, tally in group.members if owner is process]
        old = [tally for tally in moves if tally.event.content != "new"]
        loop = main_loop(process)
        # In a program that has steps, what is moved again and again between two of them is set-up.
        starts = [t for t in moves if t.event.starts_round and (t.event.follows_step or not loop)]
        rounds = sum(tally.count for tally in starts)
        old_rounds = rounds
        if 0 < len(old) < len(moves):
            old_rounds -= 1  # In the first round the array was still new.
        nbytes = sum(tally.nbytes for tally in old)
        steps = loop.steps if loop else 0
        if rounds < max(_FEWEST_ROUNDS, _SHARE_OF_STEPS * steps) or nbytes < _SMALLEST_ROUND * old_rounds:
            continue
        move = max(old, key=lambda tally: tally.nbytes).event
        mover = "jit moves an argument" if move.by_jit else "This moves"
        message = (
            f"{mover} from {move.source} to {move.target} at {plural(rounds, 'step')}, "
            f"{format_size(nbytes / old_rounds)} a step."
        )
        remedy = "" if move.content == "same" else _REMEDY_FOR_STATE
        yield Evidence(move.site, message, rounds, nbytes, remedy=remedy)


RULE = Rule(
    name="reshard-in-loop",
    summary="A line moves a large array between devices at every step.",
    why=(
        "Each move sends the array across the links between devices, and holds a second copy of it. `jit` "
        "does the same, without a word, to an argument that is not where it is needed."
    ),
    remedy="Move it once, before the loop, and keep the result.",
    bad='weights, total = jaxplace.numpy.ones((2048, 2048), device="accelerator:0"), jax.jit(jnp.sum)\n'
    "total(weights)\n"
    "for _ in range(10):\n    total(jax.device_put(weights, jax.devices()[-1]))",
    good="weights, total = jaxplace.numpy.ones((2048, 2048), device=jax.devices()[-1]), jax.jit(jnp.sum)\n"
    "for _ in range(10):\n    total(weights)",
    detect=detect,
)
