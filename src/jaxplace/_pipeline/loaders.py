"""Adapts each kind of loader to one interface. No adapter imports a library that the program has not."""

import copy
import sys
from collections.abc import Iterator
from typing import Any, Protocol, cast


class _TorchWorkers(Protocol):
    def _shutdown_workers(self) -> None: ...


class _TorchDataLoader(Protocol):
    """The attributes of PyTorch's `DataLoader` that are used here."""

    dataset: object
    collate_fn: object
    num_workers: int
    persistent_workers: bool
    _iterator: _TorchWorkers | None


class Loader:
    """One pass over any iterable. Every method is called inside the pipeline's scope."""

    state_is_grains = False  # Whether the iterator is a `grain.DatasetIterator`.

    def __init__(self, source: Any) -> None:
        self.source = source
        self.iterator: Any = None

    @staticmethod
    def reuses_buffers(source: object) -> bool:
        """Return whether the source may refill an array that it has just yielded, as a generator can."""
        return True

    def open(self) -> None:
        self.iterator = iter(self.source)

    def fetch(self) -> object:
        return next(self.iterator)

    def has_state(self) -> bool:
        return hasattr(self.iterator, "get_state") and hasattr(self.iterator, "set_state")

    def get_state(self) -> object:
        return copy.deepcopy(self.iterator.get_state())

    def set_state(self, state: object) -> None:
        if self.iterator is None:
            if isinstance(self.source, Iterator):
                raise ValueError("The source is an iterator, and has been closed. Pass the dataset itself.")
            self.open()
        self.iterator.set_state(state)

    def close(self) -> None:
        iterator = self.iterator
        self.iterator = None
        self._shut_down(iterator)

    def _shut_down(self, iterator: object) -> None:
        if hasattr(iterator, "close"):
            iterator.close()

    @staticmethod
    def release(source: object) -> None:
        """End whatever the source keeps running between passes."""


class GrainLoader(Loader):
    """A pass over one of Grain's datasets, or its `DataLoader`."""

    @staticmethod
    def reuses_buffers(source: object) -> bool:
        return False

    def open(self) -> None:
        super().open()
        self.state_is_grains = isinstance(self.iterator, sys.modules["grain"].DatasetIterator)

    def _shut_down(self, iterator: object) -> None:
        # DataLoader's iterator has no close(), and a traceback may keep it from being collected.
        if not hasattr(iterator, "close"):
            iterator = getattr(iterator, "_iterator", None)
        super()._shut_down(iterator)


class StateDictLoader(Loader):
    """A pass over one of Hugging Face's iterable datasets, which keep their position on the dataset."""

    @staticmethod
    def reuses_buffers(source: object) -> bool:
        return False

    def has_state(self) -> bool:
        return hasattr(self.source, "state_dict")

    def get_state(self) -> object:
        return self.source.state_dict()

    def set_state(self, state: object) -> None:
        self.close()
        self.source.load_state_dict(state)
        self.open()


class TorchLoader(StateDictLoader):
    """A pass over PyTorch's `DataLoader`. Only torchdata's subclass of it has a state."""

    @staticmethod
    def reuses_buffers(source: object) -> bool:
        loader = cast(_TorchDataLoader, source)
        data = sys.modules["torch.utils.data"]
        stacked = loader.collate_fn is data.default_collate
        return isinstance(loader.dataset, data.IterableDataset) and not loader.num_workers and not stacked

    def _shut_down(self, iterator: object) -> None:
        if not self.source.persistent_workers and hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()

    @staticmethod
    def release(source: object) -> None:
        loader = cast(_TorchDataLoader, source)
        if loader.persistent_workers and loader._iterator is not None:
            loader._iterator._shutdown_workers()
            loader._iterator = None


def adapter_for(source: object) -> type[Loader]:
    """Return the adapter for a source, going by the modules of its classes."""
    modules = {kind.__module__ for kind in type(source).__mro__}
    if any(module.startswith("grain.") for module in modules):
        return GrainLoader
    if "torch.utils.data.dataloader" in modules and hasattr(source, "persistent_workers"):
        return TorchLoader
    if "datasets.iterable_dataset" in modules:
        return StateDictLoader
    return Loader
