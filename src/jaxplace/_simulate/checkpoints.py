"""Lets Orbax save and restore when this is the only host of several that writes its part."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType

from jaxplace._devices import processes
from jaxplace._runtime.patches import Patch, apply_when_imported

_ORBAX = "orbax.checkpoint._src"

Function = Callable[..., object]


def install() -> None:
    """Patch the places where Orbax relies on the other hosts, as far as the installed release has them."""
    changes = {
        # This checks that every host has written something.
        ("metadata.array_metadata_store", "Validator._validate_process_count"): _skip,
        # Hosts take turns with the parts of a replicated array, which this one has whole.
        ("serialization.replica_slices", "get_replica_slices"): _write_whole_replicas,
        # The parts that the other hosts would have written are not there to read.
        ("serialization.tensorstore_utils", "ArrayReadSpec.__init__"): _fill_missing_parts,
    }
    for (module, path), change in changes.items():
        apply_when_imported(f"{_ORBAX}.{module}", functools.partial(_patches, path, change))


def _patches(path: str, change: Function, module: ModuleType) -> Iterator[Patch]:
    """Yield a patch that calls `change(original, ...)` for the function at `path`, if it exists."""

    def wrap(original: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            if processes.others_are_absent():
                return change(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    holder, _, name = path.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if owner is not None and name in vars(owner):
        yield Patch(owner, name, wrap)


def _skip(original: Function, *args: object, **kwargs: object) -> None:
    return None


def _write_whole_replicas(
    original: Function,
    arr: object,
    replica_id: object,
    use_replica_parallel: bool,
    *rest: object,
    **kwargs: object,
) -> object:
    return original(arr, replica_id, False, *rest, **kwargs)


def _fill_missing_parts(original: Function, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs | {"raise_array_data_missing_error": False})
