"""The strings that name a place. Reading one needs no JAX."""

import difflib
import functools
import re
from typing import NamedTuple

from jaxplace._errors import PlaceError

PLATFORMS = ("cpu", "gpu", "cuda", "tpu", "accelerator")
MEMORY_KINDS = ("pinned_host", "device")


class Name(NamedTuple):
    platform: str
    number: int | None

    def __str__(self) -> str:
        return self.platform if self.number is None else f"{self.platform}:{self.number}"


def memory_kind(place: object) -> str | None:
    """The memory kind that `place` names, if it names one."""
    if isinstance(place, str) and (kind := place.strip().lower()) in MEMORY_KINDS:
        return kind
    return None


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Name:
    match = re.fullmatch(r"\s*([a-z_]+)\s*(?::\s*([0-9]+)\s*)?", text.lower())
    if match and match[1] in PLATFORMS:
        return Name(match[1], None if match[2] is None else int(match[2]))
    if memory_kind(text):
        raise PlaceError(
            f"{text!r} is a kind of memory, which can hold an array but cannot compute. "
            "Name a device here, such as 'cpu' or 'accelerator'."
        )
    nearest = difflib.get_close_matches(match[1], PLATFORMS, n=1) if match else []
    raise PlaceError(
        f"{text!r} is not a place. {f'Did you mean {nearest[0]!r}? ' if nearest else ''}"
        f"The places are {', '.join(map(repr, PLATFORMS))}, each with an optional index as in 'gpu:1', "
        "or a jax.Device or a Sharding."
    )
