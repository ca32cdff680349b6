"""`accidental-broadcast`: the mistake in its usual forms, and the pairwise sums that look like it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxplace

from support import this_line

N = 48


def twice(function, *args):
    return jax.lax.scan(lambda total, _: (total + function(*args), None), 0.0, length=2)[0]


MISTAKES = {
    "squared error": lambda out, y: jnp.mean((out - y) ** 2),
    "the target is the column": lambda out, y: jnp.abs(out.squeeze() - COLUMN).mean(),
    "an axis at a time": lambda out, y: jnp.square(y - out).sum(-1).mean(),
    "cross-entropy": lambda out, y: optax.sigmoid_binary_cross_entropy(out, y).mean(),
    "Huber's loss": lambda out, y: optax.huber_loss(out - y).mean(),
    "a likelihood": lambda out, y: jax.scipy.stats.norm.logpdf(y, out, 2.0).sum(),
    "accuracy": lambda out, y: jnp.mean((out > 0) == y),
    "a chosen action": lambda out, y: jnp.mean(
        (jnp.take_along_axis(out * jnp.ones(4), jnp.zeros(N, int)[:, None], 1) - y) ** 2
    ),
    "in a loop": lambda out, y: twice(lambda: jax.jit(lambda: ((out - y) ** 2).mean())()),
}
INTENDED = {
    "equal shapes": lambda out, y: jnp.mean((out[:, 0] - y) ** 2),
    "a new column": lambda out, y: jnp.abs(2 * out.sum(1)[:, None] - y).mean(),
    "a reshaped column": lambda out, y: jnp.abs(y.reshape(-1, 1) - out[:, 0]).mean(),
    "a new row": lambda out, y: jnp.abs(out - y[None, :]).mean(),
    "a transposed row": lambda out, y: jnp.abs(out - out.T).mean(),
    "ranking": lambda out, y: jax.nn.softplus(out - out.ravel()).mean(),
    "a density": lambda out, y: jnp.log(jnp.exp(-((out - y) ** 2)).mean(1)).sum(),
    "distances": lambda out, y: (out + y - jnp.outer(y, y)).sum(),
    "half of the pairs": lambda out, y: jnp.triu(out - y).sum(),
    "a kernel": lambda out, y: (square := jnp.exp(out - y)).sum() + (square @ y).sum(),
    "a softmax": lambda out, y: jax.nn.log_softmax(out * jnp.ones((1, N))).sum(),
}
WAYS = {
    "eager": lambda loss: loss,
    "jit": jax.jit,
    "eager grad": jax.grad,
    "jit of grad": lambda loss: jax.jit(jax.grad(loss)),
    "grad of jit": lambda loss: jax.grad(jax.jit(loss)),
    "an ensemble": lambda loss: jax.jit(
        lambda w, *data: jax.vmap(lambda w: loss(w, *data))(jnp.stack([w, w]))
    ),
}
COLUMN = np.ones((N, 1), "float32")


def findings(compare, way):
    def loss(w, x, y):
        out = x @ w
        return compare(out, y)

    with jaxplace.watch() as trace:
        way(loss)(jnp.ones((3, 1)), jnp.ones((N, 3)), jnp.ones(N))
    return [finding for finding in trace.findings if finding.rule == "accidental-broadcast"]


@pytest.mark.parametrize("way", WAYS)
def test_the_mistake_is_found_however_it_is_run(way):
    line = this_line() + 1
    (found,) = findings(lambda out, y: jnp.mean((out - y) ** 2), WAYS[way])
    assert found.line == line
    assert [other.source for other in found.related] == ["out = x @ w"] or way == "an ensemble"
    assert "(48, 1) meets a vector of shape (48,)" in found.message


@pytest.mark.parametrize("way", ["eager", "jit of grad"])
@pytest.mark.parametrize("name", [*MISTAKES, *INTENDED])
def test_mistakes_are_told_from_sums_over_pairs(name, way):
    assert len(findings((MISTAKES | INTENDED)[name], WAYS[way])) == (name in MISTAKES)
