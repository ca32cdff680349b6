"""Bayesian logistic regression with NumPyro's NUTS, which keeps its progress bar and its validation."""

import argparse

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

parser = argparse.ArgumentParser()
parser.add_argument("--rows", type=int, default=10_000_000)
parser.add_argument("--features", type=int, default=256)
args = parser.parse_args()


def model(features, labels=None):
    weights = numpyro.sample("weights", dist.Normal().expand([features.shape[1]]).to_event(1))
    scale = numpyro.sample("scale", dist.HalfNormal())
    with numpyro.plate("rows", len(features)):
        numpyro.sample("labels", dist.Bernoulli(logits=scale * (features @ weights)), obs=labels)


keys = jax.random.split(jax.random.key(0), 4)
features = jax.random.normal(keys[0], (args.rows, args.features))
labels = dist.Bernoulli(logits=features @ jnp.ones(args.features)).sample(keys[1])

mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=2000)
mcmc.run(keys[2], features, labels)
mcmc.print_summary()

predictions = Predictive(model, mcmc.get_samples())(keys[3], features[:10_000])["labels"]
print("Predicted", predictions.shape, predictions.mean())
