"""Reads optimised HLO text, which has the same form from every compiler, into plain data.

jaxlib's own parser shows Python no attributes, callees or source lines, which are most of what is needed.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxplace._model.hlo import Array, Computation, HloModule, Instruction
from jaxplace._model.sites import UNKNOWN, Line, Site
from jaxplace._runtime import stack

_HEADER = re.compile(r"\n(ENTRY )?%?([\w.-]+) (?:\(.*)?\{(?=\n)")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?[\]})]) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(([a-z]+?)(\d*)(?:e\d+m\d+\w*)?)\[([\d,<=]*)\](\{[^}]*\})?")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(r"\b(?:body|condition|to_apply|calls|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_FRAME = re.compile(r"stack_frame_id=(\d+)")
_TABLE = re.compile(r"\n([A-Za-z]+)\n((?:\d+ .*\n)+)")
_FILE_LOCATION = re.compile(r"(\{file_name_id=(\d+) function_name_id=\d+ line=)(\d+)")
_CALLERS = ("fusion", "while", "conditional", "call")
_HOST_SPACE = "S(5)"


def read(text: str) -> HloModule:
    """Return the module. Each computation is parsed when it is first asked for, since most never are."""
    headers = list(_HEADER.finditer(text))
    entry = next((header[2] for header in headers if header[1]), "")
    starts = {header[2]: header.end() for header in headers}
    frames = _Frames(text[: headers[0].start() + 1] if headers else "")
    # A GPU's scheduler leaves a fingerprint in the first line, and a TPU's layouts have tiles.
    first_line = text[: text.find("\n")]
    for_cpu = "fingerprint_before_lhs" not in first_line and ":T(" not in first_line
    devices = int(_field("num_partitions", first_line) or 1) * int(_field("replica_count", first_line) or 1)
    return HloModule(_Computations(text, starts, frames), entry, devices, for_cpu)


def with_moved_lines(text: str, moves: Mapping[Line, int]) -> str:
    """Return the text with new numbers for some of its source lines."""
    files = _Frames(text[: text.find("\nFunctionNames")]).files

    def moved(match: re.Match[str]) -> str:
        return f"{match[1]}{moves.get((files[match[2]], int(match[3])), match[3])}"

    return _FILE_LOCATION.sub(moved, text)


class _Computations(Mapping[str, Computation]):
    """A module's computations by name, each parsed when it is first looked up."""

    def __init__(self, text: str, starts: dict[str, int], frames: "_Frames") -> None:
        self._text = text
        self._starts = starts
        self._frames = frames
        self._parsed = {"": Computation({}, "")}  # The entry of a backend that gives no text.

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, name: str) -> Computation:
        if name not in self._parsed:
            start = self._starts[name]
            self._parsed[name] = self._parse(self._text[start : self._text.index("\n}", start)])
        return self._parsed[name]

    def _parse(self, text: str) -> Computation:
        instructions: dict[str, Instruction] = {}
        root = ""
        for match in filter(None, map(_INSTRUCTION.match, text.split("\n"))):
            is_root, name, shape, opcode, rest = match.groups()
            inside, _, attributes = rest.partition("), ")
            operands = tuple(operand for operand in _NAME.findall(inside) if operand in instructions)
            callees: list[str] = []
            if opcode in _CALLERS or opcode.endswith("-start"):
                callees = _NAME.findall(" ".join(_CALLEES.findall(attributes)))
            if opcode in ("parameter", "constant"):
                attributes = rest
            frame = _FRAME.search(attributes)
            site, callers, library = self._frames.source(frame[1] if frame else "")
            instructions[name] = Instruction(
                name, opcode, _arrays(shape), operands, tuple(callees), site, attributes, callers, library
            )
            if is_root:
                root = name
        return Computation(instructions, root)


class _Source(NamedTuple):
    """Where an instruction came from, with the fields of `Instruction`."""

    site: Site = UNKNOWN
    callers: tuple[Line, ...] = ()
    library_function: str = ""


class _Frames:
    """The tables of files, lines and stack frames at the top of the text."""

    def __init__(self, text: str) -> None:
        self._tables: dict[str, dict[str, str]] = {
            title: dict(row.split(" ", 1) for row in rows.split("\n") if row)
            for title, rows in _TABLE.findall(text)
        }
        self._sources = {"": _Source()}
        self.files = {number: _unquoted(name) for number, name in self._tables.get("FileNames", {}).items()}

    def source(self, number: str) -> _Source:
        """Return what is known of the stack that ends at this frame."""
        inner_frames = []
        while number not in self._sources:
            self._sources[number] = _Source()  # So that a table with a cycle ends the loop.
            inner_frames.append(number)
            parent = _field("parent_frame_id", self._row("StackFrames", number))
            number = str(int(parent) - 1) if parent else ""  # XLA prints a parent's id plus 1.
        source = self._sources[number]
        for inner in reversed(inner_frames):
            source = self._sources[inner] = self._enter(source, inner)
        return source

    def _enter(self, outer: _Source, number: str) -> _Source:
        """Return a stack with one more frame."""
        location = self._row("FileLocations", _field("file_location_id", self._row("StackFrames", number)))
        file = self.files.get(_field("file_name_id", location), "")
        function = _unquoted(self._row("FunctionNames", _field("function_name_id", location)))
        owner = stack.owner(file) if file else stack.Owner.PLUMBING
        if owner is stack.Owner.LIBRARY:
            return outer._replace(library_function=function.partition(".<locals>")[0])
        if owner is stack.Owner.PLUMBING:
            return outer
        site = stack.at(file, int(_field("line", location) or 0), function)
        # The stack of a loop's body repeats the frames around the loop.
        lines = dict.fromkeys([*outer.callers, outer.site.location])
        return _Source(site, tuple(line for line in lines if line[1] and line != site.location))

    def _row(self, table: str, number: str) -> str:
        return self._tables.get(table, {}).get(number, "")


def _field(name: str, text: str) -> str:
    """Return the digits after `name=`, or an empty string."""
    match = re.search(rf"\b{name}=(\d+)", text)
    return match[1] if match else ""


def _unquoted(text: str) -> str:
    """Return the text of a quoted name, in which XLA has escaped each byte of UTF-8 as C does."""
    escaped = text.strip('"').encode("latin-1", "replace")
    return escaped.decode("unicode_escape").encode("latin-1").decode(errors="replace")


@functools.lru_cache(maxsize=4096)
def _arrays(shape: str) -> tuple[Array, ...]:
    """Return the arrays in a shape such as `(f32[8,2]{1,0}, s32[])`."""
    found = []
    for dtype, family, width, sizes, layout in _ARRAY.findall(shape):
        if family not in ("token", "opaque"):
            # A type that is narrower than a byte takes a whole one, unless the layout packs it.
            packed = re.search(r"E\((\d+)\)", layout)
            bits = int(packed[1]) if packed else max(8, int(width or 8))
            lengths = tuple(map(int, re.findall(r"\d+", sizes)))
            order = map(int, re.findall(r"\d+", layout.partition(":")[0]))  # From the minor axis on.
            minor = next((axis - len(lengths) for axis in order if lengths[axis] > 1), -1)
            found.append(Array(dtype, lengths, bits, _HOST_SPACE in layout, minor))
    return tuple(found)
