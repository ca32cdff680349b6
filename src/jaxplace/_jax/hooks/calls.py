"""Hooks on computations: warm calls in C++, first calls in Python, and the start of a backend."""

import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxplace._frames import user_site
from jaxplace._jax import backends, private
from jaxplace._jax.hooks.listener import Call, Function, Program, link, listening, physical, thread
from jaxplace._patching import Undo, once

_flatten = private.lookup("tree_util", "dispatch_registry").flatten
_not_tracing = private.lookup("core", "trace_state_clean")
_jax_hook = private.lookup("api", "_post_hook_state")  # jax_debug_nans owns this slot, and resets it.
_our_hook = private.lookup("config", "config_ext.Config")("jaxplace_hook", None, include_in_jit_key=False)

# By id, since a function may compare equal to another; entries go when their function does.
_jitted: dict[int, Function] = {}
_programs_of: dict[int, dict[Any, Program]] = {}
_program_of: "weakref.WeakKeyDictionary[Any, Program]" = weakref.WeakKeyDictionary()
_loaded: "weakref.WeakSet[Any]" = weakref.WeakSet()


@once
def remember_compilations() -> None:
    """Note each program's sizes and callbacks for good, so that a later watch understands its warm calls."""
    private.lookup("callback", "emit_python_callback")
    private.patch("pjit", "_run_python_pjit", _wrap_entry)
    private.patch("callback", "emit_python_callback", _wrap_callback)


def install() -> list[Undo]:
    remember_compilations()
    use_slot = private.lookup("lib", "jax_jit.set_post_hook_state")
    undos = [
        private.patch("interpreters.pxla", "ExecuteReplicated.__call__", _wrap_execute),
        private.patch("xla_bridge", "_init_backend", _wrap_start),
    ]
    _our_hook.set_global(_after_warm_call)
    use_slot(_our_hook)
    return [*undos, lambda: use_slot(_jax_hook)]


def _after_warm_call(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    listener = link.listener
    if listener is not None and not thread.quiet:
        arrivals = thread.arrivals
        if arrivals:
            thread.arrivals = []
        try:
            function = _jitted.get(id(jitted)) or _describe_jitted(jitted, sys._getframe(1))
            if function.static_positions or function.static_names:
                inputs = _flatten(_dynamic(function, args, kwargs))[0]
            else:
                inputs = _flatten((args, kwargs) if kwargs else args)[0]
            outputs = _flatten(result)[0]
            program = _find_program(function.programs, inputs, outputs) if function.programs else None
        except Exception as error:
            listener.broke(error)
        else:
            listener.called(Call(function, program, inputs, outputs, arrivals, args, kwargs))
    if (chained := _jax_hook.value) is not None:
        quiet, thread.quiet = thread.quiet, True
        try:
            chained(jitted, args, kwargs, result)
        finally:
            thread.quiet = quiet


def _dynamic(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    static = function.static_positions
    return (
        [arg for i, arg in enumerate(args) if i not in static and i - len(args) not in static],
        {name: arg for name, arg in kwargs.items() if name not in function.static_names},
    )


def _signature(inputs: Any, outputs: Any) -> Any:
    return len(inputs), getattr(physical(outputs[-1]), "shape", None) if outputs else None


def _find_program(programs: dict[Any, Program], inputs: Any, outputs: Any) -> Program | None:
    """C++ does not say which compilation it ran. Take the latest with as many inputs and a like output."""
    if len(programs) == 1:
        ((signature, program),) = programs.items()
        return program if signature is None or signature[0] == len(inputs) else None
    return programs.get(_signature(inputs, outputs))


def _describe_jitted(jitted: Any, caller: FrameType) -> Function:
    if hasattr(jitted, "_jit_info"):
        info = jitted._jit_info
        function = _describe(jitted._fun)
        function.static_positions, function.static_names = info.static_argnums, info.static_argnames
        function.may_donate = bool(info.donate_argnums or info.donate_argnames)
    elif executable := getattr(caller.f_locals.get("self"), "_executable", None):  # Compiled ahead of time.
        execute = executable.unsafe_call
        constants = len(caller.f_locals["self"]._params.const_args)
        function = Function(_plain_name(execute.name), True, programs={None: _program(execute, constants)})
    else:  # Called by a transform such as an eager `grad`, through an object that lasts for one call.
        return Function(str(caller.f_locals.get("name", "")))
    _jitted[id(jitted)] = function
    weakref.finalize(jitted, _jitted.pop, id(jitted), None).atexit = False
    return function


def _describe(original: Any) -> Function:
    package = (getattr(original, "__module__", None) or "").partition(".")[0]
    name = getattr(getattr(original, "func", original), "__name__", type(original).__name__)
    function = Function(name, is_step=package not in ("jax", "jaxplace"), original=weakref.ref(original))
    if id(original) not in _programs_of:
        weakref.finalize(original, _programs_of.pop, id(original), None).atexit = False
    function.programs = _programs_of.setdefault(id(original), {})
    return function


def _plain_name(name: str) -> str:
    return name.removeprefix("jit(").removesuffix(")")


def _program(execute: Any, constants: int = 0) -> Program:
    """`constants` counts the closed-over arrays that JAX passes ahead of the user's inputs."""
    if execute not in _program_of:
        try:
            stats = execute.xla_executable.get_compiled_memory_stats()
            sizes = stats.temp_size_in_bytes, stats.output_size_in_bytes - stats.alias_size_in_bytes
        except RuntimeError:  # Not every backend reports them.
            sizes = 0, 0
        _program_of[execute] = Program(frozenset(execute.kept_var_idx), *sizes)
    program = _program_of[execute]
    if not constants:
        return program
    used = frozenset(i - constants for i in program.used_inputs)
    return Program(used, program.temporaries, program.new_outputs)


def _wrap_entry(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_python_pjit(params: Any, flat: Any, fun: Any, args: Any, kwargs: Any) -> Any:
        listener = listening()
        if not _not_tracing():
            return original(params, flat, fun, args, kwargs)
        try:
            function = _describe(fun)
        except TypeError:  # It takes no weak reference.
            function = Function(type(fun).__name__, is_step=True)
        outer, thread.entry = thread.entry, (function, args, kwargs)
        try:
            result = original(params, flat, fun, args, kwargs)
        finally:
            thread.entry = outer
        try:
            _, outputs, _, inputs, jaxpr, executable, _, hoisted = result
            if executable is None:
                return result
            execute = executable.unsafe_call
            function.programs[_signature(inputs, outputs)] = _program(execute, len(hoisted))
            embedded = [] if hoisted or not listener or execute in _loaded else list(_constants(jaxpr))
            _loaded.add(execute)
        except Exception as error:
            if listener:
                listener.broke(error)
            return result
        if listener and embedded:
            for device in execute._local_devices:
                listener.embedded(embedded, device)
        return result

    return run_python_pjit


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The closed-over arrays that older releases write into the program itself."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from _constants(inner)


def _wrap_execute(original: Callable[..., Any]) -> Callable[..., Any]:
    def execute(self: Any, *inputs: Any) -> Any:
        listener = listening()
        if listener is None:
            return original(self, *inputs)
        entry, thread.entry = thread.entry, None
        function, args, kwargs = entry or (Function(_plain_name(self.name)), (), {})
        program = _program(self)
        if listener.limited:
            listener.expect_call(self._local_devices, program.new_outputs + program.temporaries)
        arrivals = thread.arrivals = []
        try:
            outputs = original(self, *inputs)
        except Exception as error:
            listener.failed(error)
            raise
        finally:
            thread.arrivals = []
        inputs, flat = tuple(map(physical, inputs)), list(map(physical, outputs))
        listener.called(Call(function, program, inputs, flat, arrivals, args, kwargs))
        return outputs

    return execute


def _wrap_callback(original: Callable[..., Any]) -> Callable[..., Any]:
    def emit_python_callback(context: Any, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        backend = context.module_context.get_backend(optional=True)
        if backend is None or backend is backends.clients().get("cpu"):
            return original(context, callback, *args, **kwargs)
        line = user_site()

        def counted(*operands: Any) -> Any:
            results = callback(*operands)
            if link.listener is not None:
                sent, returned = (sum(getattr(x, "nbytes", 0) for x in side) for side in (operands, results))
                link.listener.called_back(line, sent, returned)
            return results

        return original(context, counted, *args, **kwargs)

    return emit_python_callback


def _wrap_start(original: Callable[[str], Any]) -> Callable[[str], Any]:
    def init_backend(platform: str) -> Any:
        begun = time.perf_counter()
        client = original(platform)
        if link.listener is not None:
            link.listener.started(client, backends.public_name(platform), time.perf_counter() - begun)
        return client

    return init_backend
