"""Runs a program rewritten, in this process, on an accelerator that is only a tally."""

import builtins
import collections
import textwrap
import threading
import time
import weakref

import numpy as np
import pytest

from jaxplace._dry_run import clock, monitor
from jaxplace._dry_run.doubt import numbers, uses
from jaxplace._dry_run.loops import active, branches, conditions, deadlines, runs
from jaxplace._dry_run.meter import meter
from jaxplace._dry_run.program import rewriting, runtime
from jaxplace._dry_run.state import dry_run
from jaxplace._model import events, reasons
from jaxplace._model.sites import Site
from jaxplace._runtime import stack

MIB = 2**20
AFFORDABLE_CALLS = 3_000


class Kept:
    ndim = 1

    def __init__(self, nbytes):
        self.nbytes = nbytes


class Jitted:
    """Takes a second, and passes for a function of JAX's."""

    __module__ = "jax"

    def __init__(self, name, accelerator):
        self.call = events.SkippedCall(Site(), name, "gpu:0", jitted=True)
        self.accelerator = accelerator

    def __call__(self, *args, keeps=0):
        accelerator = self.accelerator
        accelerator.made.append((self.call.function, *args))
        assert len(accelerator.made) < 10 * AFFORDABLE_CALLS, "the loop was not cut short"
        meter.spent += 1
        clock.clock.call(0, 1.0)
        if (self.call, repr(args)) not in accelerator.compiled:
            accelerator.compiled.add((self.call, repr(args)))
            while dry_run.doubtful_sizes:
                accelerator.record(dry_run.doubtful_sizes.pop())
        accelerator.events[self.call] += 1
        array = Kept(keeps)
        if keeps:
            accelerator.arrays[stack.here().location].add(array)
        return array


class Accelerator:
    limit = 20 * 2**30

    def __init__(self):
        self.made = []
        self.compiled = set()
        self.arrays = collections.defaultdict(weakref.WeakSet)
        self.carried = collections.Counter()
        self.events = collections.Counter()

    @property
    def programs(self):
        return len(self.compiled)

    @property
    def peak(self):
        return sum(self.held().values())

    def held(self):
        return {line: sum(x.nbytes for x in made) + self.carried[line] for line, made in self.arrays.items()}

    def hold(self, line, nbytes):
        self.carried[line] += nbytes
        return nbytes

    def calls(self):
        return collections.Counter({call: self.events[call] for call in self.of(events.SkippedCall)})

    def record(self, event, count=1):
        self.events[event] += count

    def may_skip(self, calls):
        return True

    def ran(self, function):
        return [call[1:] for call in self.made if call[0] == function]

    def total(self, function):
        """The calls that were made, and those that were skipped."""
        return sum(count for call, count in self.calls().items() if call.function == function)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def lengths(self):
        return {(loop.site.line, loop.length) for loop in self.of(events.ShortenedLoop)}

    @property
    def is_unsure(self):
        return bool(self.of(reasons.Obstacle))


def made_up(value):
    return numbers.doubt(value, Site("program.py", 1))


@pytest.fixture
def rewritten(script, monkeypatch):
    """Returns a function that runs a program, and returns its accelerator and its variables."""
    monkeypatch.setattr(builtins, rewriting.RUNTIME, runtime, raising=False)
    monitor.activate_runtime()

    def run(source):
        for shared in (active.thread, branches.state, clock.clock, dry_run, meter):
            shared.__init__()
        for known in (conditions.conditions, runs.loops, deadlines.deadlines):
            known.clear()
        uses.thread.decision = None
        meter.budget = AFFORDABLE_CALLS
        clock.clock.drivers.add(threading.get_ident())
        accelerator = dry_run.accelerator = Accelerator()
        path = script("import collections, itertools, math, random, sys\n" + textwrap.dedent(source).lstrip())
        variables = {name: Jitted(name, accelerator) for name in ("step", "evaluate", "other")}
        variables |= {"made_up": made_up, "MIB": MIB, "np": np, "now": clock.Reader(time.time)}
        exec(rewriting.compile_rewritten(path.read_bytes(), str(path)), variables)
        branches.conclude()
        return accelerator, variables

    yield run
    dry_run.accelerator = None
