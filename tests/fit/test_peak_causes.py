"""A verdict's causes, from whole dry runs. They hold for whichever compiler is installed."""

import collections

from support import fit, flax_nnx

GIB = 2**30

EAGER = """\
import jax, jax.numpy as jnp
def total(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.sum()
def spread(i):
    return (jnp.zeros(2**16) + i).sum()
weights = [jnp.ones((1024, 1024)) for _ in range(8)]
_, backward = jax.vjp(jax.jit(total), weights, jnp.ones((2**18, 1024)))
jax.vmap(spread)(jnp.arange(2.0**16))
backward(1.0)
"""
NNX = """\
import jax.numpy as jnp, optax
from flax import nnx
@nnx.jit
def step(model, optimiser, x):
    optimiser.update(model, nnx.grad(lambda model: model(x).sum())(model))
class Trainer:
    def __init__(self):
        self.a = nnx.Linear(16384, 16384, use_bias=False, rngs=nnx.Rngs(0))
        self.b = nnx.Optimizer(self.a, optax.adam(0.1), wrt=nnx.Param)
    def train(self):
        step(self.a, self.b, jnp.ones((1024, 16384)))
Trainer().train()
"""


def causes_of(tmp_path, source):
    (tmp_path / "program.py").write_text(source)
    _, verdict = fit(tmp_path / "program.py")
    assert sum(cause["bytes"] for cause in verdict["causes"]) == verdict["peak_bytes"]
    return verdict["causes"]


def test_eager_transformations_are_followed_between_programs(tmp_path):
    mapped, saved = sorted(causes_of(tmp_path, EAGER)[:2], key=lambda cause: cause["cause"])
    assert (mapped["cause"], mapped["line"], mapped["shape"]) == ("mapped-axis", 7, "f32[65536,65536]")
    assert (saved["cause"], saved["line"], saved["shape"]) == ("saved-for-gradient", 4, "f32[262144,1024]")
    assert saved["bytes"] >= 8 * GIB


def test_state_has_its_path_and_the_line_that_made_it(tmp_path):
    flax_nnx()
    found = causes_of(tmp_path, NNX)
    places = {cause["cause"]: (cause["name"], cause["line"]) for cause in reversed(found)}
    assert places["parameters"] == ("model.kernel", 8)
    assert places["optimiser-state"][1] == 9
    assert places["optimiser-state"][0].startswith("optimiser")
    sizes = collections.Counter()
    for cause in found:
        sizes[cause["cause"]] += cause["bytes"] >> 20
    assert [sizes[name] for name in ("parameters", "optimiser-state", "new-state", "batch")] == [
        1024,
        2048,
        3072,
        64,
    ]
