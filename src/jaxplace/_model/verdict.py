"""Defines the answer to whether a program fits some hardware."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._hardware.chips import Hardware
from jaxplace._model.causes import Cause
from jaxplace._model.findings import Finding
from jaxplace._model.fixes import Fix, Patch
from jaxplace._model.memory import Bottleneck, Named, Remedy
from jaxplace._model.programs import Program
from jaxplace._model.reasons import Reason, Skipped
from jaxplace._model.recording import Process
from jaxplace._model.sites import Site
from jaxplace._model.times import EqualWork, Forecast


class Remark(NamedTuple):
    """A caveat about one line."""

    file: str
    line: int
    message: str


class ShortLoop(NamedTuple):
    """A loop that was cut short. If it was entered several times, this describes the longest."""

    file: str
    line: int
    length: int | None  # None if it is endless, or its length is not known.
    ran: int
    growth_bytes: int  # What its skipped iterations would have kept, which is counted.


class Search(NamedTuple):
    """What `--largest` found. The memory is `fixed_bytes + n * item_bytes`, near the answer."""

    largest: int | None
    shown: int  # The number whose trial the verdict describes.
    trials: "dict[int, Verdict]"  # By the number, compared with each other.
    fixed_bytes: int | None
    item_bytes: int | None
    safe: int | None = None  # The largest whose whole range is within the limit.


@dataclass(frozen=True)
class Verdict:
    """All that `fit` found out about one kind of hardware. Sizes are for the fullest device."""

    hardware: Hardware
    compiler: str
    fits: bool | None
    reason: str  # Why it could not tell, if it could not.
    peak_bytes: int
    limit_bytes: int
    doubt: Reason | None = None  # What `reason` puts into words.
    skipped: Skipped | None = None  # What `condition` puts into words.
    near: bool = False  # Too near the limit to call.
    least_bytes: int = 0  # The range in which a real run's peak is expected.
    most_bytes: int = 0
    in_use_bytes: int = 0  # The most in use. That is the peak, unless only the bottleneck overflows.
    needed_bytes: int = 0  # The size of pool that it takes.
    bottleneck: Bottleneck | None = None  # Why that is more.
    nvidia_smi_bytes: int | None = None
    peak_site: Site | None = None
    failure_site: Site | None = None  # Where it would first run out of memory.
    peak_program: Program | None = None
    programs: list[Program] = field(default_factory=list)
    holders: list[Named] = field(default_factory=list)
    jax: str = ""  # The version that it is for.
    steps: int | None = None  # If the verdict holds only as far as this step.
    condition: str = ""  # What it rests on, if a loop was cut short: "if the other steps are like these".
    loops: list[ShortLoop] = field(default_factory=list)
    unsized: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    # The action and path of each change to a file that the dry run did not make.
    changes: list[tuple[str, str]] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)  # Largest first. They add up to the peak.
    fixes: list[Fix] = field(default_factory=list)
    patch: Patch | None = None  # With `--diff` or `--fix`.
    advice: list[str] = field(default_factory=list)  # On other hardware.
    remedies: list[Remedy] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)  # For `--data`, that would let the program go on.
    interruption: str = ""  # What stopped the dry run, if `fit` did: "--timeout", or a signal's name.
    findings: list[Finding] = field(default_factory=list)
    search: Search | None = None
    forecast: Forecast | None = None
    process: Process | None = field(default=None, repr=False)  # The one that the forecast is from.
    projected_from: str = ""  # The hardware whose dry run stands in for this one's. `fits` is then None.
    is_ruled_out: bool = False  # It is projected, and too large for XLA to make it fit.
    variant: dict[str, str] = field(default_factory=dict)  # The value of each name of `--vary`.
    # Among the verdicts that it was compared with. Only one that fits is best or fastest.
    work: EqualWork | None = None
    is_best: bool = False  # The same work costs least.
    is_fastest: bool = False

    @property
    def may_fit(self) -> bool:
        """Whether it fits or, if it was only projected, is within the limit."""
        if self.projected_from:
            return self.peak_bytes <= self.limit_bytes and not self.is_ruled_out
        return bool(self.fits)

    @property
    def has_room(self) -> bool:
        """Whether the peak is clear of the limit, for as much of the program as ran."""
        return self.fits is not False and not self.near

    @property
    def fullness(self) -> float:
        """The peak as a share of the limit. NCCL can leave a small GPU no limit at all."""
        return self.peak_bytes / max(self.limit_bytes, 1)

    @property
    def has_crashed(self) -> bool:
        return bool(self.process and (self.process.failure or self.process.status))
