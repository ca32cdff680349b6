"""Keeps `multiprocessing` from changing shared memory that was there before the run, if no overlay does.

Such memory is files in /dev/shm. Python's file functions are redirected there as anywhere else, but
`shm_open` is native code. New segments stay real, as a loader's workers need them.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from jaxplace._dry_run.guards.mounts import SHARED_MEMORY
from jaxplace._dry_run.guards.redirection import Operation
from jaxplace._runtime.patches import Patch, apply_when_imported

_OLD_NAMES = "old-shared-memory"  # In the scratch folder.


def note_what_is_there(scratch: Path) -> None:
    """List the segments that exist before the program starts, for all its processes to read."""
    (scratch / _OLD_NAMES).write_bytes(os.fsencode("/".join(path.name for path in SHARED_MEMORY.glob("*"))))


def install(scratch: Path) -> None:
    """Have `multiprocessing.shared_memory` use the overlay's copy of any segment that is on that list."""
    old_names = set(os.fsdecode((scratch / _OLD_NAMES).read_bytes()).split("/"))

    def if_old(replacement: Operation) -> Callable[[Operation], Operation]:
        def wrap(original: Operation) -> Operation:
            def call(name: str, *args: object, **kwargs: object) -> object:
                if name.lstrip("/") in old_names:
                    return replacement(SHARED_MEMORY / name.lstrip("/"), *args, **kwargs)
                return original(name, *args, **kwargs)

            return call

        return wrap

    def segments(module: ModuleType) -> Iterator[Patch]:
        yield Patch(module, "shm_open", if_old(os.open))
        yield Patch(module, "shm_unlink", if_old(os.unlink))

    def tracker(module: ModuleType) -> Iterator[Patch]:
        # Its process has no patches, and at the end removes every segment that the program has opened:
        # https://github.com/python/cpython/issues/82300
        for name in ("register", "unregister"):
            yield Patch(module, name, if_old(lambda path, kind: None))

    apply_when_imported("_posixshmem", segments)
    apply_when_imported("multiprocessing.resource_tracker", tracker)
