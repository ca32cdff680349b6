"""Random nestings of JAX's transforms, against plain Python's account of which values reach the check.

For a long run, set CHECK_COMPOSITIONS to the number of nestings.
"""

import os
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxplace


class Transform(NamedTuple):
    """`wrap` takes a function of two scalars, `x` and `bad`. `visits(x)` is every `x` that it passes on."""

    wrap: Callable
    visits: Callable = lambda x: [x]


def mapped(f):
    return lambda x, bad: jax.vmap(f, (0, None))(x + jnp.arange(3.0), bad).sum()


def scanned(f, **options):
    def step(bad, total, x):
        return total + f(x, bad), None

    return lambda x, bad: lax.scan(lambda *a: step(bad, *a), x, x + jnp.array([0.0, 3.0]), **options)[0]


def branched(f):
    return lambda x, bad: lax.cond(x % 2 == 0, f, lambda x, bad: x * 2, x, bad)


def switched(f):
    branches = [f, lambda x, bad: x * x, lambda x, bad: f(x + 4, bad)]
    return lambda x, bad: lax.switch((x % 3).astype(int), branches, x, bad)


def always_taken(f):
    return lambda x, bad: lax.cond(bad > -5, f, lambda x, bad: x * 2, x, bad)


def in_loop_body(f):
    def run(x, bad):
        body = lambda state: (state[0] + 1, state[1] + f(state[0], bad))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < x + x % 3, body, (x, x))[1]

    return run


def in_loop_condition(f):
    return lambda x, bad: lax.while_loop(lambda i: (f(i, bad) < 1e30) & (i < x + x % 3), lambda i: i + 1, x)


def forward(f):
    return lambda x, bad: sum(jax.jvp(lambda x: f(x, bad), (x,), (jnp.ones_like(x),)))


def with_custom_jvp(f):
    custom = jax.custom_jvp(f)

    @custom.defjvp
    def tripled(primals, tangents):
        return f(*primals), 3 * tangents[0]

    return custom


def with_custom_vjp(f):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda x, bad: (f(x, bad), x), lambda x, cotangent: (x * cotangent, None))
    return custom


def sharded(f):
    def run(x, bad):
        devices = jax.local_devices() if jax.local_device_count() > 1 else jax.local_devices(backend="cpu")
        mesh = jax.sharding.Mesh(devices[:2], ("i",))
        per_shard = lambda x, bad: f(x[0], bad[0])[None]  # noqa: E731
        specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
        return jax.shard_map(per_shard, mesh=mesh, **specs)(x + jnp.arange(2.0), jnp.stack([bad, bad])).sum()

    return run


def unused(f):
    return lambda x, bad: (f(x, bad), x * x)[1]


TRANSFORMS = {
    "jax.jit": Transform(jax.jit),
    "jaxplace.jit": Transform(jaxplace.jit),
    "vmap": Transform(mapped, lambda x: [x, x + 1, x + 2]),
    "scan": Transform(scanned, lambda x: [x, x + 3]),
    "cond": Transform(branched, lambda x: [] if x % 2 else [x]),
    "switch": Transform(switched, lambda x: [[x], [], [x + 4]][x % 3]),
    "invariant_cond": Transform(always_taken),
    "while_body": Transform(in_loop_body, lambda x: range(x, x + x % 3)),
    "while_condition": Transform(in_loop_condition, lambda x: range(x, x + x % 3 + 1)),
    "grad": Transform(jax.grad),
    "jvp": Transform(forward),
    "remat": Transform(jax.checkpoint),
    "custom_jvp": Transform(with_custom_jvp),
    "custom_vjp": Transform(with_custom_vjp),
    "shard_map": Transform(sharded, lambda x: [x, x + 1]),
    "unused": Transform(unused),
}

# Nestings that lose a check, or fire it wrongly, unless something is done for them.
KNOWN_TRAPS = [
    "grad scan unused",
    "grad scan unused invariant_cond",
    "grad scan unused remat",
    "grad scan unused shard_map",
    "grad unused while_body",
    "vmap cond scan",
    "vmap while_body vmap while_condition",
    "vmap cond shard_map",
    "grad vmap cond custom_vjp",
    "jvp vmap while_body custom_jvp",
    "grad remat vmap switch jax.jit",
    "grad remat scan",
    "vmap cond grad remat scan",
]


def random_nestings(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(list(TRANSFORMS), k=3)) for _ in range(count)]


def nest(names, innermost):
    function = innermost
    for name in reversed(names):
        function = TRANSFORMS[name].wrap(function)
    return function


def reaching_the_check(names, x):
    values = {x}
    for name in names:
        values = {inner for outer in values for inner in TRANSFORMS[name].visits(outer)}
    return values


def unchecked(x, bad):
    return jnp.einsum(",", jnp.sin(x), x)


def checked(x, bad):
    jaxplace.check(x != bad, "reached {x}", x=x)
    return jnp.einsum(",", jnp.sin(x), x)


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, TypeError, NotImplementedError) as error:
        return error


COUNT = int(os.environ.get("CHECK_COMPOSITIONS", "16"))


@pytest.mark.parametrize(("number", "nesting"), enumerate(KNOWN_TRAPS + random_nestings(COUNT)))
def test_a_check_fires_exactly_when_python_says_so(number, nesting, failure):
    names = nesting.split()
    outermost = [jaxplace.jit, jax.jit][number % 2]
    control, function = jax.jit(nest(names, unchecked)), outermost(nest(names, checked))
    refusal = outcome(control, np.float32(0), np.float32(-1))
    if isinstance(refusal, Exception):  # Such as grad of while_loop: JAX refuses it, with or without us.
        assert type(outcome(function, np.float32(0), np.float32(-1))) is type(refusal)
        return
    for x in range(3):
        expected = reaching_the_check(names, x)
        for bad in range(-1, 15):
            text = failure(function, np.float32(x), np.float32(bad))
            assert (text is not None) == (bad in expected), (x, bad, text)
            assert text is None or f"reached {bad}.0" in text
        arguments = np.float32(x), np.float32(-1)
        np.testing.assert_allclose(function(*arguments), control(*arguments), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "nesting", ["vmap cond remat", "grad scan custom_vjp", "vmap while_body", "shard_map"]
)
def test_a_nesting_with_no_jit_around_it(nesting, failure):
    function, expected = nest(nesting.split(), checked), reaching_the_check(nesting.split(), 1)
    for bad in (max(expected), max(expected) + 1):
        assert (failure(function, jnp.float32(1), jnp.float32(bad)) is not None) == (bad in expected)
