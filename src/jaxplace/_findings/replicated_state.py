import collections
from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FREEING, Evidence, Rule, held_cost
from jaxplace._model.events import ArgumentFate
from jaxplace._model.findings import Related
from jaxplace._model.memory import group_of_path
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Recording
from jaxplace._model.sites import Line
from jaxplace._sizes import format_size
from jaxplace._text import plural

_SMALL_LEAF = 2**18  # Bytes. Biases and norms are rightly left whole.


def detect(recording: Recording) -> Iterator[Evidence]:
    by_line: dict[Line, dict[str, tuple[Argument, Program, str]]] = collections.defaultdict(dict)
    for process in recording.processes:
        lasting: dict[tuple[Line, str], dict[str, str]] = collections.defaultdict(dict)
        for tally in process.of(ArgumentFate):
            if tally.event.source != "new":
                lasting[tally.site.location, tally.event.function][tally.event.parameter] = tally.event.source
        blamed: set[tuple[str, str]] = set()
        for program in process.programs.values():
            for leaf, why in _wasteful(program, lasting[program.site.location, program.function]):
                if leaf.made_at and (program.function, leaf.path) not in blamed:
                    blamed.add((program.function, leaf.path))
                    site = leaf.made_at if leaf.made_at.file else program.site
                    by_line[site.location].setdefault(leaf.path, (leaf._replace(made_at=site), program, why))
    for found in by_line.values():
        leaves = [leaf for leaf, _, _ in found.values()]
        first, program, why = max(found.values(), key=lambda item: item[0].nbytes)
        nbytes, saved = (
            sum(leaf.nbytes for leaf in leaves),
            sum(leaf.nbytes - leaf.nbytes // leaf.replicas for leaf in leaves),
        )
        if nbytes >= WORTH_FREEING and first.made_at:
            others = (
                f" and {plural(len(leaves) - 1, 'other leaf', 'other leaves')} take"
                if leaves[1:]
                else " takes"
            )
            lost = (
                " It lost its sharding in this step's result."
                if first.made_at.location == program.site.location
                else ""
            )
            message = (
                f"`{first.path}`{others} {format_size(nbytes)} on each of {first.replicas} devices, though "
                f"{why}. Sharding saves {format_size(saved)} on each.{lost}"
            )
            related = () if lost else (Related.at(program.site, "used by"),)
            yield Evidence(first.made_at, message, len(leaves), saved, related=related)


def _wasteful(program: Program, lasting: dict[str, str]) -> Iterator[tuple[Argument, str]]:
    """`lasting` has the parameters that stay on the devices from step to step, unlike a batch."""
    resident = [a for a in program.arguments if a.parameter in lasting and a.committed]
    sharded = {
        a.shape: a
        for a in resident
        if a.replicas < program.devices and a.nbytes * program.devices >= _SMALL_LEAF
    }
    whole = [a for a in resident if a.replicas == program.devices > 1 and a.nbytes >= _SMALL_LEAF]
    sent = collections.Counter[str]()
    for collective in program.collectives:
        sent[collective.kind] += collective.nbytes
    # Data parallelism adds up a gradient for all that it keeps whole. A cache is put together from parts.
    is_gathered = bool(sharded and sent["all-gather"]) and 16 * (
        sent["all-reduce"] + sent["reduce-scatter"]
    ) < sum(a.nbytes for a in whole)
    for leaf in whole:
        twin = sharded.get(leaf.shape)
        if twin and (group_of_path(leaf.path), group_of_path(twin.path)) == ("parameters", "optimiser state"):
            continue  # Sharding only the optimiser's state is a design of its own.
        if twin and lasting[leaf.parameter] == "carried":
            yield leaf, f"`{twin.path}`, of the same shape, is split as {twin.sharding}"
        elif (
            is_gathered and lasting[leaf.parameter] == "carried" and group_of_path(leaf.path) != "parameters"
        ):
            yield leaf, f"{program.function} computes it in parts and gathers them"


RULE = Rule(
    name="replicated-state",
    summary="Large state is whole on every device, though the program computes it or uses it in parts.",
    why=(
        "An array that is made without a sharding, as by an optimiser's `init` under `jit`, is put whole "
        "on each "
        "device of the mesh. More devices then give it no more room."
    ),
    remedy=(
        "Give it the sharding of the weights that it belongs with: in the `out_shardings` of the function "
        "that "
        "makes it, or with `jaxplace.create(fn, to=...)`, and in those of the step."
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
