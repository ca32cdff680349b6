"""Reads the source of the running program, a notebook's cells included."""

import functools
import linecache
import os
import sys
from pathlib import Path

from jaxplace._model.programs import Program
from jaxplace._model.sites import Line, installed_path
from jaxplace._source import donation
from jaxplace._source.module import Module
from jaxplace._source.project import Project
from jaxplace._source.source import Source, SourceError


def module(file: str) -> Module | None:
    """Return the syntax tree of a file as this process sees it."""
    return _parse(file, "".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse(file: str, code: str) -> Module | None:
    source = Source()
    source.code = code
    try:
        return Module(Path(file), source, source.parse()) if code else None
    except SourceError:
        return None


class _RunningProject(Project):
    def _read(self, file: str) -> Module | None:
        return module(file) if os.path.isfile(file) and not installed_path(file) else None


def needed_on_some_path(location: Line, program: Program) -> set[str]:
    """Return the parameters of a step whose old values the source reads, whichever paths this run takes."""
    file, line = location
    return _needed(module(file), line, program)


@functools.lru_cache(maxsize=256)
def _needed(calling: Module | None, line: int, program: Program) -> set[str]:
    if calling is None:
        return set()
    project = _RunningProject(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return {name for name, need in donation.needs(project, calling, line, program).items() if need.is_certain}
