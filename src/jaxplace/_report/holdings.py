"""What holds a device's peak, in groups that a person who trains models would name."""

import collections
from collections.abc import Iterator, Sequence

from jaxplace._model.memory import Named, group_of_path
from jaxplace._model.programs import Program
from jaxplace._report import wording
from jaxplace._sizes import format_size

_MOST_MEMBERS = 3


def group_of(holder: Named) -> str:
    return "temporaries" if holder.temporaries else group_of_path(holder.name)


def rows(holders: Sequence[Named], program: Program | None) -> Iterator[str]:
    """Each group of 1% or more, and below it its largest members."""
    groups: dict[str, list[Named]] = collections.defaultdict(list)
    for holder in holders:
        is_result = program and not holder.name and holder.site.location == program.site.location
        groups[
            f"results of {program.function}"
            if program and is_result and not holder.temporaries
            else group_of(holder)
        ].append(holder)
    sums = collections.Counter({name: sum(h.nbytes for h in members) for name, members in groups.items()})
    for name, nbytes in sums.most_common():
        if 100 * nbytes < sums.total():
            break
        by_label = collections.Counter[str]()  # A step's old and new state have one name, but two sites.
        for holder in groups[name]:
            by_label[holder.name or f"from {wording.location(*holder.site.location)}"] += holder.nbytes
        members = [(size, label) for label, size in by_label.most_common()]
        if name == "temporaries" and program and program.largest_temporaries:
            name = f"temporaries of {program.function}"
            members = [
                (t.nbytes, f"{t.shape} at {wording.location(*t.site.location)}")
                for t in program.largest_temporaries
            ]
        yield f"{format_size(nbytes):>10}  {name}"
        for size, label in members[: 0 if name.startswith("results") else _MOST_MEMBERS]:
            if 100 * size >= nbytes:
                yield f"{'':10}  {format_size(size):>10}  {label}"
