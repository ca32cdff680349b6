"""With no GPU, see whether a JAX program fits, how long it takes and what it costs, and make it fit.

`jaxplace fit` answers that for an unchanged script. The library makes arrays go where you say and stay there.

PYTEST_DONT_REWRITE: a child process imports this before pytest starts, which pytest would warn about.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.4.0"

# Exports load on first use, so that importing jaxplace neither imports JAX nor patches anything.
_EXPORTS = {
    "BudgetError": "_errors",
    "CheckError": "_errors",
    "CopyRequiredError": "_errors",
    "JaxplaceError": "_errors",
    "PlaceError": "_errors",
    "TraceError": "_errors",
    "UnsupportedJaxError": "_errors",
    "cpu_only": "_place.places",
    "device": "_place.places",
    "devices": "_place.places",
    "on": "_place.on",
    "Pipeline": "_pipeline",
    "pipeline": "_pipeline",
    "repair": "_repair",
    "Plan": "_arrays",
    "assert_on": "_arrays",
    "create": "_arrays",
    "get": "_arrays",
    "plan": "_arrays",
    "put": "_arrays",
    "where": "_arrays",
    "check": "_checks",
    "enable_checks": "_checks",
    "flush": "_checks",
    "jit": "_checks",
    "simulate": "_simulate.simulator",
    "Estimate": "_simulate.estimate",
    "estimate": "_simulate.estimate",
    "Trace": "_watch.watching",
    "watch": "_watch.watching",
    "budget": "_watch.budget",
    "asserts": "asserts",
    "numpy": "numpy",
}


def load_ipython_extension(shell: object) -> None:
    """Add the `%%jaxplace` cell magic. IPython calls this for `%load_ext jaxplace`."""
    importlib.import_module("jaxplace._notebook.magic").register(shell)


if TYPE_CHECKING:
    from jaxplace import asserts as asserts
    from jaxplace import numpy as numpy
    from jaxplace._arrays import Plan as Plan
    from jaxplace._arrays import assert_on as assert_on
    from jaxplace._arrays import create as create
    from jaxplace._arrays import get as get
    from jaxplace._arrays import plan as plan
    from jaxplace._arrays import put as put
    from jaxplace._arrays import where as where
    from jaxplace._checks import check as check
    from jaxplace._checks import enable_checks as enable_checks
    from jaxplace._checks import flush as flush
    from jaxplace._checks import jit as jit
    from jaxplace._errors import BudgetError as BudgetError
    from jaxplace._errors import CheckError as CheckError
    from jaxplace._errors import CopyRequiredError as CopyRequiredError
    from jaxplace._errors import JaxplaceError as JaxplaceError
    from jaxplace._errors import PlaceError as PlaceError
    from jaxplace._errors import TraceError as TraceError
    from jaxplace._errors import UnsupportedJaxError as UnsupportedJaxError
    from jaxplace._pipeline import Pipeline as Pipeline
    from jaxplace._pipeline import pipeline as pipeline
    from jaxplace._place.on import on as on
    from jaxplace._place.places import cpu_only as cpu_only
    from jaxplace._place.places import device as device
    from jaxplace._place.places import devices as devices
    from jaxplace._repair import repair as repair
    from jaxplace._simulate.estimate import Estimate as Estimate
    from jaxplace._simulate.estimate import estimate as estimate
    from jaxplace._simulate.simulator import simulate as simulate
    from jaxplace._watch.budget import budget as budget
    from jaxplace._watch.watching import Trace as Trace
    from jaxplace._watch.watching import watch as watch
else:
    __all__ = sorted(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'jaxplace' has no attribute {name!r}")
        value = importlib.import_module(f"jaxplace.{_EXPORTS[name]}")
        if _EXPORTS[name] != name:  # `asserts` and `numpy` are modules themselves.
            value = getattr(value, name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
