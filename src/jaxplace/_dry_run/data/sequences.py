"""Makes the value that declared shapes describe. `N * item` becomes `Rows`, which passes for a data set.

All of its items have the same shapes. So it keeps only those and a count, and each transformation takes the
same time at any length: `map` calls its function on one example, to see the shapes that come out.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxplace._dry_run.data import arrays, text
from jaxplace._dry_run.doubt import numbers, uses
from jaxplace._model.declarations import Array, OnDevice, Repeated, Shapes, Text, Tokenizer
from jaxplace._model.sites import Site

Function = Callable[..., Any]

HUGGING_FACE = "datasets"
_TENSORFLOW = ("tensorflow", "tensorflow_datasets")
# These methods of tf.data, Grain and Hugging Face change no shape. `filter` is taken to keep every item.
_UNCHANGING = {"shuffle", "cache", "prefetch", "mp_prefetch", "with_options", "seed", "sort", "filter"}
_UNCHANGING |= {"to_iter_dataset", "to_iterable_dataset", "flatten_indices", "set_epoch", "cast_column"}
_ARGUMENTS_OF_HUGGING_FACE = {"batched", "remove_columns", "num_proc", "fn_kwargs", "with_indices"}


def _map_leaves(function: Callable[[Shapes], object], shapes: Shapes) -> Any:
    """Map over the leaves of dicts, lists and tuples. Unlike `jax.tree.map`, it keeps the keys in order."""
    if isinstance(shapes, dict):
        return {key: _map_leaves(function, value) for key, value in shapes.items()}
    if isinstance(shapes, list | tuple):
        items = (_map_leaves(function, value) for value in shapes)
        return getattr(shapes, "_make", type(shapes))(items)
    return function(shapes)


def stacked(shapes: Shapes, count: int) -> Shapes:
    """Return the shapes of a batch of items."""

    def stack(leaf: Shapes) -> Shapes:
        if isinstance(leaf, Array):
            return Array(leaf.dtype, (count, *leaf.shape))
        if isinstance(leaf, int | float):
            return Array(np.asarray(leaf).dtype.name, (count,))
        return _Column(count, leaf)

    return _map_leaves(stack, shapes)


def _unstacked(shapes: Shapes) -> tuple[int, Shapes]:
    """Return the size of a batch, and the shapes of one of its items."""
    sizes = []

    def unstack(leaf: Any) -> Shapes:
        sizes.append(leaf.shape[0] if isinstance(leaf, Array) else leaf.count)
        return Array(leaf.dtype, leaf.shape[1:]) if isinstance(leaf, Array) else leaf.item

    item = _map_leaves(unstack, shapes)
    return sizes[0], item


@dataclass(frozen=True)
class _Column(Repeated):
    """A batch of what makes no array, such as text. It is made as a list."""


@dataclass(frozen=True)
class Maker:
    """Makes values of shapes."""

    source: Site  # The line that the values' doubt names.
    library: str = ""  # The package whose function was declared.
    format: str | None = "numpy"  # As in Hugging Face's `with_format`. With None, a row holds lists.
    transform: Function | None = None  # As in its `with_transform`.

    def make(self, shapes: Shapes) -> Any:
        value = _map_leaves(self._leaf, shapes)
        if isinstance(value, dict) and value and all(isinstance(each, Rows) for each in value.values()):
            return Splits(value)
        return value

    def _leaf(self, shapes: Shapes) -> object:
        match shapes:
            case Array(dtype, shape):
                array = arrays.make(shape, dtype, self.source)
                if self.format == "jax":
                    return jax.device_put(array)
                if self.format is None and len(shape) == 1:
                    return [numbers.doubt(array.dtype.type(1).item(), self.source)] * shape[0]
                return array if shape else array[()]
            case OnDevice(inside):
                return replace(self, format="jax").make(inside)
            case Text(length):
                return text.make(length, self.source)
            case Tokenizer(vocabulary):
                return text.Tokenizer(vocabulary, self.source)
            case _Column(count, item):
                return [self.make(item)] * (count or 0)
            case Repeated(count, item):
                return Rows(count, item, self)
        return shapes

    def describe(self, value: Any) -> Shapes:
        """Return the shapes of what the program has made of an example."""
        if isinstance(value, Mapping):
            return {key: self.describe(each) for key, each in value.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.describe, value))
        if isinstance(value, list) and value:
            if isinstance(value[0], Sized) and len({len(each) for each in value}) > 1:
                uses.size(self.source)  # Equal examples came out unequal, so their values decided that.
            return stacked(self.describe(value[0]), len(value))
        if hasattr(value, "numpy"):
            value = value.numpy()
        if isinstance(value, str):
            return Text(len(value))
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
            return Array(value.dtype.name, value.shape)
        if isinstance(value, int | float):
            return Array("float32" if isinstance(value, float) else "int64", ())
        return value


@dataclass(eq=False)
class Rows:
    """A declared sequence. It has the usual methods of the data sets of tf.data, Grain and Hugging Face."""

    count: int | None  # None if it is endless.
    item: Any  # Its shapes.
    maker: Maker
    last: Shapes = None  # The shapes of an epoch's last item, if that is a smaller batch.
    last_at: range = range(0)  # Its positions, however often the sequence is repeated.

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("This declared sequence is endless.")
        return self.count

    def __bool__(self) -> bool:
        return self.count != 0

    def __iter__(self) -> "_Iterator":
        return _Iterator(self)

    def __next__(self) -> object:  # The declared function may be a generator.
        return next(self._own_iterator)

    @functools.cached_property
    def _own_iterator(self) -> "_Iterator":
        return iter(self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            column = self.item[index]
            if isinstance(column, Array):
                return self.maker.make(stacked(column, len(self)))
            return Rows(self.count, column, self.maker)
        if isinstance(index, slice):
            count = len(range(len(self))[index])
            is_batch = self.maker.library == HUGGING_FACE
            return self._make_batch(count) if is_batch else replace(self, count=count, last=None)
        if hasattr(index, "__len__") and np.ndim(index):
            return self._make_batch(len(index))
        index = int(numbers.plain(index))
        if self.count is not None and not -self.count <= index < self.count:
            raise IndexError(f"{index} is past the {self.count:,} items that were declared.")
        if self.maker.transform:
            return {key: column[0] for key, column in self._make_batch(1).items()}
        is_last = self.last is not None and (index + len(self) if index < 0 else index) in self.last_at
        return self.maker.make(self.last if is_last else self.item)

    def _make_batch(self, size: int) -> Any:
        maker = replace(self.maker, format=self.maker.format or "numpy")
        batch = maker.make(stacked(self.item, size))
        return maker.transform(batch) if maker.transform else batch

    def __getattr__(self, name: str) -> Function:
        if name in _UNCHANGING:
            return lambda *args, **kwargs: self
        raise AttributeError(f"A declared sequence has no `{name}`.", name=name, obj=self)

    def __repr__(self) -> str:
        return f"Declared({self.count} * {self.item})"

    def _with_items(self, change: Callable[[Any], Shapes]) -> Self:
        return replace(self, item=change(self.item), last=None if self.last is None else change(self.last))

    def map(self, function: Function, *args: object, **options: Any) -> Self:
        if self.maker.library == HUGGING_FACE or options.keys() & _ARGUMENTS_OF_HUGGING_FACE:
            return self._map_columns(function, **options)

        def apply(shapes: Shapes) -> Shapes:
            example = self.maker.make(shapes)
            if self.maker.library in _TENSORFLOW:
                example = _map_leaves(sys.modules["tensorflow"].convert_to_tensor, numbers.plain(example))
            is_unpacked = isinstance(example, tuple) and self.maker.library != "grain"
            call = getattr(function, "map", function)  # Grain's transformations are objects.
            return self.maker.describe(call(*example) if is_unpacked else call(example))

        return self._with_items(apply)

    def _map_columns(self, function: Function, batched: bool = False, **options: Any) -> Self:
        """Do Hugging Face's `map`, which adds to the columns, and may change the number of rows."""
        size = min(options.get("batch_size") or 1000, self.count or 1000)
        example = self.maker.make(self.item)
        if batched:
            example = {key: _repeated(value, size) for key, value in example.items()}
        indices = [list(range(size)) if batched else 0] if options.get("with_indices") else []
        new = self.maker.describe(function(example, *indices, **options.get("fn_kwargs") or {}) or {})
        count = self.count
        if batched and new:
            new_size, new = _unstacked(new)
            count = count and count * new_size // size
        kept = self.remove_columns(options.get("remove_columns") or ())
        return replace(self, count=count, item=kept.item | new)

    def batch(self, batch_size: int, drop_remainder: bool = False, **options: Any) -> Self:
        if transform := self.maker.transform:
            plain = replace(self, maker=replace(self.maker, transform=None))
            batches = plain.batch(batch_size, drop_remainder, **options)
            return batches._with_items(
                lambda shapes: self.maker.describe(transform(batches.maker.make(shapes)))
            )
        count, rest = (None, 0) if self.count is None else divmod(self.count, batch_size)
        maker = replace(self.maker, format=self.maker.format or "numpy")

        def shapes_of(size: int) -> Shapes:
            if collate := options.get("batch_fn"):  # Grain's, which may pad.
                return maker.describe(collate([maker.make(self.item)] * size))
            return stacked(self.item, size)

        batches = replace(self, count=count, item=shapes_of(batch_size), maker=maker, last=None)
        if count is None or not rest or drop_remainder or options.get("drop_last_batch"):
            return batches
        return replace(
            batches, count=count + 1, last=shapes_of(rest), last_at=range(count, sys.maxsize, count + 1)
        )

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> "_Iterator":
        return iter(self.batch(batch_size, drop_last_batch))

    def as_numpy_iterator(self) -> "_Iterator":
        return iter(self)

    def unbatch(self) -> Self:
        size, item = _unstacked(self.item)
        return replace(self, count=self.count and self.count * size, item=item, last=None)

    def repeat(self, count: int | None = None, num_epochs: int | None = None) -> Self:
        times = num_epochs or count
        return replace(self, count=self.count * times if self.count and times and times > 0 else None)

    def take(self, count: int) -> Self:
        if count < 0 or (self.count is not None and count >= self.count):
            return self
        return replace(self, count=count, last=self.last if count > self.last_at.start else None)

    def skip(self, count: int) -> Self:
        last_at = range(self.last_at.start - count, self.last_at.stop, self.last_at.step)
        return replace(self, count=self.count and max(0, self.count - count), last_at=last_at)

    def select(self, indices: Sequence[int], **options: object) -> Self:
        return replace(self, count=len(indices))

    def shard(self, num_shards: int, index: int, **options: object) -> Self:
        return replace(self, count=self.count and len(range(index, self.count, num_shards)))

    def train_test_split(self, test_size: float = 0.25, **options: object) -> "Splits":
        count = int(test_size) if test_size >= 1 else -int(-test_size * len(self) // 1)
        return Splits(train=self.skip(count), test=self.take(count))

    def cardinality(self) -> object:
        return sys.modules["tensorflow"].constant(-1 if self.count is None else self.count, "int64")

    num_rows = property(__len__)

    @property
    def column_names(self) -> list[str]:
        return list(self.item)

    @property
    def features(self) -> dict[str, Shapes]:
        return dict(self.item)

    def select_columns(self, names: str | Sequence[str]) -> Self:
        names = [names] if isinstance(names, str) else names
        return self._with_items(lambda item: {name: item[name] for name in names})

    def remove_columns(self, names: str | Sequence[str]) -> Self:
        names = [names] if isinstance(names, str) else names
        return self.select_columns([name for name in self.item if name not in names])

    def rename_column(self, old: str, new: str) -> Self:
        return self._with_items(lambda item: {new if key == old else key: each for key, each in item.items()})

    def with_format(self, type: str | None = None, columns: Sequence[str] = (), **options: object) -> Self:
        return replace(
            self.select_columns(columns) if columns else self, maker=replace(self.maker, format=type)
        )

    def with_transform(self, transform: Function, **options: object) -> Self:
        return replace(self, maker=replace(self.maker, transform=transform))

    def set_format(self, *args: Any, **options: Any) -> None:
        vars(self).update(vars(self.with_format(*args, **options)))

    def set_transform(self, transform: Function, **options: object) -> None:
        self.maker = replace(self.maker, transform=transform)


def _repeated(value: object, count: int) -> object:
    """Return a column of `count` values like this one."""
    if isinstance(value, np.ndarray | jax.Array):
        return np.repeat(value[None], count, axis=0)
    return [value] * count


class _Iterator(Iterator[object]):
    """An iterator that says how many items it has left, so that a loop over it has a length."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._taken = 0

    def __next__(self) -> object:
        if self._taken == self._rows.count:
            raise StopIteration
        self._taken += 1
        return self._rows[self._taken - 1]

    next = __next__

    def __length_hint__(self) -> int:
        return NotImplemented if self._rows.count is None else self._rows.count - self._taken


class Splits(dict[str, Rows]):
    """A data set's splits. A method applies to each, as in Hugging Face's `DatasetDict`."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        members = {split: getattr(rows, name) for split, rows in self.items()}
        if not all(map(callable, members.values())):
            return members
        return lambda *args, **kwargs: Splits({key: call(*args, **kwargs) for key, call in members.items()})

    def select_split(self, split: Any) -> Any:
        """Return what a `split` argument asks for, as "train[:90%]+test" or a list of such."""
        if not isinstance(split, str):
            return self if split is None else _map_leaves(self.select_split, split)
        parts = []
        for name, start, stop in re.findall(r"([\w.-]+)(?:\[([^:]*):([^]]*)\])?", split):
            if name not in self:
                raise KeyError(f"--data declares the splits {', '.join(self)}, and not {name}.")
            rows = self[name]
            if rows.count is None:
                return rows
            bounds = (_position(bound, len(rows)) for bound in (start, stop))
            parts.append(len(range(len(rows))[slice(*bounds)]))
        return replace(rows, count=sum(parts))


def _position(bound: str, length: int) -> int | None:
    if bound.endswith("%"):
        return round(float(bound[:-1]) * length / 100)
    return int(bound) if bound.strip() else None
