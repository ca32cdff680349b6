"""Finds the files to check, and the settings for each."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from jaxplace import _config
from jaxplace._config import Config, ConfigError

_SUFFIXES = (".py", ".ipynb")
_SKIPPED = {".git", ".hg", ".svn", ".eggs", ".nox", ".tox", ".venv", "venv", ".ipynb_checkpoints"}
_SKIPPED |= {"__pycache__", "__pypackages__", "node_modules", "site-packages"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

_Ignores = list[tuple[Path, GitIgnoreSpec]]  # Outermost first, each with the folder that it applies to.


class Finder:
    """Walks folders as Git and the `exclude` setting would have it, and notes those that it cannot read."""

    def __init__(self) -> None:
        self._configs: dict[Path, Config] = {}
        self.unreadable: dict[Path, str] = {}

    def config(self, folder: Path) -> Config:
        """Return the settings of the nearest pyproject.toml that has any."""
        if folder not in self._configs:
            if found := _config.load(folder):
                self._configs[folder] = found
            elif folder == folder.parent:
                self._configs[folder] = Config(folder)
            else:
                self._configs[folder] = self.config(folder.parent)
        return self._configs[folder]

    def find(self, paths: Iterable[str], force_exclude: bool) -> list[Path]:
        """Return each file once. A path that is named is checked even if excluded, unless `force_exclude`."""
        found: dict[str, Path] = {}
        for given in paths:
            path = Path(os.path.abspath(given))
            if not os.path.lexists(path):
                raise ConfigError(f"{given} does not exist. Give Python files, notebooks or folders.")
            is_excluded = self._is_excluded(path, path.is_dir())
            if force_exclude and is_excluded:
                continue
            files = self._walk(path, _inherited_ignores(path), is_excluded) if path.is_dir() else [path]
            for file in files:
                found.setdefault(os.path.realpath(file), file)
        return sorted(found.values())

    def _is_excluded(self, path: Path, is_folder: bool) -> bool:
        return self.config(path.parent).excludes(path, is_folder)

    def _walk(self, folder: Path, ignores: _Ignores, despite_exclude: bool) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.unreadable[folder] = f"not checked: {error.strerror}."
            return
        if (folder / ".git").exists():
            ignores = []  # An outer repository's patterns do not reach into this one.
        ignores = [*ignores, *_own_ignores(folder)]
        for entry in entries:
            path = Path(entry.path)
            is_folder = entry.is_dir(follow_symlinks=False)
            wanted = not _is_foreign(path) if is_folder else entry.name.endswith(_SUFFIXES)
            if not wanted or _is_ignored(path, is_folder, ignores):
                continue
            if not despite_exclude and self._is_excluded(path, is_folder):
                continue
            if is_folder:
                yield from self._walk(path, ignores, despite_exclude)
            else:
                yield path


def _is_foreign(folder: Path) -> bool:
    """Return whether a folder holds an environment, a cache or a tool's data, and no user's code."""
    return folder.name in _SKIPPED or any(os.path.exists(folder / name) for name in _ENVIRONMENT_MARKERS)


def _is_ignored(path: Path, is_folder: bool, ignores: _Ignores) -> bool:
    for folder, patterns in reversed(ignores):
        relative = str(path).removeprefix(os.path.join(folder, ""))
        if is_folder:
            relative += "/"
        verdict = patterns.check_file(relative).include
        if verdict is not None:
            return verdict
    return False


def _inherited_ignores(folder: Path) -> _Ignores:
    """Return the patterns of the repository around `folder`, unless they ignore `folder` itself."""
    if (folder / ".git").exists():
        return []
    ignores: _Ignores = []
    for parent in folder.parents:
        ignores = _own_ignores(parent) + ignores
        if (parent / ".git").exists():
            return [] if _is_ignored(folder, True, ignores) else ignores
    return []


def _own_ignores(folder: Path) -> _Ignores:
    """Return the patterns of a folder's `.gitignore` and `.git/info/exclude`."""
    patterns = []
    for file in (folder / ".git" / "info" / "exclude", folder / ".gitignore"):
        with suppress(OSError):
            for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
                with suppress(ValueError):  # Git, too, skips a pattern that it cannot read.
                    GitIgnoreSpec.from_lines([line])
                    patterns.append(line)
    return [(folder, GitIgnoreSpec.from_lines(patterns))] if patterns else []
