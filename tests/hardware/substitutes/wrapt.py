"""All that jaxplace needs of wrapt, for `make gpu` on a machine that lacks it and has no network."""

import importlib.util
import sys

_waiting = {}


class _Finder:
    def find_spec(self, name, path, target=None):
        hooks = _waiting.pop(name, None)
        spec = hooks and importlib.util.find_spec(name)
        if spec:
            spec.loader = _Loader(spec.loader, hooks)
        return spec or None


class _Loader:
    def __init__(self, loader, hooks):
        self._loader, self._hooks = loader, hooks

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        self._loader.exec_module(module)
        for hook in self._hooks:
            hook(module)


def register_post_import_hook(hook, name):
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(hook)


sys.meta_path.insert(0, _Finder())
