"""Lets a dry run give its own results for the calls and transfers that JAX makes from Python."""

import ctypes
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import Sharding

from jaxplace._jax import executables, points, private
from jaxplace._jax.arrays import physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable, Function
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import Device

# JAX's functions that read an array only to pass its value on, into a program or to another device.
FORWARDING_READERS = ("_array_mlir_constant_handler", "_array_shard_arg")
# JAX 0.12.2 deletes a donated input even when XLA cannot reuse it. No attribute reveals this.
_DELETES_EVERY_DONATION = jax.__version_info__ >= (0, 12, 2)
_ALWAYS_COPY = private.lookup("dispatch", "ArrayCopySemantics.ALWAYS_COPY")
# Without the ledger's hook, which hears of donation with the call.
_delete = inspect.unwrap(private.lookup("array", "ArrayImpl.delete"))
_Jitted: Internal = type(jax.jit(abs))
_FLAGS_FIELD = 21  # Where `tp_flags` lies in Python 3.11's PyTypeObject, in pointers.
_HAS_VECTORCALL = 1 << 11
_disable_jit = private.lookup("config", "disable_jit")
# Returns every setting by which `jit` tells its programs apart, such as the default device and the mesh.
settings_in_force: Callable[[], Hashable] = private.lookup("config", "trace_context")
hide_frames(__file__)

# For each executable, the ids of its closed-over arrays and their copies on its devices.
_uploaded_constants: weakref.WeakKeyDictionary[Internal, tuple[list[int], list[jax.Array]]]
_uploaded_constants = weakref.WeakKeyDictionary()


class Execution:
    """A compiled program that Python is about to run: the first argument at `points.EXECUTE`."""

    def __init__(self, execute: Internal) -> None:
        self._execute = execute
        self.executable = executables.of_execution(execute)

    def output_types(self) -> Iterator[tuple[ShapedArray, Sharding]]:
        """Yield the type and sharding of each output, including the new value of each `jax.Ref`."""
        handler = self._execute.out_handler
        return zip(handler.out_avals, handler.out_shardings, strict=True)

    @property
    def references(self) -> Sequence[object]:
        """The `jax.Ref`s that the program closes over. JAX passes them after its other inputs."""
        return self._execute.mut.in_mut if self._execute.mut else ()

    @property
    def written_inputs(self) -> Sequence[int | None] | None:
        """For each output, the position of the `jax.Ref` that it is written to. None if there are no refs."""
        return None if self._execute.mut is None else self._execute.mut.out_mut

    def transfer(self, inputs: Sequence[object]) -> None:
        """Bring the inputs that the program uses to its devices, as a real call does first."""
        self._execute.in_handler(inputs)

    def delete_donated(self, inputs: Sequence[object]) -> None:
        """Delete those of all the call's inputs that a real call would."""
        for position in deleted_by(self.executable):
            delete(inputs[position])


def deleted_by(executable: Executable) -> frozenset[int]:
    """Return the positions of the inputs that a call deletes."""
    return executable.donated if _DELETES_EVERY_DONATION else executable.reused


def delete(value: object) -> None:
    """Delete a donated array, and leave any other value alone."""
    array = physical(value)
    if type(array) is ArrayImpl:
        _delete(array)


def write_reference(reference: Internal, value: object) -> None:
    """Make a `jax.Ref` hold the buffers of `value`."""
    physical(reference)._replace_with(physical(value))


def keep_calls_in_python(may_run_warm: Callable[[Executable], bool]) -> Iterator[Patch]:
    """Yield patches that send calls past `points.EXECUTE`, which C++ would leave out of a warm call."""

    def wrap(original: Wrapped) -> Wrapped:
        def get_fastpath_data(compiled: Internal, *args: object, **kwargs: object) -> object:
            if compiled is None or not may_run_warm(executables.of_execution(compiled.unsafe_call)):
                return None
            return original(compiled, *args, **kwargs)

        return get_fastpath_data

    yield private.patch("pjit", "_get_fastpath_data", wrap)
    yield private.patch("interpreters.pxla", "MeshExecutable.create_cpp_call", lambda _: lambda *args: None)
    yield private.patch("interpreters.pxla", "MeshExecutable.shard_const_args", _wrap_constants)


def intercept_calls(wrap: Callable[[Wrapped], Wrapped]) -> Iterator[Patch]:
    """Yield patches of `__call__` for jitted functions, and for those that were compiled ahead of time."""
    yield Patch(_Jitted, "__call__", wrap)
    yield Patch(jax.stages.Compiled, "__call__", wrap)
    # Python 3.11 ignores a new `__call__` while a class has vectorcall, so clear that flag as 3.12 does:
    # https://github.com/python/cpython/issues/101497
    if sys.version_info < (3, 12):
        flags = ctypes.c_ulong.from_address(id(_Jitted) + _FLAGS_FIELD * ctypes.sizeof(ctypes.c_void_p))
        flags.value &= ~_HAS_VECTORCALL


def function_of(callee: Internal) -> Function | None:
    """Return the record of what is being called, or None if JAX has made it for one call of a jaxpr."""
    if type(callee) is not _Jitted:
        function: Function = callee.__dict__.setdefault("_jaxplace", Function("", jitted=True))
        return function
    return executables.of_warm_call(callee, sys._getframe()) if hasattr(callee, "_jit_info") else None


def call_in_python(
    original: Wrapped, callee: Internal, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Make an intercepted call by way of `points.EXECUTE`, even if C++ knows how to run it."""
    if type(callee) is _Jitted and not jit_is_disabled():
        return callee._cache_miss(*args, **kwargs)[0]
    return original(callee, *args, **kwargs)


def jit_is_disabled() -> bool:
    return bool(_disable_jit.value)


def _wrap_constants(original: Wrapped) -> Wrapped:
    """Upload a program's closed-over arrays once, as C++ does. Python's path would at every call."""

    def shard_const_args(self: Internal, constants: Sequence[object]) -> list[jax.Array]:
        identities = list(map(id, constants))
        known = _uploaded_constants.get(self.unsafe_call)
        if known is None or known[0] != identities:
            known = _uploaded_constants[self.unsafe_call] = identities, original(self, constants)
        return known[1]

    return shard_const_args


def replace_in_profiler(names: Sequence[str], replacement: Callable[..., None]) -> Iterator[Patch]:
    """Yield patches of these functions of `jax.profiler`, which also reach its own calls of them."""
    for owner in (jax.profiler, private.lookup("profiler")):
        for name in names:
            yield Patch(owner, name, lambda _: replacement)


def replacing_values(replace: Callable[[object, Sharding, bool], jax.Array | None]) -> points.Wrap:
    """Return a stage for `points.SHARD_ARGUMENTS`.

    It calls `replace(value, sharding, must_copy)` for each value, and leaves to JAX those that give None.
    """

    def wrap(original: Wrapped) -> Wrapped:
        def shard_args(
            shardings: Sequence[Sharding],
            layouts: Internal,
            copies: Internal,
            args: Sequence[object],
            *rest: object,
            **kwargs: object,
        ) -> list[jax.Array]:
            results = []
            for sharding, layout, copy, value in zip(shardings, layouts, copies, args, strict=True):
                result = replace(value, sharding, copy == _ALWAYS_COPY)
                if result is None:
                    results += original([sharding], [layout], [copy], [value], *rest, **kwargs)
                else:
                    results.append(result)
            return results

        return shard_args

    return wrap


def replacing_shards(
    replace: Callable[[ShapedArray, Sharding, Sequence[object], Sequence[Device], bool], jax.Array | None],
) -> points.Wrap:
    """Return a stage for `points.PUT_SHARDS`.

    It calls `replace(aval, sharding, shards, devices, committed)`, and leaves it to JAX if that gives None.
    """

    def wrap(original: Wrapped) -> Wrapped:
        def batched_device_put(
            aval: ShapedArray,
            sharding: Sharding,
            shards: Sequence[object],
            devices: Sequence[Device],
            committed: bool = True,
            **kwargs: object,
        ) -> object:
            result = replace(aval, sharding, shards, devices, committed)
            if result is None:
                return original(aval, sharding, shards, devices, committed, **kwargs)
            return result

        return batched_device_put

    return wrap
