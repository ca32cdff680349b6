"""Reduces a program's HLO to its schedule: the work of each kernel and collective, in the order they run."""

from collections.abc import Sequence

from jaxplace._cost import arithmetic, groups, traffic, widening
from jaxplace._cost.arithmetic import Arithmetic
from jaxplace._model import times
from jaxplace._model.hlo import Computation, Instruction, Module
from jaxplace._model.sites import Site
from jaxplace._model.times import Schedule, Task

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_NO_KERNEL |= {"add-dependency", "partition-id", "replica-id"}
_UNKNOWN = ("ragged-dot", "infeed", "outfeed", "send", "recv")


def of(module: Module, order: Sequence[int] = (0,)) -> Schedule:
    """Return the schedule. `order` has the place in the job of each of the program's devices."""
    builder = _Builder(module, order)
    builder.block(module.entry)
    return Schedule(tuple(builder.blocks), tuple(builder.sites), tuple(builder.groups), module.for_cpu)


class _Builder:
    """Collects a schedule's blocks, and numbers its sites and its groups of devices."""

    def __init__(self, module: Module, order: Sequence[int]) -> None:
        self._module = module
        self._order = order
        self.blocks: list[tuple[Task, ...]] = []
        self.sites: dict[Site, int] = {}
        self.groups: dict[tuple[int, ...], int] = {}

    def block(self, name: str) -> int:
        """Add the tasks of a computation, after those of any that it calls, and return their index."""
        computation = self._module.computations[name]
        payloads = computation.payloads()
        tasks: list[Task] = []
        started: dict[str, int] = {}
        for instruction in computation.instructions.values():
            opcode = instruction.opcode
            if opcode in _NO_KERNEL:
                continue
            if opcode.endswith("-done"):
                if (position := started.get(instruction.operands[0])) is not None:
                    tasks.append(Task(times.WAIT, tasks[position].site, links=(position,)))
                continue
            if instruction.name in payloads:
                nbytes = payloads[instruction.name]
                if self._true_precision(computation, instruction.operands):
                    nbytes //= 2
                task = self._collective(instruction, nbytes)
            elif opcode in ("while", "conditional", "call", "call-start", "async-start"):
                task = self._control_flow(instruction)
            else:
                task = self._kernel(instruction, computation)
                is_idle = task.kind == times.KERNEL and not task.operations
                if is_idle and self._true_precision(computation, [instruction.name]):
                    continue  # It does nothing but widen.
            if task.overlaps:
                started[instruction.name] = len(tasks)
            tasks.append(task)
        self.blocks.append(tuple(tasks))
        return len(self.blocks) - 1

    def _site(self, site: Site) -> int:
        return self.sites.setdefault(site, len(self.sites))

    def _control_flow(self, instruction: Instruction) -> Task:
        """Return the task of a loop or a conditional. A call counts as a loop of one trip."""
        kind = times.BRANCH if instruction.opcode == "conditional" else times.LOOP
        trips = instruction.trips if instruction.opcode == "while" else 1
        skipped = ""
        if trips is not None:  # The runtime counts the trips itself, and never runs the condition.
            skipped = instruction.find(r"condition=%([\w.-]+)")
        blocks = tuple(self.block(callee) for callee in instruction.callees if callee != skipped)
        return Task(kind, self._site(instruction.site), links=blocks, repeats=trips)

    def _collective(self, instruction: Instruction, nbytes: int) -> Task:
        order = self._order
        group = tuple(order[member % len(order)] for member in groups.members(instruction, len(order)))
        return Task(
            instruction.opcode.removesuffix("-start"),
            self._site(instruction.site),
            nbytes,
            links=(self.groups.setdefault(group, len(self.groups)),),
            overlaps=instruction.opcode.endswith("-start") and '"is_sync":true' not in instruction.attributes,
        )

    def _kernel(self, instruction: Instruction, computation: Computation) -> Task:
        """Return the task of one kernel, with the arithmetic of all that is fused into it."""
        is_async = instruction.opcode.endswith("-start")
        if is_async:  # Its shape is that of its operands, then its result, then perhaps some context.
            opcode = instruction.opcode.removesuffix("-start")
            result = 0 if opcode == "copy" else len(computation.inputs(instruction))
            arrays = instruction.arrays[result : result + 1]
            instruction = instruction._replace(opcode=opcode, arrays=arrays or instruction.arrays)
        if instruction.opcode == "fusion":
            body = self._module.computations[instruction.callees[0]]
            nbytes = traffic.of_fusion(body)
            inner = self._fused(body)
        else:
            nbytes = traffic.of_instruction(instruction, computation)
            inner = [(instruction, computation)]
        if any(array.on_host for array in (*instruction.arrays, *computation.inputs(instruction))):
            return Task(times.OFFLOAD, self._site(instruction.site), nbytes // 2, overlaps=is_async)
        counted = [(arithmetic.count(each, owner), each) for each, owner in inner]
        known = [(work, each) for work, each in counted if work] or [(Arithmetic(), instruction)]
        main, source = max(known, key=lambda pair: (pair[0].flops, pair[0].operations))
        precision = main.precision
        # A product's precision is that of its operands, and any other kernel's that of its result.
        deciding = instruction.operands if main.flops else (instruction.name,)
        if narrow := self._true_precision(computation, deciding):
            nbytes //= 2
            if main.flops and main.kind != times.SOLVER:
                precision = narrow
        # A fusion has the line of its last operation, but a product inside it is what takes the time.
        site = instruction.site
        if source.site.file and (main.flops or not site.file):
            site = source.site
        return Task(
            main.kind,
            self._site(site),
            nbytes,
            sum(work.flops for work, _ in known),
            precision,
            sum(work.operations for work, _ in known),
            repeats=main.launches,
            unknown=next(filter(None, (_unknown(each, work) for work, each in counted)), ""),
        )

    def _true_precision(self, computation: Computation, names: Sequence[str]) -> str:
        """Return the 16-bit type that the CPU compiler widened any of these results from, or nothing."""
        found = (widening.true_precision(self._module, computation, name) for name in names)
        return next(filter(None, found), "")

    def _fused(self, body: Computation) -> list[tuple[Instruction, Computation]]:
        """Return the working instructions of a fusion, each with its computation."""
        found = []
        for instruction in body.instructions.values():
            if instruction.opcode == "fusion":
                found += self._fused(self._module.computations[instruction.callees[0]])
            elif instruction.opcode not in _NO_KERNEL:
                found.append((instruction, body))
        return found


def _unknown(instruction: Instruction, work: Arithmetic | None) -> str:
    """Return the name of an operation whose arithmetic is not known."""
    if "jaxplace_pallas" in instruction.attributes:
        return "a Pallas kernel"
    if target := instruction.find(r'jaxplace_ffi_([^/")]+)'):
        return target
    if work is None:
        target = instruction.find(r'custom_call_target="(.*?)"')
        return "a host callback" if "callback" in target else target
    return instruction.opcode if instruction.opcode in _UNKNOWN else ""
