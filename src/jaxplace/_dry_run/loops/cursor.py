"""Tracks a loop's position in its iterable, and moves that on without running the loop's body."""

from collections.abc import Iterator

from jaxplace._dry_run.loops.items import Description, Items
from jaxplace._dry_run.loops.state import thread

MOST_SEARCHED = 5_000  # Items of a loader whose batches differ in size, in which to look for the largest.
_MOST_SEARCHED_IN_MEMORY = 2_000_000
_MOST_FEEDERS = 16
_STEADY = 3  # Items that a generator's loop must have given before it is taken for their source.
_PASSES = 3  # Of that loop, as in epochs, after which the rest are taken to be alike.
_PASSES_OVER_A_LIST = 100  # The same if they go over a list, as of a curriculum's stages.


class Cursor:
    """The iterator of one run of a loop, with the index of its next item."""

    def __init__(self, iterator: Iterator[object], description: Description, is_while: bool = False) -> None:
        self.iterator = iterator
        self.description = description
        self.is_while = is_while
        self.index = 0  # Of the next item, counting those that were skipped.
        self.items: Items | None = None  # Only once a loop has shown that it may need them.
        self.has_jumped = False  # Then the iterator has more items left than the loop should get.
        self.searched = 0
        self._ahead: list[object] = []  # An item that a search has taken out, because it is larger.

    @property
    def remaining(self) -> int | None:
        """Return how many items are left, or None if that is not known."""
        length = self.description.length
        return None if length is None or length < self.index else length - self.index

    def take(self) -> object:
        """Return the next item, or raise StopIteration."""
        if self.has_jumped and self.remaining == 0:
            raise StopIteration
        item = self._ahead.pop() if self._ahead else next(self.iterator)
        self.index += 1
        return self.items.take(self.index - 1, item) if self.items else item

    def feed(self) -> Iterator[object]:
        """Yield the items of a generator's loop, and tell the loop that consumes them where they come from.

        Such a loop never shortens itself, but its consumer may move it on.
        """
        while True:
            if (
                thread.feeders is not None
                and len(thread.feeders) < _MOST_FEEDERS
                and self not in thread.feeders
            ):
                thread.feeders.append(self)
            try:
                yield self.take()
            except StopIteration:
                return

    @property
    def may_search(self) -> bool:
        """Return whether a skip should really take each item, to look for one larger than the rest."""
        if self.description.in_memory:
            return self.searched < _MOST_SEARCHED_IN_MEMORY
        return self.items is not None and self.items.are_ragged and self.searched < MOST_SEARCHED

    def search(self, count: int) -> int:
        """Throw away up to `count` items, stopping before a larger one, and return how many that was."""
        assert self.items is not None
        start = self.index
        while self.index - start < count and self.may_search and not self._ahead:
            try:
                item = next(self.iterator)
            except StopIteration:
                self.description = self.description._replace(length=self.index)
                break
            self.searched += 1
            if self.items.is_larger(item):
                self._ahead.append(item)
            else:
                self.index += 1
        return self.index - start

    def jump(self, count: int) -> None:
        """Advance the index without taking any item. Counters in later items are advanced to match."""
        self.index += count
        self.has_jumped = True
        if self.items is not None:
            self.items.expect_jump()


class Feed:
    """Finds the loop inside a generator that produces a loop's items, to learn how many there will be.

    That loop is the source. One run of it, such as an epoch, is a pass.
    """

    def __init__(self) -> None:
        self.source: Cursor | None = None
        self.has_seen_enough = False  # Once true, later passes are taken to be like those so far.
        self._stride = 1  # The source's iterations for each item.
        self._positions: dict[Cursor, list[int]] = {}  # The latest indices of each candidate for the source.
        self._passes = 0
        self._pass_length = 0
        self._outer: Cursor | None = None  # The loop that starts each pass.
        self._since_source = _STEADY + 1  # Items since the last pass ended.
        self._fetched = 0  # Items.

    def note(self, advanced: list[Cursor]) -> None:
        """Update the source, given the generators' loops that advanced while one item was fetched."""
        self._positions = {
            cursor: [*self._positions.get(cursor, [])[-_STEADY:], cursor.index] for cursor in advanced
        }
        for cursor in advanced:
            cursor.items = cursor.items or Items()
        self._since_source += 1
        self._fetched += 1
        if self.source is not None and (
            self.source not in advanced or (len(advanced) > 1 and self._is_spent())
        ):
            self._pass_length = (self.source.description.length or 0) // self._stride
            self._outer = next((cursor for cursor in advanced if cursor is not self.source), None)
            self._passes += 1
            self._since_source = 0
            self.source = None
        is_over_a_list = self._outer is not None and self._outer.description.in_memory
        passes_needed = _PASSES_OVER_A_LIST if is_over_a_list else _PASSES
        self.has_seen_enough = self._passes >= passes_needed
        if self.source is not None:
            return
        for cursor, positions in self._positions.items():
            if len(positions) > _STEADY and cursor.remaining:
                self.source = cursor
                self._stride = max(1, positions[-1] - positions[-2])

    def _is_spent(self) -> bool:
        return self.source is not None and self.source.remaining == 0

    @property
    def is_changing(self) -> bool:
        """Return whether a pass has just begun or ended, so that it is too early to say what follows."""
        is_starting = bool(self._positions) and self._fetched <= _STEADY
        return self.source is None and (is_starting or self._since_source <= _STEADY)

    def remaining(self) -> int | None:
        """Return how many items are left: in this pass or, once passes are not followed, in all of them."""
        if self.source is None or self.source.remaining is None:
            return None
        in_this_pass = self.source.remaining // self._stride
        if not self.has_seen_enough:
            return in_this_pass
        passes = self._outer.remaining if self._outer else None
        return None if passes is None else in_this_pass + passes * self._pass_length

    def jump(self, count: int) -> None:
        """Advance the source by as much as `count` of the consumer's items take."""
        if self.source is not None and not self.has_seen_enough:
            self.source.jump(count * self._stride)
