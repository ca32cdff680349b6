"""What one device held."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._model.sites import Site


class Holder(NamedTuple):
    """Bytes on one device, and the line that allocated them."""

    site: Site
    nbytes: int
    temporaries: bool = False


class Named(NamedTuple):
    """Bytes on one device, under their pytree path if a step has taken them as an argument."""

    name: str
    site: Site
    nbytes: int
    temporaries: bool = False


@dataclass
class Memory:
    """`reported` is the device's own `memory_stats()`, which the plain stand-in lacks."""

    live: int = 0
    peak: int = 0
    peak_time: float = 0.0
    holders: list[Holder] = field(default_factory=list)
    series: list[tuple[float, int]] = field(default_factory=list)
    reported: dict[str, int] = field(default_factory=dict)
    named: list[Named] = field(default_factory=list)  # From within 2% of the peak, if that is 4 MiB or more.
    peak_site: Site | None = None
    peak_program: int | None = None  # The one that was running then.
