"""Hands a scope down to a worker process, and makes the worker keep to it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import jax

from jaxplace._devices import opening
from jaxplace._jax import backends, forked, settings
from jaxplace._place import places, spelling
from jaxplace._place.placement import placement_of
from jaxplace._runtime import children, forks
from jaxplace._runtime.context import current
from jaxplace._runtime.patches import once, when_imported

_FORKED = (
    "This process was forked after JAX had started, so JAX would hang in it. Start workers with 'spawn' "
    "or 'forkserver': multiprocessing.get_context('spawn'), ProcessPoolExecutor(mp_context=...), "
    "DataLoader(multiprocessing_context='spawn'), or for Keras multiprocessing.set_start_method('spawn')."
)
_STARTED_ON_CPU = (
    'it was started inside on("cpu"), and a process keeps the platforms that it started with. '
    "Start this work in another process, outside the scope."
)
_PRELOADED = (
    "The fork server that made this process had started JAX, by importing the main module or one in "
    "set_forkserver_preload, so JAX would hang in it. Make no array as a module is imported, or start "
    "workers with 'spawn': multiprocessing.get_context('spawn')."
)


class Description(TypedDict):
    """A scope as it travels to a child, in JSON."""

    place: str
    settings: Mapping[str, object]
    accelerator: bool  # Whether the parent has one.


@dataclass
class _ThisProcess:
    forked_after_start: bool | None = None  # None until it is known.


_process = _ThisProcess()


@once
def install() -> None:
    children.hand_down(__name__, describe_scope)
    forks.in_repaired_child(_after_fork)


def prepare_for_scope() -> None:
    """In a worker that enters a scope, keep results on the host, and refuse work that would hang."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _keep_results_on_host()
        if _process.forked_after_start is None:  # The fork may have come before our handler.
            was_forked = multiprocessing.get_start_method(allow_none=True) in ("fork", None)
            _process.forked_after_start = was_forked and backends.started() and _xla_threads_are_gone()
    if _process.forked_after_start:
        _refuse_work(_FORKED)


def describe_scope() -> children.Inheritance | None:
    """Return the scope in force, for a child. Raise `PlaceError` if a child could not follow it."""
    scope = placement_of(current.get())
    if scope is None:
        return children.inherited.get(__name__)
    place = places.name_for_child(scope.place)
    description = Description(
        place=place, settings=scope.captured().overrides, accelerator=opening.could_have_accelerator()
    )
    variables = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": ""} if place.startswith("cpu") else {}
    return children.Inheritance(__name__, description, needs_jax=True, variables=variables, passes_on=True)


def inherit(description: Description) -> None:
    """Make this whole process keep to the scope that it was started in."""
    install()
    if backends.started() and _xla_threads_are_gone():
        return _refuse_work(_PRELOADED)
    name = spelling.parse(description["place"])
    if name.platform == "cpu":
        reason = _STARTED_ON_CPU if description["accelerator"] else None
        opening.restrict_to_cpu(reason)
    # Only an index has to be resolved now; a platform's name can wait until the first array.
    device: settings.DefaultDevice
    if name.number:
        device = places.device(str(name))
    else:
        device = {"accelerator": None, "cuda": "gpu"}.get(name.platform, name.platform)
    for setting, value in {**description["settings"], "jax_default_device": device}.items():
        jax.config.update(setting, value)
    _keep_results_on_host()


def _after_fork() -> None:
    """Have a forked child take up its parent's scope, or refuse work if JAX would hang in it."""
    _process.forked_after_start = backends.started()
    if current.get().scope is None:
        return
    if _process.forked_after_start:
        _refuse_work(_FORKED)
    else:
        children.take_up(filter(None, [describe_scope()]))


_refuse_work = functools.cache(forked.refuse_work)


@once
def _keep_results_on_host() -> None:
    """Pickle this worker's CPU arrays so that they stay on the CPU in the process that receives them.

    JAX would put each on the receiver's default device.
    """

    def reduce(array: jax.Array) -> tuple[object, ...]:
        rebuild, arguments = cast(tuple[object, ...], array.__reduce__())[:2]
        if any(map(backends.is_accelerator, array.devices())):
            return rebuild, arguments
        return _rebuild_on_host, (rebuild, arguments)

    for module in ("multiprocessing.reduction", *(f"{loky}.backend.reduction" for loky in children.LOKY)):
        when_imported(module, lambda reduction: reduction.register(backends.ArrayImpl, reduce))


def _rebuild_on_host(rebuild: Callable[..., jax.Array], arguments: tuple[object, ...]) -> jax.Array:
    saved = settings.enter("cpu")
    try:
        return rebuild(*arguments)
    finally:
        settings.restore(saved)


def _xla_threads_are_gone() -> bool:
    """Return whether none of XLA's threads is in this process, or False if the system cannot say."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append(path.read_bytes())
    return bool(names) and not any(name.startswith(b"tf_") for name in names)  # XLA's pools' prefix.
