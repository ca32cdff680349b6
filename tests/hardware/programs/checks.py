"""Prints the time of a step with a check, and with an `assert`, over that of the bare step."""

import json
import statistics
import time

import jax
import jax.numpy as jnp

import jaxplace


def update(x):
    return jnp.tanh(x @ x)


@jaxplace.jit
def checked(x):
    jaxplace.asserts.finite(x)
    return update(x)


bare, flagged = jax.jit(update), jax.jit(lambda x: (update(x), jnp.isfinite(x).all()))


def asserted(x):
    x, is_finite = flagged(x)
    assert is_finite
    return x


def seconds(step):
    x, begun = jnp.eye(128), time.perf_counter()
    for _ in range(200):
        x = step(x)
    x.block_until_ready()
    jaxplace.flush()
    return time.perf_counter() - begun


rounds = [[seconds(step) for step in (bare, checked, asserted)] for _ in range(7)]
base, with_check, with_assert = map(statistics.median, zip(*rounds, strict=True))
print(json.dumps({"check": round(with_check / base, 2), "assert": round(with_assert / base, 2)}))
