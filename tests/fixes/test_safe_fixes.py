"""Any safe fix of a generated program, run for real, gives the results of the program as it was."""

import re
import tempfile
from pathlib import Path

from fixes.cases import HEADER, assert_same, case_of, edited, run, slow_case
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxplace import _fixes
from jaxplace._model.causes import SAVED_FOR_GRADIENT
from jaxplace._model.programs import Argument
from jaxplace._source.source import SourceError

OPERATIONS = [
    "jnp.tanh(h)",
    "jnp.sin(h + t)",
    "h - h.mean() / 2",
    "jnp.roll(h, 1) * 0.9",
    "h * jax.nn.softmax(h)",
]
REPEATS = [
    "for t in range({steps} % 3 + 1):\n        h = block(w, h, t)  #4",
    "for t in range({steps} % 3 + 1):\n        g = block(w, h, t)  #4\n        h = h + g",
    "h, ys = jax.lax.scan(lambda h, t: (block(w, h, t), h * t), h, jnp.arange({steps}))  #4\n    h += ys[-1]",
    "h = jax.lax.scan(lambda h, _: (block(w, h, 1), None), h, None, {steps})[0]  #4",
    "h = jax.lax.fori_loop(2, 2 + {steps}, lambda t, h: block(w, h, t), h)  #4",
    "h = jax.lax.map(squash, block(w, h, 1)[None].repeat({steps}, 0)).mean(0)  #4",
    "h = jax.lax.scan(tick, block(w, h, 1), None, {steps})[0]  #4",
]
MAPS = [
    "jax.vmap(lambda x: model(w, x))(xs)",
    "jax.vmap(model, (None, 0))(w, xs)",
    "jax.vmap(model, in_axes=(None, 1), out_axes=1)(w, xs.T)",
]
# Each is how a setting is made, read and changed. The program changes it between two gradients.
SETTINGS = [
    ("scale = 1.0", "scale", "scale = 0.5"),
    (
        "import types; config = types.SimpleNamespace(scale=1.0)",
        "config.scale",
        "setattr(config, 'scale', 0.5)",
    ),
    ("table = dict(scale=1.0)", "table['scale']", "table.update(scale=0.5)"),
    ("class Config: scale = 1.0", "getattr(Config(), 'scale')", "Config.scale = 0.5"),
]
PROGRAM = """
{setting[0]}

def block(w, h, t):
    h = h @ w * {setting[1]}  # Mixes.
    return {operation}  #5

def squash(h):
    return jnp.tanh(h) * {setting[1]}

def tick(h, _):
    return squash(h), None

def model(w, h):
    {repeat}
    return h

def loss(w, xs):
    ys = {mapped}  #3
    return (ys * jnp.arange(ys.size).reshape(ys.shape)).mean()

xs = jnp.cos(jnp.arange({rows} * 4.0)).reshape({rows}, 4)
result = []
for _ in range(2):
    result.append(jax.jit(jax.value_and_grad(lambda w: loss(w, xs)))(jnp.eye(4) / 2 + 0.1))  #1
    {setting[2]}
"""


@st.composite
def programs(draw):
    rows = draw(st.integers(2, 13))
    text = HEADER + PROGRAM.format(
        operation=draw(st.sampled_from(OPERATIONS)),
        repeat=draw(st.sampled_from(REPEATS)).format(steps=draw(st.integers(1, 19))),
        mapped=draw(st.sampled_from(MAPS)),
        rows=rows,
        setting=draw(st.sampled_from(SETTINGS)),
    )
    text = text.replace("    ", draw(st.sampled_from(["    ", "  ", "\t"])))
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode(), rows


@settings(max_examples=10)
@given(programs(), st.data())
def test_safe_fixes_change_no_result(program, data):
    source, rows = program
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_bytes(source)
        case = case_of(path, SAVED_FOR_GRADIENT, f"f32[{rows},4]", "jit(loss)/jvp(vmap())/mul")
        safe = [proposal for proposal in _fixes.propose(case) if proposal.safe]
        assert {proposal.fix for proposal in safe} == {"checkpoint", "chunk"}
        chosen = data.draw(st.lists(st.sampled_from(safe), min_size=1, max_size=2, unique_by=lambda p: p.fix))
        try:
            fixed = edited(case, *(data.draw(st.sampled_from(proposal.variants)) for proposal in chosen))
        except SourceError:  # The two edit the same code.
            assume(len(chosen) == 1)
            raise
    assert b"# Mixes." in fixed
    assert fixed.count(b"\r\n") == (fixed.count(b"\n") if b"\r" in source else 0)
    assert_same(run(fixed)["result"], run(source)["result"])


# What a step may do besides. With `OTHER_PATH`, which the dry run never sets, some then depend on more.
EXTRAS = [
    "pass",
    "h = h * SCALE",
    "h = h * config.scale",
    "h = h + len(calls); calls.append(1)",
    "h = h + rng.random()",
    "h = h * (0.5 if OTHER_PATH and w[0, 0] > 0.5 else 1)",
]
UPDATES = [
    "loss, slope = jax.value_and_grad(loss_of)(w, xs)  #eager\n    w = w - 0.1 * slope  #eager",
    "loss, slope = jax.value_and_grad(loss_of)(w, xs[i : i + 2])  #eager\n    w -= 0.1 * slope  #eager",
    "w, loss = update(w, xs)  #eager",
    "loss = loss_of(w, xs) + i * 2**30 * OTHER_PATH % 7  #eager",
    "w, loss = step(w, table)  #upload #same",
]
RECORDS = ["losses.append(float(loss))  #wait", "total += loss.item()  #wait"]
MEANWHILE = [
    "pass",
    "if OTHER_PATH: config.scale /= 2",
    "if OTHER_PATH: SCALE /= 2",
    "if OTHER_PATH: table *= 0.5",
    "if OTHER_PATH: halve(table)",
    "if OTHER_PATH and recorded() > 0: break",
    "if OTHER_PATH and i == 1: break",
]
SLOW_PROGRAM = """
import types
import numpy as np

OTHER_PATH = False
SCALE = 0.9
config = types.SimpleNamespace(scale=1.0)
rng = np.random.default_rng(0)
calls = []

def halve(array):
    array /= 2
{recorded}
@jax.checkpoint
def block(w, h):
    {extra}
    return jnp.tanh(h @ w)  #eager #product #again

def loss_of(w, h):
    h, _ = jax.lax.scan(lambda h, _: (block(w, h), None), h, length={length})  #loop
    return jnp.mean(h**2)  #eager

def update(w, xs):
    loss, slope = jax.value_and_grad(loss_of)(w, xs)  #eager
    return w - 0.1 * slope, loss  #eager

step = jax.jit(update)
xs = jnp.cos(jnp.arange(20.0)).reshape(5, 4)
table = np.ones((5, 4), np.float32)
w = jnp.eye(4) + 0.1
losses, total = [], 0.0
for i in range(3):
    {update}
    {record}
    {meanwhile}
result = w, losses, total
"""


@settings(max_examples=20)
@given(st.data())
def test_safe_fixes_for_time_change_no_result_on_any_path(data):
    choices = {
        "extra": EXTRAS,
        "update": UPDATES,
        "record": RECORDS,
        "meanwhile": MEANWHILE,
        "length": [1, 17],
    }
    parts = {name: data.draw(st.sampled_from(options), label=name) for name, options in choices.items()}
    recorded = "def recorded():\n    return total + sum(losses)\n" * ("recorded" in parts["meanwhile"])
    text = HEADER + SLOW_PROGRAM.format(**parts, recorded=recorded)
    if "#upload" not in parts["update"]:
        text = text.replace("step = jax.jit(update)", "")
    if "w[0, 0]" in parts["extra"]:  # Python can branch on a value only outside these.
        text = text.replace("@jax.checkpoint\n", "").replace("#loop", "")
        text = re.sub(r"h, _ = jax.lax.scan.*", "h = block(w, h)", text).replace("jax.jit(update)", "update")
    text = text.replace("    ", data.draw(st.sampled_from(["    ", "\t"])))
    source = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n"]))).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_bytes(source)
        case = slow_case(path, arguments=(Argument("xs", (5, 4), "float32", nbytes=2**20, position=1),))
        safe = {each.fix: each for each in reversed(_fixes.propose(case)) if each.safe}
        assume(safe)
        fixed = edited(case, *(data.draw(st.sampled_from(each.variants)) for each in safe.values()))
    assert fixed.count(b"\r\n") == (fixed.count(b"\n") if b"\r" in source else 0)
    other = b"OTHER_PATH = False", b"OTHER_PATH = True"
    assert_same(run(fixed.replace(*other))["result"], run(source.replace(*other))["result"])
