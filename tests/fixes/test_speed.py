"""The smaller fixes for time: `unroll`, `less-checkpoint`, `read-less`, `prefetch`, and the advice `cpu`."""

import jax
import pytest
from fixes.cases import GIB, assert_same, edited, proposals, run, slow_case, write

from jaxplace._fixes.scans import CHECKPOINTED_SCAN
from jaxplace._model.programs import Argument

TICK = "def tick(h, _=None):\n    return jnp.sin(h), h  #tiny\n"
CELL = """
import flax.linen as nn
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        {}
model, x = Model(), jnp.ones((1, 20, 2))
params = model.init(jax.random.key(0), x)
f = lambda h: model.apply(params, x * h)
"""
LOOPS = {
    "scan": (TICK + "f = lambda h: jax.lax.scan(tick, h, None, 20)  #loop", True),
    "fori_loop": (TICK + "f = lambda h: jax.lax.fori_loop(0, 20, lambda _, h: tick(h)[0], h)  #loop", True),
    "a bound that may be an array": (
        TICK + "f = lambda h, n=20: jax.lax.fori_loop(0, n, lambda _, h: tick(h)[0], h)  #loop",
        False,
    ),
    "a bound that is given apart": (
        TICK + "import functools\nloop = functools.partial(jax.lax.fori_loop, 0)\n"
        "f = lambda h, n=20: loop(n, lambda _, h: tick(h)[0], h)  #loop",
        False,
    ),
    "what `checkpoint` wrote": (
        CHECKPOINTED_SCAN.replace("$", "").replace("size, unroll=unroll)", "size, unroll=unroll)  #loop")
        + TICK
        + "f = lambda h: checkpointed_scan(tick, h, None, 400)",
        True,
    ),
    "nn.RNN": (CELL.format("return nn.RNN(nn.GRUCell(2))(x)  #loop #tiny"), True),
    "nn.scan": (
        CELL.format(
            "Cells = nn.scan(nn.GRUCell, variable_broadcast='params', split_rngs={'params': False},\n"
            "            in_axes=1)\n        return Cells(2)(x[:, 0], x)  #loop #tiny"
        ),
        True,
    ),
}
BLOCK = """
{decorator}
def block(h):
    return jnp.sin(h @ h)  #product #again
f = jax.grad(lambda h: {call}(h * jnp.eye(2)).sum())
"""
CHECKPOINTS = [
    ("@jax.checkpoint", "block"),
    ("", "jax.remat(block)"),
    (
        "from functools import partial\n@partial(jax.checkpoint, policy=lambda *_, **__: False)",
        "block",
    ),
]
STEP = "step = jax.jit(lambda h, table=1: jnp.sin(h + table).mean())\nh = 0.0\n"
READS = {
    "a list": ("seen = []\nfor i in range(3):\n    h = step(i)\n    seen.append(float(h))  #wait", True),
    "a sum in each epoch": (
        "for epoch in range(2):\n    seen = 0\n    for i in range(3):\n        seen += step(i).item()  #wait",
        True,
    ),
    "a list with another name": (
        "log = {}\nseen = log['loss'] = []\nfor i in range(3):\n    seen.append(float(step(i)))  #wait",
        False,
    ),
    "a value that a step takes": (
        "seen = []\nfor i in range(3):\n    h = step(h)\n    seen.append(float(h))  #wait",
        False,
    ),
    "a loop that may be interrupted": (
        "try:\n    seen = []\n    for i in range(3):\n        seen.append(float(step(i)))  #wait\n"
        "except OSError:\n    pass",
        False,
    ),
    "a print": ("for i in range(3):\n    seen = step(i)\n    print(f'{seen:.2f}')  #wait", False),
}


def fix(tmp_path, source, name, **options):
    """Return the one proposal, and the variables of the program before and after its first variant."""
    path = write(tmp_path, source)
    case = slow_case(path, **options)
    (proposal,) = proposals(case, name)
    return proposal, run(path.read_bytes()), run(edited(case, proposal.variants[0]))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_unrolled(name, tmp_path):
    proposal, before, after = fix(tmp_path, LOOPS[name][0], "unroll")
    assert proposal.safe == LOOPS[name][1]
    assert "unroll=16" in str(jax.make_jaxpr(after["f"])(1.0))
    assert_same(after["f"](1.0), before["f"](1.0))


def test_the_cpu_is_advised_only_for_tiny_kernels(tmp_path):
    source = LOOPS["scan"][0]
    assert proposals(slow_case(write(tmp_path, source)), "cpu")
    assert not proposals(slow_case(write(tmp_path, source.replace("#tiny", "#product"))), "cpu")


@pytest.mark.parametrize(("decorator", "call"), CHECKPOINTS)
def test_a_checkpoint_keeps_more_where_there_is_room(decorator, call, tmp_path):
    source = BLOCK.format(decorator=decorator, call=call)
    proposal, before, after = fix(tmp_path, source, "less-checkpoint")
    products = [str(jax.make_jaxpr(names["f"])(1.0)).count("dot_general") for names in (before, after)]
    assert (proposal.safe, products) == (True, [4, 3])
    assert_same(after["f"](1.0), before["f"](1.0))
    assert not proposals(slow_case(write(tmp_path, source), peak=78 * GIB - 2**20), "less-checkpoint")


@pytest.mark.parametrize("name", READS)
def test_values_are_read_later(name, tmp_path, capsys):
    proposal, before, after = fix(tmp_path, STEP + READS[name][0], "read-less")
    assert (proposal.safe, after["seen"]) == (READS[name][1], before["seen"])
    assert len(capsys.readouterr().out.splitlines()) == (3 + 1 if name == "a print" else 0)


def test_a_read_that_the_loop_needs_stays(tmp_path):
    source = (
        "seen = []\nfor i in range(3):\n    seen.append(float(step(i)))  #wait\n    if seen[-1] > 0: break"
    )
    assert not proposals(slow_case(write(tmp_path, STEP + source)), "read-less")


@pytest.mark.parametrize(("meanwhile", "is_safe"), [("len(table.shape)", True), ("table.sum()", False)])
def test_an_array_is_uploaded_once(meanwhile, is_safe, tmp_path):
    source = "import numpy as np\ntable = np.ones(4)\nfor i in range(3):\n"
    source += f"    h = step(h, table)  #upload #same\n    {meanwhile}"
    arguments = (Argument("table", (4,), "float32", nbytes=2**20, position=1),)
    proposal, before, after = fix(tmp_path, STEP + source, "prefetch", arguments=arguments)
    assert (proposal.safe, after["h"]) == (is_safe, before["h"])
    assert isinstance(after["table_on_device"], jax.Array)


def test_new_batches_get_advice(tmp_path):
    source = "for batch in range(3):\n    h = step(h, batch)  #upload"
    (proposal,) = proposals(slow_case(write(tmp_path, STEP + source)), "prefetch")
    assert "jaxplace.pipeline" in proposal.code
