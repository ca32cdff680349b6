"""Takes up what the parent handed down as a child interpreter starts, and leaves no trace of itself."""

import contextlib
import importlib
import os
import sys


def _boot() -> None:
    """Run any other `sitecustomize`, restore the environment, and take up the parent's parts."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ourselves = sys.modules.pop("sitecustomize")
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")  # The one that this file hides, if there is one.
    finally:
        sys.modules.setdefault("sitecustomize", ourselves)
    if "JAXPLACE_INHERIT" not in os.environ:
        return
    try:
        from jaxplace._runtime.children import take_up
    except (ImportError, SyntaxError):
        return  # Another Python, which can still pass the variable on to its children.
    import json

    handed_down = json.loads(os.environ.pop("JAXPLACE_INHERIT"))
    entries = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    take_up(handed_down)


if __name__ == "sitecustomize":
    _boot()
