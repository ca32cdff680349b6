"""Hands the context, the simulator and the recorder down to child processes, leaving `os.environ` alone.

A child takes these up before its main module is imported: from multiprocessing's
preparation data, or from `boot/sitecustomize.py` when it is started by `subprocess`.
"""

import functools
import importlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, cast

from jaxplace._errors import PlaceError
from jaxplace._runtime import stack
from jaxplace._runtime.context import EMPTY, Context, Request, current
from jaxplace._runtime.patches import Patch, apply, apply_when_imported, once, when_imported

LOKY = ("joblib.externals.loky", "loky")
SCOPE = "jaxplace._place.workers"
DRY_RUN = "jaxplace._dry_run.startup"
_BOOT_FOLDER = os.path.join(os.path.dirname(__file__), "boot")

Method = Callable[..., object]


class Inheritance(NamedTuple):
    """Something that a child inherits, by calling `module.inherit(value)`. The value travels as JSON."""

    module: str
    value: object  # Whatever that module's `inherit` takes.
    needs_jax: bool = False  # Then the call waits until the child imports JAX.
    variables: Mapping[str, str] = {}  # These also reach an interpreter that has no jaxplace.
    passes_on: bool = False  # To the child's own children, even if it never imports JAX.


REPAIR = Inheritance("jaxplace._repair", None, needs_jax=True, passes_on=True)

inherited: dict[str, Inheritance] = {}
_sources: dict[str, Callable[[], Inheritance | None]] = {}


def hand_down(module: str, describe: Callable[[], Inheritance | None]) -> None:
    """Give each later child `describe()`. Until this is called, children get what this process got."""
    _sources[module] = describe
    install()


def take_up(parts: Iterable[Iterable[object]]) -> None:
    """Have this process inherit these parts, each of which may be a `Inheritance` or its fields from JSON."""
    for part in (Inheritance(*cast(Inheritance, fields)) for fields in parts):
        if part.module.startswith("jaxplace."):
            os.environ.update(part.variables)
            if part.passes_on:
                inherited[part.module] = part
                install()
            if part.needs_jax:
                when_imported("jax", functools.partial(_deliver, part))
            else:
                _deliver(part)


def _deliver(part: Inheritance, jax: object = None) -> None:
    importlib.import_module(part.module).inherit(part.value)


def inherit(request: tuple[str, str, int, str]) -> None:
    """Remember the `jax.default_device` block in which the parent started this process."""
    device, file, line, function = request
    current.set(current.get()._replace(requests=(Request(device, stack.at(file, line, function)),)))


def environment(base: Mapping[str, str], parts: list[Inheritance]) -> dict[str, str]:
    """Return `base` with the variables that make a Python interpreter take up `parts` as it starts."""
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in base.items()}
    env["JAXPLACE_INHERIT"] = json.dumps(parts)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT_FOLDER, env.get("PYTHONPATH")]))
    for part in parts:
        env.update(part.variables)
    return env


class Task:
    """A function for a process pool that runs in the context that it was submitted from."""

    def __init__(self, function: Method) -> None:
        context = current.get()
        self._function = function
        self._requests = context.requests
        self._scope = context.scope.for_process() if context.scope else None

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope = self._scope() if self._scope else None
        return Context(scope, self._requests).run(self._function, *args, **kwargs)


@once
def install() -> None:
    """Patch `subprocess`, `os.system` and `multiprocessing` to hand each new child its parts."""
    _sources[__name__] = _describe_request
    apply([Patch(subprocess.Popen, "__init__", _wrap_popen)])
    if os.name == "posix":
        apply([Patch(os, "system", _wrap_system)])
    for spawn in ("multiprocessing.spawn", *(f"{loky}.backend.spawn" for loky in LOKY)):
        apply_when_imported(spawn, lambda module: [Patch(module, "get_preparation_data", _wrap_preparation)])


def _describe_request() -> Inheritance | None:
    request = current.get().request
    return request and Inheritance(__name__, (request.device, *request.site[:3]))


def _parts_for_child() -> list[Inheritance]:
    """Return everything that a child started now should inherit."""
    parts = inherited | {module: describe() for module, describe in list(_sources.items())}
    # A dry run needs the stand-in. The scope goes last, as resolving it may start the backends.
    return sorted(
        filter(None, parts.values()), key=lambda part: (part.module == SCOPE, part.module == DRY_RUN)
    )


class _Preparation:
    """Unpickling this, which a spawned child does before anything else, configures the child."""

    def __init__(self, parts: list[Inheritance]) -> None:
        self._parts = json.loads(json.dumps(parts))  # So that `inherit` gets the same by either route.

    def __reduce__(self) -> tuple[object, ...]:
        return take_up, (self._parts,)


def _wrap_preparation(original: Callable[..., dict[str, object]]) -> Method:
    """Add the child's parts to the data that `multiprocessing` sends to a spawned child."""

    def get_preparation_data(*args: object, **kwargs: object) -> dict[str, object]:
        data = original(*args, **kwargs)
        if sys._getframe(1).f_globals["__name__"] == "multiprocessing.forkserver":
            # Python 3.14's server imports the main module, with no inheritance, and all workers are forks of
            # it. Left to them, each imports it after taking up its own.
            data.pop("init_main_from_path", None)
        if parts := _parts_for_child():
            data["jaxplace"] = _Preparation(parts)
        return data

    return get_preparation_data


def _with_own_parts(env: Mapping[str, str] | None, parts: list[Inheritance]) -> list[Inheritance]:
    """Return `parts` behind those that `fit` or `run` has put in `env`, whose own parent may simulate."""
    asked = env.get("JAXPLACE_INHERIT") if env else None
    if not asked or asked == os.environ.get("JAXPLACE_INHERIT"):
        return parts
    own = [Inheritance(*fields) for fields in json.loads(asked)]
    return own + [part for part in parts if all(part.module != other.module for other in own)]


def _wrap_popen(original: Method) -> Method:
    """Add the child's parts to the environment of each new subprocess."""
    env_position = 9  # Among the arguments that follow `args`.

    def init(process: object, args: object, *rest: object, **kwargs: object) -> None:
        try:
            parts = _parts_for_child()
        except PlaceError:
            if isinstance(args, list | tuple) and args and args[0] == sys.executable:
                vars(process)["_child_created"] = False  # Popen.__del__ reads it.
                raise
            parts = EMPTY.run(_parts_for_child)  # A program such as `git` has no use for the scope.
        if parts:
            positional = len(rest) > env_position
            given = cast("Mapping[str, str] | None", rest[env_position] if positional else kwargs.get("env"))
            base = os.environ if given is None else given
            env = environment(base, _with_own_parts(given, parts))
            if positional:
                rest = (*rest[:env_position], env, *rest[env_position + 1 :])
            else:
                kwargs["env"] = env
        original(process, args, *rest, **kwargs)

    return init


def _wrap_system(original: Callable[[str], int]) -> Method:
    """Have the shell of `os.system` export the child's parts before it runs the command."""

    def system(command: str) -> int:
        try:
            parts = _parts_for_child()
        except PlaceError:
            parts = EMPTY.run(_parts_for_child)
        if not parts:
            return original(command)
        added = environment(os.environ, parts).items() - os.environ.items()
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in added)
        return original(exports + os.fsdecode(command))

    return system
