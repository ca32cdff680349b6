"""Calls XLA's compilers, reads their executables into plain data, and makes an executable of such data."""

import re
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NewType

import numpy as np

from jaxplace import _protobuf as protobuf
from jaxplace._jax import executables, private
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch
from jaxplace._types import Device

_client = private.lookup("lib", "xla_client")
_jaxlib = private.lookup("lib", "_jax")
_mlir = private.lookup("interpreters.mlir")
_UNKNOWN_CALL = re.compile(
    r"No FFI handler registered for (\S+) on|No registered implementation for .*?custom call to (\S+) for"
)
# Where XLA's CompileOptionsProto has its build options, and where those have the device's memory.
_BUILD_OPTIONS = 3
_DEVICE_MEMORY_SIZE = 15
_QUICK_KERNELS = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_llvm_disable_expensive_passes": True}
hide_frames(__file__)

Compiled = NewType("Compiled", object)  # What `points.COMPILE` returns.
Interface = dict[str, list[str] | None]  # An executable's shardings, layouts and memory kinds, as text.
_placeholders: set[str] = set()  # The foreign functions for which a compiler has been given a placeholder.


def absent_gpus(description: str, hosts: int, each: int) -> list[Device]:
    """Return GPUs that can be compiled for and are not there. The CUDA plugin must have been registered."""
    make = private.lookup("xla_bridge", "_topology_factories")["cuda"]
    topology = make("gpus", target_config=description, topology=f"{hosts}x1x{each}")
    return list(topology._make_compile_only_devices())


def compile_for(
    devices: Sequence[Device],
    bytecode: bytes,
    serialised_options: bytes,
    budget: int | None = None,
    overrides: Mapping[str, object] | None = None,
) -> tuple[Internal, list[str]]:
    """Compile a module. Return the executable, and the foreign functions that the compiler lacked.

    A real run puts its allocator's limit in the options, as `budget` does here. Python has no name for it.
    """
    if budget is not None:
        serialised_options += protobuf.field(_BUILD_OPTIONS, protobuf.field(_DEVICE_MEMORY_SIZE, budget))
    options = _client.CompileOptions.ParseFromString(serialised_options)
    options.device_assignment = _client.DeviceAssignment.create(np.array([[d.id for d in devices]]))
    if cuda_path := private.lookup("lib", "cuda_path"):
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda_path
    client: Internal = devices[0].client
    is_cpu = not isinstance(client, _jaxlib.CompileOnlyPyClient)
    if client.platform in ("cuda", "gpu"):  # The kernels are never run, and the plan is made before they are.
        chosen = _QUICK_KERNELS | dict(options.env_option_overrides) | dict(overrides or {})
        options.env_option_overrides = list(chosen.items())
    if is_cpu:
        # JAX 0.10's CPU compiler drops `jax.checkpoint`'s barriers before it schedules, and then recomputes
        # all the blocks at once. An accelerator's compiler keeps them, as later releases of this one do.
        options.env_option_overrides = [
            ("xla_disable_hlo_passes", "cse_barrier_expander"),
            *options.env_option_overrides,
        ]
    build = client.compile_and_load if is_cpu else client.compile
    targets = _client.DeviceList(tuple(devices))
    with _mlir.make_ir_context():
        module = _mlir.ir.Module.parse(bytecode)
        while True:  # XLA names only the first foreign function that it lacks.
            try:
                executable = build(module, executable_devices=targets, compile_options=options)
            except _jaxlib.JaxRuntimeError as error:
                match = _UNKNOWN_CALL.search(str(error))
                if match is None or (name := match[1] or match[2]) in _placeholders:
                    raise
                _register_placeholder(name, is_typed="FFI" in match[0], is_cpu=is_cpu)
            else:
                return executable, sorted(name for name in _placeholders if name.encode() in bytecode)


def stablehlo_of(bytecode: bytes, in_full: bool = False) -> str:
    """Return a module's text. Only `in_full` does it have source lines and the values of large constants."""
    with _mlir.make_ir_context():
        module = _mlir.ir.Module.parse(bytecode)
        limit = None if in_full else 16
        return str(module.operation.get_asm(large_elements_limit=limit, enable_debug_info=in_full))


def overrides_in(serialised_options: bytes) -> dict[str, object]:
    """Return the `compiler_options` that the program gave for a compilation."""
    return dict(_client.CompileOptions.ParseFromString(serialised_options).env_option_overrides)


def _register_placeholder(name: str, is_typed: bool, is_cpu: bool) -> None:
    """Register some other foreign function under this name. It is never called, so any will do."""
    if is_cpu:
        platform = "cpu"
        library = private.lookup("lib", "lapack")
    else:
        platform = "CUDA"
        library = private.lookup("lib", "gpu_linalg")
    handler = next(handler for _, handler, version in library.registrations()[platform] if version == 1)
    _client.register_custom_call_target(name, handler, platform, int(is_typed))
    _placeholders.add(name)


def is_placeholder(name: str) -> bool:
    """Return whether a foreign function of this name is known only so that programs compile."""
    return name in _placeholders


def statistics_of(executable: Internal) -> dict[str, int]:
    """Return an executable's memory statistics, under XLA's names for them."""
    found = executable.get_compiled_memory_stats()
    return {name: getattr(found, name) for name in dir(found) if name.endswith("_bytes")}


def text_of(executable: Internal) -> str:
    """Return an executable's optimised HLO."""
    return str(executable.hlo_modules()[0].to_string())


def interface_of(executable: Internal, with_layouts: bool) -> Interface:
    """Return what JAX asks an executable about its inputs and outputs."""
    interface: Interface = {"output_memory_kinds": list(executable.get_output_memory_kinds()[0])}
    for side in ("parameter", "output"):
        shardings = getattr(executable, f"get_{side}_shardings")()
        interface[f"{side}_shardings"] = shardings and [s.SerializeToString().hex() for s in shardings]
        if with_layouts:
            with suppress(_jaxlib.JaxRuntimeError):  # JAX 0.10 has none for a program with a token.
                interface[f"{side}_layouts"] = list(map(str, getattr(executable, f"get_{side}_layouts")()))
    return interface


class Statistics(types.SimpleNamespace):
    """Stands in for what `memory_analysis()` returns."""

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"CompiledMemoryStats({figures})"


class PlannedExecutable:
    """Stands in for one of XLA's executables, with what another compiler planned. It cannot be run."""

    fingerprint = None

    def __init__(
        self,
        devices: Sequence[Device],
        statistics: Mapping[str, int],
        text: str,
        interface: Interface,
        origin: object,
    ) -> None:
        self.origin = origin
        self._devices = [
            device for device in devices if device.process_index == device.client.process_index()
        ]
        self._client = devices[0].client
        self._statistics = statistics
        self._text = text
        self._interface = interface

    def local_devices(self) -> list[Device]:
        return self._devices

    def get_compiled_memory_stats(self) -> Statistics:
        return Statistics(**self._statistics, serialized_buffer_assignment_proto=b"")

    def size_of_generated_code_in_bytes(self) -> int:
        return self._statistics.get("generated_code_size_in_bytes", 0)

    def get_hlo_text(self) -> str:
        return self._text

    def hlo_modules(self) -> list[Internal]:
        return [_Module(self._text)]

    def cost_analysis(self) -> object:
        return _jaxlib.hlo_module_cost_analysis(self._client, _Module(self._text).parsed())

    def get_output_memory_kinds(self) -> list[list[str] | None]:
        return [self._interface["output_memory_kinds"]]

    def get_parameter_shardings(self) -> list[Internal] | None:
        return _shardings(self._interface["parameter_shardings"])

    def get_output_shardings(self) -> list[Internal] | None:
        return _shardings(self._interface["output_shardings"])

    def get_parameter_layouts(self) -> list[Internal]:
        return _layouts(self._interface["parameter_layouts"])

    def get_output_layouts(self) -> list[Internal]:
        return _layouts(self._interface["output_layouts"])


class _Module:
    """Stands in for an `HloModule`, and parses its text only if more than the text is wanted."""

    def __init__(self, text: str) -> None:
        self._text = text

    def to_string(self, *options: object) -> str:
        return self._text

    def parsed(self) -> Internal:
        return _client.hlo.hlo_module_from_text(self._text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.parsed(), name)


def _shardings(stored: list[str] | None) -> list[Internal] | None:
    """Rebuild XLA's shardings from their serialised form."""
    if stored is None:
        return None
    shardings = [_client.OpSharding() for _ in stored]
    for sharding, text in zip(shardings, stored, strict=True):
        sharding.ParseFromString(bytes.fromhex(text))
    return shardings


def _layouts(stored: list[str] | None) -> list[Internal]:
    """Rebuild layouts from their text. JAX takes any error from here to mean the default layouts."""
    layouts = []
    for text in stored or ():
        if "E(" in text:  # The CPU's 4-bit arrays of JAX 0.10 do not say that they are packed.
            raise NotImplementedError
        layout = _jaxlib.PjRtLayout.__new__(_jaxlib.PjRtLayout)  # It has no constructor, but it unpickles.
        layout.__setstate__((text.encode(),))
        layouts.append(layout)
    return layouts


class _Thread(threading.local):
    compile: Callable[[Sequence[Device]], Internal] | None = None


_thread = _Thread()


@contextmanager
def compiling_with(compile: Callable[[Sequence[Device]], Internal]) -> Iterator[None]:
    """Have `compile(devices)` make the executable, if JAX asks XLA for one inside this block."""
    _thread.compile = compile
    try:
        yield
    finally:
        _thread.compile = None


def patches() -> Iterator[Patch]:
    """Yield the patches that `compiling_with` needs, and that report the hardware's temporaries."""
    # Under the hardware's name, a CPU program must never reach the user's persistent cache.
    yield private.patch("compilation_cache", "is_cache_used", lambda _: lambda backend: False)
    yield private.patch("compiler", "compile_or_get_cached", _wrap_compile)
    yield private.patch("interpreters.pxla", "MeshExecutable.memory_analysis", _wrap_analysis)


def _wrap_compile(original: Wrapped) -> Wrapped:
    """Call the function given to `compiling_with`, if there is one, in place of XLA's compiler."""

    def compile_or_get_cached(*args: Internal, **kwargs: object) -> Internal:
        compile = _thread.compile
        if compile is None:
            return original(*args, **kwargs)
        _thread.compile = None
        # Releases differ in where the devices come among the arguments.
        return compile(list(next(arg for arg in args if isinstance(arg, _client.DeviceList))))

    return compile_or_get_cached


def _wrap_analysis(original: Wrapped) -> Wrapped:
    """Make `memory_analysis()` give the temporaries that the hardware's compiler planned."""

    def memory_analysis(compiled: Internal) -> object:
        if isinstance(compiled.xla_executable, PlannedExecutable):
            return original(compiled)
        temporaries = executables.of_execution(compiled.unsafe_call).sizes.temporaries
        figures = statistics_of(compiled.xla_executable) | {"temp_size_in_bytes": temporaries}
        assignment = original(compiled).serialized_buffer_assignment_proto
        return Statistics(**figures, serialized_buffer_assignment_proto=assignment)

    return memory_analysis


def executable_of(compiled: Internal) -> executables.Executable:
    """Return jaxplace's record of what `MeshComputation.compile` returned."""
    return executables.of_execution(compiled.unsafe_call)


def origin_of(compiled: Internal) -> Internal:
    """Return the `origin` of the `PlannedExecutable` in what `MeshComputation.compile` returned."""
    return compiled.xla_executable.origin


def local_devices_of(compiled: Internal) -> list[Device]:
    """Return this process's devices among those of what `MeshComputation.compile` returned, by their ids."""
    return sorted(compiled.xla_executable.local_devices(), key=lambda device: device.id)
