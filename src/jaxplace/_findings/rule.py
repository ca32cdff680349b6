"""What a finding's module defines, and the helpers that detectors share."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from jaxplace._model.events import Crash, Event
from jaxplace._model.findings import Finding, Related
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.sites import Frame, Line, Site, installed_path

E = TypeVar("E", bound=Event)

WORTH_FIXING = 4 * 2**20  # Bytes, over all the times that a line did it.
WORTH_FREEING = 8 * 2**20  # Bytes on each device.
# For ranking only: roughly what a byte costs on a GPU, as the stand-in's own times mean nothing.
SECONDS_A_BYTE = 1 / 10e9


class Evidence(NamedTuple):
    """One occurrence that a detector found. Its rule adds the name, and the remedy if this has none."""

    site: Site
    message: str
    count: int = 1  # type: ignore[assignment]
    nbytes: int = 0
    seconds: float = 0.0
    related: tuple[Related, ...] = ()
    remedy: str = ""


@dataclass(frozen=True)
class Rule:
    """One kind of finding: its texts, its detector and its rank. `run`, `lint` and the docs all use it."""

    name: str
    summary: str
    why: str
    remedy: str
    bad: str
    good: str
    detect: Callable[[Recording], Iterable[Evidence]] | None = None
    lint: bool = False
    rank: int = 10  # Failures and work on the wrong device come first, whatever they cost.
    cost: Callable[[Finding], float] = lambda finding: finding.nbytes * SECONDS_A_BYTE
    is_timed: bool = False  # Whether a report shows its seconds.
    gives_way_to: tuple[str, ...] = ()  # Fixing one of these on the same line fixes this too.
    # Returns the lines whose work should never have reached the accelerator. Its second argument says
    # whether this rule has a finding.
    misplaced: Callable[[Recording, bool], Iterable[Line]] | None = None
    follows_misplacement: bool = False  # Whether it is only a symptom on such a line.

    @property
    def run(self) -> bool:
        """Whether `jaxplace run` can find it."""
        return self.detect is not None

    def findings(self, recording: Recording) -> Iterator[Finding]:
        """Run the detector, and yield a finding for each piece of its evidence."""
        if self.detect is None:
            return
        for found in self.detect(recording):
            site = found.site
            yield Finding(
                rule=self.name,
                file=site.file,
                line=site.line,
                message=found.message,
                source=site.source,
                remedy=found.remedy or self.remedy,
                count=found.count,
                nbytes=found.nbytes,
                seconds=found.seconds,
                library=str(site.library or ""),
                related=found.related,
                site=site,
            )


class Group(Generic[E]):
    """The tallies that make one finding, earliest first, with their sums."""

    def __init__(self, members: list[tuple[Process, Tally[E]]]) -> None:
        self.members = sorted(members, key=lambda member: member[1].first)
        self.tallies = [tally for _, tally in self.members]
        self.processes = list(dict.fromkeys(process for process, _ in members))
        self.first = self.tallies[0].event
        self.count = sum(tally.count for tally in self.tallies)
        self.nbytes = sum(tally.nbytes for tally in self.tallies)
        self.seconds = sum(tally.seconds for tally in self.tallies)

    def evidence(self, message: str, note: str = "", cause: Site | None = None) -> Evidence:
        """Return evidence on the first event's line. If `cause` is another line, it follows `note`."""
        site = self.first.site
        related: tuple[Related, ...] = ()
        if cause and cause.file and cause.location != site.location:
            related = (Related.at(cause, note),)
        return Evidence(site, message, self.count, self.nbytes, self.seconds, related)


def groups(
    members: Iterable[tuple[Process, Tally[E]]],
    key: Callable[[E], Hashable] = lambda event: event.site.location,
) -> list[Group[E]]:
    """Group tallies by a key of their events, which is by default their line."""
    grouped = collections.defaultdict(list)
    for process, tally in members:
        grouped[key(tally.event)].append((process, tally))
    return [Group(group) for group in grouped.values()]


def crashes(recording: Recording, cause: str) -> list[Crash]:
    """Return the crashes with this cause: one for each line, however many processes died there."""
    deaths = (pair for pair in recording.tallies(Crash) if pair[1].event.cause == cause)
    return [group.first for group in groups(deaths)]


def held_cost(finding: Finding) -> float:
    """Return the cost, for ranking, of memory that is held all the time: that of 100 transfers of it."""
    return 100 * finding.nbytes * SECONDS_A_BYTE


def users_line(site: Site, fallback: Site | None) -> Site:
    """Return `site` if it is the user's, or else `fallback`, the user's line that led there."""
    if site.is_users or fallback is None or not fallback.file:
        return site
    if not installed_path(site.file):  # Unknown, or the line that started the thread.
        return fallback._replace(library=site.library)
    return fallback._replace(library=Frame(site.file, site.line, site.function))
