"""Reads and sets JAX's thread-local settings: the default device, the mesh, and those that change results."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from jax.sharding import Mesh

from jaxplace._jax import private
from jaxplace._jax.private import Internal, Wrapped
from jaxplace._runtime import patches
from jaxplace._types import Device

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

PLACEMENT = 3  # How many of the saved settings say where work runs. The rest change results.
_saved_states = [
    device_state,
    mesh_state,
    _abstract_mesh,
    *(_states[n] for n in _RESULT_SETTINGS if n in _states),
]

Saved = list[tuple[Internal, object]]  # Settings, each with the value to restore.
DefaultDevice = Device | str | None  # What `jax.default_device` takes: a device, or a platform's name.


def enter(
    device: DefaultDevice, mesh: Mesh | None = None, settings: Mapping[str, object] | None = None
) -> Saved:
    """Make this thread compute on `device`, or on `mesh`. Return what `restore` needs to undo that."""
    saved = [(device_state, device_state.swap_local(device)), *enter_mesh(mesh)]
    if settings:
        saved += [(_states[name], _states[name].swap_local(value)) for name, value in settings.items()]
    return saved


def enter_mesh(mesh: Mesh | None) -> Saved:
    """Set or clear this thread's mesh. One left by `jax.set_mesh` would override the default device."""
    if mesh is not None:
        concrete = mesh
        abstract = mesh.abstract_mesh
    elif mesh_state.value in (None, _no_mesh):
        return []
    else:
        concrete = _no_mesh
        abstract = _no_abstract_mesh
    return [
        (mesh_state, mesh_state.swap_local(concrete)),
        (_abstract_mesh, _abstract_mesh.swap_local(abstract)),
    ]


def save() -> Saved:
    """Return this thread's settings, for `restore`."""
    return [(state, state.get_local()) for state in _saved_states]


def restore(saved: Saved) -> None:
    """Put back the settings that `save`, `enter` or `enter_mesh` returned."""
    for state, value in saved:
        state.set_local(value)


def result_settings() -> dict[str, object]:
    """Return the settings that change results and that this thread has overridden."""
    local = {name: _states[name].get_local() for name in _RESULT_SETTINGS if name in _states}
    return {name: value for name, value in local.items() if value is not _unset}


def default_device() -> DefaultDevice:
    """Return the device or platform name that this thread, or else the process, was told to use."""
    device: DefaultDevice = device_state.value
    return device


def thread_default_device() -> DefaultDevice:
    """Return the default device that this thread has set for itself, if any."""
    local: DefaultDevice = device_state.get_local()
    return None if local is _unset else local


def follow_default_device(on_enter: Callable[[DefaultDevice], Callable[[], object]]) -> ExitStack:
    """Call `on_enter(value)` when a `jax.default_device` block begins, and its result when that ends."""
    # Every setting's block is one class of JAX's, so the hooks go on that and look for this setting's.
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

    installed = patches.apply(
        [
            private.patch("config", "StateContextManager.__enter__", wrap_enter),
            private.patch("config", "StateContextManager.__exit__", wrap_exit),
        ]
    )
    stopper = ExitStack()
    stopper.callback(stop)
    return stopper
