"""What a fix offers before it has been tried."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxplace._model.sites import installed_path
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
    nbytes: int  # The most that it could save at the peak, by which fixes for memory are ranked.
    variants: tuple[Variant, ...]  # From the fastest to the one that saves most.
    first: int = 0  # The variant to try first.
    safe: bool = False  # It changes no result beyond the order of sums, so it needs no `--unsafe-fixes`.
    costs_no_time: bool = False  # It is then offered even to a program that fits.
    # For a cause of time: what that takes now, of the forecast's `parts`. It is then offered for speed.
    seconds: float = 0.0
    is_unordered: bool = False  # No variant is known to be faster or leaner than another, so each is tried.
    is_last_resort: bool = False  # It is tried only if all else fails, and kept only if it then fits.
    fallback: bool = False  # It is worth a try only after another proposal for the same memory.
    alternative: int = 0  # Tells apart the proposals for one place, of which at most one is applied.
    untried: str = ""  # What to say in place of a variant, if only trials can choose among them.
    if_dropped: str = ""  # The advice to give if the edited program fails.
    code: str = ""  # What to write, where the fix cannot write it.

    @property
    def place(self) -> tuple[str, str, int]:
        return self.fix, self.file, self.line

    @property
    def identity(self) -> tuple[object, ...]:
        """What stays the same when the fix is proposed again, after others have been made."""
        return *self.place, self.alternative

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
    """Return a proposal that the user must carry out. It has no line if that would be a library's."""
    if installed_path(file):
        file, line = "", 0
    return Proposal(fix, file, line, nbytes, (Variant(message),), code=code)
