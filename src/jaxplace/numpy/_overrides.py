"""Lists the names that `jaxplace.numpy` overrides, and keeps JAX's own functions of those names."""

from collections.abc import Callable
from types import ModuleType

import jax.numpy

CREATION = (
    *("zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("eye", "identity", "tri", "arange", "linspace", "logspace", "geomspace"),
)
CONVERSION = ("array", "asarray", "astype", "from_dlpack")
FFT = ("fftfreq", "rfftfreq")

# Bound once, because repair() puts our functions into jax.numpy and they must not then call themselves.
original: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(jax.numpy, name) for name in (*CREATION, *CONVERSION)},
    **{name: getattr(jax.numpy.fft, name) for name in FFT},
}


def inherit(namespace: dict[str, object], module: ModuleType) -> None:
    """Give a module's `namespace` each name of `module` that it lacks, deprecated ones included."""
    for name, value in vars(module).items():
        if not name.startswith("_") or name.startswith("__array"):
            namespace.setdefault(name, value)

    def fall_back(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(module, name)

    namespace["__getattr__"] = fall_back
