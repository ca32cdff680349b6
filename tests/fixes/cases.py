"""Builds the case that a dry run would give, from marks in a program, so that edits are tested in process.

A comment `#1`, `#2`, ... marks the lines of the stack that made the arrays, outermost first.
"""

import collections
import re
import textwrap

import jax
import numpy as np

from jaxplace import _fixes
from jaxplace._fixes.case import Case
from jaxplace._hardware.chips import parse
from jaxplace._model import events, kernels, times
from jaxplace._model.causes import Cause
from jaxplace._model.findings import Finding
from jaxplace._model.kernels import Schedule, ScheduleEntry, Work
from jaxplace._model.programs import Program
from jaxplace._model.recording import Process, Tally
from jaxplace._model.sites import Site
from jaxplace._model.times import CompiledLoop, Forecast, TimedCalls, TimeShare
from jaxplace._model.verdict import Verdict
from jaxplace._source.project import Project

GIB = 2**30
HEADER = "import jax\nimport jax.numpy as jnp\n"


def write(folder, source):
    path = folder / "program.py"
    path.write_text(HEADER + textwrap.dedent(source).lstrip("\n"))
    return path


def marked_stack(path):
    lines = enumerate(path.read_bytes().decode("latin-1").splitlines(), 1)
    marks = sorted((int(mark), number) for number, text in lines for mark in re.findall(r"#(\d)", text))
    return [(str(path), number) for _, number in marks]


def case_of(path, kind, shape="f32[256,8]", operation="jit(step)/jvp()/mul", hardware="h100", **fields):
    *callers, (file, line) = marked_stack(path)
    cause = Cause(kind, Site(file, line, is_users=True), 90 * GIB, "", shape, 1, tuple(callers), operation)
    verdict = Verdict(parse(hardware), "cuda", False, "", 100 * GIB, 78 * GIB, causes=[cause], **fields)
    return Case(verdict, Project(str(path)), ["python", str(path)], {})


def slow_case(path, hardware="h100", dtype="tf32", peak=GIB, **program):
    """Return the case of a program that fits, and spends 1 ms on each line with a mark such as `#eager`."""
    marks = collections.defaultdict(list)
    for number, text in enumerate(path.read_text().splitlines(), 1):
        for mark in re.findall(r"#([a-z]+)", text):
            marks[mark].append(Site(str(path), number, is_users=True))
    works = {
        "product": Work(kernels.PRODUCT, "kk", (1, 4096, 4096, 4096, 1), dtype, 2**26, 2**26, 2**37),
        "scores": Work(kernels.PRODUCT, "kk", (8, 4096, 4096, 64, 1), dtype, 2**26, 2**26, 2**34),
        "scatter": Work(kernels.SCATTER, "add", (2**20, 128, 1024), "bf16", 2**28, 2**18),
        "tiny": Work(kernels.ELEMENTWISE, "", (1,), read=4, written=4),
    }
    sites = [site for found in marks.values() for site in found]
    run = [
        ScheduleEntry(kernels.RUN, sites.index(site), (index,), is_recomputed=site in marks["again"])
        for index, mark in enumerate(works)
        for site in marks[mark]
    ]
    loops = [ScheduleEntry(kernels.COUNTED_LOOP, sites.index(site), (0,), 1000) for site in marks["loop"]]
    schedule = Schedule((tuple(run), tuple(loops)) if loops else (tuple(run),), tuple(works.values()), sites)
    parts = [TimeShare(times.ARITHMETIC, s, 1e-3, work=w.kind) for m, w in works.items() for s in marks[m]]
    parts += [TimeShare(times.LAUNCHES, site, 1e-3) for site in marks["loop"]]
    parts += [
        TimeShare(times.HOST, site, 1e-3) for mark in ("eager", "wait", "upload") for site in marks[mark]
    ]
    seen = [events.Call(site, "add", "gpu:0") for site in marks["eager"]]
    seen += [events.Upload(site, "host", "gpu:0") for site in marks["upload"]]
    seen += [events.Reupload(site) for site in marks["same"]]
    process = Process(tallies={index: Tally(event, 100, GIB) for index, event in enumerate(seen)})
    findings = [Finding("eager-loop", *site.location, "", "", "") for site in marks["eager"]]
    waits = {site.location: 1e-3 for site in marks["wait"]}
    step = Program("step", [*marks["upload"], *sites][0], kernels=schedule, **program)
    stages = [
        TimedCalls("step", step.site, 100, 1e-2, (CompiledLoop(site, 1000, 1e-5),), True)
        for site in marks["loop"]
    ]
    forecast = Forecast(
        1e-3 * len(parts),
        100,
        None,
        (1, 1),
        False,
        parts=parts,
        stages=stages,
        overheads=waits | {site.location: 1e-3 for site in marks["eager"]},
        waiting_lines=tuple(waits),
    )
    found = {"programs": [step], "findings": findings, "forecast": forecast, "process": process}
    verdict = Verdict(parse(hardware), "cuda", True, "", peak, 78 * GIB, **found)
    return Case(verdict, Project(str(path)), ["python", str(path)], {})


def proposals(case, fix):
    return [proposal for proposal in _fixes.propose(case) if proposal.fix == fix]


def edited(case, *variants):
    """Return the bytes of the one file that the variants change."""
    (file,) = case.project.apply(change for variant in variants for change in variant.changes).values()
    return file.content


def run(source):
    """Run a program, and return its variables."""
    names = {"__name__": "program"}
    exec(compile(source, "program.py", "exec", dont_inherit=True), names)
    return names


def assert_same(ours, theirs):
    """Assert that two results differ by no more than the order of sums can explain."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for first, second in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.shape(first) == np.shape(second)
        np.testing.assert_allclose(first, second, atol=1e-5 * np.abs(second).max())
