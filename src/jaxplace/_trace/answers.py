"""The answer of `jaxplace fit` as its JSON has it, which is kept beside its traces.

The text and the page both read an `Answer`, so they agree, and a page can be made long after the dry run.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxplace._errors import TraceError
from jaxplace._model.findings import Finding
from jaxplace._model.fixes import Fix, Patch
from jaxplace._model.sites import cell_name
from jaxplace._model.verdict import Remark, ShortLoop
from jaxplace._trace.schema import DAMAGE, typed

NAME = "verdict.jaxplace.json"
# The keys that the trials of `--largest` do not repeat.
_SAME_IN_TRIALS = ("hardware", "compiler", "limit_bytes", "devices", "several_hosts", "price", "price_source")


class LineTime(NamedTuple):
    """The predicted time that one line spends in one way."""

    kind: str
    file: str
    line: int
    seconds: float
    link: str | None = None


class LineBytes(NamedTuple):
    """The bytes that one line holds at the peak, for one cause."""

    cause: str
    file: str
    line: int
    bytes: int
    name: str = ""
    shape: str = ""
    arrays: int = 1


class Explanation(NamedTuple):
    """Why a program needs a larger pool than it ever has in use."""

    message: str


@dataclass(frozen=True, eq=False)
class Answer:
    """The keys of an entry of `fit --format json` that a report shows. docs/formats.md explains each."""

    hardware: str
    compiler: str
    fits: bool | None
    peak_bytes: int
    limit_bytes: int
    trace: str = ""  # Its folder. A projected answer has none.
    is_cheapest: bool = False  # It won the search of `--cheapest` or `--vary`.
    hardware_description: str = ""
    devices: int = 1
    several_hosts: bool = False
    variant: dict[str, str] = field(default_factory=dict)
    near: bool = False
    reason: str | None = None
    suggested_data: list[str] = field(default_factory=list)
    condition: str | None = None
    file: str | None = None
    line: int | None = None
    steps: int | None = None
    least_bytes: int = 0
    most_bytes: int = 0
    needed_bytes: int = 0
    bottleneck: Explanation | None = None
    number: int | None = None
    largest: int | None = None
    safe: int | None = None
    fixed_bytes: int | None = None
    item_bytes: int | None = None
    trials: "list[Answer]" = field(default_factory=list)
    loops: list[ShortLoop] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    unsized: list[Remark] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    causes: list[LineBytes] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    patch: Patch | None = None
    step_seconds: float | None = None
    run_seconds: float | None = None
    run_cost: float | None = None
    run_steps: int | None = None
    run_steps_from: str | None = None
    run_scale: float = 1.0
    least_step_seconds: float | None = None
    least_run_seconds: float | None = None
    seconds_so_far: float | None = None
    time_range: tuple[float, float] | None = None
    run_range: tuple[float, float] | None = None
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    price: float | None = None
    price_source: str | None = None
    time: list[LineTime] = field(default_factory=list)
    untimed: list[Remark] = field(default_factory=list)
    work_amount: int | None = None
    work_unit: str | None = None
    work_seconds: float | None = None
    least_work_seconds: float | None = None
    best: bool = False
    fastest: bool = False
    projected_from: str | None = None
    ruled_out: bool = False

    @property
    def may_fit(self) -> bool:
        """Whether it fits or, if it was only projected, is within the limit."""
        if self.projected_from:
            return self.peak_bytes <= self.limit_bytes and not self.ruled_out
        return bool(self.fits)

    @property
    def is_patched(self) -> bool:
        """Whether `--fix` wrote fixes, so that this is the verdict on the patched program."""
        return any(fix.applied for fix in self.fixes)

    @property
    def compared_seconds(self) -> float | None:
        """The time by which it is compared with other answers. Version 0.3 stored only the run's."""
        return (self.work_seconds or self.least_work_seconds or self.run_seconds) if self.may_fit else None

    def cost(self, seconds: float | None) -> float | None:
        """Return the dollars that all the devices cost for that long."""
        if seconds and self.price is not None:
            return seconds / 3600 * self.price * self.devices
        return None


def parse(printed: str | bytes, is_choice: bool = False) -> list[Answer]:
    """Return the answers in `fit`'s JSON. With `is_choice`, the user wants only the best of them."""
    results = json.loads(printed, object_hook=_with_cell_in_file)["results"]
    for result in results:
        if is_choice:
            result["is_cheapest"] = result["best"]
        _upgrade(result)
        _complete_trials(result)
    return [typed(Answer, result) for result in results]


def _upgrade(result: dict[str, Any]) -> None:
    """Work out the keys that version 0.3 did not store."""
    for part in ("step", "run"):
        if "devices" not in result and (cost := result.get(f"{part}_cost")):
            result["devices"] = round(3600 * cost / result[f"{part}_seconds"] / result["price"])
    largest = result.get("largest")
    for trial in result.get("trials", []):
        trial.setdefault("fits", largest is not None and trial["number"] <= largest)
        if trial["number"] == largest or (largest is None and trial["peak_bytes"] == result["peak_bytes"]):
            result.setdefault("number", trial["number"])


def _complete_trials(result: dict[str, Any]) -> None:
    """Make each trial of `--largest` a whole answer, and put them in order."""
    shared = {key: result[key] for key in _SAME_IN_TRIALS if key in result}
    trials = [shared | trial for trial in result.get("trials", [])]
    result["trials"] = sorted(trials, key=lambda trial: trial["number"])


def _with_cell_in_file(keys: dict[str, object]) -> dict[str, object]:
    cell = keys.get("cell")
    return keys | {"file": cell_name(str(keys["file"]), cell)} if isinstance(cell, int) else keys


def save(folder: Path, printed: str, traces: Sequence[Path], is_choice: bool = False) -> None:
    """Keep the JSON that `fit` prints. Each trace, in or below `folder`, also gets its own result.

    `traces` are those of the results that had a dry run, in their order.
    """
    report = json.loads(printed)
    ran = [result for result in report["results"] if not result.get("projected_from")]
    for result, trace in zip(ran, traces, strict=True):
        result["is_cheapest"] = is_choice and result["best"]
        result["trace"] = trace.relative_to(folder).as_posix()
        _write(trace, report | {"results": [result | {"trace": "."}]})
    _write(folder, report)


def _write(folder: Path, report: dict[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NAME).write_text(json.dumps(report, indent=2) + "\n")


def load(folder: Path) -> list[Answer]:
    """Return the answers that `fit` left in `folder`, if it left any."""
    path = folder / NAME
    if not path.is_file():
        return []
    try:
        found = parse(path.read_bytes())
        for answer in found:
            if not (folder / answer.trace).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{answer.trace} is outside the folder")
    except DAMAGE as error:
        raise TraceError(f"{path} is damaged ({error}). Run `jaxplace fit` again, or remove it.") from None
    return found


def detailed(found: Sequence[Answer]) -> Answer | None:
    """Return the answer that needs work: the one with a patch, the cheapest, or the first that fails."""
    ran = [answer for answer in found if not answer.projected_from]
    return min(ran, key=lambda a: (not a.patch, not a.is_cheapest, bool(a.fits)), default=None)


def chosen(found: Sequence[Answer]) -> Answer | None:
    """Return the answer to act on: the cheapest that fits, or else the one that is nearest to fitting."""
    ran = [answer for answer in found if not answer.projected_from]
    if fitting := [answer for answer in ran if answer.fits]:
        return min(fitting, key=lambda a: (not a.best, not a.is_cheapest, a.run_cost or math.inf))
    return min(
        ran, key=lambda a: (not a.patch, a.fits is None, a.peak_bytes / (a.limit_bytes or 1)), default=None
    )
