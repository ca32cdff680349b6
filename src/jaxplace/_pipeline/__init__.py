"""Defines `pipeline`, which runs a loader in one place and delivers its batches to another.

A scope is entered around each call into the loader, and never around the body of the consumer's loop. The
loader itself is left as it is, since rewriting it would change its random stream. `loaders` adapts each kind,
`prefetch` runs it ahead in a thread, and `delivery` moves each batch.
"""

import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, Self, TypeVar

from jaxplace._pipeline import keras, loaders
from jaxplace._pipeline.delivery import Delivery
from jaxplace._pipeline.iterator import PipelineIterator
from jaxplace._place.on import on as _on
from jaxplace._place.places import Place
from jaxplace._runtime import context, stack
from jaxplace._types import PyTree

T = TypeVar("T")


class Pipeline(Generic[T]):
    """What `pipeline` returns. Each `iter()` is a new pass over the source, with its own state.

    A source that is itself an iterator, such as a generator, has one pass, which each `iter()` continues.
    """

    def __init__(self, source: Iterable[T], on: Place, to: PyTree, prefetch: int) -> None:
        self._source = source
        self._block = _on(on)
        self._prefetch = prefetch
        self._loader = loaders.adapter_for(source)
        with self._block:  # An absent place is an error now, and not at the first batch.
            self._delivery = Delivery(to, copy=self._loader.reuses_buffers(source))
        self._site = stack.here()
        self._iterators: weakref.WeakSet[PipelineIterator[T]] = weakref.WeakSet()
        self._paused: PipelineIterator[T] | None = None

    def __iter__(self) -> PipelineIterator[T]:
        if not isinstance(self._source, Iterator):
            return self._new_pass()
        # An iterator cannot start again, so its one pass goes on, with whatever it has prefetched.
        iterator = next(iter(self._iterators), None) or self._new_pass()
        iterator.when_dropped = self._keep
        self._paused = None
        return iterator

    def _keep(self, paused: PipelineIterator[T]) -> None:
        """Hold on to the one pass of an iterator when the program drops it, for the next `iter()`."""
        self._iterators = weakref.WeakSet([paused])
        self._paused = paused

    def _new_pass(self) -> PipelineIterator[T]:
        with self._block:
            scope = context.capture()._replace(assignment=context.Assignment(self._site))
        iterator = PipelineIterator[T].over(self._loader(self._source), scope, self._delivery, self._prefetch)
        self._iterators.add(iterator)
        return iterator

    def close(self) -> None:
        """End the threads and workers of every pass that is under way. Iterating again starts afresh.

        Examples:
            >>> batches = jaxplace.pipeline([np.ones(8)] * 100)
            >>> iterator = iter(batches)
            >>> batches.close()
            >>> list(iterator)
            []
        """
        for iterator in list(self._iterators):
            iterator.close()
        self._loader.release(self._source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        if not isinstance(self._source, Sized):
            raise TypeError(
                f"This pipeline has no length, because its {type(self._source).__name__} has none."
            )
        return len(self._source)

    def __bool__(self) -> bool:
        return True


def pipeline(
    source: Iterable[T], on: Place = "cpu", to: PyTree = "accelerator", prefetch: int = 2
) -> Pipeline[T]:
    """Run every stage of `source` on `on`, and deliver its batches to `to`. The loop's body is untouched.

    Args:
        source: A Grain dataset or `DataLoader`, a PyTorch `DataLoader`, a Hugging Face dataset, or any
            iterable. Its order and random stream do not change. Over a Keras `PyDataset`, the result
            is one too, for `fit`; Keras then does the prefetching and places the batches.
        on: Where its JAX work runs, in all its threads and workers. With `"cpu"`, no worker opens the
            accelerator.
        to: A place, or a pytree prefix of places. With a sharding that spans hosts, each process's batch is
            its share of a global one. `None` delivers NumPy arrays. Leaves that are not arrays pass through.
        prefetch: How many batches are fetched and transferred ahead. With 0, no thread is started.

    Its iterators have `get_state`, `set_state` and `close`. They close themselves at the end of the data, on
    an error, and when they are dropped, as by `break`.

    Examples:
        >>> images = (jnp.full((8, 8), seed) for seed in range(3))  # Made on the CPU.
        >>> for batch in jaxplace.pipeline(images):
        ...     jaxplace.assert_on(batch, "accelerator")
    """
    if not isinstance(prefetch, int) or isinstance(prefetch, bool) or prefetch < 0:
        raise ValueError(f"prefetch must be a whole number of batches, 0 or more, not {prefetch!r}.")
    if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
        hint = " Call it, and pass what it returns." if callable(source) else ""
        raise TypeError(f"A pipeline's source must be iterable, and {source!r} is not.{hint}")
    dataset = keras.dataset_class(source)
    kind: type[Pipeline[T]] = keras.as_dataset(Pipeline, dataset) if dataset else Pipeline
    return kind(source, on, to, prefetch)
