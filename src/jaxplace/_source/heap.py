"""Models a program's objects from its source alone, and which of them may refer to which.

This is a points-to analysis. `paths` drives it, and `donation` marks in it what a donating call would delete.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from jaxplace._source.module import Module

ITEMS = "<items>"  # The field for what a collection holds under keys that are not known.
SHARES = "<shares>"  # The field for the objects that this one may or may not share arrays with.
_MOST_WORK = 1_000_000  # In the units of `Heap.work`. It takes a second or two.


class TooLargeError(Exception):
    """The program has more paths than are worth following."""


@dataclass(eq=False)
class Thing:
    """One object of the program. Its type is not known: it may be an array, a pytree or a function."""

    name: str = ""  # How a library made it, as in `optax.adam().init`. Empty if none did.
    owner: "Thing | None" = None  # The object that it is an attribute or an item of.
    key: object = None
    source: "Value" = frozenset()  # The collections that it was taken from, by a key that is not known.
    parts: dict[object, "Thing"] = field(default_factory=dict)

    def part(self, key: object) -> "Thing":
        """Return what a field holds until the program assigns to it."""
        if key not in self.parts:
            self.parts[key] = Thing(f"{self.name}.{key}", self, key, self.source)
        return self.parts[key]


Value = frozenset[Thing]  # What an expression may evaluate to. It is empty for a number or a string.
NOTHING: Value = frozenset()


@dataclass(eq=False, kw_only=True)
class Scope(Thing):
    """The variables of a module, a class or one call of a function, which are its fields."""

    module: Module
    node: ast.AST
    outer: "Scope | None" = None
    declared: dict[str, "Scope"] = field(default_factory=dict)  # By `global` and `nonlocal`.


@dataclass(eq=False, kw_only=True)
class Deleted(Thing):
    """Takes the place of an object whose arrays were donated, in every field that referred to it."""

    parameter: str
    is_certain: bool


class Heap:
    """The fields of every object, at one point of the program. Copies share their dicts of fields."""

    def __init__(self, objects: dict[Thing, dict[object, Value]] | None = None) -> None:
        self.objects = dict(objects or {})
        self.work = 0  # How many objects have been copied or visited.

    def copy(self) -> "Heap":
        self.work += len(self.objects) // 4
        return Heap(self.objects)

    def fields(self, thing: Thing) -> dict[object, Value]:
        return self.objects.get(thing, {})

    def set(self, thing: Thing, key: object, value: Value) -> None:
        self.objects[thing] = {**self.fields(thing), key: value}

    def add(self, thing: Thing, key: object, value: Value) -> None:
        self.set(thing, key, self.fields(thing).get(key, NOTHING) | value)

    def store(self, owners: Iterable[Thing], key: object, value: Value) -> None:
        """Assign to a field, or add to `ITEMS` or `SHARES`. The owner's `source` then shares the value."""
        for owner in owners:
            self.store(owner.source, SHARES, value)
            if key in (ITEMS, SHARES):
                self.add(owner, key, value)
            else:
                self.set(owner, key, value)

    def get(self, thing: Thing, key: object) -> Value:
        fields = self.fields(thing)
        return fields[key] if key in fields else frozenset([thing.part(key)])

    def sharing(self, value: Value, name: str = "builtins.item", source: Value = NOTHING) -> Value:
        """Return a new object that may share arrays with these."""
        thing = Thing(name, source=source)
        if value:
            self.set(thing, SHARES, value)
        return frozenset([thing])

    def join(self, other: "Heap", roots: Sequence[Scope]) -> None:
        """Merge in the heap of another path, so that each field may hold what it holds on either.

        An object that is unreachable from `roots` on one path gets no `Deleted` marks from that path.
        """
        changed = [
            thing for thing in self.objects | other.objects if self.fields(thing) is not other.fields(thing)
        ]
        joined = {thing: _joined(thing, self.fields(thing), other.fields(thing)) for thing in changed}
        marked = [
            thing
            for thing, fields in joined.items()
            if not isinstance(thing, Scope)
            and any(isinstance(each, Deleted) for each in chain(*fields.values()))
        ]
        if marked:
            ours = self._alive(roots)
            for thing in (ours ^ other._alive(roots)).intersection(marked):
                joined[thing] = (self if thing in ours else other).fields(thing)
        self.objects |= joined

    def _alive(self, roots: Sequence[Scope]) -> Value:
        alive = set[Thing]()
        queue: list[Thing | None] = [*roots]
        for thing in queue:
            if thing and thing not in alive:
                alive.add(thing)
                queue += [getattr(thing, "scope", None), getattr(thing, "outer", None)]
                queue += (inner for inner, _ in self._inside(thing))
        self.work += len(alive)
        return frozenset(alive)

    def contents(self, value: Iterable[Thing]) -> dict[Thing, bool]:
        """Return every object that these lead to, and whether each is certainly part of them."""
        found: dict[Thing, bool] = {}
        queue = [(thing, True) for thing in value]
        while queue:
            thing, is_certain = queue.pop()
            if not isinstance(thing, Scope) and found.get(thing) not in (True, is_certain):
                found[thing] = is_certain
                queue += [(inner, is_certain and is_part) for inner, is_part in self._inside(thing)]
        self.work += len(found)
        if self.work > _MOST_WORK:
            raise TooLargeError
        return found

    def _inside(self, thing: Thing) -> Iterator[tuple[Thing, bool]]:
        fields = self.fields(thing)
        for key, value in fields.items():
            yield from ((inner, key != SHARES) for inner in value)
        yield from ((part, True) for key, part in thing.parts.items() if key not in fields)
        owner = thing.owner
        while owner:
            yield from ((inner, False) for inner in self.fields(owner).get(SHARES, ()))
            owner = owner.owner

    def delete(self, donated: dict[Thing, Deleted]) -> None:
        """Put a mark in every field that refers to one of these objects.

        Their own fields stay as they are, for the sake of a path that has not deleted them.
        """
        for thing, mark in donated.items():
            if thing.owner and thing.owner not in donated and thing.key not in self.fields(thing.owner):
                self.set(thing.owner, thing.key, frozenset([mark]))
        # A shallow copy keeps the old arrays, also after the original has been given new ones.
        for thing, fields in list(self.objects.items()):
            if SHARES in fields and thing not in donated:
                inside = self.contents(fields[SHARES])
                marks = (donated.get(each, each) for each in inside)
                self.add(thing, SHARES, frozenset(mark for mark in marks if isinstance(mark, Deleted)))
        self.replace(donated)

    def replace(self, new: Mapping[Thing, Thing]) -> None:
        """Make the fields that refer to some objects refer to others."""
        for thing, fields in list(self.objects.items()):
            for key, value in fields.items():
                if key != SHARES and thing not in new and not value.isdisjoint(new):
                    self.set(thing, key, frozenset(new.get(each, each) for each in value))


def _joined(thing: Thing, ours: dict[object, Value], theirs: dict[object, Value]) -> dict[object, Value]:
    joined = {**ours, **theirs}
    for key in joined:
        if key in ours and key in theirs:
            joined[key] = ours[key] | theirs[key]
        elif key in thing.parts:
            joined[key] |= {thing.parts[key]}
    return joined
