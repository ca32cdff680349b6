"""Works out once what is the same each time that a line calls a program with the same kinds of input."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxplace._jax.arrays import physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger import footprint
from jaxplace._ledger.footprint import Location
from jaxplace._ledger.ledger import Account, Entry, Ledger, Origin, Producer
from jaxplace._model.sites import Site

_HOST_VALUES = (np.ndarray, np.generic, int, float, complex)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Launch:
    """One kind of call: a line, a program, and the origins of its inputs."""

    site: Site
    producer: Producer
    executable: Executable | None
    origins: list[Origin]  # Of the outputs that are arrays.
    totals: dict[Account, int]
    inputs_to_transfer: list[int]  # The positions of the inputs that C++ has to bring to the device.
    unreused: list[int]  # The positions of the donated inputs that no output takes over.
    temporaries: Account
    temporary_bytes: int


def location_of(dispatch: Dispatch) -> Location | None:
    """Return where a call ran. With no outputs, that goes by its inputs."""
    for value in (*dispatch.outputs[:1], *(result for _, result in dispatch.arrivals), *dispatch.inputs):
        if type(value) is ArrayImpl:
            return footprint.of_array(value).location
    return None


def prepare(
    ledger: Ledger, dispatch: Dispatch, entries: Sequence[Entry | None], producer: Producer, site: Site
) -> Launch:
    """Return the `Launch` of a call that is the first of its kind."""
    location = producer.location
    executable = dispatch.executable or dispatch.function.executable_for(dispatch.inputs, dispatch.rest)
    origins = [ledger.origin(site, footprint.of_array(array), producer) for array in dispatch.outputs]
    totals: dict[Account, int] = collections.defaultdict(int)
    for origin in origins:
        totals[origin.account] += origin.shard_bytes
    for entry in entries:
        if producer.jitted and entry and entry.origin.producer:
            entry.origin.producer.feeds_a_step = True
            producer.carries_state |= entry.is_carried_by(producer)

    def needs_transfer(position: int) -> bool:
        if executable and position + executable.arity - len(entries) not in executable.used:
            return False
        if entry := entries[position]:
            return entry.footprint.location.devices != location.devices
        return isinstance(physical(dispatch.inputs[position]), _HOST_VALUES)

    # For several devices C++ asks Python for help, so the dispatch's `arrivals` are complete.
    inputs_to_transfer = []
    if len(location.devices) == 1:
        inputs_to_transfer = list(filter(needs_transfer, range(len(entries))))
    temporaries = ledger.account(site, location.device_memories, temporaries=True)
    return Launch(
        site,
        producer,
        executable,
        origins,
        totals,
        inputs_to_transfer,
        _unreused(executable, len(entries)) if executable else [],
        temporaries,
        executable.sizes.temporaries if executable else 0,
    )


def _unreused(executable: Executable, inputs: int) -> list[int]:
    """Return the positions of the donated inputs that no output takes over."""
    if executable.sizes.aliased and not executable.reused:  # The backend does not say which.
        return []
    ahead = executable.arity - inputs  # The closed-over arrays, which a warm call does not show.
    return [position - ahead for position in executable.donated - executable.reused if position >= ahead]
