"""Computes a hollow array's real value from its recipe, if that takes a few seconds and modest memory."""

import collections
import contextlib
import itertools
import math
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core

from jaxplace._compile.stubs import is_stubbed
from jaxplace._dry_run import hollow, recipes
from jaxplace._dry_run.meter import meter
from jaxplace._dry_run.recipes import DeferredCall, Recipe
from jaxplace._dry_run.values import cost
from jaxplace._jax import arrays, jaxprs
from jaxplace._jax.arrays import physical
from jaxplace._jax.hooks.listener import thread
from jaxplace._jax.jaxprs import Equation, Jaxpr, Values
from jaxplace._model.sites import Line
from jaxplace._runtime import stack
from jaxplace._runtime.context import EMPTY
from jaxplace._types import HostArray

# The seconds that all the reads of one line may take. Integers and masks decide shapes, so they get more.
_SECONDS = 1.0
_SECONDS_FOR_SHAPES = 15.0
_SHARE_OF_MEMORY = 1 / 12  # For the largest array. A few of that size may be alive at once.
_FRAMES_OF_A_READ = 12  # From JAX's method, through the hooks, to here.
_WHILE_TRIPS = 200  # Assumed of a `while_loop`.
_SECONDS_PER_CALL = 0.001
_COPIED_A_SECOND = 2e9  # Bytes. Each call is given copies of its inputs, however little it reads of them.
_COMPILE_SECONDS = 0.02
_COMPILE_SECONDS_PER_EQUATION = 0.002
_PLACEMENTS = {"sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "device_put"}

_spent: dict[Line, float] = collections.defaultdict(float)


@dataclass(eq=False)
class _Part:
    """What is left of a jaxpr when only some of its outputs are wanted."""

    inputs: list[int]  # The positions of those that it still needs.
    constants: list[Recipe]  # Of the hollow arrays that it closes over.
    cost: cost.Cost
    compile_seconds: float
    compiled: Callable[..., Values] | None = None


_parts: "weakref.WeakKeyDictionary[Jaxpr, dict[tuple[int, ...], _Part | None]]"
_parts = weakref.WeakKeyDictionary()

_Plan = dict[DeferredCall, dict[int, Recipe]]  # The outputs that are wanted of each call, by position.


def compute_if_affordable(recipe: Recipe) -> None:
    """Set `recipe.value`, unless that costs more than this line of the program may still spend."""
    if recipe.is_replayed:
        return
    line = stack.here().location
    is_mask = recipe.dtype == np.bool_ and recipe.shape != ()
    may_be_a_shape = is_mask or jax.numpy.issubdtype(recipe.dtype, np.integer) or _is_read_by_int()
    allowance = _SECONDS_FOR_SHAPES if may_be_a_shape else _SECONDS
    if planned := _plan(recipe, allowance - _spent[line]):
        plan, seconds = planned
        _spent[line] += seconds
        meter.spent += seconds * 1e6
        for call in plan:
            call.demand.calls = call.demand.after_a_read
        # A new thread is free of the caller's trace, mesh, default device and transfer guard.
        worker = threading.Thread(target=_try_to_carry_out, args=(plan, jax.config.values["jax_enable_x64"]))
        EMPTY.run(worker.start)
        worker.join()


def _try_to_carry_out(plan: _Plan, x64: bool) -> None:
    """Carry out a plan if it can run on one device. A `shard_map` cannot, and its value is then made up."""
    with contextlib.suppress(Exception):
        _carry_out(plan, x64)


def _is_read_by_int() -> bool:
    """Return whether the value is being made an integer, as in `capacity = int(1.25 * count)`."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_OF_A_READ)
    return any(frame.f_code.co_name == "__int__" for frame, _ in frames)


def _plan(wanted: Recipe, allowance: float) -> tuple[_Plan, float] | None:
    """Return the calls to make and their seconds, or None if they cost too much or an input is lost."""
    most_bytes = _SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    plan: _Plan = collections.defaultdict(dict)
    charged: dict[DeferredCall, float] = {}
    compiled: set[int] = set()
    seconds = 0.0
    pending: list[Recipe | None] = [wanted]
    while pending:
        recipe = pending.pop()
        if recipe is not None and recipe.value is not None:
            continue
        if recipe is None or recipe.is_replayed:
            return None
        if (call := recipe.computation) is None or (jaxpr := call.jaxpr()) is None:
            return None
        if recipe.position in plan[call]:
            continue
        plan[call][recipe.position] = recipe
        part = _part(jaxpr, (recipe.position,))
        if part is None or part.cost.largest_bytes > most_bytes:
            return None
        inputs = [call.inputs[position] for position in part.inputs]
        copied = sum(math.prod(each.shape) * each.dtype.itemsize for each in inputs if each)
        # A call's outputs share most of their work, so it is charged for the costliest.
        price = max(charged.get(call, 0.0), part.cost.seconds + _SECONDS_PER_CALL + copied / _COPIED_A_SECOND)
        seconds += price - charged.get(call, 0.0)
        charged[call] = price
        if id(jaxpr) not in compiled and part.compiled is None:
            compiled.add(id(jaxpr))
            seconds += part.compile_seconds
        if seconds > allowance:
            return None
        pending += inputs + part.constants
    return plan, seconds


def _part(jaxpr: Jaxpr, outputs: tuple[int, ...]) -> _Part | None:
    """Return the part of a jaxpr that gives these outputs, or None if it has side effects or a stub."""
    known = _parts.setdefault(jaxpr, {})
    if outputs not in known:
        pruned, needed = jaxprs.prune(jaxpr, outputs)
        equations = list(jaxprs.equations(pruned))
        known[outputs] = None
        if not pruned.effects and not any(map(is_stubbed, equations)):
            known[outputs] = _Part(
                inputs=[position for position, is_needed in enumerate(needed) if is_needed],
                constants=list(filter(None, map(hollow.recipe_of, _constants(pruned, equations)))),
                cost=cost.of(pruned, _WHILE_TRIPS),
                compile_seconds=_COMPILE_SECONDS + _COMPILE_SECONDS_PER_EQUATION * len(equations),
            )
    return known[outputs]


def _constants(jaxpr: Jaxpr, equations: list[Equation]) -> Iterator[object]:
    """Yield every closed-over value and literal in a jaxpr, given all its equations."""
    yield from jaxprs.constants(jaxpr)
    atoms = [*jaxprs.opened(jaxpr).outvars, *(atom for equation in equations for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))


def _carry_out(plan: _Plan, x64: bool) -> None:
    """Make the calls of a plan in order, and give each wanted recipe its value."""
    thread.quiet = True
    thread.is_recomputing = True
    steps = {call: (tuple(sorted(wanted)), cast(Jaxpr, call.jaxpr())) for call, wanted in plan.items()}
    inputs = {}
    for call, (outputs, jaxpr) in steps.items():
        part = _part(jaxpr, outputs)
        assert part is not None
        arguments = [call.inputs[position] for position in part.inputs]
        inputs[call] = [*filter(None, arguments), *part.constants]
    # The store may forget a value at any moment, so each is also held here, until its last use.
    uses = collections.Counter(recipe for needed in inputs.values() for recipe in needed)
    held = {recipe: recipe.value for recipe in uses if recipe.value is not None}
    waiting = collections.deque(sorted(plan, key=lambda call: call.depth))
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.default_device(jax.local_devices()[0]):
        while waiting:
            call = waiting.popleft()
            if any(recipe not in held for recipe in inputs[call]):  # `depth` leaves constants out.
                waiting.append(call)
                continue
            outputs, jaxpr = steps[call]
            for position, value in zip(outputs, _run(jaxpr, outputs, inputs[call], held), strict=True):
                recipe = plan[call][position]
                recipes.cache_value(recipe, value)
                held[recipe] = value
            uses.subtract(inputs[call])
            for recipe in {recipe for recipe in inputs[call] if not uses[recipe]}:
                del held[recipe]


def _run(
    jaxpr: Jaxpr, outputs: tuple[int, ...], inputs: list[Recipe], held: dict[Recipe, HostArray]
) -> list[HostArray]:
    """Compute these outputs of a jaxpr on one device, from the values in `held`."""
    part = _part(jaxpr, outputs)
    assert part is not None
    for constant in part.constants:  # The dry run's hooks hand this to JAX in place of the hollow array.
        recipes.cache_value(constant, held[constant])
    if part.compiled is None:
        reference = weakref.ref(jaxpr)  # `_parts` must not keep its own key alive.
        part.compiled = jax.jit(lambda *args: _evaluate(jaxprs.prune(reference(), outputs)[0], args))
    arguments = [held[recipe] for recipe in inputs[: len(part.inputs)]]
    return [np.array(result) for result in part.compiled(*arguments)]


def _evaluate(jaxpr: Jaxpr, args: Values) -> Values:
    """Trace a jaxpr for one device, taking and returning PRNG keys as their data."""
    typed = [
        arrays.wrap_key_data(value, aval) if _is_key(aval) else value
        for value, aval in zip(args, jaxpr.in_avals, strict=True)
    ]
    results = jaxprs.evaluate(jaxpr, typed, _without_placement)
    return [jax.random.key_data(x) if _is_key(jax.typeof(x)) else physical(x) for x in results]


def _is_key(aval: ShapedArray) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _without_placement(equation: Equation, args: Values) -> Values:
    """Evaluate an equation with its shardings and transfers left out, so that it runs on one device."""
    if equation.primitive.name in _PLACEMENTS:
        return args
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        if equation.primitive.name == "jit":
            return jaxprs.evaluate(equation.params["jaxpr"], args, _without_placement)
        unplaced = {name: None for name in ("sharding", "out_sharding") if name in equation.params}
        return jaxprs.bind(equation.replace(params=equation.params | unplaced), args)
