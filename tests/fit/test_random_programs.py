"""Random programs have the same calls, shapes and peak under `fit` as they do for real."""

import collections
import json
import random
import textwrap

import pytest

from support import fit, python

PROGRAMS = 6
ROW = 2**26  # Bytes under `fit`. For real, a row has one element.

# Each piece has two spellings of one meaning. `{body}` is filled in by another piece.
LOOPS = [
    ("for i in range({n}):\n{body}", "for i, _ in enumerate([None] * {n}):\n{body}"),
    ("i = 0\nwhile i < {n}:\n    i += 1\n{body}", "i = 0\nwhile not i >= {n}:\n    i = i + 1\n{body}"),
    ("for i in batches({n}):\n{body}", "for i in (k for k in batches({n})):\n{body}"),
    ("for i in Loader({n}):\n{body}", "for i in iter(Loader({n})):\n{body}"),
    (
        "for _, i in itertools.product(range(3), range({n})):\n{body}",
        "for i in itertools.chain(*[range({n})] * 3):\n{body}",
    ),
    (
        "begun = time.time()\nfor i in itertools.count():\n    if time.time() - begun > {n}30: break\n"
        "    time.sleep(100)\n{body}",
        "i, end = -1, time.monotonic() + {n}30\nwhile time.monotonic() <= end:\n    i -= -1\n"
        "    time.sleep(100)\n{body}",
    ),
    (
        "stopper = Stopper({n})\nfor i in range(10**9):\n    if stopper.{name}(): break\n{body}",
        "stopper = Stopper({n})\nfor i in itertools.takewhile(lambda _: not stopper.{name}(), range(999)):\n"
        "{body}",
    ),
]
STATEMENTS = [
    ("x = call(step, x)", "[x] = [call(step, x)]"),
    ("if (i + 1) % 16 == 0: call(evaluate, x)", "if not (i + 1) & 15: call(evaluate, x)"),
    ("if i > {n} and i % 2: call(evaluate, x)", "call(evaluate, x) if {n} < i and i & 1 else None"),
    ("scale *= 1.0035\nx = sized(x, scale)", "scale = 1.0035 * scale\nx = sized(x, scale)"),
    ("if i >= due:\n    due += {n}\n    kept.append(call(step, x))", "if due <= i:\n    due = due + {n}\n"
     "    kept += [call(step, x)]"),
    ("if i % 3 == 0: continue\ncall(step, x)", "if i // 3 * 3 == i: continue\ncall(step, x)"),
]  # fmt: skip
NAMES = ("likelihood", "log_likelihood")

START = """\
import itertools, json, sys, time
import jax, jax.numpy as jnp

WIDTH = int(sys.argv[1])
if WIDTH == 1:  # For real, only sleep takes time. Under `fit`, the calls take too little to matter.
    slept = [0]
    time.sleep = lambda seconds: slept.append(slept.pop() + seconds)
    time.time = time.monotonic = lambda: slept[0]
calls, most_rows = [], 0

@jax.jit
def step(x): return x + 1
@jax.jit
def evaluate(x): return jnp.concatenate([x, x])

def call(function, x):
    global most_rows
    result = function(x)
    if WIDTH == 1:
        most_rows = max(most_rows, sum(len(array) for array in jax.live_arrays() if array.ndim == 2))
    calls.append((function.__name__, x.shape[0], result.shape[0]))
    return result

def sized(x, scale):
    rows = min(int(scale), 3)
    return x if len(x) == rows else jnp.ones((rows, WIDTH))

def batches(n):
    for start in range(0, 2 * n, 2):
        yield start // 2

class Loader:
    def __init__(self, n): self.left = n
    def __iter__(self): return self
    def __next__(self):
        if not self.left: raise StopIteration
        self.left -= 1
        return self.left

class Stopper:
    def __init__(self, patience): self.patience = patience
    def {name}(self):
        self.patience -= 1
        return self.patience < 0
"""


def block(rng, spelling, depth):
    """Return a loop around a few statements, and perhaps another loop."""
    parts = [rng.choice(STATEMENTS)[spelling].format(n=rng.randint(20, 60)) for _ in range(rng.randint(1, 3))]
    inner = depth and rng.random() < 0.5
    if inner:  # In a function of its own, so that it has its own variables.
        loop = textwrap.indent(block(rng, spelling, depth - 1), "    ")
        parts.insert(0, f"def inner(x, scale=1.0, due=0, kept=None):\n    kept = []\n{loop}\ninner(x)")
    body = textwrap.indent("\n".join([*parts[:-1], STATEMENTS[0][spelling], parts[-1]]), "    ")
    length = rng.randint(2, 4) if inner else rng.randint(30, 330)
    return rng.choice(LOOPS)[spelling].format(n=length, body=body, name=NAMES[spelling])


def source(seed, spelling):
    rng = random.Random(seed)
    text = START.replace("{name}", NAMES[spelling])
    for _ in range(PROGRAMS):
        loop = textwrap.indent(block(rng, spelling, depth=1), "    ")
        text += f"def main(x, scale=1.0, due=0):\n    kept = []\n{loop}\nmain(jnp.ones((1, WIDTH)))\n"
    return text + "print('calls', json.dumps([calls, most_rows]), file=sys.stderr)\n"


def printed_calls(process):
    (line,) = (line for line in process.stderr.splitlines() if line.startswith("calls "))
    return json.loads(line.removeprefix("calls "))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.integration) for seed in (1, 2))])
def test_calls_and_shapes_are_the_real_ones_however_they_are_spelt(script, seed):
    real, most_rows = printed_calls(python(script(source(seed, 0)), 1))
    assert len(real) > 1000
    for spelling in (0, 1):
        process, result = fit(script(source(seed, spelling)), ROW // 4, env={"JAXPLACE_EFFORT": "1"})
        assert printed_calls(process)[0] == real
        counted = collections.Counter()
        for function in result["calls"]:
            counted[function["name"]] += function["count"]
        assert counted == collections.Counter(name for name, *_ in real)
        assert (result["fits"], result["condition"], result["peak_bytes"] // ROW) == (True, None, most_rows)
