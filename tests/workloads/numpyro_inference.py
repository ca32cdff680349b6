"""Bayesian linear regression by SVI and by MCMC, with NumPyro's default progress bars."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

rng = np.random.default_rng(0)
x = rng.normal(size=(64, 3)).astype(np.float32)
y = x @ np.float32([1, -2, 0.5]) + rng.normal(scale=0.1, size=64).astype(np.float32)


def model(x, y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([3]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())
fitted = svi.run(jax.random.key(0), 300, x, y)
print("result", fitted.losses[-1])

for scale in np.linspace(1, 2, 10):
    prior = dist.Normal(0, fitted.losses[0] ** 2 * scale)  # finding: sync-in-loop

numpyro.enable_validation(False)
for scale in np.linspace(1, 2, 10):
    prior = dist.Normal(0, fitted.losses[0] ** 2 * scale)
numpyro.enable_validation(True)

mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50)
mcmc.run(jax.random.key(1), x, y)  # finding: sync-in-loop
mcmc.print_summary()
predicted = Predictive(model, mcmc.get_samples())(jax.random.key(2), x)
print("result", mcmc.get_samples()["weights"].mean(0), predicted["y"].mean())
