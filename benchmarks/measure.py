"""What the benchmarks share. Each benchmark module has `rows()`, which yields `Row`s."""

import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import real_accelerator


@dataclass
class Row:
    """One figure beside its goal. `detail` gives the raw measurements behind a ratio."""

    what: str
    figure: float
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    def cells(self):
        goal, met = "", True
        if self.at_most is not None:
            goal, met = f"<= {self.at_most:,g}", self.figure <= self.at_most
        if self.at_least is not None:
            goal, met = f">= {self.at_least:,g}", self.figure >= self.at_least
        figure = f"{self.figure:,.0f}" if self.figure >= 1000 else f"{self.figure:.3g}"
        return self.what, figure, goal if met else f"{goal} (missed)", self.detail


def use_accelerator(devices=1):
    """Use the real accelerator if there is one, else the stand-in. Call before the first array."""
    import jaxplace

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not real_accelerator():
        jaxplace.simulate(devices=devices)


def interleaved(contenders, rounds=15):
    """The median seconds that each callable takes. They take turns, so that noise hits all alike."""
    times = {name: [] for name in contenders}
    for warm_up in contenders.values():
        warm_up()
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def show(rows):
    """Print `rows` as the body of a Markdown table."""
    for row in rows:
        print(f"| {' | '.join(row.cells())} |", flush=True)
