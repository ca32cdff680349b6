"""JAX arrays go where you say, stay there, and you can prove it, with or without an accelerator."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Exports load on first use, so that importing jaxplace neither imports JAX nor patches anything.
_EXPORTS = {
    "JaxplaceError": "_errors",
    "PlaceError": "_errors",
    "UnsupportedJaxError": "_errors",
    "cpu_only": "_place.places",
    "device": "_place.places",
    "devices": "_place.places",
    "simulate": "_observe.simulator",
}

if TYPE_CHECKING:
    from jaxplace._errors import JaxplaceError as JaxplaceError
    from jaxplace._errors import PlaceError as PlaceError
    from jaxplace._errors import UnsupportedJaxError as UnsupportedJaxError
    from jaxplace._observe.simulator import simulate as simulate
    from jaxplace._place.places import cpu_only as cpu_only
    from jaxplace._place.places import device as device
    from jaxplace._place.places import devices as devices
else:
    __all__ = sorted(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'jaxplace' has no attribute {name!r}")
        module = importlib.import_module(f"jaxplace.{_EXPORTS[name]}")
        value = globals()[name] = module if _EXPORTS[name] == name else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
