"""Reduces a program's HLO to its schedule: the work of each kernel and collective, in the order they run."""

from collections.abc import Sequence
from typing import TypeVar

from jaxplace._cost import groups, trips, widening
from jaxplace._cost import kernels as models
from jaxplace._model import kernels
from jaxplace._model.hlo import Computation, HloModule, Instruction
from jaxplace._model.kernels import Schedule, ScheduleEntry, Work
from jaxplace._model.sites import Site

NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
NO_KERNEL |= {"add-dependency", "partition-id", "replica-id"}
_THREEFRY = 120  # Operations, in its twenty rounds.

T = TypeVar("T")


def of(module: HloModule, order: Sequence[int] = (0,), given: Sequence[trips.GivenTrips] = ()) -> Schedule:
    """Return the schedule. `order` has the place in the job of each of the program's devices."""
    builder = _ScheduleBuilder(module, order, given)
    builder.block(module.entry, trips.Scalars(module, module.entry))
    blocks = tuple(builder.blocks)
    return Schedule(blocks, tuple(builder.works), tuple(builder.sites), tuple(builder.groups), module.for_cpu)


def _number(numbers: dict[T, int], item: T) -> int:
    return numbers.setdefault(item, len(numbers))


def _makes_random_bits(instruction: Instruction) -> bool:
    """Tell whether this is Threefry's loop, which has five trips and carries two sets of four rotations."""
    return instruction.trips == 5 and [array[:2] for array in instruction.arrays].count(("u32", (4,))) == 2


class _ScheduleBuilder:
    """Collects a schedule's blocks, and numbers its works, its sites and its groups of devices."""

    def __init__(self, module: HloModule, order: Sequence[int], given: Sequence[trips.GivenTrips]) -> None:
        self._module = module
        self._order = order
        self._given = given
        self.blocks: list[tuple[ScheduleEntry, ...]] = []
        self.works: dict[Work, int] = {}
        self.sites: dict[Site, int] = {}
        self.groups: dict[tuple[int, ...], int] = {}

    def block(self, name: str, scalars: trips.Scalars) -> int:
        """Add the entries of a computation, after those of any that it calls, and return their index."""
        computation = self._module.computations[name]
        payloads = computation.payloads()
        entries: list[ScheduleEntry] = []
        started: dict[str, int] = {}
        for instruction in computation.instructions.values():
            opcode = instruction.opcode
            entry = None
            if opcode.endswith("-done"):
                if (position := started.get(instruction.operands[0])) is not None:
                    entry = ScheduleEntry(kernels.WAIT, entries[position].site, (position,))
            elif instruction.name in payloads:
                entry = self._collective(instruction, computation, payloads[instruction.name])
            elif self._module.for_cpu and _makes_random_bits(instruction):
                entry = self._random_bits(instruction)
            elif opcode in ("while", "conditional", "call", "call-start", "async-start"):
                entry = self._control_flow(instruction, scalars)
            elif opcode not in NO_KERNEL:
                entry = self._kernel(instruction, computation)
            if entry:
                if entry.kind == kernels.START:
                    started[instruction.name] = len(entries)
                entries.append(entry)
        self.blocks.append(tuple(entries))
        return len(self.blocks) - 1

    def _control_flow(self, instruction: Instruction, scalars: trips.Scalars) -> ScheduleEntry:
        """Return the entry of a loop or a conditional. A call counts as a loop of one trip."""
        site = _number(self.sites, instruction.site)
        callees = (
            scalars.branches(instruction) if instruction.opcode == "conditional" else instruction.callees
        )
        if instruction.trips is not None:
            # The runtime counts the trips itself, and never runs the condition.
            callees = (instruction.called_as("body"),)
        given = self._given
        if instruction.opcode == "while" and instruction.trips is None:
            # A library's loops all have the user's one line, and its trips are for the outermost.
            self._given = [each for each in given if not each.names(instruction)]
        blocks = tuple(self.block(callee, scalars.inside(instruction, callee)) for callee in callees)
        self._given = given
        if instruction.opcode == "conditional":
            return ScheduleEntry(kernels.BRANCH, site, blocks)
        if instruction.opcode != "while":
            return ScheduleEntry(kernels.COUNTED_LOOP, site, blocks)
        if instruction.trips is not None:
            return ScheduleEntry(kernels.COUNTED_LOOP, site, blocks, instruction.trips)
        return ScheduleEntry(kernels.WHILE_LOOP, site, blocks, *trips.of(instruction, scalars, self._given))

    def _random_bits(self, loop: Instruction) -> ScheduleEntry:
        """Return one kernel for the loop in which the CPU makes random bits. An accelerator unrolls it."""
        size = max(array.size for array in loop.arrays)
        work = Work(kernels.ELEMENTWISE, "", (size,), "u32", operations=(("logic", _THREEFRY * size),))
        return ScheduleEntry(kernels.RUN, _number(self.sites, loop.site), (_number(self.works, work),))

    def _collective(self, instruction: Instruction, computation: Computation, nbytes: int) -> ScheduleEntry:
        if widening.widened_from(self._module, computation, instruction.operands):
            nbytes //= 2
        order = self._order
        group = tuple(order[member % len(order)] for member in groups.members(instruction, len(order)))
        work = Work(instruction.opcode.removesuffix("-start"), read=nbytes)
        overlaps = instruction.opcode.endswith("-start") and '"is_sync":true' not in instruction.attributes
        links = _number(self.works, work), _number(self.groups, group)
        kind = kernels.START if overlaps else kernels.RUN
        return ScheduleEntry(kind, _number(self.sites, instruction.site), links)

    def _kernel(self, instruction: Instruction, computation: Computation) -> ScheduleEntry | None:
        """Return the entry of one kernel, or of a copy to or from the host."""
        described = models.describe(instruction, computation, self._module)
        work = described and widening.undone(described[0], instruction, computation, self._module)
        if described is None or work is None:
            return None
        source = described[1]
        return ScheduleEntry(
            kernels.START if instruction.opcode.endswith("-start") else kernels.RUN,
            _number(self.sites, source.site),
            (_number(self.works, work),),
            is_recomputed="rematted_computation" in source.operation or ".remat" in instruction.name,
        )
