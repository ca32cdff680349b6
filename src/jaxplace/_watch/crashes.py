"""Recognises the errors that misplaced arrays cause, and gathers what JAX's own message leaves out."""

import re

import jax

from jaxplace._devices import shards
from jaxplace._jax import backends
from jaxplace._jax.arrays import physical
from jaxplace._jax.executables import Miss
from jaxplace._ledger.ledger import Ledger
from jaxplace._model.events import Crash, Operand
from jaxplace._model.labels import PINNED
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._watch import naming

_INCOMPATIBLE = "Received incompatible devices"
_SIGNS = {
    Crash.SPANS_HOSTS: re.compile("spans non-addressable"),
    Crash.NO_CPU: re.compile("failed to find a local CPU device|Unknown backend:? '?cpu"),
    Crash.INCOMPATIBLE_DEVICES: re.compile(_INCOMPATIBLE),
    Crash.MIXED_MEMORY: re.compile(
        r"memory_space of all inputs passed to `(\w+)`.*?<host>\[([\d,]*)", re.DOTALL
    ),
    Crash.ABSENT_DEVICES: re.compile(
        "Topology mismatch detected|sharding passed to deserialization.*Got None"
    ),
}
_MOST_OPERANDS = 4


class Crashes:
    """Makes a `Crash` event of the exception that ended a program, if it is of a known kind."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._refused: tuple[str, tuple[Operand, ...]] = ("", ())

    def call_failed(self, error: Exception, call: Miss) -> None:
        """Note where a refused call's arguments are. When the error ends the program, they are gone."""
        if _INCOMPATIBLE not in str(error):
            return
        by_devices: dict[frozenset[object], Operand] = {}
        for name, argument in naming.arguments(call).items():
            for path, leaf in jax.tree.leaves_with_path(argument):
                array = physical(leaf)
                if type(array) is backends.ArrayImpl and array.committed:
                    entry = self._ledger.entries.get(id(array))
                    place = shards.describe(array.sharding)
                    site = entry.origin.site if entry else UNKNOWN
                    shown = name + jax.tree_util.keystr(path) if call.function.jitted else ""
                    by_devices.setdefault(frozenset(array.devices()), Operand(shown, place, site))
        self._refused = str(error), tuple(by_devices.values())[:_MOST_OPERANDS]

    def recognise(self, error: BaseException, site: Site) -> Crash | None:
        """Return the event for an error, or None if it is not about placement.

        It goes by the message, as libraries such as Keras raise an error of their own around JAX's.
        """
        if isinstance(error, RuntimeError | ValueError | TypeError):
            for cause, sign in _SIGNS.items():
                if match := sign.search(str(error)):
                    return self._describe(cause, match, site)
        return None

    def _describe(self, cause: str, match: re.Match[str], site: Site) -> Crash | None:
        text = match.string
        if cause == Crash.NO_CPU:
            if "cpu" in backends.clients():
                return None
            return Crash(site, cause, ",".join(backends.clients()))
        if cause == Crash.MIXED_MEMORY:
            return Crash(site, cause, match[1], self._pinned(tuple(map(int, re.findall(r"\d+", match[2])))))
        if cause == Crash.INCOMPATIBLE_DEVICES:
            message, operands = self._refused
            other = next((words for words in ("context mesh", "output sharding") if words in text), "")
            return Crash(site, cause, other, operands if message in text else ())
        return Crash(site, cause)

    def _pinned(self, shape: tuple[int, ...]) -> tuple[Operand, ...]:
        """Return the pinned arrays of this shape. The error comes while tracing, and names no array."""
        operands = (
            Operand("", shards.describe(entry.footprint.sharding), entry.origin.site)
            for entry in list(self._ledger.entries.values())
            if entry.footprint.location.memory_label == PINNED and entry.footprint.shape == shape
        )
        return tuple(dict.fromkeys(operands))[:_MOST_OPERANDS]
