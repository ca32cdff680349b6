"""Finds arrays that are built on one device only to be moved."""

import dataclasses
from collections.abc import Iterator

from jaxplace._findings.rule import WORTH_FIXING, Evidence, Rule, groups
from jaxplace._model.events import MovedArrayUsed, NewArrayMoved
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Recording
from jaxplace._sizes import format_size

_FOR_LOADED_ARRAYS = (
    "Leave it a NumPy array, with no `jnp.asarray`, and put that straight where it belongs: "
    "`jax.device_put(array, sharding)`. Cast it with NumPy first, if need be."
)


def detect(recording: Recording) -> Iterator[Evidence]:
    used = {(process, tally.event.moved): tally for process, tally in recording.tallies(MovedArrayUsed)}
    wasted = []
    for process, tally in recording.tallies(NewArrayMoved):
        # A jitted function may well be run on the accelerator for a result that the host is to keep.
        if tally.event.jitted and not on_accelerator(tally.event.target):
            continue
        if again := used.get((process, tally.event)):  # Then building it there was no waste.
            tally = dataclasses.replace(
                tally, count=tally.count - again.count, nbytes=tally.nbytes - again.nbytes
            )
        if tally.count > 0:
            wasted.append((process, tally))
    for group in groups(wasted):
        if group.nbytes >= WORTH_FIXING:
            what = format_size(group.nbytes)
            if group.count > 1:
                what += f" in {group.count:,} arrays"
            message = f"{what} was built whole on {group.first.source}, only to go to {group.first.target}."
            evidence = group.evidence(message, "moved by", group.first.moved_at)
            yield evidence._replace(remedy=_FOR_LOADED_ARRAYS if group.first.uploaded else "")


RULE = Rule(
    name="staged-allocation",
    summary="An array was built whole on one device only to be moved to another, or split.",
    why="JAX builds a new array on the default device and applies `device=` afterwards. The accelerator "
    "must hold all of it for a moment, even when it is meant for the host or for many devices.",
    remedy="Create it in place, with `jaxplace.numpy`'s `device=` or `jaxplace.create(fn, to=...)`.",
    bad='buffer = jnp.zeros(2**24, device=jax.local_devices(backend="cpu")[0])',
    good='buffer = jaxplace.numpy.zeros(2**24, device="cpu")',
    detect=detect,
    lint=True,
    gives_way_to=("step-on-host",),
    follows_misplacement=True,
)
