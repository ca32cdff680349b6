"""The source alone shows whether any path needs an argument's old value, and JAX confirms each answer."""

import runpy
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from fixes.cases import write
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxplace._model.programs import Argument, Program
from jaxplace._model.sites import Site
from jaxplace._source import donation
from jaxplace._source.project import Project

from support import flax_nnx

PRELUDE = """
import collections, contextlib, copy, functools, queue, signal, types, typing
import numpy as np
def new():
    return {"a": jnp.ones(3)}
def update(w, other=None):
    return jax.tree.map(lambda x: x / 2 + sum(map(jnp.sum, jax.tree.leaves(other))), w)
def show(tree):
    return [np.array(x) for x in jax.tree.leaves(tree)]
step = jax.jit(update, donate_argnums=DONATED)
w = new()
"""
HELPERS = """
class Best:
    weights = None
    def offer(self, weights, is_better):
        if is_better:
            self.weights = weights
def size(tree):
    return sum(float(x.sum()) for x in tree.values())
"""


def loop(body, before="", after=""):
    return f"{before}\nfor i in range(4):\n{textwrap.indent(body, '    ')}\n{after}"


STEP = "w = step(w)  #1\n"
TRAINER = """
class Base:
    def finish(self, i):
        {keep}
class Trainer(Base):
    def __init__(self):
        self.w, self.best, self.rate = new(), None, jnp.ones(())
        self._step = step
    @property
    def weights(self):
        return self.w
    def advance(self, i):
        self.w = self._step(self.w, self.rate)  #1
        super().finish(i)
trainer = Trainer()
for i in range(4):
    trainer.advance(i)
    {look}
show(trainer.best)
"""
NNX = """
from flax import nnx
class Model(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
@nnx.jit(donate_argnums=DONATED)
def train(w):
    w.layer.kernel[...] *= 0.5
model, best = Model(), None
for i in range(4):
    train(model)  #1
    if i == 1:
        best = {keep}
show((best, nnx.state(model)))
"""
NEEDED = {
    "a rollback in a helper": "def guarded(w, i):\n    new = step(w)  #1\n    if i == 2:\n        return w\n"
    "    return new\n" + loop("w = guarded(w, i)"),
    "a rollback in the caller": "def advance(w):\n    return step(w)  #1\n"
    + loop("new = advance(w)\nw = w if i == 2 else new"),
    "a handler": loop(
        "try:\n    new = step(w)  #1\n    1 / (i - 2)\n    w = new\nexcept ZeroDivisionError:\n    pass"
    ),
    "a handler in the caller": "def train():\n    global w\n    new = step(w)  #1\n    1 / 0\n    w = new\n"
    "try:\n    train()\nexcept Exception:\n    show(w)",
    "a suppressed error": loop(
        "with contextlib.suppress(ZeroDivisionError):\n    w, _ = step(w), 1 / (i - 2)  #1"
    ),
    "a break": loop("new = step(w)  #1\nif i == 2:\n    break\nw = new", after="show(w)"),
    "a swap": loop("old, w = w, step(w)  #1", after="show(old)"),
    "a chain of names": loop("a, b, c, d = w, a, b, c\n" + STEP, "a = b = c = d = None", "show(d)"),
    "one leaf": loop(STEP + "if i == 1:\n    leaf = w['a']", after="show(leaf)"),
    "a shallow copy": loop(STEP + "if i == 1:\n    best = w.copy()", after="show(best)"),
    "a copy of a dict that is refilled": loop("w['a'] = step(w['a'])  #1", "best = dict(w)", "show(best)"),
    "a map that copies nothing": loop("best = jax.tree.map(lambda x: x, w)\n" + STEP, after="show(best)"),
    "a comprehension": loop("best = {k: v for k, v in w.items()}\n" + STEP, after="show(best)"),
    "a list that is added to": loop("kept += [w]\n" + STEP, "kept = []", "show(kept)"),
    "a table of lists": loop(
        "kept[i % 2].append(w)\n" + STEP, "kept = collections.defaultdict(list)", "show(kept)"
    ),
    "an attribute": loop("setattr(box, 'w', w)\n" + STEP, "box = types.SimpleNamespace()", "show(box.w)"),
    "an inherited field": "import dataclasses\n@dataclasses.dataclass\nclass Base:\n    step: int\n"
    "@dataclasses.dataclass\nclass Best(Base):\n    weights: dict\n"
    + loop("best = Best(i, w)\n" + STEP, after="show(best.weights)"),
    "a library's field": "class Best(types.SimpleNamespace):\n    note: str\n"
    + loop("best = Best(weights=w)\n" + STEP, after="show(best.weights)"),
    "a closure": "def keep(w):\n    return lambda: show(w)\n"
    + loop("later = keep(w)\n" + STEP, after="later()"),
    "a class in another file": loop(
        STEP + "best.offer(w, i == 1)", "from helpers import Best\nbest = Best()", "show(best.weights)"
    ),
    "callbacks in a list": loop(
        STEP + "for each in hooks:\n    each.offer(w, i == 1)",
        "import helpers\nhooks = [helpers.Best()]",
        "show(hooks[0].weights)",
    ),
    "a table of functions": loop(
        STEP + "hooks[i % 1]()", "kept = []\nhooks = [lambda: kept.append(w)]", "show(kept)"
    ),
    "a target network": loop("w = step(w, target)  #1\nif i == 1:\n    target = w", "target = new()"),
    "another call of the step": loop(STEP + "if i == 2:\n    peek(w)", "peek = lambda w: step(w)"),
    "a partial call": loop(STEP + "if i == 2:\n    functools.partial(step, w)()"),
    "a start that is used again": "for seed in range(2):\n    v = w\n    v = step(v)  #1",
    "a placed start": loop("v = step(v)  #1", "v = jax.device_put(w)", "show(w)"),
    "a generator": "def train(w):\n    for _ in range(3):\n        w = step(w)  #1\n        yield w\n"
    "show(list(train(w)))",
    "a context manager": "@contextlib.contextmanager\ndef compared(w):\n    yield\n    show(w)\n"
    + loop("with compared(w):\n    " + STEP),
    "a library that keeps it": loop(
        "pending.put(w)\n" + STEP, "pending = queue.Queue()", "show(pending.get())"
    ),
    "a base class's method": TRAINER.format(keep="if i == 1: self.best = self.w", look="pass"),
    "a property": TRAINER.format(keep="pass", look="if i == 1: trainer.best = trainer.weights"),
    "NNX's state": NNX.format(keep="nnx.to_pure_dict(nnx.state(model))"),
}
FREE = {
    "a plain loop": loop(STEP, after="show(w)"),
    "a new name": loop("new = step(w)  #1\nshow(new)\nw = new", after="final = w\nshow(final)"),
    "a step now and then": loop("if i % 2:\n    " + STEP, after="show(w)"),
    "a rollback to a copy": loop("old = jax.tree.map(jnp.copy, w)\n" + STEP + "if i == 2:\n    w = old"),
    "copies on the host": loop(
        STEP + "kept += [jax.device_get(w), copy.deepcopy(w), w['a'].sum(), w['a'] * 2]",
        "kept = []",
        "show(kept)",
    ),
    "a helper in another file": loop(STEP + "sizes.append(size(w))", "from helpers import size\nsizes = []"),
    "a wrapper": "def advance(w):\n    new = step(w)  #1\n    return new, new['a'].sum()\n"
    + loop("w, loss = advance(w)\nlosses.append(loss)", "losses = []", "show(losses)"),
    "a sweep": "def train():\n    w = new()\n    for _ in range(3):\n        w = step(w)  #1\n    return w\n"
    "show([train() for _ in range(2)])",
    "a main that a library calls": "def main(_):\n    w = new()\n    while w['a'][0] > 0.2:\n        "
    + STEP
    + "list(map(main, [0]))",
    "a named tuple": "class State(typing.NamedTuple):\n    w: dict\n    rate: float\n"
    + loop("state = State(step(state.w), state.rate)  #1", "state = State(w, jnp.ones(()))", "show(state)"),
    "a result that is taken apart now and then": loop(
        "if i % 2:\n    out = step((w, None))  #1\n    w = out[0]", "out = None", "show(out)"
    ),
    "an evaluation": loop(
        STEP + "scores.append(score(w))", "scores = []\nscore = jax.jit(lambda w: w['a'][0])"
    ),
    "a trainer": TRAINER.format(keep="show(self.w)", look="show(trainer.weights)"),
    "NNX in place": NNX.format(keep="jax.device_get(nnx.state(model))"),
}


def needs(path):
    project = Project(str(path))
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if "#1" in text)
    program = Program("update", Site(), (Argument("w['a']", (3,), "float32", parameter="w", position=0),))
    return donation.needs(project, project.main(), line, program)


def run(path, donated):
    sys.modules.pop("helpers", None)
    runpy.run_path(str(path), {"DONATED": donated})


@pytest.fixture
def program(name, tmp_path, monkeypatch):
    if "NNX" in name:
        flax_nnx()
    (tmp_path / "helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield write(tmp_path, PRELUDE + (NEEDED | FREE)[name])
    sys.modules.pop("helpers", None)


@pytest.mark.parametrize("name", NEEDED)
def test_an_old_value_that_some_path_reads_is_needed(name, program):
    run(program, ())
    with pytest.raises((RuntimeError, ValueError), match=r"deleted|donat"):
        run(program, 0)
    assert "w" in needs(program)


@pytest.mark.parametrize("name", FREE)
def test_an_old_value_that_no_path_reads_is_free(name, program):
    run(program, 0)
    assert needs(program) == {}


@pytest.mark.parametrize(
    "source",
    [
        loop(STEP, "signal.signal(signal.SIGUSR1, lambda *_: show(w))"),
        loop(STEP + "tracker.log(w)", "import tracker"),
        "def train(w):\n    return step(w)  #1",
    ],
    ids=["a signal handler", "an unknown library", "unknown callers"],
)
def test_what_the_source_does_not_show_is_neither_free_nor_certain(source, tmp_path):
    assert not needs(write(tmp_path, PRELUDE + source))["w"].is_certain


def test_the_tutorials_model_and_optimiser_are_free():
    project = Project(str(Path(__file__).parents[2] / "examples/finetune/train.py"))
    (call,) = project.main().calls_named("train_step")
    names = enumerate(["model", "optimiser"])
    leaves = tuple(Argument(f"{name}.w", (3,), "float32", parameter=name, position=i) for i, name in names)
    assert donation.needs(project, project.main(), call.lineno, Program("train_step", Site(), leaves)) == {}


def halve(w):
    """Stands for the prelude's `update`, so that every example shares one compiled program."""
    return {"a": w["a"] / 2}


NAMES = st.sampled_from(["w", "w", "a", "box.w", "kept[0]"])
FORMS = [
    "{0} = {1}",
    "{0} = step({1})",
    "{0} = advance({1})",
    "{0} = dict({1})",
    "{0} = jax.tree.map(jnp.copy, {1})",
    "{0}, {1} = {1}, {0}",
    "show({1})",
    "continue",
    "break",
]
STATEMENTS = st.builds(
    lambda guard, form, *names: guard + form.format(*names),
    st.sampled_from(["", "if i == TAKEN: ", "if i != TAKEN: "]),
    st.sampled_from(FORMS),
    NAMES,
    NAMES,
)


@settings(max_examples=40)
@given(st.lists(STATEMENTS, max_size=2), st.lists(STATEMENTS, max_size=2), NAMES)
def test_a_loop_that_is_shown_to_be_free_survives_donation_on_every_path(before, after, shown):
    setup = "def advance(v):\n    return step(v)\nw = advance(w)\n"
    setup += "a, box, kept = new(), types.SimpleNamespace(w=new()), [new()]"
    source = loop("\n".join([*before, STEP, *after]), setup, f"show({shown})")
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder), PRELUDE.replace("def update", "def unused") + source)
        assume(not needs(path))
        for taken in range(-1, 4):
            runpy.run_path(str(path), {"DONATED": 0, "TAKEN": taken, "update": halve})
