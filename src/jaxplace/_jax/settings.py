"""JAX's thread-local settings: the default device, the mesh, and those that change results."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import jax
from jax.sharding import Mesh

from jaxplace._jax import private
from jaxplace._jax.private import Wrapped
from jaxplace._jax.types import Device, Internal
from jaxplace._runtime import patches

_RESULT_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)

_states = private.lookup("config", "config_states")
_unset = private.lookup("config", "config_ext.unset")
device_state = private.lookup("config", "default_device")
_meshes = "mesh" if hasattr(private.lookup("mesh"), "device_context") else "config"  # Moved after 0.10.
mesh_state = private.lookup(_meshes, "device_context")
_abstract_mesh = private.lookup(_meshes, "abstract_mesh_context_manager")
_no_mesh = private.lookup("mesh", "empty_concrete_mesh")
_no_abstract_mesh = private.lookup("mesh", "empty_abstract_mesh")

PLACEMENT = 3
_saved_states = [
    device_state,
    mesh_state,
    _abstract_mesh,
    *(_states[n] for n in _RESULT_SETTINGS if n in _states),
]

Saved = list[tuple[Internal, object]]


def enter(device: Device, mesh: Mesh | None = None, settings: Mapping[str, object] | None = None) -> Saved:
    """Make this thread compute on `device`, or on `mesh`. Returns what `restore` needs."""
    saved = [(device_state, device_state.swap_local(device)), *enter_mesh(mesh)]
    if settings:
        saved += [(_states[name], _states[name].swap_local(value)) for name, value in settings.items()]
    return saved


def enter_mesh(mesh: Mesh | None) -> Saved:
    """A mesh from `jax.set_mesh` overrides the default device, so a scope has to replace it, even by None."""
    if mesh is None and mesh_state.value in (None, _no_mesh):
        return []
    abstract = _no_abstract_mesh if mesh is None else mesh.abstract_mesh
    return [
        (mesh_state, mesh_state.swap_local(_no_mesh if mesh is None else mesh)),
        (_abstract_mesh, _abstract_mesh.swap_local(abstract)),
    ]


def save() -> Saved:
    """This thread's settings. The first `PLACEMENT` say where work runs, and the rest change results."""
    return [(state, state.get_local()) for state in _saved_states]


def restore(saved: Saved) -> None:
    for state, value in saved:
        state.set_local(value)


def result_settings() -> dict[str, object]:
    """The settings that change results and that this thread has overridden."""
    local = {name: _states[name].get_local() for name in _RESULT_SETTINGS if name in _states}
    return {name: value for name, value in local.items() if value is not _unset}


def set_for_process(device: Device, settings: Mapping[str, object]) -> None:
    for name, value in {**settings, "jax_default_device": device}.items():
        jax.config.update(name, value)


def default_device() -> Device:
    """The device or platform name that this thread, or else the process, was told to use."""
    return device_state.value


def thread_default_device() -> Device:
    local = device_state.get_local()
    return None if local is _unset else local


def follow_default_device(on_enter: Callable[[Device], Callable[[], object]]) -> ExitStack:
    """Call `on_enter(value)` when a `jax.default_device` block begins, and its result when that ends."""
    open_blocks: dict[int, list[Callable[[], object]]] = {}
    following = True

    def wrap_enter(original: Wrapped) -> Wrapped:
        def enter_block(manager: Internal) -> None:
            if following and manager.state is device_state:
                open_blocks.setdefault(id(manager), []).append(on_enter(manager.new_val))
            original(manager)

        return enter_block

    def wrap_exit(original: Wrapped) -> Wrapped:
        def exit_block(manager: Internal, *error: object) -> None:
            original(manager, *error)
            if open_blocks and (entries := open_blocks.get(id(manager))):
                entries.pop()()
                if not entries:
                    del open_blocks[id(manager)]
                if not following and not open_blocks:
                    installed.close()

        return exit_block

    def stop() -> None:
        nonlocal following
        following = False
        if not open_blocks:  # Otherwise the last open block does it.
            installed.close()

    wraps = {"__enter__": wrap_enter, "__exit__": wrap_exit}
    installed = patches.apply(
        private.patch("config", f"StateContextManager.{n}", w) for n, w in wraps.items()
    )
    stopper = ExitStack()
    stopper.callback(stop)
    return stopper
