"""Says where a large upload's data has been: uploaded before, or just downloaded."""

import collections
import weakref
import zlib
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxplace._model.events import ReadReturned, Reupload
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack
from jaxplace._types import HostArray
from jaxplace._watch import dataflow
from jaxplace._watch.sinks import Emit
from jaxplace._watch.waits import Waits

_LATELY = 4  # Steps.
_MOST_REMEMBERED = 1024


class _Download(NamedTuple):
    """A thread's latest large read."""

    site: Site
    nbytes: int
    steps: int
    position: dataflow.Position
    callers: list[str]


@dataclass(slots=True)
class _Upload:
    """The latest upload of one array from one line."""

    owner: weakref.ref[object]
    steps: int
    checksum: int | None = None
    matches: int = 0


class Uploads:
    """Reports round trips through the host, and arrays that are uploaded again unchanged."""

    def __init__(self, emit: Emit, waits: Waits) -> None:
        self._emit = emit
        self._thread = waits.thread
        self._seen: collections.OrderedDict[object, _Upload] = collections.OrderedDict()
        self._order: dict[tuple[str, Line], int] = {}

    def downloaded(self, site: Site, nbytes: int) -> None:
        """Remember a large read, in case its data comes straight back."""
        self._first("download", site)
        steps = self._thread.steps.total
        self._thread.download = _Download(site, nbytes, steps, dataflow.position(), stack.callers())

    def uploaded(self, site: Site, value: HostArray | jax.Array, target: str, nbytes: int) -> None:
        """Report a large upload, if its data was just downloaded or has been uploaded before."""
        order = self._first("upload", site)
        steps = self._thread.steps.total
        download = cast(_Download | None, self._thread.download)
        self._thread.download = None
        # In a loop that uploads a batch and reads its predictions, the upload's line came first.
        if download and download.steps == steps and self._first("download", download.site) < order:
            slack = 4 if download.site.location == site.location else 1
            alike = download.nbytes / slack <= nbytes <= download.nbytes * slack
            if alike and dataflow.flows(download.position, dataflow.position()):
                callers = tuple(sorted({*download.callers, *stack.callers()}))
                self._emit(ReadReturned(download.site, site, callers), download.nbytes + nbytes)
                return
        if self._seen_lately((site, target), value, steps):
            self._emit(Reupload(site), nbytes)

    def _first(self, way: str, site: Site) -> int:
        """Return a line's place in the order in which lines first uploaded or downloaded."""
        return self._order.setdefault((way, site.location), len(self._order))

    def _seen_lately(self, route: object, value: HostArray | jax.Array, steps: int) -> bool:
        """Return whether this line sent the same array, unchanged, to the same place a few steps ago."""
        owner = value
        sample = None
        address = 0
        if isinstance(value, np.ndarray):
            sample = value.view(np.ndarray).flat[:: value.size // 251 + 1]
            address = value.ctypes.data
        while isinstance(base := getattr(owner, "base", None), np.ndarray):
            owner = base
        # JAX often hands us a converted copy, so go by content, unless all its elements are equal.
        by_content = sample is not None and sample.tobytes() != sample[:1].tobytes() * sample.size
        identity = None if by_content else (id(owner), address)
        content = None if sample is None else sample.tobytes()
        key = route, value.shape, identity, content
        last = self._seen.pop(key, None)
        this = self._seen[key] = _Upload(weakref.ref(owner), steps)
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        if last is None or abs(steps - last.steps) > _LATELY:
            return False
        # Equal arrays that go up in one step are different ones. Later, JAX may still hold its last copy.
        is_copy = by_content and (last.owner() is None or steps != last.steps)
        if last.owner() is not owner and not is_copy:
            return False
        this.checksum = last.checksum
        # A sample of the elements can miss a change, so now and then compare them all.
        if isinstance(value, np.ndarray) and (last.matches < 4 or last.matches % 8 == 0):
            this.checksum = _checksum(value)
        this.matches = last.matches + 1 if this.checksum == last.checksum else 0
        return this.matches > 0


def _checksum(value: HostArray) -> int:
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
