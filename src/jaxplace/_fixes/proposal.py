"""What a fix offers before it has been tried."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxplace._source.editor import Change


class Variant(NamedTuple):
    """One strength of a fix, such as one checkpoint policy or one chunk size."""

    message: str
    changes: tuple[Change, ...] = ()
    arguments: tuple[tuple[int, str], ...] = ()  # Words of the program's command to replace, by position.


@dataclass(frozen=True)
class Proposal:
    """A fix for one place in the program. Advice has one variant, which changes nothing."""

    fix: str  # Its kind, such as "checkpoint".
    file: str
    line: int
    nbytes: int  # The most that it could save at the peak, by which proposals are ranked.
    variants: tuple[Variant, ...]  # From the fastest to the one that saves most.
    first: int = 0  # The variant to try first.
    safe: bool = False  # It changes no result beyond the order of sums, so it needs no `--unsafe-fixes`.
    costs_no_time: bool = False  # It is then offered even to a program that fits.
    fallback: bool = False  # It is worth a try only after another proposal for the same memory.
    alternative: int = 0  # Tells apart the proposals for one place, of which at most one is applied.
    if_dropped: str = ""  # The advice to give if the edited program fails.
    code: str = ""  # What to write, where the fix cannot write it.

    @property
    def place(self) -> tuple[str, str, int]:
        return self.fix, self.file, self.line

    @property
    def is_edit(self) -> bool:
        return bool(self.variants[self.first].changes or self.variants[self.first].arguments)

    def safe_unless(self, doubt: str) -> "Proposal":
        """Return the proposal as a safe one, or else with the clause that says why it may not be."""
        if not doubt:
            return replace(self, safe=True)
        variants = (each._replace(message=f"{each.message} Review it: {doubt}.") for each in self.variants)
        return replace(self, variants=tuple(variants))


def advice(fix: str, file: str, line: int, nbytes: int, message: str, code: str = "") -> Proposal:
    """Return a proposal that the user must carry out."""
    return Proposal(fix, file, line, nbytes, (Variant(message),), code=code)
