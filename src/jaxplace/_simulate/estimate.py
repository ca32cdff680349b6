"""Defines `estimate`, which gives the memory and time of one call from inside a program."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import jax

from jaxplace import _config
from jaxplace._compile import ahead_of_time, autotuner, hlo, products
from jaxplace._compile.calls import Target
from jaxplace._cost import timing
from jaxplace._errors import PlaceError
from jaxplace._hardware import allocator, chips
from jaxplace._jax import backends
from jaxplace._runtime.stack import user_line
from jaxplace._sizes import format_size
from jaxplace._types import PyTree


@dataclass(frozen=True)
class Estimate:
    """What `estimate` returns. Sizes are bytes on each device. It prints as a short report.

    Attributes:
        argument_bytes: The arrays that the call takes.
        output_bytes: Those that it returns, less any that reuse a donated argument.
        temporary_bytes: What the program needs in between.
        limit_bytes: What the allocator would allow, or None on a device with no limit, such as the CPU.
        compiler: `"cuda"` or `"tpu"`, or `"cpu"` if the temporaries are the CPU compiler's, and so rough.
        seconds: The predicted time of the call. None if the hardware is not known by name, or if a loop's
            length is not known until it runs.
        autotuning_bytes: What a GPU's compiler takes beside the arguments, to time kernels on copies of
            their arrays.
    """

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    limit_bytes: int | None
    compiler: str
    seconds: float | None = None
    autotuning_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        """The sum of the three. Other arrays that the program keeps are not counted."""
        return self.argument_bytes + self.output_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool:
        """Whether the peak is within the limit, and so is compiling the call while its arguments exist."""
        needed = max(self.peak_bytes, self.argument_bytes + self.autotuning_bytes)
        return self.limit_bytes is None or needed <= self.limit_bytes

    def __repr__(self) -> str:
        from jaxplace._report import times, wording  # They load Rich.

        peak = format_size(self.peak_bytes)
        if self.limit_bytes is None:
            lines = [f"needs {peak} a device"]
        else:
            margin = wording.margin(self.peak_bytes, self.limit_bytes)
            answer = wording.answer(self.fits, near=False)
            lines = [f"{answer}: {peak} of {format_size(self.limit_bytes)} a device, {margin}"]
        lines.append(
            f"  {format_size(self.argument_bytes)} of arguments, {format_size(self.output_bytes)} of outputs "
            f"and {format_size(self.temporary_bytes)} of temporaries, by {wording.compiler(self.compiler)}"
        )
        if self.seconds and self.fits:
            lines.append(f"  about {times.duration(self.seconds)} a call (predicted)")
        return "\n".join(lines)


def estimate(
    function: Callable[..., PyTree], /, *args: PyTree, hardware: str | None = None, **kwargs: PyTree
) -> Estimate:
    """Say how much memory `function(*args, **kwargs)` needs, and how long it would take. Runs nothing.

    Args:
        function: A jitted function, whose donation and shardings count, or a plain one.
        *args: Its arguments. A `jax.ShapeDtypeStruct` will do for an array, and its sharding may be on a
            `jax.sharding.AbstractMesh` of devices that are not here.
        hardware: A name such as `"h100x8"`. By default, the devices that the call would run on.

    Raises:
        PlaceError: The hardware is unknown, or has fewer devices than the call uses.

    Examples:
        >>> tokens = jax.ShapeDtypeStruct((200_000, 128), "float32")
        >>> jaxplace.estimate(lambda x: x @ x.T, tokens, hardware="h100").fits
        False
    """
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    if hardware is None:
        sizes, device, compiler, text = ahead_of_time.size_here(jitted, args, kwargs)
        limit = (device.memory_stats() or {}).get("bytes_limit")
        named = None
        if backends.is_stand_in(device.client):
            limit = backends.choice.capacity
            named = backends.choice.hardware
        named = named or chips.of_kind(device.device_kind, device.client.device_count())
    else:
        named = _config.hardware(hardware)
        pool = allocator.pool(named.chip, os.environ)
        limit = pool.limit()
        try:
            sizes, compiler, text = ahead_of_time.size_on(Target(named, pool.budget), jitted, args, kwargs)
        except ahead_of_time.TooFewDevices as error:
            raise PlaceError(
                f"The call at {user_line()} is sharded over {error} devices, and {named.name} has "
                f"{named.devices}."
            ) from None
    module = hlo.read(text)
    seconds = timing.seconds(module, named) if named else None
    copies = 0
    if named and named.chip.platform == "gpu" and products.is_autotuned(os.environ.get("XLA_FLAGS", ""), {}):
        copies = max((sum(tuning.sizes) for tuning in autotuner.tunings(module)), default=0)
    outputs = sizes.outputs - sizes.aliased
    return Estimate(sizes.arguments, outputs, sizes.temporaries, limit, compiler, seconds, copies)
