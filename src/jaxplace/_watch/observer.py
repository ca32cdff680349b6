"""Defines what a watch tells a dry run."""

from typing import Protocol

import jax

from jaxplace._ledger.launches import Launch
from jaxplace._watch.call_records import CallRecord


class Observer(Protocol):
    """Follows a dry run. It is called in the program's own thread, with the bookkeeper's lock held."""

    def called(self, launch: Launch, record: CallRecord, /) -> None:
        """Note a call on the accelerator, while its temporaries are in the ledger."""

    def made_up(self, array: jax.Array, /) -> None:
        """Note that the program has read a value that was never computed."""
