"""Reports what becomes of the square that a column and a vector broadcast to, in a program and after it."""

from collections.abc import Callable, Sequence

from jax.extend import source_info_util

from jaxplace._jax import broadcasts
from jaxplace._jax.broadcasts import Mark, Square, Vector
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Origin
from jaxplace._model import events
from jaxplace._runtime import stack

_MOST_MARKS = 100_000
_MOST_OPERATIONS = 50  # In a program that is walked only to mark its vectors, as an eager operation is.


class Broadcasts:
    """Is told of the first call of each kind, and keeps the marks of its results for the calls after it."""

    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit = emit
        self._marks: dict[Origin, Mark] = {}

    def note(self, launch: Launch, inputs: Sequence[Entry | None]) -> None:
        if launch.executable is None or (jaxpr := launch.executable.contents.jaxpr()) is None:
            return
        if len(self._marks) > _MOST_MARKS:
            self._marks.clear()
        contents = launch.executable.contents
        marks = [self._mark_of(entry.origin) if entry else None for entry in inputs]
        has_square = any(isinstance(mark, Square) for mark in marks)
        if not (contents.has_broadcast or has_square or contents.operations <= _MOST_OPERATIONS):
            return
        if "transpose(" in str(source_info_util.current_name_stack()):  # An eager backward pass.
            return
        walk = broadcasts.Walk(jaxpr)
        self._marks.update(zip(launch.origins, walk.through(jaxpr, marks), strict=False))
        for (line, column, length), is_summed in walk.uses:
            self._emit(events.Broadcast(stack.at(*line), column and stack.at(*column), length, is_summed))

    def _mark_of(self, origin: Origin) -> Mark:
        if self._marks.get(origin) is None and broadcasts.is_vector(origin.footprint.shape):
            self._marks[origin] = Vector((origin.site.location,) if origin.site.file else ())
        return self._marks.get(origin)
