"""Says what a move between accelerators moves: the same array as before, a step's state, or something new."""

import weakref

from jaxplace._devices import shards
from jaxplace._ledger.ledger import Entry
from jaxplace._ledger.transfers import Transfer
from jaxplace._model.events import Reshard
from jaxplace._model.sites import Line, Site
from jaxplace._watch.sinks import Emit
from jaxplace._watch.waits import Waits

_SMALLEST = 2**14  # Bytes.


class Reshards:
    """Reports moves between accelerators, and groups those of one line into rounds."""

    def __init__(self, emit: Emit, waits: Waits) -> None:
        self._emit = emit
        self._thread = waits.thread
        # For each line: the count of steps at its last move, and the arrays that it has moved since then.
        self._rounds: dict[Line, tuple[int, weakref.WeakValueDictionary[object, object]]] = {}

    def moved(self, site: Site, transfer: Transfer, entry: Entry, by_jit: bool) -> None:
        """Report one move, unless its array is tiny."""
        if transfer.source is None or transfer.source.nbytes < _SMALLEST:
            return
        history = entry.details()
        producer = entry.origin.producer
        content = "new"
        if history.resharded:
            content = "same"
        elif producer and producer.carries_state:
            content = "state"
        history.resharded = True
        steps, moved = self._rounds.get(site.location, (-1, weakref.WeakValueDictionary()))
        follows_step = steps != self._thread.steps.total
        # To send one shard to each device in turn, as `zeros_like` does, is one move and not several.
        route = entry.key, transfer.target.sharding
        starts_round = follows_step or route in moved
        if starts_round:
            moved.clear()
        moved[route] = transfer.value
        self._rounds[site.location] = self._thread.steps.total, moved
        ends = shards.describe(transfer.source.sharding), shards.describe(transfer.target.sharding)
        self._emit(Reshard(site, *ends, content, starts_round, by_jit, follows_step), transfer.nbytes)
