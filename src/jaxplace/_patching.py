"""The one way in which jaxplace changes other people's code.

A replacement wraps whatever was there before, and must do nothing when jaxplace is not in use:
if someone else has patched on top of it, it cannot be taken out again.
"""

import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Undo = Callable[[], None]


def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Undo:
    """Replace `owner.name` with `wrap(owner.name)`, and return a function that puts it back."""
    original = inspect.getattr_static(owner, name)
    inherited = name not in vars(owner)
    replacement = wrap(original)
    if isinstance(replacement, FunctionType) and isinstance(original, FunctionType):
        functools.update_wrapper(replacement, original)
    setattr(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is not replacement:
            return
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return undo


def once(install: Callable[[], None]) -> Callable[[], None]:
    """Make `install` run on the first call only. Other threads wait until it has finished."""
    lock = threading.RLock()
    started = finished = False

    @functools.wraps(install)
    def ensure() -> None:
        nonlocal started, finished
        if finished:
            return
        with lock:
            if started:
                return
            started = True
            try:
                install()
                finished = True
            finally:
                started = finished

    return ensure


class _Importing(threading.local):
    def __init__(self) -> None:
        self.searching = False
        self.our_modules = 0
        self.finished: list[ModuleType] = []


class _ImportWatcher:
    """An import finder that runs callbacks straight after a module has been executed.

    Callbacks import our own modules, so they are held back while one of those is half imported.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._thread = _Importing()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        wanted = name in self.waiting or ("jax" in self.waiting and name.startswith("jaxplace."))
        if not wanted or self._thread.searching:
            return None
        self._thread.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._thread.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        thread, ours = self._thread, module.__name__.startswith("jaxplace.")
        thread.our_modules += ours
        try:
            loader.exec_module(module)
        finally:
            thread.our_modules -= ours
        thread.finished.append(module)
        while thread.finished and not thread.our_modules:
            finished = thread.finished.pop(0)
            for callback in self.waiting.pop(finished.__name__, ()):
                callback(finished)


class _NotifyingLoader:
    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.execute(self._loader, module)


_watcher = _ImportWatcher()


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback(module)` now if `name` is imported, or else as soon as the program imports it.

    Importing JAX ourselves would freeze its environment variables before the program has set them.
    """
    if name in sys.modules:
        callback(importlib.import_module(name))  # Waits, if another thread is still importing it.
        return
    _watcher.waiting.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
