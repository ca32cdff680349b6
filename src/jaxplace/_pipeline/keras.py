"""Lets Keras's `fit`, `evaluate` and `predict` take a pipeline over a `PyDataset`.

Keras fetches each batch by its index, from threads or workers that it starts itself, outside any scope. So
the dataset has to bring the scope along.
"""

import functools
import multiprocessing.context
import sys
from collections.abc import Callable
from typing import Any

from jaxplace._jax.types import PyTree
from jaxplace._pipeline.delivery import Delivery
from jaxplace._place import workers
from jaxplace._place.on import on


def is_dataset(source: object) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(source, keras.utils.PyDataset)


class Batches:
    """A `PyDataset`'s methods, run in a scope. Batches come as NumPy arrays, since Keras places them."""

    _source: Any
    _block: on

    def __getitem__(self, index: int) -> PyTree:
        with self._block:
            delivery = Delivery(None, copy=False)
            return delivery.deliver(delivery.prepare(self._source[index]))

    def on_epoch_begin(self) -> None:
        self._block(self._source.on_epoch_begin)()

    def on_epoch_end(self) -> None:
        self._block(self._source.on_epoch_end)()

    num_batches = property(lambda self: self._source.num_batches)
    workers = property(lambda self: self._source.workers)
    use_multiprocessing = property(lambda self: self._source.use_multiprocessing)
    max_queue_size = property(lambda self: self._source.max_queue_size)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
        """A new worker takes up the scope first, as the dataset may hold arrays."""
        is_for_new_worker = multiprocessing.context.get_spawning_popen() is not None
        scope = self._block(workers.describe_scope)() if is_for_new_worker else None
        return _arrive, (scope and scope.value,), {"_source": self._source, "_block": self._block}


def _arrive(scope: workers.Description | None) -> Batches:
    if scope is not None:
        workers.inherit(scope)
    return Batches()


@functools.cache
def as_dataset(pipeline: type) -> type:
    """Keras goes by the class. It is not imported unless the program has done so."""
    return type("KerasPipeline", (pipeline, Batches, sys.modules["keras"].utils.PyDataset), {})
