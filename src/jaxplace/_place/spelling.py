"""Parses the strings that name a place. This needs no JAX."""

import difflib
import functools
import re
from typing import NamedTuple

from jaxplace._errors import PlaceError

PLATFORMS = ("cpu", "gpu", "cuda", "tpu", "accelerator")
MEMORY_KINDS = ("pinned_host", "device")


class Name(NamedTuple):
    """A parsed place: `"gpu:1"` has the platform `"gpu"` and the number 1."""

    platform: str
    number: int | None

    def __str__(self) -> str:
        return self.platform if self.number is None else f"{self.platform}:{self.number}"


def memory_kind(place: object) -> str | None:
    """Return the memory kind that `place` names, if it names one."""
    if isinstance(place, str) and (kind := place.strip().lower()) in MEMORY_KINDS:
        return kind
    return None


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Name:
    """Return the platform and index in a string such as `"GPU:1"`. Raise `PlaceError` for any other."""
    match = re.fullmatch(r"\s*([a-z_]+)\s*(?::\s*([0-9]+)\s*)?", text.lower())
    if match and match[1] in PLATFORMS:
        number = None if match[2] is None else int(match[2])
        return Name(match[1], number)
    if memory_kind(text):
        raise PlaceError(
            f"{text!r} is a kind of memory, which can hold an array but cannot compute. "
            "Name a device here, such as 'cpu' or 'accelerator'."
        )
    nearest = difflib.get_close_matches(match[1], PLATFORMS, n=1) if match else []
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise PlaceError(
        f"{text!r} is not a place. {hint}"
        f"The places are {', '.join(map(repr, PLATFORMS))}, each with an optional index as in 'gpu:1', "
        "or a jax.Device or a Sharding."
    )
