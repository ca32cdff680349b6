"""Builds the values that `--data` declares, and records which declarations the program uses."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from jaxplace._model import events
from jaxplace._model.declarations import Declaration, Shapes
from jaxplace._model.sites import UNKNOWN
from jaxplace._runtime import stack
from jaxplace._watch import session

Function = Callable[..., Any]  # A library's or the program's, whose arguments are passed through.

_FORMATS = {"datasets": None, "orbax": "jax", "flax": "jax", "jax": "jax"}  # Each library's `Maker.format`.
_recorded: set[events.Event] = set()


class DeclarationError(Exception):
    """The program does something with declared data that its declaration cannot serve."""


def record(event: events.Event) -> None:
    """Record an event once. Data may be loaded at every step, and before JAX is imported."""
    if event not in _recorded:
        _recorded.add(event)
        session.record_once(event)


def announce(declarations: Sequence[Declaration]) -> None:
    """Record every declaration, so that the report can name those that are never used."""
    for each in declarations:
        record(events.DataDeclared(UNKNOWN, each.name, each.text, each.is_required))


def note_use(declaration: Declaration) -> None:
    record(events.DataServed(stack.here(), declaration.name, declaration.text))


def build(shapes: Shapes, library: str = "") -> Any:
    """Return a made-up value of these shapes, as `library` would give it. This imports JAX."""
    importlib.import_module("jax")  # Before our own modules, as importing it starts the dry run.
    from jaxplace._dry_run.data import sequences

    return sequences.Maker(stack.here(), library, _FORMATS.get(library, "numpy")).make(shapes)
