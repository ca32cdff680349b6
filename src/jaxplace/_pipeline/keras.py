"""Lets Keras's `fit`, `evaluate` and `predict` take a pipeline over a `PyDataset`.

Keras fetches each batch by its index, from threads or workers that it starts itself, outside any scope. So
the dataset has to bring the scope along.
"""

import functools
import multiprocessing.context
from collections.abc import Callable
from typing import Protocol

from jaxplace._pipeline.delivery import Delivery
from jaxplace._place import workers
from jaxplace._place.on import on
from jaxplace._types import PyTree

_AS_NUMPY = Delivery(None, copy=False)


def dataset_class(source: object) -> type | None:
    """Return Keras's `PyDataset` class if `source` is one. Keras is never imported for this."""
    bases = (base for base in type(source).__mro__ if base.__module__.startswith("keras."))
    return next((base for base in bases if base.__name__ == "PyDataset"), None)


class _PyDataset(Protocol):
    """The methods of Keras's `PyDataset` that run the user's code."""

    def __getitem__(self, index: int) -> PyTree: ...
    def on_epoch_begin(self) -> None: ...
    def on_epoch_end(self) -> None: ...


class Batches:
    """A `PyDataset`'s methods, run in a scope. Batches come as NumPy arrays, since Keras places them."""

    _source: _PyDataset
    _block: on

    def __getitem__(self, index: int) -> PyTree:
        with self._block:
            batch, _ = _AS_NUMPY.deliver(_AS_NUMPY.prepare(self._source[index]))
        return batch

    def on_epoch_begin(self) -> None:
        self._block(self._source.on_epoch_begin)()

    def on_epoch_end(self) -> None:
        self._block(self._source.on_epoch_end)()

    num_batches = property(lambda self: self._source.num_batches)
    workers = property(lambda self: self._source.workers)
    use_multiprocessing = property(lambda self: self._source.use_multiprocessing)
    max_queue_size = property(lambda self: self._source.max_queue_size)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
        """Pickle so that a new worker takes up the scope first, as the dataset may hold arrays."""
        is_for_new_worker = multiprocessing.context.get_spawning_popen() is not None
        scope = self._block(workers.describe_scope)() if is_for_new_worker else None
        return _unpickle, (scope and scope.value,), {"_source": self._source, "_block": self._block}


def _unpickle(scope: workers.Description | None) -> Batches:
    if scope is not None:
        workers.inherit(scope)
    return Batches()


@functools.cache
def as_dataset(pipeline: type, dataset: type) -> type:
    """Return a subclass of `pipeline` that is also a `PyDataset`, as Keras tests with `isinstance`."""
    return type("KerasPipeline", (pipeline, Batches, dataset), {})
