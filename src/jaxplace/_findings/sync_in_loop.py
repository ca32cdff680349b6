"""Finds lines that make the host wait for the accelerator at every step."""

import collections
from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule, groups
from jaxplace._model.events import (
    MOST_PASSES,
    Call,
    WaitForLatest,
)
from jaxplace._model.recording import Recording, Tally
from jaxplace._model.sites import Frame, Line, Site
from jaxplace._text import plural

_FEWEST_STALLS = 8
_SHARE_OF_STEPS = 0.05  # Below this, the stalls were a warm-up and not the loop.
# Waits in a row that make a loop. Fewer are a short validation, a few metrics, or a library's set-up.
_SHORTEST_LOOP = 3
_SHORTEST_EAGER_LOOP = 8
_COMPILED_LOOPS = {"scan", "while"}
_SECONDS_A_STALL = 1e-4  # For ranking only.

_REMEDY_FOR_ASSERT = (
    "Use `jaxplace.check(...)` or `jaxplace.asserts`, inside `jaxplace.jit`: they never wait for the device."
)
_REMEDY_FOR_A_LIBRARY = (
    "The wait is inside a library. Look for an option that turns off its progress reports or checks, or "
    "make the call inside `jax.jit`."
)


def detect(recording: Recording) -> Iterator[Evidence]:
    runs = collections.Counter[tuple[str, Line]]()
    compiled: set[Line] = set()
    for _, call in recording.tallies(Call):
        runs[call.event.function, call.site.location] += call.count
        if call.event.jitted or call.event.function in _COMPILED_LOOPS:
            compiled.add(call.site.location)
    stalls = (
        (process, tally)
        for process, tally in recording.tallies(WaitForLatest)
        if _stalls(tally) and not _is_set_up(tally.event, compiled)
    )
    for group in groups(stalls):
        # Several reads below one line, as in a library's logging call, still stall a step only once.
        by_frame = collections.Counter[Site]()
        by_work = collections.Counter[tuple[str, Site]]()
        seconds = 0.0
        for tally in group.tallies:
            by_frame[tally.site] += _stalls(tally)
            by_work[tally.event.function, tally.event.called_at] += _stalls(tally)
            seconds += tally.seconds * _stalls(tally) / tally.count
        site, count = by_frame.most_common(1)[0]
        function, called_at = max(by_work, key=lambda work: by_work[work])
        if (
            count / len(group.processes) >= _FEWEST_STALLS
            and count >= _SHARE_OF_STEPS * runs[function, called_at.location]
        ):
            message = f"The host waited for the accelerator here at {plural(count, 'step')}."
            yield Evidence(site, message, count, seconds=seconds, remedy=_remedy(site, called_at))


def _is_set_up(wait: WaitForLatest, compiled: set[Line]) -> bool:
    """Return whether a library waited while going over a model eagerly, before its own compiled loop."""
    entrance = wait.entered_at
    frame = wait.site.library
    if entrance is None or frame is None or entrance.location not in compiled:
        return False
    # In a series of NumPyro's fits, each one's set-up also waits for the whole chain before it.
    return not wait.jitted or frame.module.startswith(("numpyro.distributions", "numpyro.infer.util"))


def _stalls(tally: Tally[WaitForLatest]) -> int:
    """Return how many steps the waits of this tally stalled."""
    wait = tally.event
    shortest = _SHORTEST_LOOP if wait.jitted else _SHORTEST_EAGER_LOOP
    if wait.passes >= MOST_PASSES or wait.in_a_row < shortest:
        return 0
    if wait.in_a_row == shortest:  # The wait that makes a series long enough stands for those before it too.
        return tally.count * shortest
    return tally.count


def _remedy(wait: Site, call: Site) -> str:
    """Return a remedy for an `assert` or a library's wait, or nothing if the rule's own will do."""
    if wait.library and (remedy := _library_remedy(wait.library)):
        return remedy
    if wait.library and call.library and wait.location == call.location:  # One call of a library does both.
        return _library_remedy(call.library) or _REMEDY_FOR_A_LIBRARY
    return _REMEDY_FOR_ASSERT if wait.is_assert else ""


def _library_remedy(frame: Frame) -> str:
    match frame.module.split("."):
        case ["equinox", "_jit"]:
            return (
                "`equinox.filter_jit`, which Diffrax uses too, waits at every call. Make the outermost call "
                "a `jax.jit` (with `equinox.partition` for modules), or replace the loop with `vmap`."
            )
        case ["keras", *_, "trainer"]:
            return (
                "Keras waits at every batch for a callback with batch hooks, and at every call of `predict` "
                "or `train_on_batch`. Give one call more batches, use epoch hooks, or compile with "
                "`steps_per_execution`."
            )
        case ["numpyro", *_] if frame.function in ("run", "fori_collect"):
            return "Pass `progress_bar=False` to keep the loop on the device."
        case ["numpyro", "distributions", *_]:
            return (
                "Outside `jax.jit`, NumPyro waits to validate each distribution. Put the loop's body inside "
                "`jax.jit`, or call `numpyro.enable_validation(False)`."
            )
        case ["scipy", "optimize", *_]:
            return (
                "SciPy's optimisers run on the host. Use one that runs on the device, such as `optax.lbfgs`, "
                'or solve a small problem inside `jaxplace.on("cpu")`.'
            )
    return ""


RULE = Rule(
    name="sync-in-loop",
    summary="A line makes the host wait for the accelerator at (nearly) every step.",
    why="JAX runs ahead of the accelerator so that it never idles. Reading a value (`assert`, `if`, "
    "`float`, `.item()`, `np.asarray`, printing) stops the host until all earlier work has finished, "
    "and the accelerator then idles until the next step is dispatched.",
    remedy="Keep the value on the device, and read it every Nth step or after the loop.",
    bad="step = jax.jit(jnp.cos)\nloss, total = jnp.ones(()), 0\n"
    "for _ in range(100):\n    loss = step(loss)\n    total += float(loss)",
    good="step = jax.jit(jnp.cos)\nloss, total = jnp.ones(()), 0\n"
    "for _ in range(100):\n    loss = step(loss)\n    total += loss\nprint(total)",
    detect=detect,
    lint=True,
    cost=lambda finding: finding.count * _SECONDS_A_STALL,
    is_timed=True,
    gives_way_to=("step-on-host", "round-trip", "staged-allocation", "eager-loop"),
    follows_misplacement=True,
)
