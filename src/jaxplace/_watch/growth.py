"""Samples what each line holds as a loop goes on, and says what keeps the arrays of one that grows."""

import collections
import gc
import itertools
import sys
import types
from collections.abc import Iterator
from typing import cast

from jaxplace._findings.rule import WORTH_FREEING
from jaxplace._jax import executables
from jaxplace._ledger.ledger import Ledger, Producer, holders
from jaxplace._model.events import Growth
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import stack
from jaxplace._watch.sinks import Emit

_NOTABLE = 2**14  # Bytes a step.
_RISES_BEFORE_SEARCH = 3
# The search for a keeper has a fixed allowance, so that its cost does not grow with the program's data.
_MOST_OBJECTS = 20_000
_LATEST_ITEMS = 64  # Of one collection. One that grows has its new items at the end.
_DEEPEST = 12
_CONSTRUCTORS = ("__init__", "__post_init__", "build", "setup")
_CODE = (types.ModuleType, type, types.CodeType, types.BuiltinFunctionType, str, bytes, int, float)


class _Series:
    """The latest sample of one step's loop: what each line held, and how often in a row that has risen."""

    def __init__(self) -> None:
        self.run = 0
        self.held: collections.Counter[Line] = collections.Counter()
        self.rises: collections.Counter[Line] = collections.Counter()
        self.first_run: int | None = None


class Growths:
    """Reports the lines that hold more at each sample of a loop."""

    def __init__(self, emit: Emit, ledger: Ledger) -> None:
        self._emit = emit
        self._ledger = ledger
        self._series: dict[Producer, _Series] = collections.defaultdict(_Series)
        self._keepers: dict[Line, tuple[str, int]] = {}

    def sample(self, producer: Producer) -> int:
        """Take a sample if one is due, and return the next run of `producer` at which one will be."""
        series = self._series[producer]
        memory = producer.location.device_memories[0]
        series.first_run = series.first_run or producer.runs
        step = producer.runs - series.first_run + 1
        gap = producer.runs - series.run
        if gap >= _gap(step - gap):
            held = collections.Counter[Line]()
            sites: dict[Line, Site] = {}
            for site, nbytes, temporaries in holders(self._ledger.held, memory):
                held[site.location] += 0 if temporaries else nbytes
                sites.setdefault(site.location, site)
            rises = {
                line: series.rises[line] + 1
                for line in held
                if series.run and held[line] - series.held[line] >= _NOTABLE * gap
            }
            for line, in_a_row in rises.items():
                if (
                    in_a_row >= _RISES_BEFORE_SEARCH
                    and held[line] >= WORTH_FREEING
                    and not _is_constructing()
                ):
                    rate = (held[line] - series.held[line]) // gap
                    if line not in self._keepers:
                        self._keepers[line] = self._keeper(line, rate)
                    level = self._ledger.level[memory]
                    event = Growth(
                        sites[line], producer.name, producer.site, step, rate, level, *self._keepers[line]
                    )
                    self._emit(event, held[line])
            series.run = producer.runs
            series.held = held
            series.rises = collections.Counter(rises)
        return series.run + _gap(series.run - series.first_run + 1)

    def _keeper(self, line: Line, rate: int) -> tuple[str, int]:
        """Return what refers to one of the line's older arrays, and its limit on items, or else 0."""
        made = [entry for entry in self._ledger.entries.values() if entry.origin.site.location == line]
        largest = max((entry.origin.shard_bytes for entry in made), default=1)
        candidates = [entry for entry in made if entry.origin.shard_bytes == largest]
        # Ordinary variables may hold the first arrays, and those of the last two steps.
        newest = min(2 * (rate // largest + 1), len(candidates) // 2)
        wanted = {entry.key for entry in candidates[len(candidates) // 4 : len(candidates) - newest]}
        for name, path in _search(list(_variables()), wanted):
            return _describe(name, path), _most_items(path)
        cached = [("", key) for function in executables.functions() for key in list(function.executables)]
        if any(_search(cached, wanted)):
            return "jit's cache, as part of a static argument", 0
        return "", 0


def _variables() -> Iterator[tuple[str, object]]:
    """Yield the variables on the stack and in the user's modules, with the attributes of classes."""
    frames = list(stack.frames(stack.Owner.USER))
    modules = [vars(each) for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    namespaces = [
        *map(stack.visible, frames),
        *(each for each in modules if stack.owner(each.get("__file__") or "<built-in>") is stack.Owner.USER),
        *map(stack.variables, stack.frames(stack.Owner.LIBRARY)),
    ]
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            yield name, value
            if issubclass(type(value), type):
                yield from ((f"{name}.{key}", item) for key, item in list(vars(value).items()))


def _is_constructing() -> bool:
    """Return whether a constructor is running. It grows by a layer at a time, and then stops."""
    frames = stack.frames(stack.Owner.USER, stack.Owner.LIBRARY)
    return any(frame.f_code.co_name in _CONSTRUCTORS for frame in frames)


def _gap(step: int) -> int:
    """Return the steps from a sample to the next. The gaps widen, so a long run has few samples."""
    return max(2, step // 4)


def _search(roots: list[tuple[str, object]], wanted: set[int]) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yield each variable that leads to a wanted object, with the objects on the way, nearest first."""
    queue = collections.deque((name, (value,)) for name, value in roots if not name.endswith("__"))
    seen = {id(value) for _, value in roots}
    while queue and len(seen) < _MOST_OBJECTS:
        name, path = queue.popleft()
        last = path[-1]
        if id(last) in wanted:
            yield name, path
        if len(path) < _DEEPEST and not isinstance(last, _CODE):
            fresh = [
                item
                for item in _referents(last)
                if id(item) not in seen and (gc.is_tracked(item) or id(item) in wanted)
            ]
            seen.update(map(id, fresh))
            # To miss a deque's limit would give a false finding, so its items go first.
            add = queue.extendleft if _most_items(path) else queue.extend
            add((name, (*path, item)) for item in fresh)  # type: ignore[misc]


def _referents(holder: object) -> list[object]:
    """Return what an object refers to, or only the latest items of a long collection."""
    if isinstance(holder, types.FunctionType):  # Its globals would lead to a whole library.
        return list(holder.__closure__ or ())
    if isinstance(holder, list | tuple | collections.deque | dict | set) and len(holder) > _LATEST_ITEMS:
        items = holder.values() if isinstance(holder, dict) else holder
        return list(itertools.islice(items if isinstance(items, set) else reversed(items), _LATEST_ITEMS))
    return gc.get_referents(holder)


def _most_items(path: tuple[object, ...]) -> int:
    """Return the limit of a deque on `path` that has been filling, however deeply it is nested, or else 0."""
    for step in path:
        if issubclass(type(step), collections.deque):  # `isinstance` could run a proxy's code.
            queue = cast(collections.deque[object], step)
            if queue.maxlen and len(queue) >= min(_RISES_BEFORE_SEARCH, queue.maxlen):
                return queue.maxlen
    return 0


def _describe(name: str, path: tuple[object, ...]) -> str:
    """Say in words what keeps an array, such as "the list `history`"."""
    for holder, item in itertools.pairwise(path):
        if isinstance(holder, list | collections.deque | set) or (
            isinstance(holder, dict) and len(holder) > 4 and not _is_namespace(holder, path)
        ):
            saved = any(isinstance(step, types.TracebackType) for step in path)
            kind = "saved tracebacks in " if saved else ""
            return f"{kind}the {type(holder).__name__} `{name}`"
        members = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        key = next((key for key, value in members.items() if value is item and isinstance(key, str)), None)
        if key:
            is_attribute = members is not holder or _is_namespace(holder, path)
            name += f".{key}" if is_attribute else f"[{key!r}]"
    return f"`{name}`"


def _is_namespace(mapping: object, path: tuple[object, ...]) -> bool:
    """Return whether a dictionary is the `__dict__` of an object on the path."""
    return any(getattr(step, "__dict__", None) is mapping for step in path)
