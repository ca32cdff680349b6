"""What watching costs, beside JAX's profiler, and how long a large report takes."""

import contextlib
import subprocess
import sys
import tempfile
import time
import uuid

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxplace

from measure import Row, interleaved, show, use_accelerator

FOLDERS = tempfile.TemporaryDirectory()


def flax_step(batch_size):
    model = nn.Sequential([part for _ in range(4) for part in (nn.Dense(256), nn.relu)])
    batch, optimiser = jnp.ones((batch_size, 256)), optax.adam(1e-3)
    params = model.init(jax.random.key(0), batch)

    @jax.jit
    def step(state, batch):
        gradients = jax.grad(lambda params: model.apply(params, batch).mean())(state[0])
        updates, optimiser_state = optimiser.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), optimiser_state

    return lambda state: step(state, batch), (params, optimiser.init(params))


def looping(context, step, state, count):
    """The whole cost counts: starting to watch, the steps, and finishing the trace."""

    def run():
        with context():
            result = state
            for _ in range(count):
                result = step(result)
            jax.block_until_ready(result)

    return run


def five_ms_step():
    for batch_size in (2**power * eighths // 8 for power in range(5, 20) for eighths in (8, 10, 12, 14)):
        step, state = flax_step(batch_size)
        run = looping(contextlib.nullcontext, step, state, 10)
        if all(interleaved({0: run}, 15)[0] >= 10 * 0.005 for _ in range(3)):  # One slow spell must not do.
            break
    return step, state


def in_a_folder(recorder):
    """A new folder each time. They are removed at exit, as that is no part of what watching costs."""
    return recorder(f"{FOLDERS.name}/{uuid.uuid4()}")


def watched():
    return in_a_folder(lambda folder: jaxplace.watch(output=folder))


def rows():
    use_accelerator()
    step, state = five_ms_step()
    contexts = {"bare": contextlib.nullcontext, "ours": watched}
    times = interleaved({name: looping(context, step, state, 400) for name, context in contexts.items()}, 15)
    detail = f"{times['ours'] / 0.4:.2f} ms against {times['bare'] / 0.4:.2f} ms, 25 arrays in and out"
    yield Row("Watched / bare Flax step", times["ours"] / times["bare"], detail, at_most=1.05)

    times = interleaved({name: looping(context, step, state, 10) for name, context in contexts.items()}, 101)
    detail = f"{times['ours'] * 1000:.1f} ms against {times['bare'] * 1000:.1f} ms"
    yield Row("The same, for a watch of ten steps", times["ours"] / times["bare"], detail, at_most=1.05)

    def keeping(context):  # Its memory grows, so the watch looks for what keeps the arrays.
        def run():
            kept = [state]
            with context():
                for _ in range(10):
                    kept.append(step(kept[-1]))
                jax.block_until_ready(kept)

        return run

    corpus = [[[word] for word in range(1000)] for _ in range(2000)]
    times = interleaved({name: keeping(context) for name, context in contexts.items()}, 31)
    detail = f"{times['ours'] * 1000:.1f} ms against {times['bare'] * 1000:.1f} ms"
    what = "The same, keeping every result, beside two million lists"
    yield Row(what, times["ours"] / times["bare"], detail, at_most=1.5)
    del corpus

    def donating(context):
        def run():
            nonlocal leaves
            with context():
                for _ in range(500):
                    leaves = add_one(leaves)
                jax.block_until_ready(leaves)

        return run

    add_one = jax.jit(lambda leaves: [leaf + 1 for leaf in leaves], donate_argnums=0)
    leaves = [jnp.full(4, float(i)) for i in range(1000)]
    times = interleaved({name: donating(context) for name, context in contexts.items()}, 7)
    detail = f"{times['ours'] * 2:.2f} ms against {times['bare'] * 2:.2f} ms"
    yield Row(
        "Watched / bare step that donates 1,000 leaves", times["ours"] / times["bare"], detail, at_most=1.5
    )
    leaves = None

    step, state, count = jax.jit(lambda x: x + 1), jnp.zeros(()), 20_000
    contexts["profiler"] = lambda: in_a_folder(jax.profiler.trace)
    times = interleaved({name: looping(context, step, state, count) for name, context in contexts.items()}, 7)
    each = {name: f"{seconds / count * 1e6:.1f} µs" for name, seconds in times.items()}
    for what, peer, at_most in (("bare", "bare", 2.5), ("`jax.profiler.trace` with export,", "profiler", 1)):
        detail = f"{each['ours']} against {each[peer]}"
        yield Row(
            f"Watched / {what} dispatch of `x + 1`", times["ours"] / times[peer], detail, at_most=at_most
        )

    with tempfile.TemporaryDirectory() as folder:
        with jaxplace.watch(output=folder) as trace:
            for _ in range(500_000):
                float(step(state))
        events, begun = trace.totals.syncs + trace.totals.accelerator_computations, time.perf_counter()
        report = [sys.executable, "-m", "jaxplace", "report", folder, "--format", "html"]
        subprocess.run(report, check=True, stdout=subprocess.DEVNULL)
        yield Row("Seconds for an HTML report", time.perf_counter() - begun, f"{events:,} events", at_most=5)


if __name__ == "__main__":
    show(rows())
