"""The answer of `jaxplace fit`, which is kept beside its traces so that a report can lead with it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxplace._errors import TraceError
from jaxplace._model.sites import cell_name
from jaxplace._trace.schema import DAMAGE, typed

NAME = "verdict.jaxplace.json"


@dataclass(frozen=True)
class Remark:
    """Something that a verdict assumes or leaves out, with its line if it has one."""

    message: str
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Finding:
    """A finding as `fit` worded it, with what it costs on that hardware."""

    rule: str
    message: str
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Part:
    """The predicted time that one line spends in one way."""

    kind: str
    seconds: float
    file: str = ""
    line: int = 0
    link: str | None = None


@dataclass(frozen=True)
class Cause:
    """The bytes that one line holds at the peak, for one reason."""

    cause: str
    file: str
    line: int
    bytes: int
    name: str = ""
    shape: str = ""
    arrays: int = 1


@dataclass(frozen=True)
class Fix:
    """An edit of the user's source, or advice if it has no diff, with what a dry run of it gave."""

    fix: str
    message: str
    file: str | None = None
    line: int | None = None
    diff: str | None = None
    code: str | None = None  # What to write, for advice.
    safe: bool = False
    tried: bool = False
    applied: bool = False
    chosen: bool = False
    peak_bytes: int | None = None
    step_seconds: float | None = None


@dataclass(frozen=True)
class Patch:
    """The chosen fixes together, with what a dry run of the patched program gave."""

    diff: str
    fits: bool | None
    peak_bytes: int
    trials: int
    near: bool = False
    step_seconds: float | None = None
    run_seconds: float | None = None
    run_cost: float | None = None
    original_peak_bytes: int | None = None
    original_step_seconds: float | None = None
    limit_bytes: int | None = None
    cheapest: str | None = None


@dataclass(frozen=True)
class Explanation:
    """Why a program needs a larger pool than it ever has in use."""

    message: str


@dataclass(frozen=True)
class Trial:
    """A number that `--largest` tried."""

    number: int
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    """The keys of an entry of `fit --format json` that a report shows, and the folder of its trace."""

    hardware: str
    compiler: str
    fits: bool | None
    peak_bytes: int
    limit_bytes: int
    trace: str
    is_cheapest: bool = False  # It won the search of `--cheapest` or `--vary`.
    near: bool = False
    reason: str | None = None
    condition: str | None = None
    file: str | None = None
    line: int | None = None
    steps: int | None = None
    least_bytes: int | None = None
    most_bytes: int | None = None
    needed_bytes: int = 0
    bottleneck: Explanation | None = None
    largest: int | None = None
    safe: int | None = None
    trials: list[Trial] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    unsized: list[Remark] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    patch: Patch | None = None
    step_seconds: float | None = None
    step_cost: float | None = None
    run_seconds: float | None = None
    run_cost: float | None = None
    seconds_so_far: float | None = None
    cost_so_far: float | None = None
    time_range: tuple[float, float] | None = None
    run_range: tuple[float, float] | None = None
    price: float | None = None
    price_source: str | None = None
    time: list[Part] = field(default_factory=list)
    untimed: list[Remark] = field(default_factory=list)

    @property
    def is_patched(self) -> bool:
        """Whether `--fix` wrote fixes, so that this is the verdict on the patched program."""
        return any(fix.applied for fix in self.fixes)

    @property
    def other_advice(self) -> list[str]:
        """The advice that no fix repeats. There is none once the patch makes the program fit."""
        if self.patch and self.patch.fits:
            return []
        messages = {fix.message for fix in self.fixes}
        return [advice for advice in self.advice if advice not in messages]

    @property
    def number(self) -> int | None:
        """The number at which `--largest` found this peak."""
        numbers = [trial.number for trial in self.trials if trial.peak_bytes == self.peak_bytes]
        return self.largest if self.largest in numbers else next(iter(numbers), None)


def save(folder: Path, printed: str, traces: Sequence[Path], is_choice: bool = False) -> None:
    """Keep the JSON that `fit` prints. Each result's trace, in or below `folder`, gets its own part.

    A projected result has no trace, and is kept under `projected`.
    """
    report = json.loads(printed)
    ran = [result for result in report["results"] if not result.get("projected_from")]
    report["projected"] = [result for result in report["results"] if result.get("projected_from")]
    for result in ran if is_choice else ():
        result["is_cheapest"] = result["best"]
    results = list(zip(ran, traces, strict=True))
    for place in {folder, *traces}:
        own = [
            result | {"trace": trace.relative_to(place).as_posix()}
            for result, trace in results
            if trace.is_relative_to(place)
        ]
        place.mkdir(parents=True, exist_ok=True)
        (place / NAME).write_text(json.dumps(report | {"results": own}, indent=2) + "\n")


def load(folder: Path) -> list[Result]:
    """Return the results that `fit` left in `folder`, if it left any."""
    path = folder / NAME
    if not path.is_file():
        return []
    try:
        report = json.loads(path.read_bytes(), object_hook=_with_cell_in_file)
        results = [typed(Result, result) for result in report["results"]]
        for result in results:
            if not (folder / result.trace).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{result.trace} is outside the folder")
    except DAMAGE as error:
        raise TraceError(f"{path} is damaged ({error}). Run `jaxplace fit` again, or remove it.") from None
    return results


def _with_cell_in_file(keys: dict[str, object]) -> dict[str, object]:
    cell = keys.get("cell")
    return keys | {"file": cell_name(str(keys["file"]), cell)} if isinstance(cell, int) else keys


def detailed(results: Sequence[Result]) -> Result | None:
    """Return the result to describe: the one with a patch, the cheapest, or the first that does not fit."""
    return min(results, key=lambda r: (not r.patch, not r.is_cheapest, bool(r.fits)), default=None)
