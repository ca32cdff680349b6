"""Reads a Jupyter notebook as one program: its code cells in order, with IPython's own syntax masked."""

import json
import json.decoder
import json.scanner
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NotRequired, TypedDict, cast

from jaxplace._model.findings import Edit, Position
from jaxplace._source.source import MAX_CODE_BYTES, Source, SourceError, check_size, splice, split_lines

MAX_NOTEBOOK_BYTES = 64 * 2**20

_NOTHING = "..."
_OS = "__import__('os')"
_QUOTES = "'\""
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_PYTHON_CELL_MAGICS = {"capture", "debug", "jaxplace", "prun", "time", "timeit"}
_MAGIC = re.compile(
    r"""(?P<indent>[ \t]*)(?:
        %(?:set_)?env\s+(?P<variable>\w+)[=\s]\s*(?P<value>.*)
      | %?cd[ \t]+(?:-q[ \t]+)?(?P<folder>[\w~"'./][^\r\n$={]*?)\s*$
      | (?P<assigned>[\w.,()\[\] ]+=\s*(?=%time\s))?
        (?P<timed>%(?:time|timeit|prun)\s+(?:-[nrpls]\s*\w+\s+|-[tcqo]\s+)*)(?=[\w(\[])
      | (?P<target>[\w.,()\[\] ]+=)\s*[%!]
      | [%!?]
      | [\w.*]+\?\??\s*$
      | (?:cat|cd|conda|cp|env|ls|matplotlib|mkdir|mv|pip|rm|run)[ \t]+(?:[\w~$"']|[-./][\w./-])
    )""",
    re.VERBOSE,
)
_COMPOUND = re.compile(r"(?:for|while|if|with)\b")
_STRING_BRACKET_OR_COMMENT = re.compile(r"\\.|'''|\"\"\"|['\"()\[\]{}#]")
_JSON_CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)


class _Located(str):
    """A string from the notebook's JSON, with the offsets of its text between the quotes."""

    start: int
    end: int


class _Cell(TypedDict):
    cell_type: str
    source: str | list[str]


class _Document(TypedDict):
    """The parts of a notebook's JSON that are read."""

    metadata: NotRequired[dict[str, dict[str, str]]]
    cells: list[_Cell]


class _Line(NamedTuple):
    """Where one line of the joined program is in the notebook."""

    cell: int
    number: int
    offset: int  # Of its first character, in the cell's text.
    is_python: bool


class Notebook(Source):
    """`passed_over` has the lines that `code` leaves out, by their cell and then their number there."""

    def __init__(self, raw: bytes) -> None:
        check_size(len(raw), MAX_NOTEBOOK_BYTES, "Clear its outputs")
        try:
            self._json = raw.decode()
            self._cells = _code_cells(json.loads(self._json.removeprefix("\ufeff")))
            texts = {cell: "".join(source) for cell, source in self._cells.items()}
        except (ValueError, RecursionError) as error:
            raise SourceError(f"it is not a notebook, which is JSON in UTF-8: {error}.") from None
        except (KeyError, TypeError, AttributeError):
            raise SourceError("it is not a notebook of format 4. Save it again in Jupyter.") from None
        check_size(sum(map(len, texts.values())), MAX_CODE_BYTES)
        self.lines = []
        self._lines = []
        self.passed_over: dict[int, dict[int, str]] = {}
        code = []
        for cell, text in texts.items():
            lines = split_lines(text)
            if text.endswith("\n"):  # So that each line break that an edit adds is one more line.
                lines.append("")
            offset = 0
            for number, (line, masked) in enumerate(zip(lines, _mask(lines), strict=True), 1):
                if masked is None or (masked.endswith(_NOTHING) and not line.endswith(_NOTHING)):
                    self.passed_over.setdefault(cell, {})[number] = line.strip()
                    masked = masked or ""
                self.lines.append(line)
                self._lines.append(_Line(cell, number, offset, masked == line))
                code.append(masked.rstrip("\r\n") + "\n")
                offset += len(line)
        self.code = "".join(code)

    def locate(self, line: int) -> tuple[int | None, int]:
        found = self._lines[min(line, len(self._lines)) - 1]
        return found.cell, found.number

    def line_of(self, cell: int, number: int) -> int:
        """Undo `locate`."""
        return next((n for n, line in enumerate(self._lines, 1) if line[:2] == (cell, number)), 0)

    def is_editable(self, edit: Edit) -> bool:
        lines = self._lines[edit.start[0] - 1 : edit.end[0]]
        return all(line.is_python and line.cell == lines[0].cell for line in lines)

    def rewrite(self, edits: Iterable[Edit]) -> bytes:
        """Apply edits to the JSON's text, so that outputs, indentation and escapes stay as they were."""
        cells = _code_cells(_load_located(self._json))
        changes = []
        for edit in edits:
            source = cast("_Located | list[_Located]", cells[self._lines[edit.start[0] - 1].cell])
            strings = source if isinstance(source, list) else [source]
            newline = "\\n"
            if strings is source:  # Jupyter keeps one string a line.
                opening = strings[0].start - 1
                newline += f'",{self._json[self._json.rindex("[", 0, opening) + 1 : opening]}"'
            text = newline.join(json.dumps(line, ensure_ascii=False)[1:-1] for line in edit.text.split("\n"))
            changes.append((self._offset(strings, edit.start), self._offset(strings, edit.end), text))
        return splice(self._json, changes).encode()

    def _offset(self, strings: list[_Located], position: Position) -> int:
        """Return the offset in the JSON's text of a position in the joined program."""
        remaining = self._lines[position[0] - 1].offset + self.column(position)
        for string in strings:
            if remaining < len(string):
                return list(_JSON_CHARACTER.finditer(self._json, string.start, string.end))[remaining].start()
            remaining -= len(string)
        return strings[-1].end


def _code_cells(notebook: _Document) -> dict[int, str | list[str]]:
    """Return each code cell's source by its number, or nothing if the notebook is not in Python."""
    metadata = notebook.get("metadata") or {}
    kernel = metadata.get("kernelspec") or {}
    info = metadata.get("language_info") or {}
    if "python" not in (kernel.get("language") or info.get("name") or "python").lower():
        return {}
    return {n: cell["source"] for n, cell in enumerate(notebook["cells"], 1) if cell["cell_type"] == "code"}


def _load_located(text: str) -> _Document:
    """Parse JSON so that its strings are `_Located`. Only the pure Python scanner allows that."""

    def parse_string(text: str, start: int, strict: bool) -> tuple[str, int]:
        value, end = json.decoder.scanstring(text, start, strict)  # type: ignore[attr-defined]
        located = _Located(value)
        located.start = start
        located.end = end - 1
        return located, end

    decoder = json.JSONDecoder()
    decoder.parse_string = parse_string  # type: ignore[attr-defined]
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return cast(_Document, decoder.raw_decode(text, text.index("{"))[0])


def _mask(lines: list[str]) -> Iterator[str | None]:
    """Yield a line of Python for each line of a cell, or None for a magic that leaves no statement."""
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if (cell_magic := _CELL_MAGIC.match(first)) and cell_magic[1] not in _PYTHON_CELL_MAGICS:
        yield from (None if line is first else "" for line in lines)
        return
    if first[:1] in (" ", "\t"):  # IPython takes the first line's indentation off the whole cell.
        indent = first[: len(first) - len(first.lstrip())]
        lines = [line.removeprefix(indent) for line in lines]
    quote = ""
    depth = 0
    continued = False
    magic = None
    for line in lines:
        if continued and magic:
            yield ""
        elif not (quote or depth or continued) and (magic := _MAGIC.match(line)):
            yield "" if cell_magic and line.lstrip().startswith("%%") else _python_for(magic)
            if magic["timed"]:
                magic = None
                quote, depth = _scan(line, quote, depth)
        else:
            magic = None
            yield line
            quote, depth = _scan(line, quote, depth)
        continued = line.rstrip("\r\n").endswith("\\")


def _python_for(magic: re.Match[str]) -> str | None:
    """Return a statement that does what a magic does to the program, or one that only holds its place."""
    indent = magic["indent"]
    if magic["variable"]:
        return f"{indent}{_OS}.environ[{magic['variable']!r}] = {magic['value'].strip()!r}"
    if magic["folder"]:  # IPython goes on if there is no such folder.
        folder = f"{_OS}.path.expanduser({magic['folder'].strip(_QUOTES)!r})"
        return f"{indent}{_OS}.path.isdir({folder}) and {_OS}.chdir({folder})"
    if magic["timed"]:
        statement = magic.string[magic.end() :]
        if _COMPOUND.match(statement):
            return indent + statement
        return (indent + (magic["assigned"] or "0;")).ljust(magic.end()) + statement  # It keeps its columns.
    return f"{indent}{magic['target'] or ''}{_NOTHING}" if indent or magic["target"] else None


def _scan(line: str, quote: str, depth: int) -> tuple[str, int]:
    """Return the open quote and the number of open brackets after `line`. In either, `%` is no magic."""
    for token in _STRING_BRACKET_OR_COMMENT.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] in "'\"":
            quote = token
        else:
            depth += (token in "([{") - (token in ")]}")
    return quote, depth
