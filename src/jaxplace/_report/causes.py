"""The causes of a peak, as a table that adds up to it.

The text and the page both show this one summary, so they cannot disagree.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._model import causes
from jaxplace._report import wording
from jaxplace._sizes import format_size
from jaxplace._trace.answers import LineBytes

REST = "the rest"
# Each cause's title, and what it means, for a reader who does not train models.
_WORDS = {
    causes.PARAMETERS: ("parameters", "The model's weights."),
    causes.OPTIMISER_STATE: ("optimiser state", "What the optimiser keeps for each weight, such as moments."),
    causes.GRADIENTS: ("gradients", "One for each weight, held until the update."),
    causes.SAVED_FOR_GRADIENT: (
        "saved for the gradient",
        "Values of the forward pass, kept for the backward pass.",
    ),
    causes.ATTENTION_SCORES: ("attention scores", "They grow with the square of the sequence's length."),
    causes.LOGITS: ("logits", "One for each token and each entry of the vocabulary."),
    causes.SCAN_OUTPUTS: ("outputs of a scan", "The results of all its iterations, stacked."),
    causes.MAPPED_AXIS: ("a mapped axis", "`vmap` holds the intermediate values of all elements at once."),
    causes.CACHE: ("cache", "State that is kept from one call to the next, such as keys and values."),
    causes.WORKSPACE: ("library workspace", "Scratch memory of cuDNN, cuFFT and the like."),
    causes.AUTOTUNING: ("autotuning", "Copies of a kernel's arrays, on which XLA times it as it compiles."),
    causes.FRAGMENTATION: (
        "fragmentation",
        "Free memory, in pieces that are too small for the next request.",
    ),
    causes.PINNED: ("pinned memory", "Arrays that are offloaded to the host."),
    causes.BROADCAST: ("an accidental broadcast", "A column met a vector, and they gave a square."),
    causes.EXPERT_COPIES: (
        "ragged_dot's copy for each expert",
        "XLA computes it as a dense product, of every token with every expert.",
    ),
    causes.WEIGHTS_COPY: ("a second copy of the weights", "Arrays of the same shapes as the parameters."),
    causes.EQUAL_ARRAYS: ("equal arrays", "One line made the same array many times, as for each layer."),
    causes.BATCH: ("batch", "The step's input data."),
    causes.NEW_STATE: ("new state beside the old", "Results that could reuse a donated argument's memory."),
    causes.KEPT_ARRAYS: ("other arrays", "Arrays that the program holds between calls."),
    causes.TEMPORARIES: ("temporaries", "Other values inside a compiled program."),
}
_SMALLEST_GROUP = 0.01  # Of the peak. Smaller causes go into the rest.
_SMALLEST_LINE = 0.02  # Of the peak. A smaller line is shown only if it is its cause's largest.
_MOST_LINES = 3  # Of each cause. The page folds the others away.


class CauseGroup(NamedTuple):
    """All that is held for one cause, with its lines, largest first."""

    title: str
    meaning: str
    nbytes: int
    members: list[LineBytes]


def as_json(cause: causes.Cause) -> dict[str, object]:
    """Return a cause as `fit --format json` gives it."""
    site = cause.site
    return LineBytes(
        cause.cause, *site.location, cause.nbytes, cause.name, cause.shape, cause.arrays
    )._asdict()


def summarise(found: Sequence[LineBytes], peak: int) -> list[CauseGroup]:
    """Group `found` by cause, largest first. A last group has the rest, so that all add up to `peak`."""
    by_cause = collections.defaultdict[str, list[LineBytes]](list)
    for member in sorted(found, key=lambda each: -each.bytes):
        by_cause[member.cause].append(member)
    groups = []
    small = []
    for cause, members in by_cause.items():
        nbytes = sum(member.bytes for member in members)
        if nbytes >= _SMALLEST_GROUP * peak:
            title, meaning = _WORDS.get(cause, (cause, ""))
            groups.append(CauseGroup(title, meaning, nbytes, members))
        else:
            small += members
    groups.sort(key=lambda group: -group.nbytes)
    rest = peak - sum(group.nbytes for group in groups)
    if rest > 0:
        groups.append(CauseGroup(REST, "", rest, sorted(small, key=lambda each: -each.bytes)))
    return groups


def describe(member: LineBytes) -> str:
    """Say which arrays a line holds, as in `params, 18 arrays up to f32[512,512]`."""
    if member.arrays <= 1:  # 0 if they were not counted.
        arrays = member.shape
    elif member.shape:
        arrays = f"{member.arrays:,} arrays up to {member.shape}"
    else:
        arrays = f"{member.arrays:,} arrays"
    return ", ".join(filter(None, [member.name, arrays]))


def largest_members(group: CauseGroup, peak: int) -> list[LineBytes]:
    """Return the members of `group` that are worth a row of their own."""
    if group.title == REST:
        return []
    largest, *others = group.members[:_MOST_LINES]
    return [largest, *(member for member in others if member.bytes >= _SMALLEST_LINE * peak)]


def rows(found: Sequence[LineBytes], peak: int) -> Iterator[str]:
    """Yield a row of text for each cause, and below it one for each of its largest lines."""
    for group in summarise(found, peak):
        size = format_size(group.nbytes)
        heading = f"{size:>10}  {group.title}"
        members = largest_members(group, peak)
        if members and format_size(members[0].bytes) == size:
            yield f"{heading}  {_place_and_arrays(members[0])}".rstrip()
            continue
        yield heading
        for member in members:
            yield f"{'':10}  {format_size(member.bytes):>10}  {_place_and_arrays(member)}".rstrip()


def _place_and_arrays(member: LineBytes) -> str:
    place = wording.location(member.file, member.line) if member.file else ""
    return "  ".join(filter(None, [place, describe(member)]))
