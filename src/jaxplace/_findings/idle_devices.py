"""Finds a program that leaves some of the devices that it is given without work."""

import collections
from collections.abc import Iterator

from jaxplace._findings.rule import Evidence, Rule
from jaxplace._model.events import Call
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.steps import main_loop

_LEAST_SHARE = 0.01  # Of the busiest device's work. A device with less has only been set up.
_MANY_CALLS = 8  # Jitted calls from one line that make a device busy anyway, as an actor's beside a learner.


def detect(recording: Recording) -> Iterator[Evidence]:
    mains = [process for process in recording.processes if not process.worker]
    # The rest of an unfinished program might have used the others.
    if any(process.failure or process.status or not process.complete for process in mains):
        return
    paid = [process.rented_devices for process in mains]
    rented = max(paid, default=0) if recording.simulated else sum(paid)
    used = sum(_busy_devices(process) * process.hosts for process in recording.processes)
    if 0 < used < rented:
        process, call = max(
            ((process, call) for process in recording.processes for call in _calls(process)),
            key=lambda pair: _work(*pair),
        )
        loop = main_loop(process)
        site = next(each.site for each in _calls(process) if loop.makes(each.event)) if loop else call.site
        message = (
            f"The program works on {used:,} of the {rented:,} devices, and leaves {rented - used:,} idle."
        )
        yield Evidence(site, message, count=rented - used)


def _calls(process: Process) -> list[Tally[Call]]:
    return [call for call in process.of(Call) if on_accelerator(call.event.devices)]


def _work(process: Process, call: Tally[Call]) -> int:
    """Return the bytes that a line's calls go through on each device, as a measure of their work."""
    program = process.programs.get(call.event.program or 0)
    return call.count * max(program.touched_bytes if program else 0, 1)


def _busy_devices(process: Process) -> int:
    work = collections.Counter[str]()
    busy = set()
    for call in _calls(process):
        for device in call.event.devices.partition(":")[2].split(","):
            work[device] += _work(process, call)
            if call.count >= _MANY_CALLS and call.event.jitted:
                busy.add(device)
    most = max(work.values(), default=0)
    return len(busy | {device for device, amount in work.items() if amount >= _LEAST_SHARE * most})


RULE = Rule(
    name="idle-devices",
    summary="The program leaves devices that are paid for unused.",
    why=(
        "JAX computes where the arrays are, and a new array is on the first device. So a program that shards "
        "nothing uses one device however many there are, and takes as long as it would with one."
    ),
    remedy=(
        "Rent only the devices that it uses. Or split the batch over them all, with `jax.device_put(batch, "
        'jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data")))`.'
    ),
    bad="batch = jnp.ones((1024, 8))\njax.jit(jnp.tanh)(batch)",
    good='rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))\n'
    "batch = jax.device_put(np.ones((1024, 8)), rows)\njax.jit(jnp.tanh)(batch)",
    detect=detect,
    rank=2,
)
