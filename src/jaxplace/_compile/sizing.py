"""Sizes a call for any hardware. `fit`, `run --as` and `estimate` all come here."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence

import jax

import jaxplace
from jaxplace._compile import cache, compilers, hlo, libraries, lines, products
from jaxplace._compile.calls import Call, Operand, Plan, Target
from jaxplace._hardware.target_config import target_config
from jaxplace._jax import xla
from jaxplace._jax.executables import Sizes
from jaxplace._jax.lowering import LoweredProgram, Module
from jaxplace._model.events import LARGE
from jaxplace._model.recording import Planned, Scratch
from jaxplace._runtime import plugins
from jaxplace._types import Device

_PARTS = ("argument", "output", "alias", "temp")


def capture(
    computation: LoweredProgram, platform: str, module: Module, options: Mapping[str, object] | None = None
) -> Call:
    """Return a computation as plain data, with `module` as its lowering for `platform`."""
    inputs = tuple(Operand(*row) for row in computation.operands("in"))
    outputs = tuple(Operand(*row) for row in computation.operands("out"))
    bytecode = computation.bytecode(module)
    devices = computation.device_count
    return Call(computation.name, platform, bytecode, devices, inputs, outputs, computation.options(options))


def size(call: Call, target: Target, compiler: str, devices: Sequence[Device] = ()) -> Plan:
    """Return a compiler's plan for a call, from the cache if it is there.

    Args:
        compiler: "cuda", "tpu" or "cpu".
        devices: This process's own, if it has the call's. The CPU compiler then needs no other process.

    Raises:
        CompilerError: A compiler in another process refused the call, crashed or hung.
    """
    module, sources = lines.without_numbers(call.module)
    numbers = [number for _, number in sources]
    name = _cache_key(call, module, target, compiler)
    if name and (stored := cache.load(name)):
        moves = {(file, old): new for (file, new), old in zip(sources, stored.lines, strict=True)}
        return dataclasses.replace(stored, text=hlo.with_moved_lines(stored.text, moves), lines=[])
    if compiler == "cpu" and devices:
        plan = compile_here(compiler, call, devices, target.budget)
    elif compiler == "cpu":
        plan = compilers.of(target.hardware, compiler).compile(call, target)
    else:
        plan = compilers.of(target.hardware).compile(call, target)
    if target.hardware.chip.platform == "gpu":
        plan = _with_libraries(call, plan)
    if name:
        cache.store(name, dataclasses.replace(plan, lines=numbers))
    return plan


def _with_libraries(call: Call, plan: Plan) -> Plan:
    """Return a GPU's plan with its largest library workspace and its groups of communicating devices."""
    groups = sorted(map(list, libraries.communicators(plan.text, call.devices)))
    library, scratch = libraries.workspace(plan.text, plan.statistics.get("temp_size_in_bytes", 0))
    is_autotuned = _is_autotuned(call)
    return dataclasses.replace(
        plan, library=library, scratch=list(scratch), communicators=groups, is_autotuned=is_autotuned
    )


def _is_autotuned(call: Call) -> bool:
    return products.is_autotuned(os.environ.get("XLA_FLAGS", ""), xla.overrides_in(call.options))


def _cache_key(call: Call, module: bytes, target: Target, compiler: str) -> str | None:
    """Return the name of a call's entry in the cache.

    It is None if the plan depends on more than the call's data, or if compiling it writes files.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if call.needs_python or "xla_dump_to" in flags or b"xla_dump_to" in call.options:
        return None
    setting = [
        compiler,
        plugins.versions(compiler),
        jaxplace.__version__,
        target.hardware.chip.platform,
        flags,
    ]
    if compiler != "cpu":
        setting += [target.hardware.name, repr(target.hardware.devices_per_host), repr(target.budget)]
    if compiler == "cuda":
        setting.append(target_config(target.hardware.chip))
    return cache.key([module, call.options, *map(str.encode, setting)])


def compile_here(compiler: str, call: Call, devices: Sequence[Device], budget: int) -> Plan:
    """Compile a call in this process, for devices of this compiler's."""
    if compiler != "cuda":
        return _compile(compiler, call, devices)
    if not (_is_autotuned(call) and products.would_use_cublas(xla.stablehlo_of(call.module))):
        return _compile(compiler, call, devices, budget)
    for overrides in products.TO_CUBLAS:
        try:
            return _compile(compiler, call, devices, budget, overrides)
        except jax.errors.JaxRuntimeError as error:
            if "No such compile option" not in str(error):
                break  # If the fault is the program's own, it comes up again below.
    return dataclasses.replace(_compile(compiler, call, devices, budget), lacks_cublas=True)


def _compile(
    compiler: str,
    call: Call,
    devices: Sequence[Device],
    budget: int | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Plan:
    executable, unknown = xla.compile_for(devices, call.module, call.options, budget, overrides)
    statistics = xla.statistics_of(executable)
    total = 0
    if compiler == "tpu":  # Its figures for the arguments and outputs include their padding.
        arguments, outputs, aliased, temporaries = (statistics[f"{part}_size_in_bytes"] for part in _PARTS)
        total = arguments + outputs - aliased + temporaries
    # A TPU's layouts are tiled, which no array of the stand-in's is.
    interface = xla.interface_of(executable, with_layouts=compiler != "tpu")
    return Plan(compiler, statistics, xla.text_of(executable), interface, total, unknown_calls=unknown)


def planned(plan: Plan) -> Planned:
    """Return what a trace keeps of a plan."""
    on_host = plan.statistics.get("host_temp_size_in_bytes", 0)
    if plan.compiler != "cuda":
        return Planned(plan.compiler, Scratch(*plan.scratch), on_host)
    arguments, outputs, aliased, temporaries = (plan.statistics[f"{part}_size_in_bytes"] for part in _PARTS)
    # From JAX 0.12 on, a program on all the devices has its temporaries in the memory space of collectives.
    # No field says so, but `total_allocation_bytes` counts only the default space, and then lacks them.
    default_space = plan.statistics.get("total_allocation_bytes", math.inf)
    is_collective = temporaries >= LARGE and default_space < arguments + outputs - aliased + temporaries / 2
    is_rematerialised = re.search(r"\.remat\w* = ", plan.text) is not None
    return Planned(
        "cuda", Scratch(*plan.scratch), on_host, is_collective, is_rematerialised, plan.lacks_cublas
    )


def sizes_of(call: Call, plan: Plan) -> Sizes:
    """Return what a call takes of each device's own memory."""
    sizes = Sizes(*(plan.statistics.get(f"{part}_size_in_bytes", 0) for part in _PARTS))
    if plan.compiler != "cpu":
        return with_temporaries(sizes, plan)
    # The CPU compiler counts arrays in `pinned_host` memory with the others. An accelerator's does not.
    inputs = sum(operand.host_bytes for operand in call.inputs)
    outputs = sum(operand.host_bytes for operand in call.outputs)
    donated = sum(operand.host_bytes for operand in call.inputs if operand.donated)
    on_host = (inputs, outputs, min(donated, outputs), 0)
    sizes = Sizes(*(max(0, whole - part) for whole, part in zip(sizes, on_host, strict=True)))
    return with_temporaries(sizes, plan)


def with_temporaries(sizes: Sizes, plan: Plan) -> Sizes:
    """Return `sizes` with the plan's temporaries, its libraries' scratch, and the rest of its total."""
    nbytes = plan.statistics.get("temp_size_in_bytes", 0)
    if plan.total:
        nbytes = max(nbytes, plan.total - (sizes.arguments + sizes.outputs - sizes.aliased))
    return sizes._replace(temporaries=nbytes + Scratch(*plan.scratch).estimate)
