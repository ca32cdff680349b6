"""Hands the scope, the simulator and the recorder down to child processes, leaving `os.environ` alone.

A child takes up its inheritance before its main module is imported: from multiprocessing's
preparation data, or from `boot/sitecustomize.py` when it is started by `subprocess`.
"""

import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxplace._errors import PlaceError
from jaxplace._patching import once, patch, when_imported
from jaxplace._place.scope import Request, Snapshot, current, requested

LOKY = ("joblib.externals.loky", "loky")
_BOOT_FOLDER = os.path.join(os.path.dirname(__file__), "boot")
_WORKERS = "jaxplace._place.workers"

Inheritance = dict[str, Any]  # For each module of ours, the JSON that its `inherit` function is given.

_bequests: dict[str, Callable[[], Any]] = {}


def bequeath(module: str, describe: Callable[[], Any]) -> None:
    """Have each later child call `module.inherit(describe())`, unless `describe()` gives None."""
    _bequests[module] = describe
    install()


def take_up(inheritance: Inheritance) -> None:
    for module, value in inheritance.items():
        if module.startswith("jaxplace."):
            importlib.import_module(module).inherit(value)


def inherit(request: list[Any]) -> None:
    requested.set(Request(*request))


def environment(base: Mapping[Any, Any], inheritance: Inheritance) -> dict[str, str]:
    """`base`, with what makes a Python interpreter take up `inheritance` as it starts."""
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in base.items()}
    env["JAXPLACE_INHERIT"] = json.dumps(inheritance)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT_FOLDER, env.get("PYTHONPATH")]))
    if _WORKERS in inheritance and inheritance[_WORKERS]["place"].startswith("cpu"):
        env["JAX_PLATFORMS"] = "cpu"  # Also reaches an interpreter that has no jaxplace.
    return env


class Task:
    """A function for a process pool that runs in the scope it was submitted from."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.request = function, requested.get()
        self.scope = importlib.import_module(_WORKERS).describe_scope() if current.get() else None

    @property
    def forgoes_accelerator(self) -> bool:
        return bool(self.scope and self.scope["accelerator"] and self.scope["place"].startswith("cpu"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        snapshot = Snapshot(request=self.request)
        if self.scope is not None:
            from jaxplace._place.on import scope_for

            scope = scope_for(self.scope["place"])
            snapshot = snapshot._replace(scope=scope, settings=self.scope["settings"])
        return snapshot.run(self.function, *args, **kwargs)


@once
def install() -> None:
    for spawn in ("multiprocessing.spawn", *(f"{loky}.backend.spawn" for loky in LOKY)):
        when_imported(spawn, lambda module: patch(module, "get_preparation_data", _wrap_preparation))
    when_imported("subprocess", lambda module: patch(module.Popen, "__init__", _wrap_popen))


def _inheritance() -> Inheritance:
    # The scope goes last, because resolving it may start the backends that the others configure.
    parts = {module: _bequests[module]() for module in sorted(_bequests, key=lambda name: name == _WORKERS)}
    parts[__name__] = requested.get()
    return {module: value for module, value in parts.items() if value is not None}


class _Preparation:
    """Unpickling this, which a spawned child does before anything else, configures the child."""

    def __init__(self, inheritance: Inheritance) -> None:
        self.inheritance = inheritance

    def __reduce__(self) -> tuple[Any, ...]:
        return take_up, (self.inheritance,)


def _wrap_preparation(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
        data = original(*args, **kwargs)
        if inheritance := _inheritance():
            data["jaxplace"] = _Preparation(inheritance)
        return data

    return get_preparation_data


def _wrap_popen(original: Callable[..., None]) -> Callable[..., None]:
    env_position = 9  # Among the arguments that follow `args`.

    def init(process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        try:
            inheritance = _inheritance()
        except PlaceError:
            if isinstance(args, list | tuple) and args and args[0] == sys.executable:
                process._child_created = False  # Popen.__del__ reads it.
                raise
            inheritance = Snapshot().run(_inheritance)  # `git` has no use for a sharding.
        if inheritance:
            positional = len(rest) > env_position
            base = rest[env_position] if positional else kwargs.get("env")
            env = environment(os.environ if base is None else base, inheritance)
            if positional:
                rest = (*rest[:env_position], env, *rest[env_position + 1 :])
            else:
                kwargs["env"] = env
        original(process, args, *rest, **kwargs)

    return init
