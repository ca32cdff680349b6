"""Reads `[tool.jaxplace]` in pyproject.toml: the linter's settings, chips, prices and data."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from jaxplace._errors import JaxplaceError
from jaxplace._findings import RULES
from jaxplace._hardware.chips import PRESETS, Chip, Hardware, describe, parse
from jaxplace._hardware.prices import LIST_PRICES, Price
from jaxplace._hardware.settings import positive
from jaxplace._model import declarations
from jaxplace._model.declarations import Declaration

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

LINT_RULES = frozenset(name for name, rule in RULES.items() if rule.lint)

_SETTINGS = ("select", "ignore", "exclude", "per-file-ignores", "hardware", "prices", "data")


class ConfigError(JaxplaceError, ValueError):
    """A setting or a flag is wrong."""


@dataclass(frozen=True)
class Config:
    """The settings of one pyproject.toml. Its patterns are like `.gitignore`'s, relative to `root`."""

    root: Path
    rules: frozenset[str] = LINT_RULES
    selects: bool = False  # Whether it has a `select` of its own.
    exclude: "GitIgnoreSpec" = field(default_factory=lambda: _patterns([], ""))
    per_file_ignores: tuple[tuple["GitIgnoreSpec", frozenset[str]], ...] = ()
    chips: tuple[Chip, ...] = ()
    prices: tuple[tuple[str, object], ...] = ()  # As they were written.
    data: tuple[tuple[str, object], ...] = ()  # Likewise.

    def excludes(self, path: Path, is_folder: bool = False) -> bool:
        """Return whether the linter should skip `path`."""
        if not self.exclude.patterns:
            return False
        slash = "/" if is_folder else ""
        return self.exclude.match_file(path.relative_to(self.root).as_posix() + slash)

    def ignored_in(self, path: Path) -> set[str]:
        """Return the rules that `per-file-ignores` turns off in `path`."""
        if not self.per_file_ignores:
            return set()
        relative = path.relative_to(self.root).as_posix()
        return {
            rule for files, rules in self.per_file_ignores if files.match_file(relative) for rule in rules
        }


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """Return a message that `name` is no known `kind` of thing, with the nearest that is."""
    nearest = difflib.get_close_matches(name.lower().replace("_", "-"), known, n=1, cutoff=0.4)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(sorted(known))}."
    return f"unknown {kind} {name!r}. {advice}"


def rule_names(names: Iterable[str], where: str) -> frozenset[str]:
    """Check `names` as lint rules and return them. `ALL` stands for all, and `where` heads an error."""
    found: set[str] = set()
    for name in filter(None, map(str.strip, names)):
        if name in RULES and name not in LINT_RULES:
            raise ConfigError(f"{where}: only `jaxplace run` finds {name!r}. Remove it here.")
        if name not in LINT_RULES and name != "ALL":
            raise ConfigError(f"{where}: {unknown('rule', name, LINT_RULES)}")
        if name == "ALL":
            found |= LINT_RULES
        else:
            found.add(name)
    return frozenset(found)


def load(folder: Path) -> Config | None:
    """Return the settings in `folder`'s own pyproject.toml, if it has any."""
    path = folder / "pyproject.toml"
    if not path.is_file():
        return None
    try:
        text = path.read_text("utf-8-sig")
        if "jaxplace" not in text:
            return None  # A file with no settings of ours need not even be valid.
        tools = tomllib.loads(text).get("tool")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}.") from None
    if not isinstance(tools, dict) or "jaxplace" not in tools:
        return None
    table = _table(tools["jaxplace"], f"{path}: tool.jaxplace")
    for key in table:
        if key == "lint":
            raise ConfigError(f"{path}: move the settings of [tool.jaxplace.lint] to [tool.jaxplace].")
        if key not in _SETTINGS:
            raise ConfigError(f"{path}: {unknown('setting', key, _SETTINGS)}")

    def rules(value: object, key: str) -> frozenset[str]:
        return rule_names(_strings(value, f"{path}: {key}"), f"{path}: {key}")

    selected = rules(table.get("select", ["ALL"]), "select")
    per_file = _table(table.get("per-file-ignores", {}), f"{path}: per-file-ignores")
    return Config(
        root=folder,
        rules=selected - rules(table.get("ignore", []), "ignore"),
        selects="select" in table,
        exclude=_patterns(table.get("exclude", []), f"{path}: exclude"),
        per_file_ignores=tuple(
            (_patterns([pattern], f"{path}: per-file-ignores"), rules(names, f"per-file-ignores.{pattern!r}"))
            for pattern, names in per_file.items()
        ),
        chips=tuple(
            _chip(*item, path) for item in _table(table.get("hardware", {}), f"{path}: hardware").items()
        ),
        prices=tuple(_table(table.get("prices", {}), f"{path}: prices").items()),
        data=tuple(_flattened(_table(table.get("data", {}), f"{path}: data"))),
    )


def _nearest() -> Config | None:
    """Return the settings of the working folder, or of the nearest folder above it that has some."""
    return next(filter(None, map(load, (Path.cwd(), *Path.cwd().parents))), None)


def chips() -> dict[str, Chip]:
    """Return the presets, and the chips of the nearest pyproject.toml that has settings for jaxplace."""
    config = _nearest()
    own = config.chips if config else ()
    return {**PRESETS, **{chip.name: chip for chip in own}}


def hardware(name: str) -> Hardware:
    """Parse the name of some hardware, which may be one of the project's own chips."""
    return parse(name, chips())


def prices(flags: Iterable[str] = ()) -> dict[str, Price]:
    """Return each chip's price: from `--price CHIP=DOLLARS`, or else pyproject.toml, or else the list."""
    known = chips()
    config = _nearest()
    # A list price is for the preset, and not for a project's own chip of that name.
    found = {name: price for name, price in LIST_PRICES.items() if known[name].kind == PRESETS[name].kind}
    given: list[tuple[str, str, object]] = []  # Where each was given, the chip, and the price.
    if config:
        given += [(f"{config.root / 'pyproject.toml'}: prices", *pair) for pair in config.prices]
    for item in (item for flag in flags for item in flag.split(",")):
        name, _, dollars = item.partition("=")
        try:
            given.append(("--price", name, float(dollars.strip().removeprefix("$"))))
        except ValueError:
            raise ConfigError(
                f"--price: {item!r} is not a chip and its dollars for an hour, such as h100=2.50."
            ) from None
    for where, name, value in given:
        try:
            named = parse(name, known)
            if named.devices != parse(named.chip.name, known).devices:
                raise ValueError(f"a price is for one device. Give that of one {named.chip.name}.")
            is_free = value == 0 and value is not False
            hourly = 0.0 if is_free else positive(value)
            found[named.chip.name] = Price(hourly)
        except ValueError as error:
            raise ConfigError(f"{where}: {name}: {error}") from None
    return found


def data(flags: Iterable[str] = ()) -> list[Declaration]:
    """Return the declarations of `--data NAME=SHAPES`, and then those of pyproject.toml."""
    found: list[Declaration] = []
    config = _nearest()
    root, table = (config.root, config.data) if config else (Path.cwd(), ())
    try:
        for name, shapes in table:
            where = f"{root / 'pyproject.toml'}: data.{name!r}"
            if not isinstance(shapes, str):
                raise ValueError("its shapes must be in quotes.")
            found.append(declarations.declare(name, shapes, str(root), is_required=False))
        for flag in flags:
            where = f"--data {flag[:80]!r}"
            found.append(declarations.from_flag(flag, str(Path.cwd())))
    except ValueError as error:
        examples = " or ".join(f"--data '{example}'" for example in declarations.EXAMPLES)
        raise ConfigError(f"{where}: {error} A declaration is as in {examples}") from None
    return list({each.name: each for each in found}.values())[::-1]  # The last for a name holds.


def _flattened(table: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Yield a table's entries under their dotted names. TOML nests a dotted key that has no quotes."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in _flattened(value))
        else:
            yield key, value


def _chip(name: str, value: object, path: Path) -> Chip:
    """Return the chip that a `[tool.jaxplace.hardware.NAME]` table describes."""
    where = f"{path}: hardware.{name}"
    table = _table(value, where)
    try:
        return describe(name.lower().replace("_", "-"), table, PRESETS, path.name)
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None


def _table(value: object, where: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table, not {value!r}.")
    return value


def _strings(value: object, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ConfigError(f'{where} must be a list of strings, as in ["a", "b"], not {value!r}.')
    return value


def _patterns(value: object, where: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # Only the linter needs it.

    # A `.gitignore` spells "./build" as "/build".
    patterns = [re.sub(r"^\./", "/", pattern) for pattern in _strings(value, where)]
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise ConfigError(f"{where}: {error}.") from None
