"""`missing-donation` fires only where JAX itself lets the program donate."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jaxplace

BIG = (1024, 2048)  # 8 MiB.


def halve(w, other=0.0):
    return w / 2 + jnp.sum(other)


def keeps_the_best_rarely(step):
    w = jnp.ones(BIG)
    history = {}
    for i in range(1, 31):
        w = step(w)
        history.update({"best": w} if i == 25 else {})
    float(history["best"][0, 0])


def reads_the_old_value_at_the_last_step(step):
    def advance(w, is_last):
        new = step(w)
        return new - w if is_last else new

    w = jnp.ones(BIG)
    for i in range(11):
        w = advance(w, i == 10)


def compares_with_the_start(step):
    w = start = jnp.ones(BIG)
    for _ in range(5):
        w = step(w)
    float((w - start)[0, 0])


def warms_up_on_another_line(step):
    w = jnp.ones(BIG)
    step(w)
    for _ in range(5):
        w = step(w)


def passes_one_array_twice(step):
    w = other = jnp.ones(BIG)
    for _ in range(5):
        w = step(w, other)
        other = w[0]


def keeps_a_view(step):
    w = jnp.ones(BIG)
    view = w.addressable_shards[0].data
    for _ in range(5):
        w = step(w)
    float(view[0, 0])


@pytest.mark.parametrize(
    "program",
    [
        keeps_the_best_rarely,
        reads_the_old_value_at_the_last_step,
        compares_with_the_start,
        warms_up_on_another_line,
        passes_one_array_twice,
        keeps_a_view,
    ],
)
def test_an_argument_that_is_needed_again_is_not_blamed(program):
    with pytest.raises((RuntimeError, ValueError), match=r"deleted|donat"):
        program(jax.jit(halve, donate_argnums=0))
    assert blamed(program, jax.jit(halve)) == []


def keeps_the_best(step, taken):
    w = jnp.ones(BIG)
    best = jnp.zeros((1, 1))
    for _ in range(5):
        w = step(w)
        if taken:
            best, taken = w, False
    float(best[0, 0])


def rolls_back(step, taken):
    w = jnp.ones(BIG)
    for _ in range(5):
        old = w
        w = step(w)
        if taken:
            w = old


def rejects_a_step(step, taken):
    w = jnp.ones(BIG)
    for _ in range(5):
        new = step(w)
        if not taken:
            w = new


def skips_a_step(step, taken):
    w = jnp.ones(BIG)
    for _ in range(5):
        new = step(w)
        if taken:
            continue
        w = new


@pytest.mark.parametrize("program", [keeps_the_best, rolls_back, rejects_a_step, skips_a_step])
def test_a_branch_that_would_need_the_argument_counts_though_it_was_not_taken(program):
    with pytest.raises((RuntimeError, ValueError), match=r"deleted|donat"):
        program(jax.jit(halve, donate_argnums=0), taken=True)
    assert blamed(functools.partial(program, taken=False), jax.jit(halve)) == []


def evaluates_now_and_then(step):
    w = start = jnp.ones(BIG)
    for i in range(12):
        new = step(w)
        w = new
        if i % 5 == 0:
            rows = w.shape[0]
            float(w.sum() / rows)
    return start.shape


def copies_the_best(step):
    w = jnp.ones(BIG)
    for i in range(12):
        w = step(w)
        if i % 5 == 0:
            best = w.copy()
    float(best[0, 0])


@pytest.mark.parametrize("program", [evaluates_now_and_then, copies_the_best])
def test_uses_before_the_next_call_do_not_hide_the_finding(program):
    program(jax.jit(halve, donate_argnums=0))
    (finding,) = blamed(program, jax.jit(halve))
    assert "`donate_argnums=0`" in finding.remedy


def test_a_cache_under_equinox_is_told_from_the_weights_beside_it():
    def decode(model, cache, token):
        return [layer + model["w"][0, 0] for layer in cache], token + 1

    def generate(step):
        model = {"w": jnp.ones((512, 1024)), "activation": jnp.tanh}
        cache = eqx.filter_jit(lambda model: [jnp.full((64, 1024), model["w"][0, i]) for i in range(64)])(
            model
        )
        token = jnp.zeros((), jnp.int32)
        for _ in range(5):
            cache, token = step(model, cache, token)

    (finding,) = blamed(generate, eqx.filter_jit(decode))
    assert "new `cache`" in finding.message
    assert finding.nbytes == 16 * 2**20
    assert 'Use `eqx.filter_jit(donate="all-except-first")`, which keeps `model`.' in finding.remedy
    assert blamed(generate, eqx.filter_jit(decode, donate="all-except-first")) == []


def blamed(program, step):
    with jaxplace.watch() as trace:
        program(step)
    return [finding for finding in trace.findings if finding.rule == "missing-donation"]
