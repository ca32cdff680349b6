"""Each waste, the same program with the printed remedy applied, and the good practice that looks like it."""

import collections
import contextlib
import dataclasses
import functools
import gc
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxplace

from support import flax_nnx, this_line

MIB = 2**20
BIG = (2048, 2048)  # 16 MiB.
pytestmark = pytest.mark.skipif(jax.local_device_count() < 4, reason="needs four accelerators")
MESH = Mesh(jax.local_devices()[:4], "x")
ROWS, COLUMNS, WHOLE = (NamedSharding(MESH, spec) for spec in (P("x"), P(None, "x"), P()))
PROGRAMS = {}


def waste(rule, figure, *says):
    """Registers `program(fixed)`. Following the remedy must lower the total named `figure`."""
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, rule, figure, says))[0]


def ones(sharding, shape=BIG):
    return jaxplace.numpy.ones(shape, device=sharding)


@waste("recompile", "compiles", "the shape of `tokens`", "Pad")
def ragged(fixed):
    step, total = jax.jit(lambda total, tokens: total + tokens.sum()), jnp.zeros((), jnp.float32)
    for length in range(20, 30):
        total = step(total, np.ones((2, 32 if fixed else length), np.float32))


@waste("recompile", "compiles", "static argument `rate`", "from 8 to 9", "ordinary argument")
def static_value(fixed):
    step, x = jax.jit(lambda x, rate: x * rate, static_argnames=() if fixed else "rate"), jnp.ones(4)
    for rate in range(10):
        x = step(x, rate=rate)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["tx"])
@dataclasses.dataclass
class State:
    x: jax.Array
    tx: object


@waste("recompile", "compiles", "a static field of `state`", "Make that object once")
def new_optimiser(fixed):
    step, x, tx = jax.jit(lambda state: state.x + 1), jnp.ones(4), optax.sgd(0.1)
    kept = [tx if fixed else optax.sgd(0.1) for _ in range(5)]
    for tx in kept:
        x = step(State(x, tx))


def long_program(x):
    return functools.reduce(lambda x, _: jnp.sin(x), range(200), x)


@waste("recompile", "compiles", "1 more time", "`count` was weakly typed int32 and then int32")
def weak_counter(fixed):
    step = jax.jit(lambda x, count: (long_program(x), count + np.int32(1)))
    state = jnp.ones(4), np.int32(0) if fixed else 0
    for _ in range(3):
        state = step(*state)


@waste("recompile", "compiles", "`x` was on gpu:0 and then on gpu:0-3", "jax.device_put")
def unplaced_state(fixed):
    step, x = (
        jax.jit(lambda x: long_program(x), out_shardings=ROWS),
        jax.device_put(np.ones(4), ROWS if fixed else None),
    )
    for _ in range(3):
        x = step(x)


@waste("recompile", "compiles", "`x` was uncommitted and then committed")
def uncommitted_state(fixed):
    device = jax.local_devices()[0]
    step, offset = jax.jit(lambda x, offset: long_program(x) + offset), jax.device_put(np.ones(4), device)
    x = jax.device_put(np.ones(4), device if fixed else None)
    for _ in range(3):
        x = step(x, offset)


@waste("recompile", "compiles", "`scan` was compiled 20 times", "given to `jax.jit` once")
def eager_scan(fixed):
    def rollout(x):
        return jax.lax.scan(lambda x, _: (x * 0.5, None), x, length=2)[0]

    rollout, x = jax.jit(rollout) if fixed else rollout, jnp.ones(4)
    for _ in range(20):
        x = rollout(x)


@waste("missing-donation", "peak_accelerator_bytes", "saves up to 16.0 MiB", "`donate_argnums=(0, 2)`")
def undonated(fixed):
    step = jax.jit(lambda a, x, b: (a + x, b * 2), donate_argnums=(0, 2) if fixed else 0)
    a, b = jnp.ones(4), jnp.ones(BIG)
    for _ in range(5):
        a, b = step(a, 1.0, b)


@waste("missing-donation", "peak_accelerator_bytes", "`donate_argnames=('state',)`", "store donates")
def inner_donation_by_keyword(fixed):
    @functools.partial(jax.jit, donate_argnums=0)
    def store(state):
        return state.at[0].set(2)

    step, state = (
        jax.jit(lambda *, state: store(state), donate_argnames="state" if fixed else ()),
        jnp.ones(BIG),
    )
    for _ in range(5):
        state = step(state=state)


@waste("missing-donation", "peak_accelerator_bytes", "cannot use it", "is bfloat16, not float32")
def unusable_donation(fixed):
    step = jax.jit(lambda x: (x * 2).astype(x.dtype if fixed else jnp.bfloat16), donate_argnums=0)
    with warnings.catch_warnings(action="ignore"):  # Only some releases warn.
        for _ in range(3):
            step(jnp.ones(BIG)).delete()


@waste("missing-donation", "peak_accelerator_bytes", "new `model`", "`nnx.jit`", "donate_argnums=0")
def undonated_nnx(fixed):
    nnx = flax_nnx()

    def shrink(model):
        model.kernel[...] *= 0.9

    step = nnx.jit(shrink, donate_argnums=0 if fixed else ())
    model = nnx.Linear(*BIG, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    for _ in range(5):
        step(model)


@waste("missing-donation", "peak_accelerator_bytes", "new `model`", 'eqx.filter_jit(donate="all")')
def undonated_equinox(fixed):
    step = eqx.filter_jit(lambda m: {"w": m["w"] * 2, "f": m["f"]}, donate="all" if fixed else "none")
    model = {"w": jnp.ones(BIG), "f": jnp.tanh}
    for _ in range(5):
        model = step(model)


@waste("missing-donation", "peak_accelerator_bytes", "jax.pmap", "scale", "`weights`", "donate_argnums=1")
def undonated_pmap(fixed):
    def scale(factor, weights):
        return weights * factor

    step = jax.pmap(scale, static_broadcasted_argnums=0, donate_argnums=1 if fixed else ())
    state = jax.pmap(lambda _: jnp.ones(BIG))(np.arange(4))
    for _ in range(5):
        state = step(2, state)


@waste("missing-donation", "peak_accelerator_bytes", "donate_argnums=0")
def undonated_shard_map(fixed):
    mapped = jax.shard_map(lambda x: x * 2, mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    step, state = jax.jit(mapped, donate_argnums=0 if fixed else ()), ones(ROWS, (8192, 2048))
    for _ in range(5):
        state = step(state)


@waste("replicated-state", "peak_accelerator_bytes", "`state[1][0].mu` and 1 other leaf", "saves 24.0 MiB")
def whole_moments(fixed):
    optimiser, weights = optax.adam(0.1), ones(ROWS)
    places = jax.tree.map(
        lambda x: ROWS if fixed and x.ndim else WHOLE, jax.eval_shape(optimiser.init, weights)
    )

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(ROWS, places))
    def step(state):
        updates, moments = optimiser.update(state[0], state[1])
        return state[0] + updates, moments

    state = weights, jaxplace.create(optimiser.init, weights, to=places)
    for _ in range(5):
        state = step(state)


@waste("reshard-in-loop", "between_devices_bytes", "from gpu:0-3 P('x',) to gpu:0-3 P(None, 'x')", "once")
def frozen_weights(fixed):
    frozen, step = ones(ROWS), jax.jit(lambda total, weights: total + weights.mean())
    frozen, total = jax.device_put(frozen, COLUMNS) if fixed else frozen, ones(WHOLE, ())
    for _ in range(8):
        total = step(total, jax.device_put(frozen, COLUMNS))


@waste("reshard-in-loop", "between_devices_bytes", "jit moves an argument from gpu:0 to")
def moved_by_jit(fixed):
    frozen = ones(ROWS) if fixed else jnp.ones(BIG) @ jnp.ones((2048, 1)) * jnp.ones(BIG)
    step = jax.jit(lambda weights: weights.mean(), in_shardings=ROWS)
    for _ in range(8):
        step(frozen)


class Logger:
    def __init__(self, history):
        self.history = history


@waste("growing-memory", "peak_accelerator_bytes", "1.0 MiB more at every step", "list `logger.history`")
def kept_outputs(fixed):
    step, logger = (
        jax.jit(lambda i: {"logits": jnp.ones((512, 512)) * i}),
        Logger(collections.deque(maxlen=16) if fixed else []),
    )
    for index in range(20):
        logger.history.append(step(index))


@waste("growing-memory", "peak_accelerator_bytes", "saved tracebacks in the list `errors`", "str(error)")
def kept_errors(fixed):
    step, errors = jax.jit(lambda i: jnp.ones((512, 512)) * i), []

    def attempt(index):
        result = step(index)
        raise ValueError(result.shape)

    for index in range(20):
        try:
            attempt(index)
        except ValueError as error:
            errors.append(str(error) if fixed else error)


@waste("growing-memory", "peak_accelerator_bytes", "jit's cache", "ordinary arguments")
def kept_by_jit(fixed):
    make, total = (
        jax.jit(lambda i: jnp.ones((512, 512)) * i),
        jax.jit(lambda holder: 1, static_argnums=() if fixed else 0),
    )
    for index in range(14):
        result = make(index)
        total(result if fixed else Logger(result))  # jaxplace: ignore[recompile]


@contextlib.contextmanager
def constants_built_in():
    if not hasattr(jax.config, "jax_use_simplified_jaxpr_constants"):
        pytest.skip("this JAX always passes constants as arguments")
    before = jax.config.jax_use_simplified_jaxpr_constants
    jax.config.update("jax_use_simplified_jaxpr_constants", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_simplified_jaxpr_constants", before)


@waste("captured-constant", "to_device_bytes", "8.0 MiB", "`table`")
def closed_over(fixed):
    table = np.arange(2.0**21, dtype=np.float32)
    placed = jax.device_put(table) if fixed else None
    with constants_built_in():
        step = jax.jit(lambda rows, given: jnp.take(table if given is None else given, rows))
        step(np.arange(4), placed), step(np.arange(5), placed)


class Lookup:
    def __init__(self):
        self.table = np.arange(2.0**21, dtype=np.float32)

    def take(self, offset, rows, given):
        return jnp.take(self.table if given is None else given, rows + offset)


@waste("captured-constant", "to_device_bytes", "`self.table`")
def held_by_self(fixed):
    lookup = Lookup()
    placed = jax.device_put(lookup.table) if fixed else None
    with constants_built_in():
        step = jax.jit(functools.partial(lookup.take, 1))
        step(np.arange(4), placed), step(np.arange(5), placed)


@waste("eager-loop", "accelerator_computations", "decorate that with `nnx.jit`")
def eager_nnx(fixed):
    nnx = flax_nnx()
    model = nnx.Sequential(*(nnx.LayerNorm(4, rngs=nnx.Rngs(0)) for _ in range(3)))
    step, x = jax.jit(lambda x: x + 1), jnp.ones((2, 4))

    def forward(model, x):
        return model(x)

    forward = nnx.jit(forward) if fixed else forward
    for _ in range(10):
        x = forward(model, step(x))


@waste("replicated-state", "peak_accelerator_bytes", "computes it in parts and gathers them")
def whole_cache(fixed):
    place = ROWS if fixed else WHOLE

    def decode(cache, weights, position):
        keys = weights.sum(1)
        cache = cache.at[:, position].set(keys)
        return cache, (cache * keys[:, None]).sum((1, 2))

    step = jax.jit(decode, donate_argnums=0, out_shardings=(place, ROWS))
    cache, weights = ones(place, (4, 8192, 128)), ones(ROWS, (4, 4096, 128))
    for position in range(5):
        cache, _ = step(cache, weights, position)


@waste("eager-loop", "accelerator_computations", "operations a step", "`optax.apply_updates`")
def eager_optax(fixed):
    optimiser, params = optax.adam(0.1), [jnp.ones(4)] * 6
    gradient, state = jax.jit(jax.grad(lambda params: sum(map(jnp.sum, params)))), optimiser.init(params)

    def update(params, state, gradients):
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state

    update = jax.jit(update) if fixed else update
    for _ in range(10):
        params, state = update(params, state, gradient(params))


@waste("eager-loop", "accelerator_computations", "dispatches 40 operations a step")
def nothing_jitted(fixed):
    def score(x):
        return [jnp.tanh(x * i) for i in range(20)]

    score, x = jax.jit(score) if fixed else score, jnp.ones(4)
    for _ in range(10):
        score(x)


@waste("staged-allocation", "peak_accelerator_bytes", "Leave it a NumPy array")
def pretrained(fixed):
    weights = np.ones(BIG, np.float32)
    jax.device_put(weights if fixed else jnp.asarray(weights), ROWS)


@waste("staged-allocation", "peak_accelerator_bytes", "jaxplace.create")
def staged(fixed):
    jaxplace.create(jnp.ones, BIG, to=ROWS) if fixed else jax.device_put(jnp.ones(BIG), ROWS)


@waste("sync-in-loop", "syncs", "after the loop")
def stalled(fixed):
    step, x, losses = jax.jit(lambda x: x + 1), jnp.ones(()), []
    for _ in range(10):
        x = step(x)
        losses.append(x if fixed else float(x))


@waste("repeated-upload", "to_device_bytes", "Upload it once")
def uploaded(fixed):
    table = jax.device_put(np.ones(BIG, np.float32)) if fixed else np.ones(BIG, np.float32)
    [jnp.sum(table) for _ in range(4)]


@waste("round-trip", "to_host_bytes", "jax.numpy")
def detour(fixed):
    jnp.tanh((jnp if fixed else np).maximum(jnp.ones(BIG), 0))


@waste("step-on-host", "host_computations", 'jaxplace.put(x, "accelerator")')
def pulled(fixed):
    batch = jax.device_put(np.ones(4), jaxplace.device("cpu"))
    jax.jit(lambda w, x: w + x.sum())(jnp.ones(1024), jaxplace.put(batch, "accelerator") if fixed else batch)


@waste("scope-lost", "accelerator_computations", 'jaxplace.on("cpu")')
def lost(fixed):
    with (jaxplace.on if fixed else jax.default_device)("cpu"), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: jnp.ones(2)).result()


def watched(program, *args):
    gc.collect()
    with jaxplace.watch() as idle:
        pass
    with jaxplace.watch() as trace:
        program(*args)
    assert not trace._recording.problems
    totals = dict(trace.totals)
    totals["peak_accelerator_bytes"] -= idle.totals.peak_accelerator_bytes
    return trace.findings, totals


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_remedy_ends_the_finding_and_lowers_its_figure(name):
    program, rule, figure, says = PROGRAMS[name]
    findings, before = watched(program, False)
    assert [(finding.rule, finding.file) for finding in findings] == [(rule, __file__)]
    text = f"{findings[0].message} {findings[0].remedy}"
    assert [words for words in says if words not in text] == [], text
    findings, after = watched(program, True)
    assert findings == []
    assert after[figure] < before[figure]


def keeps_the_old_state():
    step, state = jax.jit(lambda x: x * 2), jnp.ones(BIG)
    for _ in range(6):
        new = step(state)
        jnp.linalg.norm(new - state)
        state = new


def uses_a_few_buckets():
    step = jax.jit(lambda x: x.sum())
    for length in [8, 16, 32] * 20 + [3]:
        step(np.ones(length))


def casts_each_leaf_and_builds_each_layer():
    cast, layer = jax.jit(lambda x: x * 2), jax.jit(lambda i: jnp.ones((512, 512)) * i)
    [cast(jnp.ones((n, n + 1))) for n in range(1, 12)]
    layers, step, x = [layer(i) for i in range(20)], jax.jit(lambda w, x: sum(w) @ x), jnp.ones(512)
    for _ in range(30):
        x = step(layers, x)


def trains_data_parallel_on_resident_data():
    weights, data = ones(WHOLE), ones(ROWS, (256, 2048))
    loss = lambda weights, data, i: jnp.mean((jax.lax.dynamic_slice_in_dim(data, i, 8) @ weights) ** 2)  # noqa: E731
    step = jax.jit(lambda w, data, i: w - jax.grad(loss)(w, data, i), donate_argnums=0, out_shardings=WHOLE)
    for index in range(5):
        weights = step(weights, data, index)


def shards_each_new_batch_and_gathers_at_the_end():
    step, state = (
        jax.jit(lambda s, x: [leaf + x.mean() for leaf in s]),
        [ones(ROWS, (512, 512)) for _ in range(6)],
    )
    for index in range(10):
        state = step(state, jax.device_put(jnp.asarray(np.full((256, 256), index, np.float32)), ROWS))
    jax.device_put(state, WHOLE)


def sets_up_eagerly_then_splits_keys_and_sums():
    params = [jax.random.normal(jax.random.key(i), (4,)) * 0.1 + 1 for i in range(100)]
    step, key, total, losses = jax.jit(lambda params, key: params[0].sum()), jax.random.key(0), 0.0, []
    for _ in range(10):
        key, subkey = jax.random.split(key)
        losses.append(step(params, subkey))
        total += losses[-1]


def initialises_a_model_once(eager_steps=0):
    flax_nnx()
    from flax import linen

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(8):
                x = linen.LayerNorm()(linen.Dense(4)(x))
                x = x + linen.LayerNorm()(x)
            return x

    params = Model().init(jax.random.key(0), jnp.ones((2, 4)))
    for _ in range(eager_steps):
        Model().apply(params, jnp.ones((2, 4)))


def test_eager_steps_are_found_on_the_lines_that_initialised_the_model():
    assert [finding.rule for finding in watched(initialises_a_model_once, 8)[0]] == ["eager-loop"]


def works_eagerly_on_the_cpu():
    with jaxplace.on("cpu"):
        nothing_jitted(False)


@pytest.mark.parametrize(
    "program",
    [
        keeps_the_old_state,
        uses_a_few_buckets,
        casts_each_leaf_and_builds_each_layer,
        trains_data_parallel_on_resident_data,
        shards_each_new_batch_and_gathers_at_the_end,
        sets_up_eagerly_then_splits_keys_and_sums,
        initialises_a_model_once,
        works_eagerly_on_the_cpu,
    ],
)
def test_good_practice_gets_no_finding(program):
    assert watched(program)[0] == []


def test_constants_count_in_the_memory():
    assert watched(closed_over, False)[1]["peak_accelerator_bytes"] >= 16 * MIB


def test_collectives_are_counted_with_their_trip_counts_by_line():
    def three_sums(x):
        return jax.lax.scan(lambda x, _: (x + jax.lax.psum(x, "x"), None), x, length=3)[0]

    line = this_line() - 2
    step, x = (
        jax.jit(jax.shard_map(three_sums, mesh=MESH, in_specs=P("x"), out_specs=P("x"))),
        ones(ROWS, 1024),
    )
    with jaxplace.watch() as trace:
        for _ in range(5):
            x = step(x)
    assert trace.totals.collective_bytes == 5 * 3 * 1024
    assert re.search(rf"3.0 KiB a step, all-reduce at .*test_waste.py:{line}\n", str(trace))
    with jaxplace.budget(between_devices="3KiB", compiles=0):
        step(x)
    with pytest.raises(jaxplace.BudgetError, match=r"between_devices is 6\.0 KiB"):
        jaxplace.budget(between_devices="3KiB")(lambda: step(step(x)))()
    with pytest.raises(jaxplace.BudgetError, match="compiles is 1"), jaxplace.budget(compiles=0):
        step(ones(ROWS, 1024).astype(int))


def test_offloading_the_moments_lowers_the_peak_and_is_reported():
    def train(memory):
        weights = [ones(ROWS) for _ in range(4)]
        moments = jaxplace.create(lambda w: jax.tree.map(jnp.zeros_like, w), weights, to=memory)
        assert moments[0].sharding == ROWS.with_memory_kind(memory)

        @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(ROWS, moments[0].sharding))
        def update(weight, moment):
            moment = jax.device_put(moment, jax.memory.Space.Device) + weight
            return weight - moment, moment

        for _ in range(10):
            weights, moments = map(list, zip(*map(update, weights, moments), strict=True))

    (findings, offloaded), (_, resident) = watched(train, "pinned_host"), watched(train, "device")
    assert findings == []
    assert offloaded["peak_accelerator_bytes"] < resident["peak_accelerator_bytes"]
    with jaxplace.watch() as trace:
        train("pinned_host")
    assert "16.0 MiB a step, reload from host" in str(trace)
    assert jaxplace.numpy.zeros(4, device="pinned_host").sharding.memory_kind == "pinned_host"


def test_a_donating_put_is_no_stall():
    def offload():
        step, x = jax.jit(lambda x: x + 1), jnp.ones(4)
        for _ in range(20):
            x = step(jaxplace.put(jaxplace.put(x, "pinned_host", donate=True), "device", donate=True))

    assert watched(offload)[0] == []


@pytest.mark.skipif(
    not getattr(jax.config, "jax_use_simplified_jaxpr_constants", True), reason="this JAX builds constants in"
)
def test_a_constant_that_jax_passes_as_an_argument_is_no_finding():
    table = np.arange(2.0**21, dtype=np.float32)
    step = jax.jit(lambda rows: jnp.take(table, rows))
    findings, totals = watched(lambda: [step(np.arange(4)) for _ in range(5)])
    assert findings == []
    assert totals["peak_accelerator_bytes"] >= table.nbytes


def test_a_pmap_whose_variables_jax_has_renamed_still_runs_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr("jaxplace._runtime.stack.variables", lambda frame: {})
    with jaxplace.watch() as trace:
        undonated_pmap(False)
    assert trace.findings == []
    assert "has no variable 'infer_params'" in " ".join(str(trace).split())


def test_the_peak_is_listed_by_name_and_group():
    nnx = flax_nnx()
    model = nnx.Linear(*BIG, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.state(m)))
    with jaxplace.watch() as trace:
        step(model, optimiser)
    assert re.search(r"32.0 MiB  optimiser state\n.*16.0 MiB  optimiser.opt_state.*[mn]u.*kernel", str(trace))
    assert re.search(r"16.0 MiB  parameters\n.*16.0 MiB  model.kernel", str(trace))


def test_a_detour_is_blamed_where_it_starts_and_a_pipeline_ends_it(host):
    mean, scale = jax.device_put(np.ones(8, np.float32), host), jnp.ones(8)

    def batches():
        for index in range(20):
            image = jnp.flip(np.full(8, index, np.float32))
            yield np.asarray(image * 2 - mean)

    (finding,), _ = watched(lambda: list(batches()))
    assert (finding.rule, finding.source[:16]) == ("accelerator-detour", "image = jnp.flip")
    findings, totals = watched(lambda: list(jaxplace.pipeline(batches(), to=None)))
    assert (findings, totals["syncs"]) == ([], 0)
    assert watched(lambda: [mean * scale for _ in range(20)])[0] == []  # It is fetched only once.
