"""`mesh`, for a step that leaves devices idle: splits its batch over all of them."""

import ast
from collections.abc import Iterator

from jaxplace._fixes import jits
from jaxplace._fixes.case import Case
from jaxplace._fixes.mesh import FIX
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import times
from jaxplace._model.programs import Program
from jaxplace._source.editor import Editor

_SPLIT_BATCH = '''def split_batch(batch):
    """Split each array's rows over all the devices, if they divide evenly, for data parallelism."""
    mesh = $jax.sharding.Mesh($jax.devices(), "data")

    def split(x):
        if not getattr(x, "shape", ()):
            return x
        spec = $jax.P() if x.shape[0] % mesh.size else $jax.P("data")
        return $jax.device_put(x, $jax.NamedSharding(mesh, spec))

    return $jax.tree.map(split, batch)
'''
_SHRINKS = (times.ARITHMETIC, times.MEMORY)
# Each of these ties some array or program to one device, or computes otherwise on several.
_NEEDS_ONE_DEVICE = (
    r"devices\([^)]*\)\[|device ?=|backend ?=|default_device|_shardings|Sharding\(|pmap|pallas|callback"
    r"|dlpack|ffi\b|\.compile\(|device_put\([^()]*,|jax\.distributed|rbg['\"]|threefry_partitionable"
)


def propose(case: Case) -> Iterator[Proposal]:
    verdict = case.verdict
    devices = verdict.hardware.devices
    forecast = verdict.forecast
    if devices == 1 or not verdict.peak_program or any(program.devices > 1 for program in verdict.programs):
        return
    work = sum(part.seconds for part in forecast.parts if part.kind in _SHRINKS) if forecast else 0.0
    seconds = work * (1 - 1 / devices)
    nbytes = verdict.peak_bytes // 2
    step = _step(case)
    program = step or verdict.peak_program
    place = case.original(program.site.location)
    idle = f"{program.function} uses 1 of the {devices} devices."
    found = jits.call_of(case, step) if step else None
    batches = _batches(case, program, found[1]) if found else []
    if found and batches:
        editor = Editor(found[0])
        helper = editor.define(_SPLIT_BATCH)
        for batch in batches:
            editor.wrap(batch, f"{helper}(", ")")
        message = f"{idle} Split its batch over all of them, and JAX copies the rest to each."
        doubt = "other code here may need its arrays on one device" * case.mentions(_NEEDS_ONE_DEVICE)
        variants = (Variant(message, (editor.change(),)),)
        yield Proposal(
            FIX,
            *place,
            nbytes,
            variants,
            seconds=seconds,
            costs_no_time=case.is_worth_speeding_up(seconds) and verdict.has_room,
        ).safe_unless(doubt)
    # If the state is what fills the device, that edit saves nothing by itself, and is dropped.
    if not (batches and verdict.has_room):
        message = (
            f"{idle} Pass each batch through this function, with rows that {devices} divides. `fit` can then "
            "shard the rest."
        )
        if verdict.hardware.hosts > 1:
            message += " On several hosts, first call `jax.distributed.initialize()`."
        code = _SPLIT_BATCH.replace("$", "")
        yield Proposal(FIX, *place, nbytes, (Variant(message),), seconds=seconds, alternative=1, code=code)


def _step(case: Case) -> Program | None:
    """Return the program that takes the batch."""
    forecast = case.verdict.forecast
    if forecast is None or not forecast.examples:
        return None
    takers = (
        p for p in case.verdict.programs if any(a.parameter == forecast.examples_from for a in p.arguments)
    )
    in_step = {(stage.function, stage.site.location) for stage in forecast.stages if stage.in_step}
    return next((each for each in takers if (each.function, each.site.location) in in_step), None)


def _batches(case: Case, step: Program, call: ast.Call) -> list[ast.expr]:
    """Return what a call passes for its batch, and for other arguments that have a row for each example."""
    forecast = case.verdict.forecast
    hardware = case.verdict.hardware
    if not (forecast and forecast.examples) or forecast.examples % hardware.devices or hardware.hosts > 1:
        return []
    others = {
        leaf.parameter
        for leaf in step.arguments
        if leaf.shape[:1] != (forecast.examples,) or leaf.matches or leaf.reused
    }
    leaves = [a for a in step.arguments if a.parameter == forecast.examples_from or a.parameter not in others]
    if any(isinstance(each, ast.Starred) for each in call.args[:-1]):
        return []
    passed = [jits.passed_as(call, leaf) for leaf in leaves]
    if call.args and isinstance(call.args[-1], ast.Starred):  # As in `step(state, *batch)`.
        passed = [each or call.args[-1].value for each in passed]
    return list(dict.fromkeys(filter(None, passed)))
