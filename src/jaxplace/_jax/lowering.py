"""Intercepts the lowering of a jaxpr to StableHLO, and reads JAX's lowered computations."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, NewType

import jax
import numpy as np

from jaxplace._jax import backends, jaxprs, private, xla
from jaxplace._jax.executables import pinned_bytes
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.jaxprs import Jaxpr
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime.patches import Patch, apply
from jaxplace._types import Client, Device, PyTree

_mlir = private.lookup("interpreters.mlir")
_pxla = private.lookup("interpreters.pxla")
_client = private.lookup("lib", "xla_client")
_WholeProgram = private.lookup("sharding_impls", "ShardingContext")
# As `override_lowering_rules`, this marks a lowering that `intercept` must leave alone. JAX's default is
# None, and an empty tuple changes nothing but the key under which JAX caches the module.
_AS_ASKED = ()
hide_frames(__file__)


Lowered = NewType("Lowered", object)  # What JAX's lowering of a jaxpr returns. `module_of` reads it.
Module = NewType("Module", object)  # An MLIR module. It can be the key of a weak dictionary.


class Program(NamedTuple):
    """A jaxpr that JAX is about to lower."""

    jaxpr: Jaxpr
    devices: list[Device]  # As many as it uses of this process's, though perhaps not the same ones.
    platform: str  # The one that JAX would lower it for.
    lower: Callable[[str], Lowered]  # Given a platform.

    def largest_array(self) -> int:
        """Return the bytes of the largest array that it takes, makes or returns."""
        jaxpr = jaxprs.opened(self.jaxpr)
        variables: list[jaxprs.Atom] = [*jaxpr.constvars, *jaxpr.invars]
        for equation in jaxprs.equations(self.jaxpr):
            variables += [*equation.invars, *equation.outvars]
        avals = (aval for aval in map(jaxprs.type_of, variables) if hasattr(aval, "dtype"))
        return max((math.prod(aval.shape) * aval.dtype.itemsize for aval in avals), default=0)

    def has_rules_for(self, platform: str) -> bool:
        """Return whether `platform` has a rule for each of its primitives that is lowered by platform."""
        rules = _mlir._platform_specific_lowerings
        special = set(itertools.chain.from_iterable(rules.values())) - _mlir._lowerings.keys()
        lacking = special - rules.get(platform, {}).keys()
        return not any(equation.primitive in lacking for equation in jaxprs.equations(self.jaxpr))

    def calls_foreign_code(self) -> bool:
        """Return whether it calls, through JAX's FFI, a function that the CPU does not have."""
        names = [e.params["target_name"] for e in jaxprs.equations(self.jaxpr) if "target_name" in e.params]
        if not names:
            return False
        known = _client.custom_call_targets("cpu")
        return any(name not in known or xla.is_placeholder(name) for name in names)


def intercept(lower: Callable[[Program], Lowered]) -> Patch:
    """Return a patch that hands each whole program to `lower`, unless it is being exported."""

    def wrap(original: Wrapped) -> Wrapped:
        def lower_jaxpr_to_module(name: str, jaxpr: Internal, **options: Internal) -> Internal:
            backend = options["backend"]
            context = options["axis_context"]
            platforms = options["platforms"]
            is_whole = backend is not None and isinstance(context, _WholeProgram) and len(platforms) == 1
            parameters = options["lowering_parameters"]
            if not is_whole or parameters.for_export or parameters.override_lowering_rules == _AS_ASKED:
                return original(name, jaxpr, **options)

            def lower_for(platform: str) -> Internal:
                return original(name, jaxpr, **options | {"platforms": (platform,)})

            return lower(
                Program(jaxpr, backend.local_devices()[: context.num_devices], platforms[0], lower_for)
            )

        return lower_jaxpr_to_module

    return private.patch("interpreters.mlir", "lower_jaxpr_to_module", wrap)


def _wrap_get_backend(original: Wrapped) -> Wrapped:
    """Give a lowering for absent hardware a backend that is here."""

    def get_backend(context: Internal, *args: object, **kwargs: object) -> object:
        # A callback's lowering asks for the platform's backend, which need not be here. It is never called.
        if context.lowering_parameters.override_lowering_rules == _AS_ASKED:
            return context.backend or private.lookup("xla_bridge", "get_backend")()
        return original(context, *args, **kwargs)

    return get_backend


def module_of(lowered: Internal) -> Module:
    """Return the MLIR module in what `Program.lower` returns."""
    return Module(lowered.module)


def accept_disguise() -> Patch:
    """Return a patch that lets a callback be lowered for the stand-in while that says it is an accelerator.

    A callback's lowering asks for the backend, and JAX would find that a "gpu" is being lowered for the CPU.
    """

    def wrap(original: Wrapped) -> Wrapped:
        def get_backend(context: Internal, *args: object, **kwargs: object) -> object:
            if context.backend is not None and backends.is_stand_in(context.backend):
                return context.backend
            return original(context, *args, **kwargs)

        return get_backend

    return private.patch("interpreters.mlir", "ModuleContext.get_backend", wrap)


class LoweredProgram:
    """One of JAX's lowered computations, which is a module with its types, shardings and options."""

    def __init__(self, computation: Internal) -> None:
        self._computation = computation
        self._known = computation.compile_args

    @classmethod
    def of_call(
        cls, jitted: Internal, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], platform: str | None
    ) -> "LoweredProgram":
        """Lower a call for `platform`, unseen by `intercept`. With None, lower it as a real call would."""
        traced = jitted.trace(*args, **kwargs)
        if platform is None:
            lowered = traced.lower()
        else:
            parameters = _mlir.LoweringParameters(override_lowering_rules=_AS_ASKED)
            with apply([private.patch("interpreters.mlir", "ModuleContext.get_backend", _wrap_get_backend)]):
                lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
        return cls(vars(lowered).get("_stage", lowered)._lowering)  # A program with checks comes wrapped.

    @property
    def name(self) -> str:
        return str(self._computation._name).removeprefix("jit(").removesuffix(")")

    @property
    def module(self) -> Module:
        return Module(self._computation.stablehlo())

    @property
    def device_count(self) -> int:
        return int(self._known["num_devices"])

    @property
    def backend(self) -> Client | None:
        """The client of its devices, or None if its mesh is abstract."""
        client: Client | None = self._known["backend"]
        return client

    @property
    def first_device(self) -> Device:
        device: Device = self._computation._device_list[0]
        return device

    @property
    def is_compiled(self) -> bool:
        return self._computation._executable is not None

    def compile(self) -> object:
        """Compile it for its own devices, and return JAX's `ExecuteReplicated`."""
        return self._computation.compile().unsafe_call

    def operands(self, side: str) -> Iterator[tuple[tuple[int, ...], str, str, int, bool]]:
        """Describe each input or output: shape, type, sharding, bytes on the host, whether it is donated."""
        avals = self._known[f"global_{side}_avals"]
        shardings = self._known[f"{side}_shardings"]
        donations = self._computation._donated_invars if side == "in" else ()
        for aval, sharding, donated in itertools.zip_longest(avals, shardings, donations, fillvalue=False):
            yield _operand(aval, sharding, donated)

    def bytecode(self, module: Module) -> bytes:
        """Serialise its module, or that of the same jaxpr for another platform."""
        polymorphism = self._known.get("shape_poly_state")
        if polymorphism is not None and polymorphism.uses_dim_vars:
            module = _mlir.refine_polymorphic_shapes(module)
        return bytes(_mlir.module_to_bytecode(module))

    def options(self, overrides: Mapping[str, object] | None) -> bytes:
        """Serialise the options that JAX would give XLA, with those of `compile(compiler_options=...)`."""
        known = self._known
        open_inputs, open_outputs = _pxla.get_prop_to_input_output(
            known["in_shardings"], known["out_shardings"], len(known["ordered_effects"])
        )
        given = {**dict(self._computation._compiler_options_kvs), **(overrides or {})}
        devices = np.arange(self.device_count)
        options = _pxla.create_compile_options(
            self.module, known["tuple_args"], open_inputs, open_outputs, known["backend"], devices, given
        )
        # What is compiled for absent hardware must never reach the user's persistent cache.
        debug = options.executable_build_options.debug_options
        debug.xla_gpu_kernel_cache_file = ""
        debug.xla_gpu_per_fusion_autotune_cache_dir = ""
        return bytes(options.SerializeAsString())


def _operand(
    aval: Internal, sharding: Internal, donated: bool
) -> tuple[tuple[int, ...], str, str, int, bool]:
    """Return one row of `LoweredProgram.operands`."""
    if not hasattr(aval, "dtype"):
        return (), "token", "", 0, False
    if not isinstance(sharding, jax.sharding.Sharding):  # It is left to the compiler.
        return aval.shape, str(aval.dtype), "", 0, donated
    spec = str(getattr(sharding, "spec", "P()"))
    return aval.shape, str(aval.dtype), spec, pinned_bytes(aval, sharding), donated
