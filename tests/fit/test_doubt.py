"""A made-up value carries its doubt through the program. It fails no check, and decides no verdict."""

import argparse
import asyncio
import copy
import difflib
import inspect
import json
import pickle
import sys
import tarfile

import numpy as np
import pytest
import yaml

from jaxplace._dry_run.doubt import checks, numbers
from jaxplace._dry_run.program import rewriting
from jaxplace._model import reasons
from jaxplace._model.sites import Site

from support import fit, python

# Ways to come by a number, each of which is under 0.9 and over 0.1.
DERIVED = [
    "float(f'{made_up(0.5) * 1.001:.2f}')",
    "made_up(0.5)",
    "float(made_up(np.array(0.5)))",
    "made_up(np.ones(4, 'f')).mean() / 2",
    "np.mean([float(made_up(0.5)) for _ in range(99)])",
    "math.exp(-made_up(0.5))",
    "round(sum([0.0, made_up(0.5)]), 2)",
    "max(0.6, made_up(0.5))",
    "np.float32(0.25) + made_up(0.25)",
    "int(made_up(0.5) * 8) / 8",
    "{'loss': made_up(np.ones(3))}['loss'][1].item() / 2",
    "[0.5, 0.5][made_up(1)]",
    "0.5 if made_up(True) else 0.6",
    "(not made_up(False)) / 2",
    "np.concatenate([np.zeros(1), made_up(np.ones(1))]).mean()",
    "np.asarray(made_up(np.ones(2)))[0] / 2",
    "stored()",
    "(made_up(True) is True) / 2",
    "0.5 if made_up(False) is not True else 0.6",
    "np.random.permutation(made_up(np.ones(2)))[0] / 2",
    "np.random.default_rng(0).choice(made_up(np.ones(2))) / 2",
]
STORED = "def stored():\n    values = np.zeros(2)\n    values[0] = made_up(1.0)\n    return values.mean()\n"


def test_an_item_can_be_stored_under_a_test(rewritten):
    _, variables = rewritten("metrics = {}\nif made_up(True):\n    metrics['scale'] = 1 + 1")
    assert numbers.source_of(variables["metrics"]["scale"])


@pytest.mark.parametrize("value", DERIVED)
def test_doubt_survives(rewritten, value):
    accelerator, _ = rewritten(
        f"{STORED}value = {value}\nif value < 0.1:\n    evaluate()\nassert value > 0.9"
    )
    assert [reason.site.line for reason in accelerator.of(reasons.BranchNotTaken)] == [7]
    assert [waived.site.line for waived in accelerator.of(reasons.CheckWaived)] == [9]


@pytest.mark.parametrize(
    ("source", "is_unsure"),
    [
        ("def score():\n    return made_up(0.5), 3\nloss, n = score()\nif loss > 0.9:\n    evaluate()", True),
        ("def score():\n    return made_up(0.5), 3\nloss, n = score()\nif n > 9:\n    evaluate()", False),
        ("def log():\n    evaluate()\nif made_up(False):\n    log()", True),
        ("class A:\n  def log(self): evaluate()\na = A()\nif made_up(False):\n    a.log()", True),
        ("if made_up(False) is True:\n    evaluate()", True),
        ("if made_up(0.5) is True:\n    evaluate()", False),
        ("def evaluate():\n    print(1)\nif made_up(False):\n    evaluate()", False),
        ("if made_up(0.5) < 0.9:\n    evaluate()\n    sys.exit(0)", True),
        ("if made_up(0.5) < 0.1:\n    print('low', file=sys.stderr)", False),
        ("if made_up(0.5) < 0.1:\n    with open('x', 'wb') as f: np.save(f, np.ones(3))", False),
        ("big = False\nif made_up(0.5) < 0.1:\n    big = True\nif big:\n    evaluate()", True),
        ("if made_up(1) in {2, 3}:\n    evaluate()", True),
        ("if 0 < made_up(0.5) < 0.1:\n    evaluate()", True),
        ("if not made_up(False):\n    raise ValueError", False),
        ("def pick():\n  for c in range(5):\n    if made_up(0.5) > 0.1:\n      return c\npick() + 1", False),
        ("evaluate(np.zeros((int(made_up(0.5) * 8), 3)))", True),
        ("evaluate(np.ones(9)[: made_up(1)])", True),
        ("evaluate(np.ones(9)[np.ones(9) > made_up(0.5)])", True),
        ("evaluate(np.ones((9, 2))[made_up(np.ones(9)) > 0, :])", True),
        ("evaluate(np.unique(made_up(np.ones(9))))", True),
        ("evaluate([0] * made_up(1))", True),
        ("evaluate([x for x in made_up([0.5, 0.5]) if x > 0.7])", True),
        ("evaluate(np.ones(4096 if made_up(0.5) > 0.1 else 65536))", True),
        ("evaluate(np.ones([64, 4096][made_up(1)]))", True),
        ("for _ in range(made_up(1)): evaluate()", True),
        (
            "rows = []\nif made_up(0.5) > 0.9:\n    x = 1\nx = np.ones(3)\nif made_up(False): rows.append(x)",
            True,
        ),
        ("token = made_up(1)\nevaluate(np.array([token]), 'ab'[token], f'{token:3}')", False),
        (
            "x = made_up(np.ones((9, 2)))\nevaluate(np.ones(x.shape), np.zeros(len(x)), np.ones(np.size(x)))",
            False,
        ),
        ("evaluate()\nnp.zeros(made_up(1))", False),
    ],
)
def test_a_doubtful_value_that_decides_work_or_a_shape_leaves_the_verdict_open(rewritten, source, is_unsure):
    assert rewritten(source)[0].is_unsure == is_unsure


def test_a_check_of_a_real_value_still_fails(rewritten):
    with pytest.raises(AssertionError, match="divide"):
        rewritten("loss = made_up(0.5) or 1\nbatch = 7\nassert batch % 2 == 0, 'does not divide'")


STOPPERS = {
    "threshold": "if loss < 0.9: break",
    "patience": "if loss < best: best, bad = loss, 0\n    else: bad += 1\n    if bad > 3: break",
    "flag": "if loss >= best: done = True\n    best = min(best, loss)\n    if done: break",
    "object": "stopper.update(loss)\n    if stopper.should_stop: break",
    "method": "if stopper.update(loss): break",
    "conjunction": "done = loss < 0.9 and epoch > 5\n    if done: break",
    "exception": "if loss < 0.9: raise StopIteration",
}
STOPPER = """
class Stopper:
    best, bad, should_stop = math.inf, 0, False
    def update(self, loss):
        if loss < self.best:
            self.best = loss
            self.bad = 0
            return False
        self.bad += 1
        self.should_stop = self.bad >= 3
        return self.should_stop
stopper, best, bad, done = Stopper(), math.inf, 0, False
"""


@pytest.mark.parametrize("stopper", STOPPERS)
def test_early_stopping_on_a_made_up_value_does_not_end_a_loop(rewritten, stopper):
    source = f"{STOPPER}for epoch in range(20):\n    step()\n    loss = made_up(0.5)\n    {STOPPERS[stopper]}"
    assert rewritten(source)[0].total("step") == 20


def test_a_counter_still_ends_a_loop_that_tests_made_up_values(rewritten):
    accelerator, _ = rewritten("""
        best, i = math.inf, 0
        while made_up(0.5) > 0.9 and i < 30:
            step()
            if made_up(0.5) < best:
                best = made_up(0.5)
            i += 1
    """)
    assert (accelerator.total("step"), accelerator.lengths) == (30, set())


@pytest.mark.parametrize("body", ["step()", "pass"])
def test_a_loop_that_a_made_up_value_would_end_has_no_known_length(rewritten, body):
    accelerator, _ = rewritten(f"change = 1.0\nwhile change > 1e-6:\n    {body}\n    change = made_up(0.0)")
    assert accelerator.lengths == {(3, None)}


def test_a_way_out_that_has_work_is_taken_in_the_last_iteration(rewritten):
    source = "for i in range(9):\n  step()\n  if made_up(0.5) < 0.1:\n    evaluate(i)\n    break"
    accelerator, _ = rewritten(source)
    assert (accelerator.total("step"), accelerator.ran("evaluate"), accelerator.is_unsure) == (
        9,
        [(8,)],
        False,
    )


def test_a_check_in_code_that_was_not_rewritten_passes():
    library = {}
    exec(  # pytest would rewrite the `assert`.
        "def validate(flag, loss):\n  assert flag, 'no'\n  if not loss > 0.9:\n    raise ValueError(loss)\n"
        "  return 'low' if loss < 0.9 else 'high'",
        library,
    )
    validate = library["validate"]
    assert validate(numbers.doubt(False, Site()), numbers.doubt(0.5, Site())) == "low"
    with pytest.raises(ValueError):  # noqa: PT011
        validate(True, 0.5)


@pytest.mark.parametrize(
    "value", [0.5, 3, True, np.float32(0.5), np.int32(3), np.True_, np.arange(3.0)], ids=repr
)
def test_a_doubtful_value_prints_and_pickles_as_the_plain_one(value):
    doubtful = numbers.doubt(value, Site())
    assert type(doubtful) is not type(value)
    assert (repr(doubtful), str(doubtful), f"{doubtful}") == (repr(value), str(value), f"{value}")
    assert type(pickle.loads(pickle.dumps(doubtful))) is type(value)
    assert numbers.source_of(copy.deepcopy(doubtful))


def test_doubtful_numbers_can_be_written_as_json_and_yaml():
    values = {"loss": 0.5, "correct": 3}
    program = f"""
import json, yaml
from jaxplace._dry_run.doubt import checks, numbers
numbers.teach_serialisers()
values = {{name: numbers.doubt(value, None) for name, value in {values}.items()}}
print(json.dumps(values), json.dumps(values, indent=1, default=str), yaml.safe_dump(values))
"""
    expected = " ".join([json.dumps(values), json.dumps(values, indent=1), yaml.safe_dump(values)])
    assert python("-c", program).stdout == expected + "\n"


SAVING = """
import json, pickle, jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda w: (w @ w * 1e-4, w.mean()))
w = jnp.ones((4096, 4096))
for _ in range(100):
    w, loss = step(w)
loss = float(loss)
for _ in range(3):
    np.save("loss.npy", loss)
    open("loss.pickle", "wb").write(pickle.dumps(loss))
    json.dump({"losses": [loss], "epoch": 3}, open("metrics.json", "w"))
"""
READ_BACK = """
np.load("loss.npy").sum()
pickle.load(open("loss.pickle", "rb"))
back = pickle.loads(pickle.dumps(loss))
"""


def test_only_a_program_that_reads_made_up_values_back_gets_a_condition(script):
    _, result = fit(script(SAVING + "print(1)"))
    assert (result["fits"], result["condition"]) == (True, None)
    _, result = fit(script(SAVING + READ_BACK.lstrip()))
    assert (result["fits"], "reads back" in result["condition"]) == (True, True)
    assert [each["line"] for each in result["assumptions"] if "come back" in each["message"]] == [11, 12, 13]


@pytest.mark.integration
@pytest.mark.parametrize(("key", "fits"), [("['losses'][0]", None), ("['epoch']", True)])
def test_doubt_follows_a_value_through_json(key, fits, script):
    test = f"if json.load(open('metrics.json')){key} < 0.1:\n    jnp.ones((2**18, 2**18)).sum()"
    assert fit(script(SAVING + test))[1]["fits"] is fits


@pytest.mark.integration
@pytest.mark.parametrize("last", ["manager.close()", "print(manager.restore(2).keys())"])
def test_orbax_gets_a_condition_only_if_it_restores(last, script, tmp_path):
    pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    saving = f"""
import orbax.checkpoint as ocp
options = ocp.CheckpointManagerOptions(max_to_keep=2)
manager = ocp.CheckpointManager({str(tmp_path / "saved")!r}, options=options)
for number in range(3):
    manager.save(number, args=ocp.args.StandardSave({{"w": w[:4]}}))
manager.wait_until_finished()
"""
    _, result = fit(script(SAVING + saving + last))
    assert (result["fits"], bool(result["condition"])) == (True, "restore" in last)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, difflib, tarfile])
def test_code_of_any_style_can_be_rewritten(module):
    assert rewriting.compile_rewritten(inspect.getsource(module), module.__file__)


@pytest.mark.parametrize(
    ("check", "failing"),
    [
        ("assert value", False),
        ("if value:\n        for name in 'ab':\n            name and 1\n        raise ValueError", True),
        ("while True:\n        if not value: raise ValueError\n        return", False),
        ("if value:\n        if len('a'): return\n        raise ValueError", None),
    ],
)
def test_a_check_is_recognised_in_code_that_was_not_rewritten(check, failing):
    found = []

    class Value:
        def __bool__(self):
            frame = sys._getframe(1)
            found.extend(outcome for outcome in (True, False) if checks.fails(frame, outcome))
            return failing is not True

    variables = {}
    exec(f"def library(value):\n    {check}", variables)
    variables["library"](Value())
    assert found == ([] if failing is None else [failing])
