"""The files of a program, and what they become after some changes."""

import ast
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxplace._model.findings import Edit
from jaxplace._model.sites import Line, file_and_cell, installed_path, is_notebook
from jaxplace._source import patches
from jaxplace._source.editor import JAX_PACKAGES, Addition, Change, late_imports_of_jax, leading_imports
from jaxplace._source.module import Module
from jaxplace._source.notebook import Notebook
from jaxplace._source.source import PythonFile, Source, SourceError
from jaxplace._source.tree import end


class Edited(NamedTuple):
    """A file after some changes."""

    content: bytes
    origins: list[int]  # For each line number, the line of the original that it stands for.
    source: Source


class Project:
    """Reads each file once, so that every change is an edit of the same text."""

    def __init__(self, script: str = "") -> None:
        """Take the user's files to be those in the current folder, the script's, or the script's checkout."""
        folder = Path(script).resolve().parent if os.path.isfile(script) else Path.cwd()
        checkouts = [each for each in (folder, *folder.parents) if (each / ".git").exists()]
        self._roots = [Path.cwd(), folder, *checkouts[:1]]
        self._script = os.path.abspath(script)
        self._modules: dict[str, Module | None] = {}
        self._originals: dict[str, bytes] = {}

    def module(self, file: str) -> Module | None:
        """Return a file's module, unless it is not the user's or cannot be edited."""
        if file not in self._modules:
            self._modules[file] = self._read(file)
        return self._modules[file]

    def line(self, location: Line, edited: Mapping[str, Edited]) -> Line:
        """Return a site's line as its module counts it. A notebook's cells are one module."""
        file, cell = file_and_cell(location[0])
        if cell and isinstance(source := self._source(file, edited), Notebook):
            return file, source.line_of(cell, location[1])
        return location

    def shown(self, location: Line, edited: Mapping[str, Edited]) -> Line:
        """Undo `line`."""
        source = self._source(location[0], edited)
        return source.shown(*location) if source else location

    def _source(self, file: str, edited: Mapping[str, Edited]) -> Source | None:
        if file in edited:
            return edited[file].source
        module = self.module(file)
        return module.source if module else None

    def main(self) -> Module | None:
        """Return the script's module."""
        return self.module(self._script)

    def find(self, importer: Module, name: str) -> tuple[Module | None, str]:
        """Return the user's module that a dotted name is or is in, and in that case its name there."""
        parts = name.lstrip(".").split(".")
        dots = len(name) - len(name.lstrip("."))
        above = importer.path.parents
        package_root = next((each for each in above if not (each / "__init__.py").exists()), Path())
        folders = above[dots - 1 : dots] if dots else [package_root, *self._roots]
        for path, rest in ((parts, ""), (parts[:-1], parts[-1])):
            for folder in folders if path or dots else ():
                for file in (f"{folder.joinpath(*path)}.py", str(folder.joinpath(*path, "__init__.py"))):
                    if module := self.module(file):
                        return module, rest
        return None, ""

    def _read(self, file: str) -> Module | None:
        if installed_path(file) or not os.path.isabs(file) or not os.path.isfile(file):
            return None
        if not any(map(Path(file).resolve().is_relative_to, self._roots)):
            return None
        try:
            raw = self._originals[file] = Path(file).read_bytes()
            source = _decoded(file, raw)
            source.rewrite([])  # Raises if writing the file back would change other bytes.
            return Module(Path(file), source, source.parse())
        except (OSError, SourceError):
            return None

    def apply(self, changes: Iterable[Change]) -> dict[str, Edited]:
        """Return the files that the changes touch. Raises `SourceError` if the changes do not combine."""
        by_file: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            by_file[change.file].append(change)
        return {file: self._edited(file, found) for file, found in sorted(by_file.items())}

    def _edited(self, file: str, changes: list[Change]) -> Edited:
        module = self._modules[file]
        assert module is not None
        edits = [*_preamble(module, changes), *(edit for change in changes for edit in change.edits)]
        edits.sort(key=lambda edit: (edit.start, edit.end, edit.rank if isinstance(edit, Addition) else 0))
        # Which of two changes' insertions at one position should come first is not known.
        spans = ({edit[:2] for edit in each.edits if not isinstance(edit, Addition)} for each in changes)
        ranges = list(itertools.chain.from_iterable(spans))
        overlap = any(first.end > second.start for first, second in itertools.pairwise(edits))
        if overlap or len(set(ranges)) < len(ranges):
            raise SourceError("two fixes edit the same code.")
        if not all(map(module.source.is_editable, edits)):
            raise SourceError("it would edit a line of IPython's own.")
        content = module.source.rewrite(edits)
        source = _decoded(file, content)
        source.parse()
        return Edited(content, _origins(edits, len(module.source.lines)), source)

    def diff(self, files: Mapping[str, Edited]) -> bytes:
        """Return a patch that `git apply` and `patch -p1` take in the current folder."""
        pieces = []
        for file, edited in files.items():
            name = os.path.relpath(os.path.realpath(file))
            suffix = "\t" if " " in name else ""  # That is how a diff ends a name with spaces.
            original = self._originals[file]
            pieces.append(
                patches.unified_diff(original, edited.content, f"a/{name}{suffix}", f"b/{name}{suffix}")
            )
        return b"".join(pieces)

    def write(self, files: Mapping[str, Edited], since: float) -> None:
        """Write the files, after checking that none is read-only or has changed since that time."""
        for file in files:
            path = Path(file)
            if not path.is_file() or path.read_bytes() != self._originals[file] or _changed(path, since):
                raise SourceError(f"{file} changed while the fixes were being tried. Run the command again.")
            if not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
                raise SourceError(f"{file} is read-only. Make it writable, or use --diff.")
        for file, edited in files.items():
            try:
                patches.replace(Path(file), self._originals[file], edited.content)
            except (OSError, SourceError) as error:
                raise SourceError(f"{file} was not written, so the patch is incomplete: {error}") from error


def _decoded(file: str, raw: bytes) -> Source:
    return Notebook(raw) if is_notebook(file) else PythonFile(raw)


def dotted_name(module: Module, alias: ast.alias) -> str:
    """Return the name of what an import loads, with a relative import's leading dots."""
    statement = module.parent(alias)
    if not isinstance(statement, ast.ImportFrom):
        return alias.name
    return "." * statement.level + ".".join(filter(None, [statement.module, alias.name]))


def _changed(path: Path, since: float) -> bool:
    """Return whether a file changed after a time. Its bytes do not show a change during the first dry run."""
    return path.stat().st_ctime > since


def _preamble(module: Module, changes: list[Change]) -> list[Edit]:
    """Return the edit that adds the changes' imports and helpers below the file's own imports."""
    imports = sorted({statement for change in changes for statement in change.imports})
    helpers = dict.fromkeys(helper.strip() for change in changes for helper in change.helpers)
    if not imports and not helpers:
        return []
    if late_imports_of_jax(module) and any(
        JAX_PACKAGES.intersection(re.split("[ .]", each)) for each in imports
    ):
        raise SourceError("an import of JAX at the top would come before the program's settings.")
    text = "".join(f"\n{statement}" for statement in imports) + "".join(f"\n\n\n{h}" for h in helpers)
    lines = module.source.lines
    above: list[ast.stmt] = [*leading_imports(module)]
    if not above and ast.get_docstring(module.root) is not None:
        above = module.root.body[:1]
    if not above:
        first = module.root.body[0]
        position = min(node.lineno for node in [first, *getattr(first, "decorator_list", [])]), 0
        return [Edit(position, position, f"\n{text.lstrip()}\n\n\n")]
    last = end(above[-1])[0]
    if helpers:
        blank = len(list(itertools.takewhile(str.isspace, lines[last : last + 2])))
        text += "\n" * (2 - blank)
    position = last, len(lines[last - 1].rstrip("\r\n").encode())
    return [Edit(position, position, text)]


def _origins(edits: list[Edit], length: int) -> list[int]:
    """Map the lines after sorted edits to those before. A new line stands for the one where it was put."""
    origins = [0, 1]
    line = 1
    for edit in edits:
        origins += range(line + 1, edit.start[0] + 1)
        origins += [edit.start[0]] * edit.text.count("\n")
        line = edit.end[0]
        if edit.end[1] == 0:  # The rest of this line is all of the original's.
            origins[-1] = line
    return [*origins, *range(line + 1, length + 1)]
