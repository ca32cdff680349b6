"""Gives every program that holds a check its hidden output, and takes that output off again.

There are three ways to run a program. `jaxplace.jit` builds the record into the function itself (`carrying`),
which keeps JAX's C++ dispatch. Any other `jit`, and eager control flow, is caught on JAX's Python path, and
whatever is compiled ahead of time is caught as it is lowered.
"""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered, Traced, Wrapped

from jaxplace._checks import record
from jaxplace._checks.inbox import inbox
from jaxplace._checks.message import Site
from jaxplace._checks.record import Layout, Record
from jaxplace._checks.recording import Recorder
from jaxplace._jax.checks import lanes, primitive, programs
from jaxplace._jax.checks.primitive import check_p, has_checks, refuse
from jaxplace._jax.checks.walk import first_site
from jaxplace._jax.internals import at_top_level
from jaxplace._jax.jaxprs import Jaxpr, Values
from jaxplace._runtime import patches
from jaxplace._runtime.patches import once
from jaxplace._types import PyTree, TreeDef

# JAX runs eager control flow as a jit that is named after it. Its calls are no user's calls.
_EAGER_NAMES = {"scan", "while", "cond", "<unnamed function>"}


class _Unnamed:
    """A key in a pytree path that prints as nothing."""

    def __str__(self) -> str:
        return ""


class Carried(tuple[PyTree, Record | None]):
    """A function's outputs and its record. The outputs keep their names in the lowered program."""

    __slots__ = ()


jax.tree_util.register_pytree_with_keys(
    Carried,
    lambda pair: (((_Unnamed(), pair[0]), (jax.tree_util.GetAttrKey("checks"), pair[1])), None),
    lambda _, children: Carried(children),
    lambda pair: (tuple(pair), None),
)


def carrying(function: Callable[..., PyTree], jitted: Wrapped) -> Callable[..., Carried]:
    """Return `function` with its record as a second result. It shares the traces of its plain jit."""

    @functools.wraps(function, updated=())
    def with_record(*args: PyTree, **kwargs: PyTree) -> Carried:
        if at_top_level():  # Under jax.disable_jit, or when jax_debug_nans repeats a call.
            return Carried((function(*args, **kwargs), None))
        traced = jitted.trace(*args, **kwargs)
        tracers = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.core.Tracer)]
        operands = cast(Values, [*programs.constants_of(traced), *tracers])
        jaxpr = programs.jaxpr_of(traced)
        found = None
        if has_checks(jaxpr) and not programs.has_high_types(traced):
            jaxpr = programs.without_high_primitives(jaxpr)
            recorder = Recorder.of(jaxpr)
            outputs, (words,) = recorder.run(jaxpr, operands)
            found = Record(words, tuple(recorder.layouts))
        else:
            outputs = programs.run(jaxpr, operands)
        return Carried((jax.tree.unflatten(traced.out_tree, outputs), found))

    return with_record


@dataclasses.dataclass
class _Program:
    """A jaxpr that has been rewritten to return its record last."""

    jaxpr: Jaxpr
    layouts: tuple[Layout, ...]
    calls: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))


_programs: weakref.WeakKeyDictionary[Jaxpr, _Program] = weakref.WeakKeyDictionary()  # By the original.


def _rewritten(jaxpr: Jaxpr) -> _Program:
    """Return the program that also returns its record. Each jaxpr is rewritten once."""
    if jaxpr not in _programs:
        recorder = Recorder.of(jaxpr)
        staged = programs.without_high_primitives(recorder.staged(jaxpr))
        _programs[jaxpr] = _Program(staged, tuple(recorder.layouts))
    return _programs[jaxpr]


class _Stage:
    """A `jax.stages` object whose program returns a record, with the record hidden from its user."""

    def __init__(self, stage: Lowered | Compiled, name: str) -> None:
        self._stage = stage
        self._name = name

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return type(self._stage)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(
                f"A program with checks in it has no {name}, so that nothing runs or saves it without them. "
                "Call jaxplace.enable_checks(False) before lowering it."
            )
        found = getattr(self._stage, name)
        if name == "out_tree":
            return found.children()[0]
        return found[0] if isinstance(found, Carried) else found


class _Compiled(_Stage):
    """A compiled program with checks, whose calls hand their records to the inbox."""

    _stage: Compiled
    _calls = 0

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        receiver = inbox()
        receiver.before_call((args, kwargs))
        outputs, found = self._stage(*args, **kwargs)
        self._calls += 1
        receiver.receive(found, self._name, self._calls)
        return outputs


class _Lowered(_Stage):
    """A lowered program with checks, which compiles to a `_Compiled`."""

    _stage: Lowered

    def compile(self, *args: object, **kwargs: object) -> _Compiled:
        compile: Callable[..., Compiled] = self._stage.compile
        return _Compiled(compile(*args, **kwargs), self._name)


def without_record(lowered: Lowered, name: str) -> Lowered:
    """Hide the record of a lowered function that returns `Carried`, so that it can be given to the user."""
    outputs, found = cast(TreeDef, lowered.out_tree).children()
    if found.num_leaves:
        return cast(Lowered, _Lowered(lowered, name))
    lowered.out_tree = outputs
    return lowered


def on_device_of(values: Sequence[object]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which eager work runs on the device of the first uncommitted array in `values`."""
    for value in values:
        if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.committed:
            return jax.default_device(next(iter(value.devices())))  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _on_same_devices(operands: Values) -> Values:
    """Bring to the predicate's devices each operand that is committed to others."""
    first = next((x for x in operands if isinstance(x, jax.Array)), None)
    if first is None:
        return operands
    where = first.sharding
    if isinstance(where, NamedSharding):
        where = NamedSharding(where.mesh, PartitionSpec())

    def brought(x: jax.Array) -> jax.Array:
        if isinstance(x, jax.Array) and x.committed and x.sharding.device_set != where.device_set:
            x = jax.device_put(x, where)
        return x

    return list(map(brought, operands))


def _check_eagerly(*operands: jax.Array, site: Site, lanes: int) -> Values:
    """Carry out a check that is in no compiled program."""
    inbox().before_call(operands)
    if operands[0].size:
        layout = Layout.of(operands, site, lanes)
        with on_device_of(operands):
            words = record.check(*_on_same_devices(operands), lanes=lanes, depth=0, width=layout.width)
        inbox().receive(Record(words, (layout,)))
    return []


def _rewrite_call(
    jaxpr: Jaxpr, name: str, args: Sequence[object]
) -> tuple[Jaxpr, Callable[[jax.Array], None]]:
    """Prepare a call of a plain `jax.jit` that holds checks."""
    inbox().before_call(args)
    program = _rewritten(jaxpr)
    function = None if name in _EAGER_NAMES else name

    def receive(words: jax.Array) -> None:
        inbox().receive(Record(words, program.layouts), function, next(program.calls))

    return program.jaxpr, receive


def _lower(traced: Traced, lower: Callable[[Traced], Lowered], for_export: bool) -> _Lowered:
    """Lower a plain `jax.jit` that holds checks."""
    site = first_site(programs.jaxpr_of(traced).eqns)
    if programs.has_high_types(traced):
        refuse(site, ".lower() with hijax types", "Call the function instead.")
    if for_export:
        refuse(site, "jax.export", "Call jaxplace.enable_checks(False) before exporting.")
    program = _rewritten(programs.jaxpr_of(traced, expanded=True))
    # Only the structure of the outputs matters, so zeros stand for the arrays.
    outputs = jax.tree.unflatten(traced.out_tree, [0] * traced.out_tree.num_leaves)
    carried = Carried((outputs, Record(cast(jax.Array, 0), program.layouts)))
    return _Lowered(lower(programs.with_jaxpr(traced, program.jaxpr, carried)), traced.fun_name)


@once
def install() -> None:
    """Make JAX carry checks. None of this changes a program that holds none."""
    patches.apply(
        [
            programs.intercept_lowering(_lower),
            *primitive.keep_through_partial_evaluation(),
            *lanes.mask_idle_lanes(),
        ]
    )
    programs.intercept_calls(_rewrite_call)
    check_p.def_impl(_check_eagerly)
