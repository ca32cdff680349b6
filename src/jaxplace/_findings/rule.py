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
    """What a detector found. Its rule adds the name, and the remedy unless there is a better one here."""

    site: Site
    message: str
    count: int = 1  # type: ignore[assignment]
    nbytes: int = 0
    seconds: float = 0.0
    related: tuple[Related, ...] = ()
    remedy: str = ""


@dataclass(frozen=True)
class Rule:
    """`run`, `lint`, `explain` and the docs all draw on this."""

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
    # The lines whose work should never have reached the accelerator, given whether this rule is reported.
    misplaced: Callable[[Recording, bool], Iterable[Line]] | None = None
    follows_misplacement: bool = False  # Whether it is only a symptom on such a line.

    @property
    def run(self) -> bool:
        return self.detect is not None

    def findings(self, recording: Recording) -> Iterator[Finding]:
        for found in self.detect(recording) if self.detect else ():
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
    """Tallies that make one finding, earliest first."""

    def __init__(self, members: list[tuple[Process, Tally[E]]]) -> None:
        self.members = sorted(members, key=lambda member: member[1].first)
        self.tallies = [tally for _, tally in self.members]
        self.processes = list(dict.fromkeys(process for process, _ in members))
        self.first = self.tallies[0].event
        self.count = sum(tally.count for tally in self.tallies)
        self.nbytes = sum(tally.nbytes for tally in self.tallies)
        self.seconds = sum(tally.seconds for tally in self.tallies)

    def evidence(self, message: str, note: str = "", cause: Site | None = None) -> Evidence:
        """On the first event's line. `cause` is shown, after `note`, if it is another line."""
        site = self.first.site
        related = (
            (Related.at(cause, note),) if cause and cause.file and cause.location != site.location else ()
        )
        return Evidence(site, message, self.count, self.nbytes, self.seconds, related)


def groups(
    members: Iterable[tuple[Process, Tally[E]]],
    key: Callable[[E], Hashable] = lambda event: event.site.location,
) -> list[Group[E]]:
    grouped = collections.defaultdict(list)
    for process, tally in members:
        grouped[key(tally.event)].append((process, tally))
    return [Group(group) for group in grouped.values()]


def crashes(recording: Recording, cause: str) -> list[Crash]:
    """One for each line, however many processes died there."""
    deaths = (pair for pair in recording.tallies(Crash) if pair[1].event.cause == cause)
    return [group.first for group in groups(deaths)]


def held_cost(finding: Finding) -> float:
    """Memory that is held all the time counts for as much as a hundred transfers of it."""
    return 100 * finding.nbytes * SECONDS_A_BYTE


def users_line(site: Site, fallback: Site | None) -> Site:
    """`site`, or else the user's line that led there, when only libraries were on the stack."""
    if site.is_users or fallback is None or not fallback.file:
        return site
    if not installed_path(site.file):  # Unknown, or the line that started the thread.
        return fallback._replace(library=site.library)
    return fallback._replace(library=Frame(site.file, site.line, site.function))
