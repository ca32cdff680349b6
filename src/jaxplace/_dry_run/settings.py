"""What `fit` tells the program's processes."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._model.declarations import Declaration
from jaxplace._runtime import children

PROGRESS = "progress.json"  # In the scratch folder: what the dry run is doing, and its peak so far.


class Settings(NamedTuple):
    scratch: str  # A folder that is thrown away after the run.
    steps: int | None
    shows_progress: bool
    libraries: list[str]  # Files with a loop that an earlier try found it should have rewritten.
    edited: dict[str, str]  # For each file whose edit is being tried, the copy to run in its place.
    effort: float = 1.0  # A factor on the work after which loops are cut short.
    trips: Sequence[tuple[int, str, int]] = ()  # The fields of each `GivenTrips`.
    data: Sequence[Declaration] = ()
    total_steps: int | None = None

    def part(self) -> children.Inheritance:
        return children.Inheritance(children.DRY_RUN, self, passes_on=True)
