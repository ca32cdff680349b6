"""Defines the record: a few 32-bit words that say which check of a program failed first, and how.

    [code, *positions in the enclosing loops and shards, failed elements, *first bad index, *values]

Code 0 means that all held, and code k names the k-th `Layout`. Messages and lines stay on the host, so
the compiled program does not depend on them.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplace._checks.message import Failure, Site
from jaxplace._types import DType, HostArray, Shaped

WORD = np.uint32
_SMALL_PREDICATE = 256  # Up to this size, searching a predicate costs less than a branch around the search.


@dataclass(frozen=True, eq=False)
class Layout:
    """Says how to read the record of one check."""

    site: Site
    enclosing: tuple[str, ...]  # The labels of the loops and `shard_map`s around the check.
    lanes: int  # How many of the predicate's leading axes are those of a `vmap`.
    shape: tuple[int, ...]  # Of the predicate.
    values: tuple[tuple[tuple[int, ...], DType], ...]  # The shape and dtype of each one that is reported.

    @classmethod
    def of(
        cls, operands: Sequence[Shaped], site: Site, lanes: int, enclosing: tuple[str, ...] = ()
    ) -> "Layout":
        """Return the layout for a check of these operands: a predicate, then the values to report."""
        ok, *values = operands
        reported = []
        for value in values:
            # One element is reported of a value with the predicate's shape, and one lane of any other.
            shape = () if value.shape == ok.shape else value.shape[lanes:]
            reported.append((shape, value.dtype))
        return cls(site, enclosing, lanes, ok.shape, tuple(reported))

    @property
    def width(self) -> int:
        """The number of words in the record."""
        values = sum(_word_count(*value) for value in self.values)
        return 2 + len(self.enclosing) + len(self.shape) + values

    def read(self, words: HostArray) -> Failure:
        """Decode a record that holds a failure of this check."""
        sizes = [1, len(self.enclosing), 1, self.lanes, len(self.shape) - self.lanes]
        sizes += [_word_count(*value) for value in self.values]
        _, positions, failed, lane, index, *values, _ = np.split(words, np.cumsum(sizes))
        return Failure(
            self.site,
            tuple(zip(self.enclosing, positions.tolist(), strict=True)),
            tuple(lane.tolist()),
            tuple(index.tolist()),
            failed.item(),
            math.prod(self.shape),
            tuple(
                part.view(_widened(dtype)).astype(dtype).reshape(shape)
                for part, (shape, dtype) in zip(values, self.values, strict=True)
            ),
        )


@jax.tree_util.register_pytree_node_class
class Record:
    """A program's words on the device, with the layouts that its codes stand for."""

    __slots__ = ("layouts", "words")

    def __init__(self, words: jax.Array, layouts: tuple[Layout, ...]) -> None:
        self.words = words
        self.layouts = layouts

    def tree_flatten(self) -> tuple[tuple[jax.Array], tuple[Layout, ...]]:
        return (self.words,), self.layouts

    @classmethod
    def tree_unflatten(cls, layouts: tuple[Layout, ...], children: Sequence[jax.Array]) -> "Record":
        return cls(children[0], layouts)


@functools.partial(jax.jit, static_argnames=("lanes", "depth", "width"))
def check(*operands: jax.Array, lanes: int, depth: int, width: int) -> jax.Array:
    """Return one check's record, with code 1, and positions of zero for the enclosing loops to fill in.

    Nothing here depends on the site, so checks of one shape are traced and compiled once between them.
    """

    def search(ok: jax.Array, *values: jax.Array) -> jax.Array:
        failed, found = _first_failure(ok, values, lanes)
        words = jnp.concatenate([failed.astype(WORD)[None], np.zeros(depth, WORD), *found])
        return jnp.pad(words, (0, width - words.size))

    def search_if_failed(ok: jax.Array, *values: jax.Array) -> jax.Array:
        # XLA reduces a pair in one vectorised loop, several times faster than it does `ok.all()`.
        pair = lax.reduce((ok, ok), (True, True), lambda a, b: (a[0] & b[0], a[1] & b[1]), range(ok.ndim))
        words: jax.Array = lax.cond(pair[0] & pair[1], blank, search, ok, *values)
        return words

    def blank(*operands: jax.Array) -> jax.Array:
        axes = set().union(*(jax.typeof(x).mat.varying for x in operands))
        return varying(jnp.zeros(width, WORD), tuple(axes))

    if operands[0].size <= _SMALL_PREDICATE:
        return search(*operands)
    # The search is slow on a CPU, and one fused pass on a GPU, where it is a branch that would stall.
    words: jax.Array = lax.platform_dependent(*operands, cpu=search_if_failed, default=search)
    return words


def earliest_of(records: Sequence[jax.Array], factors: Sequence[int]) -> jax.Array:
    """Return the first of the records that holds a failure, with its code multiplied by its factor."""
    scales = np.ones((len(records), records[0].size), WORD)
    scales[:, 0] = factors
    if len(records) == 1:
        return jnp.multiply(records[0], scales[0])
    return earliest_row(jnp.stack(records) * scales)[0]


def earliest(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return the first record if it holds a failure, and otherwise the second."""
    return jnp.where(first[0] != 0, first, second)


def at_position(words: jax.Array, position: jax.Array, depth: int) -> jax.Array:
    """Return the record with `position` written in for the enclosing loop at `depth`."""
    return jnp.where(np.arange(words.size) == 1 + depth, position.astype(WORD), words)


def earliest_row(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the first row that holds a failure, and its number."""
    numbers = lax.iota(WORD, len(rows))
    first = jnp.where(rows[:, 0] != 0, numbers, WORD(len(rows))).min()
    return jnp.where((numbers == first)[:, None], rows, WORD(0)).max(axis=0), first


def varying(x: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """Return `x`, typed as differing along these `shard_map` axes."""
    missing = tuple(axis for axis in axes if axis not in jax.typeof(x).mat.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def _first_failure(
    ok: jax.Array, values: Sequence[jax.Array], lanes: int
) -> tuple[jax.Array, list[jax.Array]]:
    """Return whether `ok` fails, and the words that say where and with what values.

    This uses only reductions, because indexing a sharded array would gather its shards.
    """
    elementwise = [x for x in values if x.shape == ok.shape]
    index = [lax.broadcasted_iota(WORD, ok.shape, axis) for axis in range(ok.ndim)]
    columns = [~ok, (~ok).astype(WORD), *index, *elementwise]
    if ok.ndim:
        columns = _reduce_to_first(columns, ok.ndim)
    failed, count, *rest = columns
    index = rest[: ok.ndim]
    picked = iter(rest[ok.ndim :])
    found = [count[None], *(i[None] for i in index)]
    for x in values:
        if x.shape == ok.shape:
            found.append(_words(next(picked)).ravel())
        else:
            found.append(_whole(x, index[:lanes]))
    return failed, found


def _reduce_to_first(columns: list[jax.Array], ndim: int) -> list[jax.Array]:
    """Reduce `[failed, count, *index, *values]` to any failure, their count, and the first one's rest."""

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        before = a[0]
        for i, j in reversed(list(zip(a[2 : 2 + ndim], b[2 : 2 + ndim], strict=True))):
            before = (i < j) | ((i == j) & before)
        take_a = a[0] & (before | ~b[0])
        return [
            a[0] | b[0],
            a[1] + b[1],
            *(lax.select(take_a, *pair) for pair in zip(a[2:], b[2:], strict=True)),
        ]

    # lax.reduce wants operands of one sharding, which is what a select between them gives.
    everywhere = functools.reduce(jnp.logical_and, (jnp.ones_like(x, bool) for x in columns))
    columns = [jnp.where(everywhere, x, jnp.zeros((), x.dtype)) for x in columns]
    return list(lax.reduce(columns, [np.zeros((), x.dtype) for x in columns], combine, range(ndim)))


def _whole(x: jax.Array, lane: Sequence[jax.Array]) -> jax.Array:
    """Return all the words of a small value, in one lane. No axis of `x` survives, nor its sharding."""
    words = _words(x)
    for i in lane:
        words = jnp.where(lax.broadcasted_iota(WORD, words.shape, 0) == i, words, WORD(0)).max(axis=0)
    if words.size <= 1:
        return words.ravel()
    places = np.arange(words.size).reshape(*words.shape, 1) == np.arange(words.size)
    return jnp.where(places, words[..., None], WORD(0)).max(axis=tuple(range(words.ndim)))


def _widened(dtype: DType) -> DType:
    """Return the narrowest type of whole words that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else np.dtype(np.int32)


def _word_count(shape: tuple[int, ...], dtype: DType) -> int:
    return math.prod(shape) * int(_widened(dtype).itemsize) // 4


def _words(x: jax.Array) -> jax.Array:
    """Return the bits of `x` as words."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1)
    return lax.bitcast_convert_type(lax.convert_element_type(x, _widened(x.dtype)), WORD)
