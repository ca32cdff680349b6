"""A scope on its way to a worker process, and what it does there. Imports JAX only if the worker does."""

import os
import sys
from typing import Any

from jaxplace._errors import PlaceError
from jaxplace._patching import once, when_imported
from jaxplace._place import names, processes
from jaxplace._place.scope import Scope, Snapshot, current

Description = dict[str, Any]

_FORKED = (
    "This process was forked after JAX had started, so JAX would hang in it. Start workers with 'spawn' "
    "or 'forkserver': multiprocessing.get_context('spawn'), ProcessPoolExecutor(mp_context=...), or "
    "DataLoader(multiprocessing_context='spawn')."
)

_born_with: Description | None = None
_forked_after_start: bool | None = None


@once
def install() -> None:
    processes.bequeath(__name__, describe_scope)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def prepare_for_scope() -> None:
    """In a worker that enters a scope, keep results on the host, and refuse work that would hang."""
    global _forked_after_start
    multiprocessing = sys.modules.get("multiprocessing")
    in_worker = multiprocessing and multiprocessing.parent_process()
    if in_worker:
        _keep_results_on_host()
    # The fork may have come before our hook.
    if _forked_after_start is None and multiprocessing and in_worker:
        from jaxplace._jax import backends, forked

        was_forked = multiprocessing.get_start_method(allow_none=True) in ("fork", None)
        _forked_after_start = was_forked and backends.started() and forked.threads_are_gone()
    if _forked_after_start:
        _refuse_work()


def describe_scope() -> Description | None:
    """The scope in force, as JSON for a child. Raises `PlaceError` if a child could not follow it."""
    snapshot = Snapshot.take()
    if snapshot.scope is None:
        return _born_with
    from jaxplace._jax import backends

    return {
        "place": name_for_child(snapshot.scope.place),
        "settings": dict(snapshot.settings),
        "accelerator": backends.has_accelerator() or backends.simulated(),
    }


def name_for_child(place: Any) -> str:
    import jax

    from jaxplace._jax import backends
    from jaxplace._place import places

    if isinstance(place, jax.sharding.Sharding):
        raise PlaceError(
            "A sharding cannot be sent to a child process, which has devices of its own. "
            'Start the process inside on("cpu"), or another place that is a string.'
        )
    name = names.parse(place if isinstance(place, str) else places.label(places.device(place)))
    if name.platform == "cpu" and (name.number or 0) >= backends.cpu_devices_of_a_child():
        raise PlaceError(
            f'A child process will not have {name}. Start it inside on("cpu"), '
            "or set JAX_NUM_CPU_DEVICES in the environment so that children have as many CPU devices."
        )
    return str(name)


def inherit(description: Description) -> None:
    """Make this whole process keep to the scope that it was started in."""
    global _born_with
    _born_with = description
    name = names.parse(description["place"])
    if name.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    install()

    def configure(_: object) -> None:
        from jaxplace._jax import backends, settings
        from jaxplace._place import places

        if name.platform == "cpu":
            backends.restrict_to_cpu()
            if description["accelerator"]:
                places.deny_accelerator(
                    'it was started inside on("cpu"), and a process keeps the platforms that it was born '
                    "with. Start this work in another process, outside the scope."
                )
        # Only an index has to be resolved now; a platform's name can wait until the first array.
        lazy = {"accelerator": None, "cuda": "gpu"}.get(name.platform, name.platform)
        settings.set_for_process(places.device(str(name)) if name.number else lazy, description["settings"])
        _keep_results_on_host()

    when_imported("jax", configure)


def born_for_accelerator() -> bool:
    return _born_with is not None and not _born_with["place"].startswith("cpu")


def _after_fork() -> None:
    global _forked_after_start
    if "jax" not in sys.modules:
        return
    from jaxplace._jax import backends

    _forked_after_start = backends.started()
    scope = current.get()
    if scope is not None and _forked_after_start:
        _refuse_work()
    elif scope is not None and (description := describe_scope()):
        inherit(description)


@once
def _refuse_work() -> None:
    from jaxplace._jax import forked

    forked.refuse_work(_FORKED)


@once
def _keep_results_on_host() -> None:
    """A pickled array lands on the receiver's default device. Send ours with a note to stay on the CPU."""
    from jaxplace._jax import backends

    def reduce(array: Any) -> Any:
        rebuild, arguments = array.__reduce__()[:2]
        if any(map(backends.is_accelerator, array.devices())):
            return rebuild, arguments
        return _rebuild_on_host, (rebuild, arguments)

    for module in ("multiprocessing.reduction", *(f"{loky}.backend.reduction" for loky in processes.LOKY)):
        when_imported(module, lambda reduction: reduction.register(backends.ArrayImpl, reduce))


def _rebuild_on_host(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    return Snapshot(Scope("cpu", "cpu")).run(rebuild, *arguments)
