"""What the linter knows about JAX's functions, by dotted name. tests/lint holds it to the installed JAX."""

import functools
import re


def _under(module: str, names: str) -> frozenset[str]:
    """Return the dotted names of a module's members, which are given with spaces between them."""
    return frozenset(f"{module}.{name}" for name in names.split())


DEVICE_QUERIES = _under(
    "jax",
    "default_backend device_count devices local_device_count local_devices make_mesh process_count "
    "process_index process_indices",
) | _under("jaxplace", "device devices")

JITS = (
    _under("jax", "jit pmap experimental.pjit.pjit")
    | _under("equinox", "filter_jit filter_pmap")
    | _under("flax.nnx", "jit pmap")
    | {"jaxplace.jit"}
)
# Each calls the function that it is given with tracers, so nothing there is allocated or read.
TRACERS = (
    JITS
    | _under("jax", "checkpoint eval_shape make_jaxpr remat shard_map")
    | _under("jax.lax", "cond fori_loop map scan switch while_loop")
    | {"jaxplace.create", "flax.linen.jit", "flax.nnx.eval_shape", "equinox.filter_eval_shape"}
)

# Importing any of these imports JAX.
JAX_PACKAGES = frozenset({"jax", "chex", "diffrax", "equinox", "flax", "haiku", "numpyro", "optax"})

_NOT_ARRAYS = (
    _under(
        "jax.numpy",
        "array_repr array_str broadcast_shapes can_cast dtype einsum_path finfo frompyfunc get_printoptions "
        "iinfo iscomplexobj isdtype isrealobj isscalar issubdtype iterable ndim printoptions promote_types "
        "result_type save savez set_printoptions shape size ufunc vectorize",
    )
    | _under("jax.random", "key_dtype key_impl")
    | _under("jax.nn", "get_scaled_dot_general_config")
    | _under(
        "jax.lax",
        "axis_size broadcast_shapes composite conv_dimension_numbers conv_general_permutations "
        "conv_general_shape_tuple conv_shape_tuple conv_transpose_shape_tuple dtype padtype_to_pads "
        "reduce_window_shape_tuple stop_gradient",
    )
)
_ARRAY_FUNCTION = re.compile(
    r"jax\.(?:numpy(?:\.fft|\.linalg)?|random|nn|lax|image|scipy\.(?:linalg|special|signal))\.[a-z]\w*"
    r"|jax\.(?:random\.PRNGKey|device_put)|jaxplace\.(?:put|create)"
)


@functools.cache
def returns_array(name: str) -> bool:
    """Return whether the function with this dotted name returns a JAX array."""
    name = name.replace("jaxplace.numpy.", "jax.numpy.")
    return name not in _NOT_ARRAYS and bool(_ARRAY_FUNCTION.fullmatch(name))


def starts_backend(name: str) -> bool:
    """Return whether calling the function with this dotted name initialises JAX's backends."""
    return name in DEVICE_QUERIES or returns_array(name)
