"""Reads a compiled program's optimised HLO text, which has the same form from every compiler."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._model.programs import Collective, Temporary
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._runtime import stack

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?[\]})]) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+?)(\d*)(?:e\d+m\d+\w*)?\[([\d,<=]*)\](\{[^}]*\})?")
_CALLEE = re.compile(r"\b(?:body|condition|to_apply|calls|true_computation|false_computation)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")
_HOST_SPACE = "S(5)"
# These make no buffer of their own.
_VIEWS = {"parameter", "tuple", "get-tuple-element", "bitcast", "while", "conditional", "call", "constant"}
_VIEWS |= {"opt-barrier", "dynamic-update-slice", "add-dependency"}
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COLLECTIVES += ("ragged-all-to-all", "collective-broadcast")  # type: ignore[assignment]
_MOST = 8


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str
    is_root: bool

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition("), ")[0])


class Module:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, _Instruction]] = {}
        self._tables: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._entry = ""
        section, body = "", dict[str, _Instruction]()
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                body[match[2]] = _Instruction(match[2], match[3], match[4], match[5], bool(match[1]))
            elif match := _HEADER.match(line):
                body = self._computations[match[2]] = {}
                self._entry = match[2] if match[1] else self._entry
            elif line.isalpha():
                section = line
            elif line[:1].isdigit():
                number, _, value = line.partition(" ")
                self._tables[section][number] = value

    def _walk(
        self, name: str, runs: int, fusions: bool
    ) -> Iterator[tuple[_Instruction, dict[str, _Instruction], int]]:
        """Each instruction, its computation, and how often it runs. Unknown trip counts are taken as 1."""
        body = self._computations.get(name, {})
        for instruction in body.values():
            yield instruction, body, runs
            if instruction.opcode in ("while", "conditional", "call") or (
                fusions and (instruction.opcode == "fusion" or instruction.opcode.endswith("-start"))
            ):
                trips = re.search(r'known_trip_count"?:\s*\{"?n"?:\s*"?(\d+)', instruction.rest)
                branches = re.findall(r"[\w.-]+", "".join(_BRANCHES.findall(instruction.rest)))
                for callee in (*_CALLEE.findall(instruction.rest), *branches):
                    yield from self._walk(callee, runs * int(trips[1]) if trips else runs, fusions)

    def largest_temporaries(self, at_most: int) -> tuple[Temporary, ...]:
        """The largest array that each line of source makes inside the program."""
        entry = self._computations.get(self._entry, {})
        results = {name for root in entry.values() if root.is_root for name in (root.name, *root.operands)}
        largest: dict[tuple[str, int], Temporary] = {}
        for instruction, _, _ in self._walk(self._entry, 1, fusions=False):
            if (
                instruction.opcode in _VIEWS
                or instruction.name in results
                or instruction.opcode.endswith("-done")
            ):
                continue
            nbytes, shape = max(_arrays(instruction.shape), default=(0, ""))
            if 64 * nbytes >= at_most >= nbytes and (site := self._site(instruction)).file:
                known = largest.get(site.location)
                if known is None or nbytes > known.nbytes:
                    largest[site.location] = Temporary(site, nbytes, shape)
        return tuple(sorted(largest.values(), key=lambda found: -found.nbytes)[:_MOST])

    def collectives(self) -> tuple[Collective, ...]:
        """Each counts the larger of its operands and its result, on one device."""
        sums: dict[tuple[str, Site], list[int]] = collections.defaultdict(lambda: [0, 0])
        for instruction, body, runs in self._walk(self._entry, 1, fusions=True):
            kind = instruction.opcode.removesuffix("-start")
            if kind in _COLLECTIVES:
                operands = [
                    size
                    for name in instruction.operands
                    if name in body
                    for size, _ in _arrays(body[name].shape)
                ]
                result = sum(size for size, _ in _arrays(instruction.shape))
                # The result of a start holds its operands too.
                repeats = instruction.opcode in ("all-gather-start", "collective-permute-start")
                total = sums[kind, self._site(instruction)]
                total[0] += runs * max(sum(operands), result - repeats * sum(operands))
                total[1] += runs
        found = (Collective(kind, site, *total) for (kind, site), total in sums.items())
        return tuple(sorted(found, key=lambda collective: -collective.nbytes))

    def _site(self, instruction: _Instruction) -> Site:
        """The innermost frame of the user's."""
        number = _field("stack_frame_id", instruction.rest)
        for _ in range(64):
            frame = self._tables["StackFrames"].get(number, "")
            location = self._tables["FileLocations"].get(_field("file_location_id", frame), "")
            file = self._tables["FileNames"].get(_field("file_name_id", location), "").strip('"')
            file = (
                file.encode("latin-1", "replace")
                .decode("unicode_escape")
                .encode("latin-1")
                .decode(errors="replace")
            )
            if not file:
                break
            if stack.owner(file) is stack.Owner.USER:
                function = self._tables["FunctionNames"].get(_field("function_name_id", location), "")
                return stack.at(file, int(_field("line", location) or 0), function.strip('"'))
            number = str(int(_field("parent_frame_id", frame) or 1) - 1)  # The text has it one too high.
        return UNKNOWN


def _field(name: str, text: str) -> str:
    match = re.search(rf"\b{name}=(\d+)", text)
    return match[1] if match else ""


def _arrays(shape: str) -> Iterator[tuple[int, str]]:
    """The bytes and the type of each array in device memory."""
    for match in _ARRAY.finditer(shape):
        if _HOST_SPACE not in (match[4] or ""):
            elements = math.prod(map(int, re.findall(r"\d+", match[3])))
            yield elements * int(match[2] or 8) // 8, match[0].partition("{")[0]
