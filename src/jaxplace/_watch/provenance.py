"""Remembers what each line's arrays are for, so that a dry run's peak can be explained by cause."""

import collections
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax.extend import source_info_util

from jaxplace._compile import stage
from jaxplace._cost import grouping, name_stacks, program_causes
from jaxplace._cost.program_causes import Breakdown
from jaxplace._jax.executables import Executable
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, History, Origin
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.hlo import HloModule, spell_shape
from jaxplace._model.programs import Program
from jaxplace._model.recording import Planned
from jaxplace._model.sites import UNKNOWN, Line, Site
from jaxplace._runtime import stack
from jaxplace._watch import duplicates
from jaxplace._watch.duplicates import Explained

_WORTH_EXPLAINING = 2**20  # Bytes, in a program's results and temporaries.
_MOST_ORIGINS = 100_000

_breakdowns: weakref.WeakKeyDictionary[Executable, Breakdown] = weakref.WeakKeyDictionary()


def read_program(executable: Executable, module: HloModule) -> None:
    """Work out what a program's memory holds, while its HLO is parsed."""
    sizes = executable.sizes
    if sizes.outputs + sizes.temporaries < _WORTH_EXPLAINING:
        return
    workspace = stage.plans.get(executable.number, Planned()).scratch.estimate
    # A form of HLO that is new must cost the explanation, and not the verdict.
    with contextlib.suppress(LookupError, TypeError, ValueError):
        found = program_causes.of(module, sizes.temporaries - workspace, executable.contents.expert_copies)
        temporaries = grouping.by_layer(found.temporaries)
        if workspace:
            library = stage.sized[executable].plan.library
            temporaries.append(Cause(causes.WORKSPACE, UNKNOWN, workspace, library))
        _breakdowns[executable] = Breakdown(temporaries, found.results)


class _Caller(NamedTuple):
    """Where in the program, and under which eager transformations, a call was made."""

    site: Site
    callers: tuple[Line, ...]
    name_stack: str
    is_eager_operation: bool

    def of(self, inner: Cause) -> Cause:
        """Return a cause from inside the called program, as seen from the user's program."""
        operation = "/".join(filter(None, [self.name_stack, inner.operation]))
        cause = inner.cause
        if cause == causes.TEMPORARIES and name_stacks.is_mapped(operation):
            cause = causes.MAPPED_AXIS
        # JAX compiles an eager operation once, with the stack of whichever line used it first.
        if self.is_eager_operation and inner.site.file:
            inner = inner._replace(site=UNKNOWN, callers=(), name="")
        site = inner.site if inner.site.file else self.site
        # JAX keeps only the innermost frames of an operation, so this call's own may be missing.
        lines = dict.fromkeys([*self.callers, self.site.location, *inner.callers])
        callers = tuple(line for line in lines if line != site.location)
        name = inner.name or name_stacks.layer(operation)
        return inner._replace(cause=cause, site=site, name=name, callers=callers, operation=operation)


def _current_caller(launch: Launch) -> _Caller:
    name_stack = str(source_info_util.current_name_stack())
    sites = [stack.here(frame) for frame in stack.frames(stack.Owner.USER)]
    site = launch.site
    traceback = source_info_util.current().traceback
    # In the backward pass, JAX has the stack that the forward pass had.
    if "transpose(" in name_stack and traceback is not None:
        frames = [frame for frame in traceback.frames if stack.owner(frame.file_name) is stack.Owner.USER]
        sites = [stack.at(frame.file_name, frame.line_num, frame.function_name) for frame in frames]
        if sites:
            site = sites[0]
    callers = tuple(each.location for each in reversed(sites) if each.line)
    return _Caller(site, callers, name_stack, _is_eager_operation(launch))


def _is_eager_operation(launch: Launch) -> bool:
    """Return whether a call is of one of JAX's own functions.

    Under an eager transformation a jitted function does not count as jitted, so go by its lines.
    """
    breakdown = _breakdown_of(launch)
    found = [*breakdown.temporaries, *(result.cause for result in breakdown.results)]
    sites = {cause.site for cause in found if cause.site.file}
    is_named = any(site.function.rpartition(".")[2] == launch.producer.name for site in sites)
    return not (launch.producer.jitted or is_named or len(sites) > 1)


def _breakdown_of(launch: Launch) -> Breakdown:
    if launch.executable is None:
        return Breakdown()
    return _breakdowns.get(launch.executable, Breakdown())


class _Result(NamedTuple):
    """One output of a call."""

    cause: Cause
    replaces: str = ""  # The path of the argument that it is the new value of.
    is_in_place: bool = False  # Whether it took over that argument's memory.


@dataclass
class _Made:
    """The outputs of one call that have one `Origin`, in order."""

    name_stack: str  # Of the transformations that the call was made under.
    results: list[_Result] = field(default_factory=list)
    is_saved: bool = False  # Whether the forward pass made them, and the backward pass has read one.
    is_gradient: bool = False  # Whether the backward pass made them, and code outside it has read one.


class HeldArray(NamedTuple):
    """An array that was alive at a peak. Its name, and its use by a backward pass, may be learnt later."""

    history: History
    origin: Origin
    shape: str
    made: _Made | None
    is_new: bool  # Whether the call that was running returned it.
    fingerprint: int | None  # The same for arrays that are known to be equal.


class Provenance:
    """Is told of the first call of each kind, and explains the arrays that such calls return."""

    def __init__(self) -> None:
        self.fingerprint: Callable[[jax.Array], int | None] = lambda array: None  # A dry run replaces it.
        self._made: dict[Origin, _Made] = {}
        self._callers: weakref.WeakKeyDictionary[Launch, _Caller] = weakref.WeakKeyDictionary()
        self._from_model: dict[tuple[Line, tuple[int, ...]], Cause] = {}  # By calling line and shape.
        self._first_sites: dict[tuple[str, tuple[int, ...]], Site] = {}  # By an argument's path and shape.

    def note(
        self,
        launch: Launch,
        program: Program | None,
        inputs: Sequence[Entry | None],
        outputs: Sequence[jax.Array],
    ) -> None:
        """Record what a call's outputs are, and whether its inputs were saved for a gradient."""
        caller = self._callers[launch] = self._caller_of(launch, inputs)
        self._note_uses(inputs, caller.name_stack)
        if len(self._made) > _MOST_ORIGINS:
            self._made.clear()
        made = {origin: _Made(caller.name_stack) for origin in launch.origins}
        if not launch.producer.jitted:  # An eager operation's result is no argument's new value.
            program = None
        replaced = self._replaced_arguments(program, inputs, outputs)
        for origin, cause, (path, in_place) in zip(launch.origins, _results(launch), replaced, strict=True):
            made[origin].results.append(_Result(caller.of(cause), path, in_place))
        for origin, new in made.items():
            old = self._made.get(origin)
            if old is None or old.results != new.results:
                self._made[origin] = new

    def _caller_of(self, launch: Launch, inputs: Sequence[Entry | None]) -> _Caller:
        """Return the current line or, for a library's operation on what the user's model made, that line.

        NumPyro, for one, computes a likelihood after the model has ended, under the line `sampler.run(...)`.
        """
        caller = _current_caller(launch)
        if not (caller.is_eager_operation and launch.origins):
            return caller
        key = caller.site.location, launch.origins[0].footprint.shape
        cause = None
        if name_stacks.is_backward(caller.name_stack):  # A cotangent has the shape of its forward value.
            cause = self._from_model.get(key)
        elif caller.site.library:
            entries = sorted(filter(None, inputs), key=lambda entry: -entry.origin.shard_bytes)
            known = (made.results[0].cause for entry in entries if (made := self._made.get(entry.origin)))
            if cause := next((each for each in known if caller.site.location in each.callers), None):
                self._from_model[key] = cause
        return caller._replace(site=cause.site, callers=cause.callers) if cause else caller

    def _note_uses(self, inputs: Sequence[Entry | None], name_stack: str) -> None:
        """Follow arrays across the many programs that a gradient takes outside `jit`."""
        for entry in filter(None, inputs):
            if made := self._made.get(entry.origin):
                if name_stacks.is_backward(made.name_stack):
                    made.is_gradient |= not name_stacks.is_differentiated(name_stack)
                elif name_stacks.is_differentiated(made.name_stack):
                    made.is_saved |= "transpose(" in name_stack

    def _replaced_arguments(
        self, program: Program | None, inputs: Sequence[Entry | None], outputs: Sequence[jax.Array]
    ) -> Iterator[tuple[str, bool]]:
        """Pair outputs with arguments of their shape and type, in order, as JAX does for donation."""
        candidates = collections.defaultdict[tuple[tuple[int, ...], str], list[tuple[str, bool]]](list)
        arguments = program.arguments if program else ()
        for argument, entry in zip(reversed(arguments), reversed(inputs), strict=False):
            if entry and argument.path and (argument.reused or argument.matches):
                self._first_sites.setdefault((argument.path, argument.shape), entry.origin.site)
                candidates[argument.shape, argument.dtype].append((argument.path, argument.reused))
        for alike in candidates.values():
            alike.sort(key=lambda candidate: candidate[1])  # The last is taken first.
        for output in outputs:
            alike = candidates[output.shape, str(output.dtype)]
            yield alike.pop() if alike else ("", False)

    def hold(self, entry: Entry, running: Launch | None) -> HeldArray:
        """Return what must be kept of a live array to explain it later."""
        origin = entry.origin
        array: object = entry()
        shape = ""
        fingerprint = None
        if isinstance(array, jax.Array):
            shape = spell_shape(array.dtype.name, _shard_shape(origin))
            if origin.shard_bytes >= _WORTH_EXPLAINING and origin.producer and not origin.producer.jitted:
                fingerprint = self.fingerprint(array)
        producer = origin.producer
        is_new = running is not None and producer is running.producer and entry.run == producer.runs
        return HeldArray(entry.details(), origin, shape, self._made.get(origin), is_new, fingerprint)

    def temporaries(self, launch: Launch) -> list[Cause]:
        """Return the causes of the temporaries of a call."""
        caller = self._callers[launch]
        unexplained = Cause(causes.TEMPORARIES, UNKNOWN, launch.temporary_bytes, arrays=0)
        return [caller.of(cause) for cause in _breakdown_of(launch).temporaries or [unexplained]]

    def explain(self, arrays: Sequence[HeldArray]) -> list[Cause]:
        """Return the causes of the arrays that were alive outside any program."""
        found = []
        turns = collections.defaultdict[tuple[Origin, bool], Iterator[int]](itertools.count)
        for array in arrays:
            result = _Result(Cause(causes.KEPT_ARRAYS, array.origin.site, 0))
            if array.made:  # The ledger lists a call's outputs in order.
                turn = next(turns[array.origin, array.is_new])
                result = array.made.results[turn % len(array.made.results)]
            cause, has_path = self._cause_of(array, result)
            cause = cause._replace(nbytes=array.origin.shard_bytes, shape=array.shape)
            found.append(Explained(cause, has_path, array.origin, array.fingerprint, bool(result.replaces)))
        found = duplicates.named(found)
        named = [each.cause for each in found if each.has_path]
        unnamed = [each.cause for each in found if not each.has_path]
        return grouping.by_variable(_with_parameters(named)) + grouping.by_layer(unnamed)

    def _cause_of(self, array: HeldArray, result: _Result) -> tuple[Cause, bool]:
        """Return an array's cause, and whether its name is a pytree path."""
        made = result.cause
        site = array.origin.site
        if array.made and array.made.is_saved and not array.history.name:
            if made.cause not in (causes.ATTENTION_SCORES, causes.LOGITS):
                made = made._replace(cause=causes.SAVED_FOR_GRADIENT)
            return made, False
        if array.made and array.made.is_gradient:
            made = made._replace(cause=causes.GRADIENTS)
        is_state = result.is_in_place or made.cause not in (causes.GRADIENTS, causes.LOGITS)
        replaced = result.replaces if is_state else ""
        if replaced and array.is_new and not result.is_in_place:
            if causes.of_path(replaced) != causes.BATCH:
                return Cause(causes.NEW_STATE, site, 0, array.history.name or replaced), True
            replaced = ""
        if path := array.history.name or replaced:
            cause = causes.of_path(path)
            if replaced:  # State belongs to the line that first made it, and not to the step.
                site = self._first_sites.get((path, array.origin.footprint.shape), site)
            elif cause == causes.KEPT_ARRAYS and made.cause != causes.TEMPORARIES:
                return made._replace(name=path), True
            return Cause(cause, site, 0, path), True
        if made.cause == causes.TEMPORARIES:
            made = made._replace(cause=causes.KEPT_ARRAYS)
        producer = array.origin.producer
        if producer and not made.name:
            made = made._replace(name=f"results of {producer.name}")
        return made, False


def _with_parameters(arguments: Sequence[Cause]) -> Iterator[Cause]:
    """Take an argument for a parameter if the optimiser keeps an array of its shape, whatever its name."""

    def dimensions(array: Cause) -> str:
        return array.shape.partition("[")[2]

    optimised = {dimensions(array) for array in arguments if array.cause == causes.OPTIMISER_STATE}
    for array in arguments:
        is_parameter = array.cause == causes.KEPT_ARRAYS and dimensions(array) in optimised
        yield array._replace(cause=causes.PARAMETERS) if is_parameter else array


def _shard_shape(origin: Origin) -> tuple[int, ...]:
    return tuple(origin.footprint.sharding.shard_shape(origin.footprint.shape))


def _results(launch: Launch) -> Iterator[Cause]:
    """Yield the cause of each output, as the HLO has it. JAX adds and drops some, so they pair by size."""
    by_size = collections.defaultdict[int, list[Cause]](list)
    for result in reversed(_breakdown_of(launch).results):
        by_size[result.size].append(result.cause)
    unknown = Cause(causes.TEMPORARIES, UNKNOWN, 0, operation=launch.producer.name)
    for origin in launch.origins:
        alike = by_size[math.prod(_shard_shape(origin))]
        cause = alike.pop() if alike else unknown
        yield cause._replace(operation=cause.operation or unknown.operation)
