"""What the HTML report draws besides time: the peak as a tree, shardings, programs, lines and source."""

import collections
import itertools
import linecache
import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._cost.grouping import PATH_STEP
from jaxplace._model.events import LARGE, Call, Compile
from jaxplace._model.findings import Finding
from jaxplace._model.memory import Memory, group_of_path
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line, Site
from jaxplace._report import holdings, wording
from jaxplace._trace.answers import LineBytes
from jaxplace._trace.totals import Totals, by_line

_MOST_SHARDINGS = 24
_MOST_DEVICES = 256  # Drawn for one array.
_MOST_PROGRAMS = 200
_DEEPEST = 20  # Levels of the tree.
_LINES_AROUND = 3
_LONGEST_LINE = 500  # Characters. A trace keeps as many of a line.
_SIZE = operator.attrgetter("touched_bytes")


@dataclass
class Node:
    """A node of the tree of arrays. Its bytes are those of all the leaves below it."""

    name: str
    nbytes: int = 0
    children: dict[str, "Node"] = field(default_factory=dict)
    member: holdings.Member | None = None  # Of a leaf.

    def add(self, member: holdings.Member) -> None:
        """Add a leaf below this node, with a node for each part of its pytree path."""
        parts = PATH_STEP.findall(member.label)
        node = self
        for name in [*parts[:_DEEPEST], "".join(parts[_DEEPEST:])]:
            node = node.children.setdefault(name, Node(name))
            node.nbytes += member.nbytes
        node.member = member

    def branches(self) -> Iterator["Node"]:
        """Yield the children, largest first. A chain with no fork is one node."""
        for node in sorted(self.children.values(), key=lambda node: -node.nbytes):
            while len(node.children) == 1 and not node.member:
                (only,) = node.children.values()
                node = Node(node.name + only.name, node.nbytes, only.children, only.member)
            yield node


def peak_tree(memory: Memory, process: Process) -> list[Node]:
    """Return a tree for each group, which branches as the pytree paths of its members do."""
    trees = []
    for group in holdings.groups(holdings.holders_of(memory), process.programs.get(memory.peak_program or 0)):
        tree = Node(group.name, group.nbytes)
        for index, member in enumerate(group.members):
            if member.is_path:
                tree.add(member)
            else:  # Two temporaries may have one label.
                tree.children[f"#{index}"] = Node(member.label, member.nbytes, member=member)
        trees.append(tree)
    return trees


def layouts(process: Process) -> dict[str, str]:
    """Return the type, shape and sharding of each named array, as the largest program takes it."""
    programs = sorted(process.programs.values(), key=_SIZE)
    return {
        leaf.path: ", ".join(filter(None, [f"{leaf.dtype}{list(leaf.shape)}", leaf.sharding]))
        for program in programs
        for leaf in program.arguments
    }


class ShardingPicture(NamedTuple):
    """The devices of a mesh, each with the number of the part that it holds."""

    argument: Argument
    others: list[str]  # The paths of the leaves with the same shape and sharding.
    columns: int
    parts: list[int]
    distinct: int


def shardings(recording: Recording) -> list[ShardingPicture]:
    """Return a picture for each of the largest sharded arguments. Leaves that are alike share one."""
    alike = collections.defaultdict[object, dict[str, Argument]](dict)
    for program in (program for process in recording.processes for program in process.programs.values()):
        for leaf in program.arguments:
            is_large = leaf.nbytes * program.devices >= LARGE * leaf.replicas
            if is_large and leaf.mesh and leaf.path and all(size > 0 for _, size in leaf.mesh):
                alike[group_of_path(leaf.path), leaf.shape, leaf.mesh, leaf.spec].setdefault(leaf.path, leaf)
    groups = sorted((list(group.values()) for group in alike.values()), key=lambda g: -g[0].nbytes * len(g))
    return [_picture(group[0], [leaf.path for leaf in group[1:]]) for group in groups[:_MOST_SHARDINGS]]


def _picture(leaf: Argument, others: list[str]) -> ShardingPicture:
    """Number the part of `leaf` that each device of its mesh holds, in the mesh's order."""
    sizes = dict(leaf.mesh)
    used = [axis for axes in leaf.spec for axis in axes if axis in sizes]
    parts = []
    for coordinates in itertools.islice(itertools.product(*map(range, sizes.values())), _MOST_DEVICES):
        position = dict(zip(sizes, coordinates, strict=True))
        part = 0
        for axis in used:
            part = part * sizes[axis] + position[axis]
        parts.append(part)
    return ShardingPicture(
        leaf, others, min(leaf.mesh[-1][1], 16), parts, math.prod(sizes[axis] for axis in used)
    )


class ProgramRow(NamedTuple):
    """The calls and compilations of one function from one line."""

    program: Program  # The largest, of those for one function and line.
    calls: int
    compiles: int
    seconds: float


def programs(recording: Recording) -> list[ProgramRow]:
    """Return the rows of the table of programs, with those that do most work first."""
    rows: dict[object, ProgramRow] = {}
    for process, tally in recording.tallies(Call):
        program = process.programs.get(tally.event.program or 0)
        if program and (tally.event.jitted or program.touched_bytes >= LARGE):
            key = tally.event.function, tally.site.location
            row = rows.get(key, ProgramRow(program, 0, 0, 0.0))
            rows[key] = row._replace(
                program=max(row.program, program, key=_SIZE), calls=row.calls + tally.count
            )
    for _, compiled in recording.tallies(Compile):
        key = compiled.event.function, compiled.site.location
        if known := rows.get(key):
            rows[key] = known._replace(
                compiles=known.compiles + compiled.count, seconds=known.seconds + compiled.seconds
            )
    return sorted(rows.values(), key=lambda row: -row.calls * row.program.touched_bytes)[:_MOST_PROGRAMS]


def lines(recording: Recording, causes: Sequence[LineBytes]) -> list[tuple[Site, Totals, int]]:
    """Return each line with its totals and what it holds at the peak, by a dry run's `causes` if it has any.

    Those blame the lines inside a jitted function, which have no totals, and they then come first.
    """
    rows = {site.location: (site, sums) for site, sums in by_line(recording)}
    held = collections.Counter[Line]()
    fullest = wording.fullest(recording)
    for cause in causes:
        held[cause.file, cause.line] += cause.bytes
    for holder in holdings.holders_of(fullest.memory) if fullest and not causes else ():
        held[holder.site.location] += holder.nbytes
    sites = {cause.site.location: cause.site for cause in fullest.memory.causes} if fullest else {}
    for line in held:
        rows.setdefault(line, (sites.get(line, Site(*line)), Totals()))
    found = [(site, sums, held[line]) for line, (site, sums) in rows.items()]
    return sorted(found, key=lambda row: -row[2]) if causes else found


def source_around(finding: Finding) -> list[tuple[int, str]]:
    """Return the numbered lines around a finding's, or only its own if the file is gone or has changed."""
    if not finding.source:
        return []
    is_source = finding.file.endswith(".py") and os.path.isfile(finding.file)
    lines = linecache.getlines(finding.file) if is_source else []
    if (
        not 0 < finding.line <= len(lines)
        or lines[finding.line - 1].strip()[:_LONGEST_LINE] != finding.source
    ):
        return [(finding.line, finding.source)]
    numbers = range(max(1, finding.line - _LINES_AROUND), min(len(lines), finding.line + _LINES_AROUND) + 1)
    return [(number, lines[number - 1].rstrip().expandtabs()[:_LONGEST_LINE]) for number in numbers]
