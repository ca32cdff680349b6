"""What a check costs, beside the unchecked step and the other ways to assert."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

import jaxplace

from measure import Row, interleaved, show, use_accelerator


def layers(x, weights, inspect):
    """`inspect` sees the output of each layer, and returns it."""
    for w in weights:
        x = inspect(jnp.tanh(x @ w))
    return x


def with_check(x):
    jaxplace.asserts.finite(x)
    return x


def with_checkify(x):
    checkify.check(jnp.isfinite(x).all(), "not finite")
    return x


def with_chex(x):
    chex.assert_tree_all_finite(x)
    return x


def with_error_if(x):
    return eqx.error_if(x, ~jnp.isfinite(x).all(), "not finite")


def asserting():
    """The best case for `assert`: the step returns its predicates, and the host reads them."""

    @jax.jit
    def step(x, weights):
        predicates = []
        x = layers(x, weights, lambda x: (predicates.append(jnp.isfinite(x).all()), x)[1])
        return x, predicates

    def run(x, weights):
        x, predicates = step(x, weights)
        for predicate in predicates:
            assert predicate
        return x

    return run


def throwing(step):
    step = jax.jit(checkify.checkify(step))

    def run(x, weights):
        error, x = step(x, weights)
        error.throw()
        return x

    return run


def contenders():
    def step(inspect):
        return lambda x, weights: layers(x, weights, inspect)

    return {
        "unchecked": jax.jit(step(lambda x: x)),
        "`jaxplace.jit`": jaxplace.jit(step(with_check)),
        "`check` under `jax.jit`": jax.jit(step(with_check)),
        "`assert`": asserting(),
        "`checkify` with `throw`": throwing(step(with_checkify)),
        "`chexify`": chex.chexify(jax.jit(step(with_chex))),
        "`error_if`": jax.jit(step(with_error_if)),
    }


def loop(step, x, weights, steps):
    for _ in range(steps):
        x = step(x, weights)
    x.block_until_ready()
    jaxplace.flush()
    getattr(step, "wait_checks", lambda: None)()


def seconds_per_step(batch, width, depth, steps):
    generator = np.random.default_rng(0)
    x = jnp.asarray(generator.normal(size=(batch, width)), jnp.float32)
    weights = [
        jnp.asarray(generator.normal(size=(width, width)) * 2 / width**0.5, jnp.float32) for _ in range(depth)
    ]
    loops = {name: functools.partial(loop, step, x, weights, steps) for name, step in contenders().items()}
    times = interleaved(loops, rounds=61)
    return {name: seconds / steps for name, seconds in times.items()}


def rows():
    use_accelerator()
    for what, goal, sizes in (
        ("20 checks in a long step", 1.10, {"batch": 64, "width": 512, "depth": 20, "steps": 5}),
        ("1 check in a short step", 1.5, {"batch": 88, "width": 128, "depth": 1, "steps": 300}),
    ):
        times = seconds_per_step(**sizes)
        unchecked = times.pop("unchecked")
        for name, seconds in times.items():
            detail = f"{seconds * 1e6:,.0f} µs against {unchecked * 1e6:,.0f} µs"
            at_most = goal if name == "`jaxplace.jit`" else None
            yield Row(f"{what}, times unchecked: {name}", seconds / unchecked, detail, at_most)
    peers = ["`assert`", "`checkify` with `throw`", "`chexify`"]
    fastest = min(peers, key=times.get)
    ratio = times["`jaxplace.jit`"] / times[fastest]
    yield Row(
        f"{what}: `jaxplace.jit` over the best of {', '.join(peers)}", ratio, f"{fastest} is best", at_most=1
    )


if __name__ == "__main__":
    show(rows())
