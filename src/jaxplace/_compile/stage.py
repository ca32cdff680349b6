"""Has the hardware's compiler size each large program that JAX compiles for the stand-in.

In a dry run the program is lowered and compiled once, for the hardware, and JAX gets an executable that
cannot be run. Otherwise it is compiled for the CPU as well, and only its temporaries are the hardware's.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxplace._compile import autotuner, compilers, hlo, sizing
from jaxplace._compile.calls import Call, Plan, Target
from jaxplace._compile.compilers import CompilerError, CompilerHung, CompilerMissing, brief
from jaxplace._compile.stubs import is_stubbed
from jaxplace._devices import large as large_arrays
from jaxplace._hardware.chips import Hardware
from jaxplace._jax import backends, executables, jaxprs, lowering, points, xla
from jaxplace._jax.executables import Executable
from jaxplace._jax.hooks.listener import note, note_unsized
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.lowering import Lowered, LoweredProgram, Module, Program
from jaxplace._jax.xla import Compiled
from jaxplace._model.events import LARGE
from jaxplace._model.memory import Tuning
from jaxplace._model.recording import Planned, Scratch
from jaxplace._runtime import patches, plugins, refusals
from jaxplace._runtime.context import EMPTY
from jaxplace._sizes import format_size
from jaxplace._types import Device

_COLLECTIVE = re.compile(r" (all-\w+|reduce-scatter|collective-\w+|ragged-all-to-all)[\w-]*\(")
_MOST_FRAMES = 100
_LONG_LOOP = 16  # Trips, from which a small program is worth a second compile for its time.
hide_frames(__file__)

OnTuning = Callable[[Tuning, Sequence[Device]], None]  # Is told when a dry run's compile would time a kernel.


class Sized(NamedTuple):
    """A large call, and the plan that a compiler made for it."""

    call: Call
    plan: Plan


@dataclass
class _LargeProgram:
    """What is kept of a large program between its lowering and its compilation."""

    platform: str  # Of the module that JAX has.
    program: Program | None  # Dropped once it is compiled: its jaxpr is the key to JAX's caches.
    for_hardware: Module | None = None  # A second module, if JAX's is to be run.
    problem: str = ""  # Why the hardware's compiler cannot have it, as a clause to follow "because".


sized: "weakref.WeakKeyDictionary[Executable, Sized]" = weakref.WeakKeyDictionary()
fell_back: set[str] = set()  # The programs that the CPU compiler sized, though the hardware's is installed.
communicators: set[tuple[int, ...]] = set()  # The groups of devices that any of the programs joins.
plans: dict[int, Planned] = {}  # By the number of its `Executable`.


def _record_plan(executable: Executable, plan: Plan) -> None:
    communicators.update(map(tuple, plan.communicators))
    plans[executable.number] = sizing.planned(plan)


def _is_long_loop(equation: jaxprs.Equation) -> bool:
    name = equation.primitive.name
    return name == "while" or (name == "scan" and equation.params["length"] >= _LONG_LOOP)


def install(hardware: Hardware, dry: bool, on_tuning: OnTuning) -> None:
    """Hook JAX's lowering and compiling, so that large programs are sized for `hardware`."""
    stage = _Stage(hardware, dry, on_tuning)
    patches.apply([lowering.intercept(stage.lower), *xla.patches()])
    points.hook(points.Stage.SIZE, {points.COMPILE: stage.wrap_compile})
    if dry:
        points.hook(points.Stage.SIZE, {points.EXECUTE: stage.wrap_execute})
        # JAX keeps an operation's ten innermost frames, which a library's own calls can use up.
        jax.config.update("jax_traceback_in_locations_limit", _MOST_FRAMES)


class _Stage:
    """The hooks. They choose which platform a program is lowered for, and which compiler gets it."""

    def __init__(self, hardware: Hardware, dry: bool, on_tuning: OnTuning) -> None:
        self._hardware = hardware
        self._on_tuning = on_tuning
        self._platform = plugins.COMPILERS[hardware.chip.platform]
        self._dry = dry
        self._large: weakref.WeakKeyDictionary[Module, _LargeProgram] = weakref.WeakKeyDictionary()
        self._looped: weakref.WeakKeyDictionary[Module, Module] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[Executable] = weakref.WeakSet()
        self._unrunnable: weakref.WeakSet[Executable] = weakref.WeakSet()

    @property
    def _compiler(self) -> str:
        return compilers.of(self._hardware).name

    def _size(self, call: Call, compiler: str, devices: Sequence[Device] = ()) -> Plan:
        pool = backends.choice.pool
        assert pool is not None
        return sizing.size(call, Target(self._hardware, pool.budget), compiler, devices)

    def lower(self, program: Program) -> Lowered:
        """Lower a program for the CPU if it is to run, and for the hardware if it is to be sized."""
        is_large = large_arrays.is_large(program.largest_array(), program.devices)
        is_large = is_large or any(map(is_stubbed, jaxprs.equations(program.jaxpr)))
        large = _LargeProgram(program.platform, program)
        lowered: Lowered | None
        if not backends.is_accelerator(program.devices[0]):
            large.program = None
            lowered = program.lower(program.platform)
        elif program.platform != "cpu":  # The caller chose it.
            is_large = True
            lowered = program.lower(program.platform)
        elif self._dry:
            lowered = None
            if not is_large:
                lowered = self._lower_to_run(program)
            if lowered is None:
                is_large = True
                lowered = self._lower_to_size(program, large)
            elif self._compiler == "cuda" and any(map(_is_long_loop, jaxprs.equations(program.jaxpr))):
                with contextlib.suppress(Exception):  # Its time is then from the CPU's kernels.
                    self._looped[lowering.module_of(lowered)] = lowering.module_of(program.lower("cuda"))
        else:
            lowered = program.lower("cpu")
            if is_large and self._compiler != "cpu":
                try:
                    large.for_hardware = lowering.module_of(program.lower(self._compiler))
                except Exception as error:
                    large.problem = f"it could not be lowered for the hardware: {brief(error)}"
        if is_large:
            self._large[lowering.module_of(lowered)] = large
        return lowered

    def _lower_to_run(self, program: Program) -> Lowered | None:
        """Lower a small program for the CPU. Returns None if only the hardware could run it."""
        if program.calls_foreign_code():
            return None
        self._require_rules(program)
        try:
            return program.lower("cpu")
        except NotImplementedError:
            if program.has_rules_for("cpu"):
                raise
            return None

    def _require_rules(self, program: Program) -> None:
        """Raise what JAX would, if the program has an operation that the hardware does not."""
        if not program.has_rules_for(self._platform):  # It may yet be in a branch for another platform.
            self._lower_for_hardware(program)

    def _lower_for_hardware(self, program: Program) -> Lowered:
        """Lower a program for the hardware, and mark an error that the hardware would raise too."""
        try:
            return program.lower(self._platform)
        except NotImplementedError as error:
            refusals.mark(error)
            raise

    def _lower_to_size(self, program: Program, large: _LargeProgram) -> Lowered:
        """Lower a dry run's large program for the hardware or, failing that, for the CPU."""
        if self._compiler == "cpu" and program.has_rules_for("cpu"):
            self._require_rules(program)
            return program.lower("cpu")
        try:
            lowered = self._lower_for_hardware(program)
        except NotImplementedError:
            raise
        except Exception as error:  # Some rules ask a library that comes only with a real GPU.
            large.problem = f"it could not be lowered for the hardware: {brief(error)}"
            return program.lower("cpu")
        large.platform = self._platform
        return lowered

    def wrap_compile(self, original: Callable[..., Compiled]) -> Callable[..., Compiled]:
        """Wrap JAX's compilation, so that a large program gets the hardware's sizes."""

        def compile(
            lowered: object, compiler_options: Mapping[str, object] | None = None, **kwargs: object
        ) -> Compiled:
            computation = LoweredProgram(lowered)
            proceed = functools.partial(original, lowered, compiler_options, **kwargs)
            large = self._large.get(computation.module)
            if large is None:
                return self._compile_small(computation, proceed)
            if not backends.is_stand_in(computation.backend or backends.choice.client):
                compiled = proceed()
            elif self._dry:
                compiled = self._compile_to_size(computation, large, compiler_options, proceed)
            else:
                compiled = self._compile_to_run(computation, large, compiler_options, proceed)
            large.program = None
            xla.executable_of(compiled).is_large = True
            return compiled

        return compile

    def wrap_execute(self, original: Callable[..., object]) -> Callable[..., object]:
        """Wrap JAX's execution, so that a program that needs absent hosts raises an error."""

        def execute(execution: object, *inputs: object) -> object:
            if executables.of_execution(execution) in self._unrunnable:  # XLA would abort the process.
                raise RuntimeError("A collective cannot run, as the other hosts are not there.")
            return original(execution, *inputs)

        return execute

    def _compile_small(self, computation: LoweredProgram, proceed: Callable[[], Compiled]) -> Compiled:
        """Compile a small program for the CPU, and mark it as unrunnable if it needs absent hosts."""
        compiled = proceed()
        if (module := self._looped.pop(computation.module, None)) is not None:
            # A loop's time is in its launches, and the CPU's compiler makes many times as many kernels.
            with contextlib.suppress(CompilerError):
                plan = self._size(sizing.capture(computation, "cuda", module), "cuda")
                executable = xla.executable_of(compiled)
                executable.resize(executable.sizes.temporaries, plan.text)
        if backends.choice.hosts > 1 and computation.device_count > 1:
            executable = xla.executable_of(compiled)
            if executable not in self._seen:
                self._seen.add(executable)
                # With hosts absent, the stand-in has nothing to carry a collective out with.
                if backends.is_stand_in(computation.backend) and _COLLECTIVE.search(executable.text()):
                    executable.is_large = True
                    self._unrunnable.add(executable)
        return compiled

    def _compile_to_size(
        self,
        computation: LoweredProgram,
        large: _LargeProgram,
        options: Mapping[str, object] | None,
        proceed: Callable[[], Compiled],
    ) -> Compiled:
        """Give JAX an executable that has the hardware's plan and cannot be run."""

        def planned(devices: Sequence[Device]) -> xla.PlannedExecutable:
            answer = self._plan(computation, large, options, devices)
            plan = answer.plan
            return xla.PlannedExecutable(devices, plan.statistics, plan.text, plan.interface, answer)

        with xla.compiling_with(planned):
            compiled = proceed()
        executable = xla.executable_of(compiled)
        if executable not in sized:
            answer = sized[executable] = xla.origin_of(compiled)
            executable.sizes = sizing.sizes_of(*answer)
            _record_plan(executable, answer.plan)
            self._note_uncertainties(answer)
            if answer.plan.is_autotuned:
                for tuning in autotuner.new_tunings(hlo.read(answer.plan.text)):
                    self._on_tuning(tuning, xla.local_devices_of(compiled))
        return compiled

    def _plan(
        self,
        computation: LoweredProgram,
        large: _LargeProgram,
        options: Mapping[str, object] | None,
        devices: Sequence[Device],
    ) -> Sized:
        """Ask the hardware's compiler and, only if it gives no executable, the CPU's."""
        call = sizing.capture(computation, large.platform, computation.module, options)
        refused = None
        if large.problem:
            self._fall_back(call.name, large.problem)
        elif call.needs_python and self._compiler != "cpu":
            self._fall_back(call.name, "only this process can partition its custom_partitioning.")
        elif call.platform == self._compiler != "cpu":
            try:
                refused = self._size(call, self._compiler)
            except CompilerMissing:
                pass  # The report says so once, for all programs.
            except CompilerHung as error:
                note_unsized(f"{call.name} was not sized, because {error}", decisive=True)
                raise jax.errors.JaxRuntimeError(f"DEADLINE_EXCEEDED: {error}") from None
            except CompilerError as error:
                fell_back.add(call.name)
                note_unsized(f"{call.name} was not sized for the hardware, because {error}", decisive=True)
            else:
                if refused.interface:
                    return Sized(call, refused)
        if call.platform != "cpu" and large.program is not None and large.program.has_rules_for("cpu"):
            module = lowering.module_of(large.program.lower("cpu"))
            call = sizing.capture(computation, "cpu", module, options)
        plan = self._size(call, "cpu", devices)
        if refused is not None:  # A TPU's compiler says only how large a program is that does not fit.
            statistics = plan.statistics | {"temp_size_in_bytes": 0}
            plan = Plan(refused.compiler, statistics, "", plan.interface, refused.total)
        return Sized(call, plan)

    def _compile_to_run(
        self,
        computation: LoweredProgram,
        large: _LargeProgram,
        options: Mapping[str, object] | None,
        proceed: Callable[[], Compiled],
    ) -> Compiled:
        """Compile a program for the CPU, and give it the temporaries of the hardware's plan."""
        if computation.is_compiled and not options:
            return proceed()
        if large.problem:
            self._fall_back(computation.name, large.problem)
        if large.for_hardware is None or self._compiler == "cpu":
            return proceed()
        call = sizing.capture(computation, self._compiler, large.for_hardware, options)
        with ThreadPoolExecutor(1, "jaxplace-compiler") as pool:
            answer = EMPTY.run(pool.submit, self._size, call, self._compiler)
            compiled = proceed()  # Meanwhile, the other process compiles too.
        try:
            plan = answer.result()
        except CompilerMissing:
            return compiled
        except CompilerError as error:
            self._fall_back(call.name, str(error))
            return compiled
        executable = xla.executable_of(compiled)
        executable.resize(sizing.with_temporaries(executable.sizes, plan).temporaries, plan.text)
        sized[executable] = Sized(call, plan)
        _record_plan(executable, plan)
        self._note_uncertainties(sized[executable])
        return compiled

    def _fall_back(self, name: str, problem: str) -> None:
        """Report that the CPU compiler sized a program, and why."""
        fell_back.add(name)
        note(f"The temporaries of {name} are the CPU compiler's, and rough, because {problem}")

    def _note_uncertainties(self, answer: Sized) -> None:
        """Report a large workspace that is only an estimate, and each foreign function."""
        scratch = Scratch(*answer.plan.scratch)
        if scratch.most >= LARGE:
            note(
                f"The temporaries of {answer.call.name} include an estimate of "
                f"{format_size(scratch.estimate)} for {answer.plan.library}'s workspace, which may be from "
                f"{format_size(scratch.least)} to {format_size(scratch.most)}."
            )
        for name in answer.plan.unknown_calls:
            note_unsized(
                f"{answer.call.name} calls the foreign function {name}, which was sized by its operands and "
                "results. Memory that it allocates for itself is not counted."
            )
