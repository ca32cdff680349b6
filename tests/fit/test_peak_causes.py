"""A verdict's causes, from whole dry runs. They hold for whichever compiler is installed."""

import collections

import pytest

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


REPEATED = """\
import jax, jax.numpy as jnp
masks = [jnp.tril(jnp.ones((4096, 4096), bool)) for _ in range(40)]
windows = [jnp.arange(4096)[:, None] < jnp.arange(4096) + width for width in range(8)]
caches = [jnp.zeros((4096, 4097)) for _ in range(4)]
loaded = [jax.random.normal(jax.random.key(n), (4096, 1024 + n)) for n in range(4)]
first = [weight.astype("bfloat16") for weight in loaded]
step = jax.jit(lambda params, x: [weight - (x @ weight).sum() for weight in params])
params = first
for _ in range(3):
    params = step(params, jnp.ones((8, 4096), "bfloat16"))
"""


@pytest.mark.integration
def test_arrays_that_only_repeat_others_are_named(tmp_path):
    large = [cause for cause in causes_of(tmp_path, REPEATED) if cause["bytes"] > 2**24]
    # Some compilers also copy the weights inside the step, on line 7.
    assert {(cause["line"], cause["cause"]) for cause in large if cause["line"] != 7} == {
        (2, "equal-arrays"),
        (3, "kept-arrays"),
        (4, "kept-arrays"),
        (5, "weights-copy"),
        (6, "weights-copy"),
        (6, "parameters"),
        (10, "new-state"),
    }


EXPERTS = """\
import jax, jax.numpy as jnp
@jax.jit
def mix(tokens, experts, counts):
    return jax.lax.ragged_dot(tokens, experts, counts)
tokens, experts = jnp.ones((2**17, 1024)), jnp.ones((64, 1024, 512))
for _ in range(4):
    mix(tokens, experts, jnp.full(64, 2**11))
"""


@pytest.mark.integration
def test_ragged_dots_copies_are_named_and_experts_are_not_the_batch(script):
    _, verdict = fit(script(EXPERTS), hardware="t4")
    assert (verdict["causes"][0]["cause"], verdict["causes"][0]["line"]) == ("expert-copies", 4)
    advice = " ".join(verdict["advice"])
    assert "every token for every expert" in advice
    assert "fewer than 131,072 rows" in advice


SAMPLED = """\
import jax, numpyro, numpyro.distributions as dist
def model(x, y):
    mean = x @ numpyro.sample("w", dist.Normal().expand((4, {outputs})).to_event())
    numpyro.sample("y", dist.Normal(mean), obs=y)
sampler = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=2, num_samples=2, progress_bar=False)
sampler.run(jax.random.key(0), jax.numpy.ones((2**17, 4)), jax.numpy.ones({targets}))
"""


@pytest.mark.integration
@pytest.mark.parametrize(("outputs", "targets"), [(1, 2**17), (2**15, (2**17, 1))])
def test_the_line_of_a_model_is_blamed_and_not_the_sampler(outputs, targets, script):
    pytest.importorskip("numpyro")
    _, verdict = fit(script(SAMPLED.format(outputs=outputs, targets=targets)), hardware="t4")
    in_model = sum(cause["bytes"] for cause in verdict["causes"] if cause["line"] == verdict["line"] == 3)
    assert in_model > 0.8 * verdict["peak_bytes"]
    is_accident = outputs == 1
    assert (verdict["causes"][0]["cause"] == "accidental-broadcast") == is_accident
    assert [f["line"] for f in verdict["findings"] if f["rule"] == "accidental-broadcast"] == [
        3
    ] * is_accident


STACKED = """\
import jax, jax.numpy as jnp
@jax.jit
def forward(weights, x):
    stacked = jnp.stack(weights)
    return jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, stacked)[0]
forward([jnp.ones((8192, 8192)) for _ in range(4)], jnp.ones((8, 8192)))
"""


@pytest.mark.compilers
def test_a_steps_own_copy_of_the_weights_is_named(tmp_path):
    (copy,) = (cause for cause in causes_of(tmp_path, STACKED) if cause["cause"] == "weights-copy")
    assert (copy["line"], copy["bytes"]) == (4, GIB)
