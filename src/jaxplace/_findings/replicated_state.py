"""Finds state that is whole on every device, though it could be sharded."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._findings.rule import WORTH_FREEING, Evidence, Rule, held_cost
from jaxplace._model.events import ArgumentFate
from jaxplace._model.findings import Related
from jaxplace._model.memory import group_of_path
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line, Site
from jaxplace._sizes import format_size
from jaxplace._text import plural

_SMALL_LEAF = 2**18  # Bytes. Biases and norms are rightly left whole.


class _Replicated(NamedTuple):
    """A leaf that is whole on every device for no good reason."""

    leaf: Argument
    made_at: Site
    program: Program  # The one that takes it.
    why: str  # What shows that it could be sharded. A clause, to follow "though".


def detect(recording: Recording) -> Iterator[Evidence]:
    by_line: dict[Line, dict[str, _Replicated]] = collections.defaultdict(dict)
    for process in recording.processes:
        for found in _of_process(process):
            by_line[found.made_at.location].setdefault(found.leaf.path, found)
    for by_path in by_line.values():
        if sum(found.leaf.nbytes for found in by_path.values()) >= WORTH_FREEING:
            yield _evidence(list(by_path.values()))


def _of_process(process: Process) -> Iterator[_Replicated]:
    """Yield each wasteful leaf once for each function that takes it."""
    sources: dict[tuple[Line, str], dict[str, str]] = collections.defaultdict(dict)
    for tally in process.of(ArgumentFate):
        if tally.event.source != "new":
            sources[tally.site.location, tally.event.function][tally.event.parameter] = tally.event.source
    blamed: set[tuple[str, str]] = set()
    for program in process.programs.values():
        for leaf, why in _wasteful(program, sources[program.site.location, program.function]):
            if leaf.made_at and (program.function, leaf.path) not in blamed:
                blamed.add((program.function, leaf.path))
                made_at = leaf.made_at if leaf.made_at.file else program.site
                yield _Replicated(leaf, made_at, program, why)


def _evidence(found: Sequence[_Replicated]) -> Evidence:
    """Describe the leaves that one line made, by the largest of them."""
    largest, made_at, program, why = max(found, key=lambda each: each.leaf.nbytes)
    leaves = [each.leaf for each in found]
    nbytes = sum(leaf.nbytes for leaf in leaves)
    saved = sum(leaf.nbytes - leaf.nbytes // leaf.replicas for leaf in leaves)
    subject = f"`{largest.path}` takes"
    if len(leaves) > 1:
        subject = f"`{largest.path}` and {plural(len(leaves) - 1, 'other leaf', 'other leaves')} take"
    message = (
        f"{subject} {format_size(nbytes)} on each of {largest.replicas} devices, though {why}. "
        f"Sharding saves {format_size(saved)} on each."
    )
    if made_at.location == program.site.location:
        return Evidence(made_at, f"{message} It lost its sharding in this step's result.", len(leaves), saved)
    return Evidence(made_at, message, len(leaves), saved, related=(Related.at(program.site, "used by"),))


def _wasteful(program: Program, sources: dict[str, str]) -> Iterator[tuple[Argument, str]]:
    """Yield each replicated leaf of `program` that could be sharded, with what shows that.

    `sources` has the `ArgumentFate.source` of each parameter that stays on the devices between steps.
    """
    resident = [leaf for leaf in program.arguments if leaf.parameter in sources and leaf.committed]
    sharded = {
        leaf.shape: leaf
        for leaf in resident
        if leaf.replicas < program.devices and leaf.nbytes * program.devices >= _SMALL_LEAF
    }
    whole = [leaf for leaf in resident if leaf.replicas == program.devices > 1 and leaf.nbytes >= _SMALL_LEAF]
    sent = collections.Counter[str]()
    for collective in program.collectives:
        sent[collective.kind] += collective.nbytes
    # Data parallelism adds up a gradient for all that it keeps whole. A cache is put together from parts.
    reduced = sent["all-reduce"] + sent["reduce-scatter"]
    is_gathered = sharded and sent["all-gather"] and 16 * reduced < sum(leaf.nbytes for leaf in whole)
    for leaf in whole:
        if sources[leaf.parameter] != "carried":
            continue
        is_parameter = group_of_path(leaf.path) == "parameters"
        if alike := sharded.get(leaf.shape):
            # Sharding only the optimiser's state is a design of its own.
            if not (is_parameter and group_of_path(alike.path) == "optimiser state"):
                yield leaf, f"`{alike.path}`, of the same shape, is split as {alike.sharding}"
        elif is_gathered and not is_parameter:
            yield leaf, f"{program.function} computes it in parts and gathers them"


RULE = Rule(
    name="replicated-state",
    summary="Large state is whole on every device, though the program computes it or uses it in parts.",
    why=(
        "An array that is made without a sharding, as by an optimiser's `init` under `jit`, is put whole "
        "on each device of the mesh. More devices then give it no more room."
    ),
    remedy=(
        "Give it the sharding of the weights that it belongs with: in the `out_shardings` of the function "
        "that makes it, or with `jaxplace.create(fn, to=...)`, and in those of the step."
    ),
    bad='mesh = jax.sharding.Mesh(jax.devices(), "x")\n'
    'split, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())\n'
    "places = split, whole\n"
    "state = jaxplace.create(lambda: (jnp.ones((2048, 2048)),) * 2, to=places)\n"
    "step = jax.jit(lambda w, m: (w - m, m + w), donate_argnums=(0, 1), out_shardings=places)\n"
    "for _ in range(10):\n    state = step(*state)",
    good='mesh = jax.sharding.Mesh(jax.devices(), "x")\n'
    'places = (jax.NamedSharding(mesh, jax.P("x")),) * 2\n'
    "state = jaxplace.create(lambda: (jnp.ones((2048, 2048)),) * 2, to=places)\n"
    "step = jax.jit(lambda w, m: (w - m, m + w), donate_argnums=(0, 1), out_shardings=places)\n"
    "for _ in range(10):\n    state = step(*state)",
    detect=detect,
    cost=held_cost,
)
