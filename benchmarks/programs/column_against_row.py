"""A tiny Bayesian network asks for hundreds of GiB.

Cause: the network's output is a column, (N, 1), and the targets are (N,), so the likelihood broadcasts to (N, N).
Fix that works: squeeze the column. The model is wrong without that, whatever memory it is given.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

ROWS = 500_000


def model(features, targets):
    inner = numpyro.sample("inner", dist.Normal().expand((features.shape[1], 2)).to_event())
    outer = numpyro.sample("outer", dist.Normal().expand((2, 1)).to_event())
    predicted = jnp.tanh(features @ inner) @ outer
    numpyro.sample("targets", dist.Normal(predicted, 1.0), obs=targets)


features = jax.random.normal(jax.random.key(0), (ROWS, 4))
targets = jax.random.normal(jax.random.key(1), (ROWS,))
sampler = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
sampler.run(jax.random.key(2), features, targets)
