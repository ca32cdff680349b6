"""Builds the case that a dry run would give, from marks in a program, so that edits are tested in process.

A comment `#1`, `#2`, ... marks the lines of the stack that made the arrays, outermost first.
"""

import re
import textwrap

import jax
import numpy as np

from jaxplace import _fixes
from jaxplace._fixes.case import Case
from jaxplace._hardware.chips import parse
from jaxplace._model.causes import Cause
from jaxplace._model.sites import Site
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
