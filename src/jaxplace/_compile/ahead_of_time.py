"""Sizes one call without making it."""

from collections.abc import Callable, Mapping, Sequence

from jaxplace._compile import compilers, sizing, stage
from jaxplace._compile.calls import Target
from jaxplace._errors import PlaceError
from jaxplace._jax import backends, executables
from jaxplace._jax.executables import Sizes
from jaxplace._jax.lowering import LoweredProgram
from jaxplace._types import Device, PyTree


class TooFewDevices(Exception):
    """The call is sharded over more devices than the hardware has. The argument is how many."""


def size_here(
    jitted: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[Sizes, Device, str, str]:
    """Size a call for its own devices. Also returns one of those, the compiler's name, and the HLO."""
    computation = LoweredProgram.of_call(jitted, args, kwargs, None)
    executable = executables.of_execution(computation.compile())
    device = computation.first_device
    if sized := stage.sized.get(executable):
        name = sized.plan.compiler
    elif backends.is_stand_in(device.client):
        name = "cpu"
    else:
        name = {"gpu": "cuda"}.get(device.platform, device.platform)
    return executable.sizes, device, name, executable.text()


def size_on(
    target: Target, jitted: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[Sizes, str, str]:
    """Size a call for hardware that need not be here. Also returns the compiler's name, and the HLO."""
    compiler = compilers.of(target.hardware).name
    computation = LoweredProgram.of_call(jitted, args, kwargs, compiler)
    call = sizing.capture(computation, compiler, computation.module)
    if call.devices > target.hardware.devices:
        raise TooFewDevices(call.devices)
    try:
        plan = sizing.size(call, target, compiler)
    except compilers.CompilerError as error:
        if isinstance(error, compilers.CompilerMissing) and compiler != "cpu":
            return size_on(target, jitted, args, kwargs)
        raise PlaceError(f"The call cannot be sized for {target.hardware.name}, because {error}") from None
    return sizing.sizes_of(call, plan), plan.compiler, plan.text
