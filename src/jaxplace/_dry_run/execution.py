"""Runs only the programs that are small and whose inputs are real. The rest give hollow arrays."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from jaxplace._devices.large import is_large
from jaxplace._dry_run import hollow, meter, recipes, values
from jaxplace._dry_run.doubt import numbers
from jaxplace._dry_run.recipes import DeferredCall, Demand, Recipe
from jaxplace._dry_run.values import cost, counters
from jaxplace._dry_run.values.counters import Counter
from jaxplace._jax import arrays, executables, execution, internals, jaxprs, lowering, points
from jaxplace._jax.arrays import abstract_value, physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable
from jaxplace._jax.execution import Execution
from jaxplace._jax.hooks import buffer
from jaxplace._jax.hooks.listener import link, note, thread
from jaxplace._jax.jaxprs import Jaxpr
from jaxplace._runtime import patches
from jaxplace._runtime.activity import activity
from jaxplace._types import Device, HostArray

internals.hide_frames(__file__)
_QUICK_SECONDS = 0.05  # A program on small arrays that takes no longer may run at every call.
_MOST_SECONDS = 5.0  # A slower one, as with a long scan, runs only until its calls have taken this long.
# A program's calls write recipes until computing them all would take this long. Then they may be replayed.
_SECONDS_FOR_RECIPES = 0.2
_PROFILER_FUNCTIONS = (
    "start_trace",
    "stop_trace",
    "start_server",
    "stop_server",
    "save_device_memory_profile",
)


class Treatment(NamedTuple):
    """How a dry run treats every call of one executable."""

    is_quick: bool  # Whether it may always run on real inputs.
    slow_runs: list[float]  # Otherwise, the seconds of each call that may still run.
    used: list[int]  # The positions of the inputs that it uses.
    makers: list[Callable[[], object]]  # Each makes one hollow output.
    jaxpr: Callable[[], Jaxpr | None] | None  # None if it was compiled ahead of time.
    closed_over: int  # How many inputs come ahead of the jaxpr's own.
    seconds: float  # That this machine would take to run it.
    counters: list[Counter]
    demand: Demand
    takes_references: bool


treatments: weakref.WeakKeyDictionary[Executable, Treatment] = weakref.WeakKeyDictionary()
# The programs that C++ may run, once something keeps hollow arrays from reaching it.
warm: weakref.WeakSet[Executable] = weakref.WeakSet()


def install() -> None:
    """Make the rest of this process's life a dry run."""
    patches.apply(
        [
            *execution.keep_calls_in_python(warm.__contains__),
            *execution.replace_in_profiler(_PROFILER_FUNCTIONS, _skip_profiler),
        ]
    )
    stages: dict[points.Point, points.Wrap] = {
        points.COMPILE: _wrap_compile,
        points.EXECUTE: _wrap_execute,
        points.SHARD_ARGUMENTS: execution.replacing_values(_transfer_value),
        points.PUT_SHARDS: execution.replacing_shards(_transfer_shards),
        points.READ: _wrap_value,
        buffer.POINT: _wrap_buffer,
    }
    points.hook(points.Stage.DRY_RUN, stages)


def _skip_profiler(*args: object, **kwargs: object) -> None:
    note("jax.profiler did nothing, as a dry run has nothing to profile.")


def _wrap_compile(original: Callable[..., object]) -> Callable[..., object]:
    """Wrap JAX's compilation, so that a progress line can say what is being compiled."""

    def compile(computation: object, *args: object, **kwargs: object) -> object:
        with activity.doing("compiling", lowering.LoweredProgram(computation).name):
            return original(computation, *args, **kwargs)

    return compile


def _treatment_of(call: Execution, arity: int) -> Treatment:
    """Work out how to treat an executable at its first call, which has `arity` inputs."""
    executable = call.executable
    jaxpr = executables.thread.jaxpr
    makers = [hollow.maker(aval, sharding, executable.commits) for aval, sharding in call.output_types()]
    used = sorted(executable.used)
    has_refs = call.written_inputs is not None
    if jaxpr is None:
        return Treatment(not executable.is_large, [], used, makers, None, 0, 0.0, [], Demand(0, 0), has_refs)
    seconds = cost.of(jaxpr, while_trips=1).seconds
    is_quick = not executable.is_large and seconds <= _QUICK_SECONDS
    slow_runs = [] if executable.is_large or is_quick else [seconds] * int(_MOST_SECONDS / seconds)
    closed_over = arity - len(jaxpr.in_avals)
    each_call = seconds + (meter.HOLLOW_CALL + meter.EACH_HOLLOW_ARRAY * (arity + len(makers))) / 1e6
    calls = int(_SECONDS_FOR_RECIPES / each_call)
    # A jaxpr keeps the arrays that it closes over alive, so a recipe may only keep one that has none.
    is_closure = closed_over or any(isinstance(x, jax.Array) for x in jaxprs.constants(jaxpr))
    reference = weakref.ref(jaxpr) if is_closure else lambda: jaxpr
    found = [] if has_refs else counters.find(jaxpr)
    return Treatment(
        is_quick,
        slow_runs,
        used,
        makers,
        reference,
        closed_over,
        seconds,
        found,
        Demand(calls, calls),
        has_refs,
    )


def _wrap_execute(original: Callable[..., object]) -> Callable[..., object]:
    """Run a call if it is small and its inputs are real. Otherwise return hollow outputs."""

    def execute(self: object, *inputs: object) -> object:
        if thread.is_recomputing:
            return original(self, *map(_real_value, inputs))
        call = Execution(self)
        treatment = treatments.get(call.executable) or _treatment_of(call, len(inputs))
        treatments[call.executable] = treatment
        used = [*(inputs[position] for position in treatment.used), *call.references]
        if (treatment.is_quick or treatment.slow_runs) and not any(map(_is_unknown, used)):
            if not treatment.is_quick:
                meter.meter.spent += 1e6 * treatment.slow_runs.pop()
            return original(self, *(_placed_value(x) if hollow.is_hollow(x) else x for x in inputs))
        call.transfer(used)  # So that the ledger hears of the inputs that had to move.
        written = call.written_inputs
        with jax.transfer_guard("allow"):
            outputs = [make() for make in treatment.makers]
            if treatment.jaxpr is not None and written is None:
                _write_recipes(treatment, treatment.jaxpr, inputs[treatment.closed_over :], outputs)
        call.delete_donated(inputs)
        if written is None:
            return outputs
        return _write_references(written, used, outputs)

    return execute


def _write_references(
    positions: Sequence[int | None], inputs: Sequence[object], outputs: Sequence[object]
) -> list[object]:
    """Write each output that has a position to the `jax.Ref` among `inputs` there, and return the others."""
    results = []
    for position, output in zip(positions, outputs, strict=True):
        if position is None:
            results.append(output)
        else:
            execution.write_reference(inputs[position], output)
            hollow.set_recipe(inputs[position], hollow.recipe_of(output))
    return results


def _is_unknown(value: object) -> bool:
    """Return whether an input was made up, or is hollow and no counter. Its results are then unknown too."""
    if recipe := hollow.recipe_of(value):
        return recipe.value is None or recipe.shape != () or physical(value) is not value
    return type(value) in numbers.KINDS


def _placed_value(counter: object) -> object:
    """Return a real array in place of a hollow one whose value is known."""
    value = _real_value(counter)
    if value is None:  # The program does not use it.
        return counter
    array = cast(jax.Array, counter)
    with jax.transfer_guard("allow"):
        return arrays.from_one_shard(jax.typeof(array), array.sharding, array.committed)(
            cast(HostArray, value)
        )


def _real_value(value: object) -> object:
    """Return the computed value of a hollow array, and anything else as it is."""
    recipe = hollow.recipe_of(value)
    return value if recipe is None else recipe.value


def _write_recipes(
    treatment: Treatment,
    jaxpr: Callable[[], Jaxpr | None],
    inputs: Sequence[object],
    outputs: Sequence[object],
) -> None:
    """Record in each hollow output's recipe the call that would have computed it."""
    computation = DeferredCall.of(jaxpr, list(map(_recipe_for, inputs)), treatment.demand)
    treatment.demand.calls -= 1
    for position, output in enumerate(outputs):
        if recipe := hollow.recipe_of(output):
            recipe.computation = computation
            recipe.position = position
    for counter in treatment.counters:
        if (value := counter.after(inputs)) is not None and (
            recipe := hollow.recipe_of(outputs[counter.position])
        ):
            recipe.value = np.array(value, recipe.dtype)


def _recipe_for(value: object) -> Recipe | None:
    """Return a hollow array's own recipe, or one with a copy of any other value that is small enough."""
    if recipe := hollow.recipe_of(value):
        return recipe
    if type(value) in numbers.KINDS:
        return None
    value = physical(value)
    if isinstance(value, np.ndarray) and (value.nbytes > recipes.LARGEST_COPY or hollow.is_zeros(value)):
        return None
    with hollow.unwatched(), contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError):
        # A token has no value, and neither has an array that is deleted or partly on other hosts.
        return recipes.of_copy(value, abstract_value(value).dtype)
    return None


def _arrives_hollow(value: object, sharding: Sharding) -> bool:
    """Return whether a transfer of `value` gives a hollow array: whether it is hollow already, or large."""
    if not hasattr(value, "dtype") or not hasattr(value, "shape") or thread.is_recomputing:
        return False
    if hollow.is_hollow(value) or type(value) in numbers.KINDS:
        return True
    return is_large(math.prod(value.shape) * value.dtype.itemsize, internals.device_order(sharding))


def _hollow_copy(aval: ShapedArray, sharding: Sharding, committed: bool, recipe: Recipe | None) -> jax.Array:
    return cast(jax.Array, physical(hollow.maker(aval, sharding, committed)(recipe)))


def _transfer_value(value: object, sharding: Sharding, must_copy: bool) -> jax.Array | None:
    """Return the hollow array that a transfer gives, or None if JAX should really make the transfer."""
    if isinstance(value, np.ndarray):
        meter.meter.spent += meter.of_batch(value)
    if not _arrives_hollow(value, sharding):
        return None
    if not isinstance(value, jax.Array):  # An upload, which a transfer guard may forbid.
        return _hollow_copy(abstract_value(value), sharding, True, _recipe_for(value))
    if value.sharding == sharding and not must_copy:
        return physical(value)
    with jax.transfer_guard_host_to_device("allow"):  # To JAX, making a hollow array is an upload.
        return _hollow_copy(abstract_value(value), sharding, True, _recipe_for(value))


def _transfer_shards(
    aval: ShapedArray,
    sharding: Sharding,
    shards: Sequence[object],
    devices: Sequence[Device],
    committed: bool,
) -> jax.Array | None:
    """Return the hollow array that these shards make, or None if JAX should really make the array."""
    pairs = zip(shards, devices, strict=True)
    in_place = all(type(shard) is ArrayImpl and shard.devices() == {device} for shard, device in pairs)
    if in_place or not (
        _arrives_hollow(aval, sharding)
        or any(map(hollow.is_hollow, shards))
        or not numbers.KINDS.isdisjoint(map(type, shards))
    ):
        return None
    is_upload = any(type(shard) is not ArrayImpl for shard in shards)
    guard = contextlib.nullcontext() if is_upload else jax.transfer_guard_host_to_device("allow")
    with guard:
        return _hollow_copy(aval, sharding, committed, _recipe_of_shards(aval, sharding, shards, devices))


def _recipe_of_shards(
    aval: ShapedArray, sharding: Sharding, shards: Sequence[object], devices: Sequence[Device]
) -> Recipe | None:
    """Return a recipe for the array that these shards make, if their values are known and small enough."""
    if shards and np.shape(cast(HostArray, shards[0])) == aval.shape:
        return _recipe_for(shards[0])
    if not sharding.is_fully_addressable or aval.size * aval.dtype.itemsize > recipes.LARGEST_COPY:
        return None
    whole = np.empty(aval.shape, aval.dtype)
    indices = sharding.devices_indices_map(aval.shape)
    for shard, device in zip(shards, devices, strict=True):
        part = _recipe_for(shard)
        if part is None or part.value is None:
            return None
        whole[indices[device]] = part.value
    recipe = Recipe(aval.shape, aval.dtype)
    recipes.cache_value(recipe, whole)
    return recipe


def _wrap_value(original: property) -> property:
    """Answer a read of a hollow array with its computed or made-up value."""

    def value(self: jax.Array) -> object:
        recipe = hollow.recipe_of(self)
        if recipe is None or self.is_deleted() or not (self.is_fully_addressable or self.is_fully_replicated):
            return original.__get__(self)
        if thread.is_recomputing:
            return recipe.value
        if thread.polling or _is_read_by_jax():  # For `jaxplace.check`, zeros say that all is well.
            return hollow.zeros(self.shape, self.dtype)
        result = values.read(recipe)
        if recipe.is_made_up and link.host is not None:
            link.host.made_up(self)
        return result

    return property(value)


def _is_read_by_jax() -> bool:
    """Return whether the read under way is one in which JAX only passes the value on."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxplace."):  # The outer stages.
        frame = frame.f_back
    return frame.f_code.co_name in execution.FORWARDING_READERS


def _wrap_buffer(inner: Callable[[jax.Array], None]) -> Callable[[jax.Array], None]:
    """Refuse the buffer protocol for a hollow array, as a real accelerator's array would."""

    def before_export(array: jax.Array) -> None:
        if hollow.is_hollow(array):  # NumPy then asks for the value, and does not take the zeros.
            raise BufferError("The buffer protocol is only defined for CPU buffers.")
        inner(array)

    return before_export
