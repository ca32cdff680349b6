"""Finds lines that hold more memory at every step."""

from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FREEING, Evidence, Rule, groups, held_cost
from jaxplace._model.events import Call, Growth
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.steps import Loop, main_loop
from jaxplace._sizes import format_size

_STILL_GROWING = 0.75  # The share of the loop that the last rise must be within. Samples are 25% apart.
_USUAL_DEVICE = 16 * 2**30


def detect(recording: Recording) -> Iterator[Evidence]:
    loops = {process: main_loop(process) for process in recording.processes}
    of_main_loop = (
        (process, tally)
        for process, tally in recording.tallies(Growth)
        if _is_sample_of(tally.event, loops[process])
    )
    for group in groups(of_main_loop):
        process, last = max(group.members, key=lambda member: member[1].event.step)
        growth = last.event
        loop = loops[process]
        if (
            not loop
            or growth.most_items
            or growth.step < _STILL_GROWING * loop.steps - 1
            or last.nbytes < WORTH_FREEING
            or _is_set_up(process, last)
        ):
            continue
        message = _message(process, growth)
        yield Evidence(
            growth.site, message, loop.steps, growth.rate * loop.steps, remedy=_remedy(growth.keeper)
        )


def _is_sample_of(growth: Growth, loop: Loop | None) -> bool:
    return loop is not None and (growth.function, growth.called_at.location) == (loop.function, loop.location)


def _message(process: Process, growth: Growth) -> str:
    """Say how fast the memory grows, when the device will be full, and what keeps the arrays."""
    reported = (memory.reported.get("bytes_limit") for memory in process.memory.values())
    limit = process.capacity or next(filter(None, reported), None)
    full = growth.step + max(0, (limit or _USUAL_DEVICE) - growth.level) // growth.rate + 1
    device = "The device will" if limit else f"A device of {format_size(_USUAL_DEVICE)} would"
    keeper = f" They are kept by {growth.keeper}." if growth.keeper else ""
    return (
        f"The arrays from this line take {format_size(growth.rate)} more at every step. "
        f"{device} be full at step {full:,}.{keeper}"
    )


def _is_set_up(process: Process, growth: Tally[Growth]) -> bool:
    """Return whether a later jitted function took what had grown, as a step takes a model's layers."""
    later = (call.event for call in process.of(Call) if call.event.jitted and call.first > growth.last)
    programs = (process.programs.get(call.program or 0) for call in later)
    return any(program and program.argument_bytes >= growth.nbytes for program in programs)


def _remedy(keeper: str) -> str:
    if keeper.startswith("jit's cache"):
        return "Pass the arrays as ordinary arguments. `jit` keeps every static argument that it has seen."
    if keeper.startswith("saved tracebacks"):
        return "Keep the message, `str(error)`, and not the exception."
    return ""


RULE = Rule(
    name="growing-memory",
    summary="What one line holds on the accelerator grows at every step.",
    why=(
        "An array stays on the accelerator for as long as anything refers to it. A list of each step's "
        "outputs fills any device in the end, long after a short trial has passed."
    ),
    remedy=(
        "Keep only what you need, such as the loss. Keep the latest in a `collections.deque(maxlen=...)`, "
        "or fetch the arrays to the host now and then with `jax.device_get`."
    ),
    bad="step, history = jax.jit(lambda i: jnp.ones((1024, 1024)) * i), []\n"
    "for i in range(20):\n    history.append(step(i))",
    good="step, history = jax.jit(lambda i: jnp.ones((1024, 1024)) * i), []\n"
    "for i in range(20):\n    history.append(step(i).mean())",
    detect=detect,
    rank=5,
    cost=held_cost,
)
