"""What holds a device's peak, in groups that a person who trains models would name.

The text and the page both show these groups, so they cannot disagree.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._model.memory import Memory, Named, group_of_path
from jaxplace._model.programs import Program
from jaxplace._report import wording
from jaxplace._sizes import format_size

_MOST_MEMBERS = 3


class Member(NamedTuple):
    """One pytree leaf, one temporary, or all the unnamed arrays of one line."""

    label: str
    nbytes: int
    is_path: bool = False  # Whether the label is a pytree path.
    copies: str = ""  # As "2 copies of 3.5 GiB", if a step holds both the old and the new value.


class HolderGroup(NamedTuple):
    name: str
    nbytes: int
    members: list[Member]  # Largest first. Temporaries need not add up, as not all are alive at once.


def group_of(holder: Named) -> str:
    """Return the name of a holder's group, such as "parameters"."""
    return "temporaries" if holder.temporaries else group_of_path(holder.name)


def holders_of(memory: Memory) -> list[Named]:
    """Return what held the peak, by name if any array has one."""
    if any(holder.name for holder in memory.named):
        return memory.named
    return [Named("", *holder) for holder in memory.holders]


def groups(holders: Sequence[Named], program: Program | None) -> list[HolderGroup]:
    """Return the groups, largest first. `program` is the one that was running."""
    by_name: dict[str, list[Named]] = collections.defaultdict(list)
    for holder in holders:
        by_name[_heading(holder, program)].append(holder)
    found = [
        HolderGroup(name, sum(holder.nbytes for holder in members), _members(members, program))
        for name, members in by_name.items()
    ]
    return sorted(found, key=lambda group: -group.nbytes)


def _heading(holder: Named, program: Program | None) -> str:
    """Return the name of a holder's group. The running program's own arrays are named after it."""
    if program is None:
        return group_of(holder)
    if holder.temporaries and program.largest_temporaries:
        return f"temporaries of {program.function}"
    if not holder.temporaries and not holder.name and holder.site.location == program.site.location:
        return f"results of {program.function}"
    return group_of(holder)


def _members(holders: Sequence[Named], program: Program | None) -> list[Member]:
    """Return the members of one group, largest first."""
    if program and holders[0].temporaries and program.largest_temporaries:
        return [
            Member(f"{shape} at {wording.location(*site.location)}", nbytes)
            for site, nbytes, shape in program.largest_temporaries
        ]
    sums = collections.Counter[tuple[str, bool]]()  # A step's old and new state have one name, but two sites.
    for holder in holders:
        label = holder.name or f"from {wording.location(*holder.site.location)}"
        sums[label, bool(holder.name)] += holder.nbytes
    sizes = {argument.path: argument.nbytes for argument in program.arguments} if program else {}
    members = []
    for (label, is_path), nbytes in sums.most_common():
        each = sizes.get(label)
        copies = ""
        if each and nbytes > each and nbytes % each == 0:
            copies = f"{nbytes // each:,} copies of {format_size(each)}"
        members.append(Member(label, nbytes, is_path, copies))
    return members


def rows(holders: Sequence[Named], program: Program | None) -> Iterator[str]:
    """Yield each group of 1% or more, and below it its largest members."""
    total = sum(holder.nbytes for holder in holders)
    for name, nbytes, members in groups(holders, program):
        if 100 * nbytes < total:
            break
        yield f"{format_size(nbytes):>10}  {name}"
        if name.startswith("results"):
            continue  # Its only member is the line of the call.
        for member in members[:_MOST_MEMBERS]:
            if 100 * member.nbytes >= nbytes:
                copies = f" ({member.copies})" if member.copies else ""
                yield f"{'':10}  {format_size(member.nbytes):>10}  {member.label}{copies}"
