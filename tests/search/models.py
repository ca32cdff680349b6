"""Dry runs whose recordings are written by hand, so that the goals are tested in process."""

import io
import itertools

from jaxplace._hardware.chips import parse
from jaxplace._hardware.prices import Price
from jaxplace._model import events, times
from jaxplace._model.memory import Memory
from jaxplace._model.programs import Argument, Program
from jaxplace._model.recording import Failure, Process, Recording, Tally, Trial
from jaxplace._model.sites import Site
from jaxplace._report import text, verdicts
from jaxplace._search import question
from jaxplace._search.dry_runs import DryRuns

GIB = 2**30
SITE = Site("train.py", 5)
PRICES = {"l4": Price(0.5), "l40s": Price(1), "a100-80": Price(1.5), "h100": Price(4), "b200": Price(12)}


def training(gib, seconds=1.0, batch=(64, 8), dtype="float32", steps=1000, is_cut=False, **program):
    """Return the process of a loop with this peak, whose step takes so long unless it has `kernels`."""
    part = times.TimeShare(times.ARITHMETIC, SITE, seconds, work="product")
    timing = times.Timing(seconds, 0, 0.0, (part,), (), (), rough=False)
    arguments = (Argument("x", batch, dtype, parameter="x"),)
    tallies = [Tally(events.Call(SITE, "step", "gpu:0", True, 1), steps, first=1, last=2)]
    if is_cut:
        tallies.append(Tally(events.ShortenedLoop(SITE, steps, 10), 1))
    return Process(
        accelerators=["gpu:0"],
        compiler="cuda",
        complete=True,
        dry=True,
        tallies=dict(enumerate(tallies)),
        programs={1: Program("step", SITE, arguments, timing=timing, **program)},
        memory={"gpu:0": Memory(peak=int(gib * GIB))},
    )


def crash():
    return Process(accelerators=["gpu:0"], complete=True, failure=Failure("ValueError", SITE))


class Machine:
    """Makes as many dry runs at once as it has cores. `model` gives the process of each job."""

    def __init__(self, model, cores=1):
        self.model = model
        self.cores = cores
        self.waves = []
        self.runs = DryRuns(self.launch, PRICES)

    def launch(self, jobs):
        self.waves.append(list(itertools.islice(jobs, self.cores)))
        return {job: Trial(Recording([self.model(job)])) for job in self.waves[-1]}

    @property
    def jobs(self):
        return [job for wave in self.waves for job in wave]

    def answer(self, hardware, *arguments, **fields):
        """Return the verdicts, and keep the question and its rows."""
        self.question = question.Question(
            ("python", *arguments), list(map(parse, hardware.split(","))), **fields
        )
        self.rows = question.answer(self.runs, self.question)
        return [row.verdict for row in self.rows]

    @property
    def status(self):
        return question.status(self.question, self.rows)

    @property
    def report(self):
        output = io.StringIO()
        text.print_blocks(
            verdicts.blocks([row.verdict for row in self.rows], self.question.is_choice), output
        )
        return output.getvalue()
