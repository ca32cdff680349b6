"""Remarks that need the live program: where work was meant to run, what became of an array, and so on.

The analysis decides which of them add up to a finding.
"""

import collections
import contextlib
import inspect
import re
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxplace._jax import settings
from jaxplace._jax.hooks.listener import Call, physical
from jaxplace._observe import sites
from jaxplace._observe.footprint import Footprint, Location
from jaxplace._observe.ledger import Entry
from jaxplace._observe.stalls import FETCHING, Launch, Stalls
from jaxplace._place import places
from jaxplace._place.scope import Request
from jaxplace._trace.model import Kind

LARGE = 2**20
_MORE_THAN_A_KEY = 1024  # Bytes. Scalars and PRNG keys land on the accelerator without anyone meaning it.
_LONGEST_INITIALISER = 16  # Eager operations.
_ADJUSTING = FETCHING | {"multiply", "true_divide", "add", "subtract", "transpose"}
_STORAGE_CALL = re.compile(
    r"(\b(savez?|dumps?|loads?|restore)(_\w+)?|seriali[sz]e\w*|\b(to|from)_bytes|__reduce__)\("
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.large_read: tuple[int, int, int] | None = None


class Suspects:
    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self.thread, self.stalls = _Thread(), Stalls(emit)
        self._uploads: collections.OrderedDict[Any, list[int]] = collections.OrderedDict()
        self._first_large: dict[tuple[Kind, str, int], int] = {}

    def check_scope(self, request: Request, site: int, location: Location, nbytes: int) -> None:
        """Called for uncommitted work while a `jax.default_device` block is, or should be, in force."""
        wanted = request.device if ":" in request.device else f"{request.device}:0"
        if settings.thread_default_device() is None and location.label != wanted:
            origin = sites.at(request.file, request.line)
            self._emit((Kind.LOST, site, request.device, location.label, "", origin), nbytes)

    def freshness(self, call: Call, large_inputs: Sequence[Entry], site: int) -> int:
        """How many operations built a large result from nothing, or 0 if it is the result of real work."""
        name, depth = call.function.name, 0
        for buffer in (buffer for entry in large_inputs for buffer in entry.buffers):
            if not 0 < buffer.fresh < _LONGEST_INITIALISER or call.function.is_step:
                return 0
            if name not in _ADJUSTING and sites.table[buffer.site][:2] != sites.table[site][:2]:
                return 0
            depth = max(depth, buffer.fresh)
        uploaded = any(isinstance(x, np.ndarray) and x.nbytes >= LARGE for x in call.inputs)
        if uploaded and name not in FETCHING:
            return 0
        return _LONGEST_INITIALISER if call.function.is_step else depth + 1

    def used(self, entry: Entry) -> None:
        """A large array is used where it is, so building it there was no waste."""
        for buffer in entry.buffers:
            if buffer.staged is not None:
                self._emit(buffer.staged, -buffer.nbytes, count=-1)
            buffer.fresh, buffer.staged = 0, None

    def left_behind(self, entry: Entry, target: Footprint, site: int) -> None:
        """A large array was moved or split, and the result shares nothing with it."""
        source = entry.footprint
        for buffer in entry.buffers:
            # A jitted function may well be run on the accelerator for a result that the host is to keep.
            offloaded = buffer.fresh == _LONGEST_INITIALISER and not target.in_accelerator_memory
            if buffer.fresh and len(source.location.devices) == 1 and not offloaded:
                labels = source.location.label, target.location.memory_label
                buffer.fresh, buffer.staged = 0, (Kind.STAGED, buffer.site, *labels, "", site)
                self._emit(buffer.staged, buffer.nbytes)

    def large_read(self, site: int, nbytes: int) -> None:
        self._order(Kind.READ, site)
        self.thread.large_read = None if _stores(site) else (site, nbytes, self.stalls.thread.steps.total)

    def large_upload(self, site: int, source: Any, target: str, nbytes: int) -> None:
        order, steps = self._order(Kind.UPLOAD, site), self.stalls.thread.steps.total
        if self.thread.large_read is not None:
            (read_site, read_bytes, steps_then), self.thread.large_read = self.thread.large_read, None
            # In a loop that uploads a batch and reads its predictions, the upload's line came first.
            follows = self._order(Kind.READ, read_site) < order
            slack = 4 if sites.table[read_site][:2] == sites.table[site][:2] else 1
            alike = read_bytes / slack <= nbytes <= read_bytes * slack
            if follows and steps == steps_then and alike and not _stores(site):
                self._emit((Kind.RETURN, read_site, "", "", "", site), read_bytes + nbytes)
                return
        if self._seen_lately((site, target), source, steps):
            self._emit((Kind.REPEAT, site, "", "", "", sites.UNKNOWN), nbytes)

    def _order(self, kind: Kind, site: int) -> int:
        return self._first_large.setdefault((kind, *sites.table[site][:2]), len(self._first_large))

    def _seen_lately(self, route: tuple[int, str], source: Any, steps: int) -> bool:
        """Whether this line uploaded the same data to the same place within the last few steps."""
        mutable = isinstance(source, np.ndarray)
        key = (
            (route, source.shape, source.flat[:: source.size // 251 + 1].tobytes())
            if mutable
            else (route, source)
        )
        last_step, checksum, matches = self._uploads.pop(key, None) or (-(2**62), -1, -1)
        repeated = abs(steps - last_step) <= 4
        if repeated and mutable and (matches < 4 or matches % 8 == 0):  # A sample can miss a change.
            previous, checksum = checksum, zlib.crc32(np.ascontiguousarray(source).view(np.uint8))
            repeated = checksum == previous
        self._uploads[key] = [steps, checksum, matches + 1 if repeated else 0]
        if len(self._uploads) > 1024:
            self._uploads.popitem(last=False)
        return repeated

    def step_ran_on_host(self, call: Call, launch: Launch, entries: Sequence[Entry]) -> None:
        default = settings.default_device()
        if (
            default is not None
            and (default if isinstance(default, str) else places.label(default))[:3] == "cpu"
        ):
            return
        if launch.pulled_by is None:
            committed = [e for e in entries if not e.footprint.location.accelerator and e().committed]  # type: ignore[union-attr]
            dragged = any(
                e.footprint.location.accelerator and e.footprint.nbytes >= _MORE_THAN_A_KEY for e in entries
            )
            # Committing every input to the CPU is how one asks for it. from_dlpack commits without asking.
            culprits = [e for e in committed if dragged or any(buffer.imported for buffer in e.buffers)]
            if not culprits:
                return
            name, origin = _argument_name(call, culprits[0]()), culprits[0].buffers[0].site
            launch.pulled_by = (Kind.PULLED, launch.key[1], name, launch.key[3], launch.name, origin)
        self._emit(launch.pulled_by)


def _stores(site: int) -> bool:
    """Whether this thread is saving or loading, going by names. A checkpoint has to pass through the host."""
    return bool(_STORAGE_CALL.search("( ".join([*sites.callers(), sites.table[site].source])))


def _argument_name(call: Call, array: Any) -> str:
    arguments: dict[str, Any] = {f"argument {i}": arg for i, arg in enumerate(call.args)} | call.kwargs
    with contextlib.suppress(TypeError, ValueError):  # Compiled ahead of time, or with no signature to read.
        arguments = inspect.signature(call.function.original()).bind(*call.args, **call.kwargs).arguments
    for name, argument in arguments.items():
        for path, leaf in jax.tree.leaves_with_path(argument):
            if physical(leaf) is array:
                return name + jax.tree_util.keystr(path)
    return "an input"
