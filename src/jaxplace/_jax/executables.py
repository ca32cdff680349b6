"""Works out which compiled program each call of a jitted function runs.

A warm call stays in C++, which does not say. But its first call went through Python with the same kinds of
argument, so those are recorded then, permanently, and looked up later.
"""

import functools
import inspect
import itertools
import math
import re
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import jax

from jaxplace._jax import backends, contents, pmap, points, private
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.contents import Contents
from jaxplace._jax.internals import at_top_level, hide_frames
from jaxplace._jax.jaxprs import Jaxpr
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime import patches
from jaxplace._runtime.activity import activity
from jaxplace._types import PyTree

_MOST_PROGRAMS = 256  # For each function.
_JIT_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "keep_unused",
    "in_shardings_leaves",
    "out_shardings_leaves",
    "compiler_options_kvs",
)

# Returns leaves and a structure. Unlike `jax.tree.flatten`, it unwraps PRNG keys, as a call does.
flatten: Callable[[PyTree], tuple[list[object], Hashable]]
flatten = private.lookup("tree_util", "dispatch_registry").flatten
_compilations = private.lookup("interpreters.pxla", "_cached_compilation.cache_info")
_numbers = itertools.count(1)
hide_frames(__file__)


class Sizes(NamedTuple):
    """The memory that a program needs, in bytes on each device."""

    arguments: int = 0
    outputs: int = 0
    aliased: int = 0
    temporaries: int = 0


@dataclass(eq=False)
class Executable:
    """One compilation. Its inputs are counted with the closed-over arrays that JAX passes ahead of them."""

    name: str
    sizes: Sizes
    used: frozenset[int]  # The positions of the inputs that JAX has not pruned.
    arity: int = 0  # How many inputs it has, used or not.
    names: Sequence[str] = ()
    donated: frozenset[int] = frozenset()
    number: int = field(default_factory=functools.partial(next, _numbers))
    reused: frozenset[int] = frozenset()  # The donated inputs that an output takes over.
    commits: bool = True  # Whether its outputs are committed to their devices.
    is_large: bool = False  # Known only when the stand-in passes for hardware.
    contents: Contents = field(default_factory=Contents)
    compiled_at: float = 0.0
    compile_seconds: float = 0.0
    text: Callable[[], str] = str  # Its optimised HLO.

    def resize(self, temporaries: int, text: str) -> None:
        """Replace the temporaries and the HLO with those from the hardware's compiler."""
        self.sizes = self.sizes._replace(temporaries=temporaries)
        self.text = lambda: text


@dataclass(eq=False)
class Function:
    """Something compiled that can be called: a Python function with one set of `jit`'s options."""

    name: str
    jitted: bool = False  # By the program or a library, as opposed to being an eager operation.
    is_pmap: bool = False
    may_donate: bool = True
    signature: inspect.Signature | None = None
    static_positions: tuple[int, ...] = ()
    static_names: tuple[str, ...] = ()
    original: Callable[[], object] | None = None  # A weak reference to the Python function.
    definition: str = ""
    number: int = 0  # The same for one Python function, whatever the options.
    only: Executable | None = None  # Its one program, if it was compiled ahead of time.
    executables: dict[Hashable, Executable] = field(default_factory=dict)

    def split(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> tuple[list[object], Hashable]:
        """Return a call's arrays, and everything else by which JAX tells its programs apart."""
        if not self.static_positions and not self.static_names:
            if kwargs:
                return flatten((args, kwargs))
            return flatten(args)
        static = {position % max(len(args), 1) for position in self.static_positions if position < len(args)}
        dynamic_args = [arg for position, arg in enumerate(args) if position not in static]
        dynamic_kwargs = {name: arg for name, arg in kwargs.items() if name not in self.static_names}
        leaves, structure = flatten((dynamic_args, dynamic_kwargs))
        values = [args[position] for position in sorted(static)]
        values += (kwargs.get(name) for name in self.static_names)
        # JAX compares only values of one type, so a program's `__eq__` may raise for any other.
        return leaves, (structure, *map(type, values), *values)

    def executable_for(self, leaves: Iterable[object], rest: Hashable) -> Executable | None:
        """Return the program for what `split` returned, or None if it was compiled before `remember()`."""
        if self.only or not self.executables:
            return self.only
        return self.executables.get(_key(leaves, rest))


class Miss(NamedTuple):
    """A call that JAX's C++ cache did not have."""

    function: Function
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]
    begun: float


class _Thread(threading.local):
    traced: tuple[Internal, float] | None = None  # The options of the jit that was just traced, and when.
    miss: Miss | None = None  # The call that is under way.
    jaxpr: Jaxpr | None = None  # Of the program that is being compiled or called from Python.


class _Tables:
    """Finds our records from JAX's objects.

    The keys are ids, since one function may compare equal to another. An entry goes when its object does.
    """

    def __init__(self) -> None:
        self.of_jitted: dict[int, Function] = {}
        self.of_owner: dict[int, dict[Hashable, Function]] = {}
        self.executables: weakref.WeakKeyDictionary[Internal, Executable] = weakref.WeakKeyDictionary()

    def cache_clear(self) -> None:
        """Let go of static arguments, as `jax.clear_caches` is meant to."""
        for function in functions():
            function.executables.clear()


thread = _Thread()
tables = _Tables()
# Given each Python function that `jit` traces or finds traced.
trace_listeners: list[Callable[[object], None]] = []
refusal_listeners: list[Callable[[Exception, Miss], None]] = []  # Given a call that JAX would not make.
compile_listeners: list[Callable[[str, bool, float], None]] = []  # Given a name, `jitted`, and the seconds.


@patches.once
def remember() -> None:
    """Record every compilation from now on, so that a later watch understands its warm calls."""
    probe = jax.jit(lambda: None)  # These attributes are an instance's, so `private.lookup` cannot see them.
    _require(probe, "_fun", "_jit_info")
    _require(probe._jit_info, "fun_signature", "fun_sourceinfo", *_JIT_OPTIONS)  # type: ignore[attr-defined]
    patches.apply(
        [
            private.patch("pjit", "_infer_params", _wrap_trace),
            private.patch("pjit", "_run_python_pjit", _wrap_miss),
        ]
    )
    points.hook(points.Stage.NOTE, {points.PYTHON_CALL: _wrap_first_call, points.COMPILE: _wrap_compile})
    backends.on_clear(tables)


def _require(holder: object, *names: str) -> None:
    """Raise `UnsupportedJaxError` unless `holder` has all these attributes."""
    for name in names:
        if not hasattr(holder, name):
            raise private.missing(f"{type(holder).__name__}.{name}")


def of_warm_call(jitted: Internal, caller: FrameType) -> Function:
    """Return the function behind a C++ callable that is not yet in `tables.of_jitted`.

    JAX makes such callables for its own use too. Those have no `_jit_info`, so what they run is read from the
    frame that called them.
    """
    if caller.f_code.co_name == "_pjit_call_impl":  # As under an eager `grad`. It lasts for one call.
        return _of_jaxpr(caller.f_locals["jaxpr"], caller.f_locals["name"])
    if caller.f_code.co_qualname == "Compiled.__call__":  # It was compiled ahead of time.
        compiled = caller.f_locals["self"]._executable
        executable = of_execution(compiled.unsafe_call)
        executable.arity = executable.arity or len(compiled._all_args_info.in_avals)
        function = Function(executable.name, jitted=True, only=executable)
    else:
        _require(jitted, "_fun", "_jit_info")
        function = _of_python(jitted._fun, jitted._jit_info)
    tables.of_jitted[id(jitted)] = function
    weakref.finalize(jitted, tables.of_jitted.pop, id(jitted), None).atexit = False
    return function


def of_execution(execute: Internal) -> Executable:
    """Return the record of one of JAX's `ExecuteReplicated` objects, making it if need be."""
    if (executable := tables.executables.get(execute)) is None:
        name = execute.name.removeprefix("jit(").removesuffix(")")
        executable = Executable(name, sizes_of(execute.xla_executable), frozenset(execute.kept_var_idx))
        executable.text = functools.partial(_text, weakref.ref(execute))
        tables.executables[execute] = executable
    return executable


def sizes_of(xla_executable: Internal) -> Sizes:
    """Return the sizes that XLA reports for one of its executables, or zeros if it reports none."""
    try:
        stats = xla_executable.get_compiled_memory_stats()
    except RuntimeError:  # Not every backend reports them.
        return Sizes()
    return Sizes(
        *(getattr(stats, f"{part}_size_in_bytes") for part in ("argument", "output", "alias", "temp"))
    )


def _without_pinned(sizes: Sizes, computation: Internal) -> Sizes:
    """Subtract arrays in `pinned_host` memory. The CPU compiler counts them; an accelerator's does not."""

    def pinned(side: str) -> list[int]:
        known = computation.compile_args
        return list(map(pinned_bytes, known[f"global_{side}_avals"], known[f"{side}_shardings"]))

    inputs = pinned("in")
    outputs = sum(pinned("out"))
    aliased = min(sum(itertools.compress(inputs, computation._donated_invars)), outputs, sizes.aliased)
    on_host = sum(inputs), outputs, aliased, 0
    return Sizes(*(max(0, whole - part) for whole, part in zip(sizes, on_host, strict=True)))


def pinned_bytes(aval: Internal, sharding: Internal) -> int:
    """Return the bytes of one shard of an operand if it is in `pinned_host` memory, and otherwise 0."""
    if getattr(sharding, "memory_kind", None) != "pinned_host":
        return 0
    return int(math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize)


def _text(reference: Callable[[], Internal]) -> str:
    """Return the optimised HLO of a weakly held `ExecuteReplicated`, or nothing if it is gone."""
    execute = reference()
    if execute is None:
        return ""
    try:
        return str(execute.xla_executable.hlo_modules()[0].to_string())
    except RuntimeError:  # Not every backend gives it.
        return ""


def _reused(computation: Internal, executable: Executable) -> frozenset[int]:
    """Return the donated inputs that an output takes over. XLA lists them in the first line of its HLO."""
    if not executable.donated or not executable.sizes.aliased:
        return frozenset()
    header = executable.text().partition("\n")[0]
    aliases = header.partition("input_output_alias=")[2].partition("entry_comp")[0]
    kept = sorted(executable.used)
    tokens = len(computation.compile_args["ordered_effects"])  # Each has a parameter ahead of the inputs.
    positions = (int(number) - tokens for number in re.findall(r": \((\d+),", aliases))
    return executable.donated.intersection(
        kept[position] for position in positions if 0 <= position < len(kept)
    )


def functions() -> list[Function]:
    """Return the record of every function that is still alive."""
    return [function for variants in list(tables.of_owner.values()) for function in list(variants.values())]


def on_jit(listener: Callable[[object], None]) -> patches.Patch:
    """Return a patch that tells `listener` of each function that is given to `jax.jit`."""

    def wrap(original: Wrapped) -> Wrapped:
        def make_jitted(fun: object, *rest: object, **kwargs: object) -> object:
            listener(fun)
            return original(fun, *rest, **kwargs)

        return make_jitted

    return private.patch("pjit", "_cpp_pjit", wrap)


def _variants(owner: object) -> dict[Hashable, Function]:
    """Return the records of a Python function or a jaxpr: one for each set of options that it has had."""
    if id(owner) not in tables.of_owner:
        try:
            weakref.finalize(owner, tables.of_owner.pop, id(owner), None).atexit = False
        except TypeError:  # It takes no weak reference.
            return {}
    return tables.of_owner.setdefault(id(owner), {})


def _of_python(original: object, info: Internal) -> Function:
    """Return the record of a Python function, jitted with the options in JAX's `PjitInfo`."""
    variants = _variants(original)
    options = tuple(getattr(info, name) for name in _JIT_OPTIONS)
    if options in variants:
        return variants[options]
    module = getattr(original, "__module__", None) or ""
    is_pmap = module == pmap.MODULE
    if is_pmap:
        name = pmap.current_name()
    else:
        name = getattr(getattr(original, "func", original), "__name__", type(original).__name__)
    reference = weakref.ref(original) if id(original) in tables.of_owner else None
    sibling = next(iter(variants.values()), None)  # The same function with other options.
    variants[options] = Function(
        name,
        jitted=is_pmap or module.partition(".")[0] not in ("jax", "jaxplace"),
        is_pmap=is_pmap,
        may_donate=bool(info.donate_argnums or info.donate_argnames),
        signature=info.fun_signature,
        static_positions=info.static_argnums,
        static_names=info.static_argnames,
        original=reference,
        definition=str(info.fun_sourceinfo),
        number=sibling.number if sibling else next(_numbers),
    )
    return variants[options]


def _of_jaxpr(jaxpr: Internal, name: str) -> Function:
    """Return the record of a jaxpr that JAX runs with no Python function behind it."""
    return _variants(jaxpr).setdefault(name, Function(name))


def _key(leaves: Iterable[object], rest: Hashable) -> Hashable:
    """Return a key that is equal for two calls if JAX runs the same program for both."""
    key = [rest]
    for leaf in leaves:
        if type(leaf) is ArrayImpl:
            key.append((leaf.aval, leaf.sharding, leaf.committed))
        else:
            key.append(jax.typeof(leaf))
    return tuple(key)


def _wrap_trace(original: Wrapped) -> Wrapped:
    """Note the options and start time of each trace, for the call that JAX makes next."""

    def infer_params(fun: object, info: Internal, *rest: object, **kwargs: object) -> Internal:
        begun = time.perf_counter()
        with activity.doing("tracing", getattr(fun, "__name__", "a function")):
            result = original(fun, info, *rest, **kwargs)
        thread.traced = info, begun
        for listener in trace_listeners:
            listener(fun)
        return result

    return infer_params


def _wrap_miss(original: Wrapped) -> Wrapped:
    """Set `thread.miss` during each call, outside any transformation, that C++ has handed to Python."""

    def run_python_pjit(
        params: Internal, flat: object, fun: object, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> Internal:
        traced = thread.traced
        thread.traced = None
        if traced is None or not at_top_level():
            return original(params, flat, fun, args, kwargs)
        miss = Miss(_of_python(fun, traced[0]), args, kwargs, traced[1])
        outer = thread.miss
        thread.miss = miss
        try:
            return original(params, flat, fun, args, kwargs)
        except ValueError as error:
            for listener in refusal_listeners:
                listener(error, miss)
            raise
        finally:
            thread.miss = outer

    return run_python_pjit


def _wrap_first_call(original: Wrapped) -> Wrapped:
    """Record which program a call from Python ran, under the key that its warm calls will have."""

    def call_in_python(*args: object, **params: Internal) -> Internal:
        outer = thread.miss
        miss = outer or Miss(_of_jaxpr(params["jaxpr"], params["name"]), args, {}, time.perf_counter())
        thread.miss = miss
        thread.jaxpr = params["jaxpr"]
        try:
            result = original(*args, **params)
        finally:
            thread.miss = outer
            thread.jaxpr = None
        _, compiled, _, closed_over = result
        execute = compiled and compiled.unsafe_call
        # JAX never makes a warm call of a program with effects.
        if execute and not (execute.ordered_effects or execute.has_unordered_effects):
            known = miss.function.executables
            if len(known) >= _MOST_PROGRAMS:
                known.pop(next(iter(known)), None)
            executable = known[_key(*miss.function.split(miss.args, miss.kwargs))] = of_execution(execute)
            executable.arity = len(args) + len(closed_over)
        return result

    return call_in_python


def _wrap_compile(original: Wrapped) -> Wrapped:
    """Record each new program, and report it unless it came from JAX's cache."""

    def compile(computation: Internal, *args: object, **kwargs: object) -> Internal:
        # JAX comes here for a program in its cache too. Only the cache's count of misses tells them apart.
        misses_before = _compilations().misses
        begun = time.perf_counter()
        compiled = original(computation, *args, **kwargs)
        if compiled.unsafe_call not in tables.executables:
            executable = _record(computation, compiled)
            if _compilations().misses > misses_before:
                _report_compilation(executable, begun)
        return compiled

    return compile


def _record(computation: Internal, compiled: Internal) -> Executable:
    """Make the record of a program, with what is known only while JAX still has its lowered form."""
    executable = of_execution(compiled.unsafe_call)
    arguments = compiled._all_args_info
    executable.arity = len(arguments.in_avals)
    executable.names = arguments.debug_info.arg_names or ()
    executable.donated = frozenset(itertools.compress(sorted(executable.used), computation._donated_invars))
    executable.reused = _reused(computation, executable)
    if backends.is_stand_in(compiled.unsafe_call.backend):
        executable.sizes = _without_pinned(executable.sizes, computation)
    if thread.jaxpr is not None:
        executable.contents = contents.of(thread.jaxpr)
    executable.commits = computation.compile_args["committed"]
    return executable


def _report_compilation(executable: Executable, begun: float) -> None:
    """Time a compilation, with the tracing of the call that caused it, and tell the listeners."""
    name = executable.name
    jitted = True
    if miss := thread.miss:
        name = miss.function.name
        jitted = miss.function.jitted
        begun = miss.begun
    executable.compile_seconds = time.perf_counter() - begun
    executable.compiled_at = time.time()
    for listener in compile_listeners:
        listener(name, jitted, executable.compile_seconds)
