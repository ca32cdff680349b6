"""The causes of a compiled program's memory, from the CPU compiler's HLO."""

import collections
import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from jaxplace._compile import hlo
from jaxplace._cost import buffers, grouping, name_stacks, program_causes
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.sites import UNKNOWN


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def explain(function, *args):
    """Return the causes of a function's temporaries, largest first, and those of its results."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        compiled = jax.jit(function).lower(*args).compile()
    total = compiled.memory_analysis().temp_size_in_bytes
    found = program_causes.of(hlo.read(compiled.as_text()), total)
    merged = sorted(grouping.by_layer(found.temporaries), key=lambda cause: -cause.nbytes)
    assert sum(cause.nbytes for cause in merged) == total
    return merged, [result.cause for result in found.results]


def shares(found):
    sums = collections.Counter()
    for cause in found:
        sums[cause.cause] += cause.nbytes / sum(each.nbytes for each in found)
    return sums


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def block(x, w):
    return jnp.tanh(x @ w)


def deep(weights, x):
    for w in weights:
        x = block(x, w)
    return x.sum()


DEEP = [shaped(64, 64)] * 12, shaped(4096, 64)


def test_activations_are_blamed_on_the_forward_line_and_its_callers():
    (top, *_), results = explain(jax.grad(deep), *DEEP)
    assert (top.cause, top.shape) == (causes.SAVED_FOR_GRADIENT, "f32[4096,64]")
    assert top.nbytes >= 11 * 4096 * 64 * 4
    assert top.site.line == line_of(block, "tanh")
    assert top.callers[-1] == (__file__, line_of(deep, "block(x, w)"))
    assert {result.cause for result in results} == {causes.GRADIENTS}


@pytest.mark.parametrize(
    "function",
    [lambda w, x: deep(w, jnp.sort(x)), lambda w, x: jax.jvp(functools.partial(deep, w), (x,), (x,))],
)
def test_nothing_is_saved_without_a_backward_pass(function):
    found, _ = explain(function, *DEEP)
    assert set(shares(found)) == {causes.TEMPORARIES}


def wave(speed):
    def tick(u, _):
        u = jnp.sin(u * speed)
        return u, u

    return jax.lax.scan(tick, speed, length=100)


def test_a_scan_stacks_either_residuals_or_outputs():
    (saved, *_), _ = explain(jax.grad(lambda speed: wave(speed)[0].sum()), shaped(64, 64))
    assert (saved.cause, saved.shape) == (causes.SAVED_FOR_GRADIENT, "f32[100,64,64]")
    assert line_of(wave, "lax.scan") in [line for _, line in (*saved.callers, saved.site.location)]
    _, (_, outputs) = explain(wave, shaped(64, 64))
    assert (outputs.cause, outputs.site.line) == (causes.SCAN_OUTPUTS, line_of(wave, "lax.scan"))


def by_einsum(x):
    scores = jnp.einsum("bthd,bshd->bhts", x, x)
    scores = jnp.flip(scores, 1)  # Or else the CPU compiler fuses them away.
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), x).sum()


@pytest.mark.parametrize("transform", [lambda function: function, jax.grad])
@pytest.mark.parametrize("attend", [by_einsum, lambda x: jax.nn.dot_product_attention(x, x, x).sum()])
def test_attention_scores(attend, transform):
    found, _ = explain(transform(attend), shaped(2, 512, 4, 8))
    assert shares(found)[causes.ATTENTION_SCORES] > 0.9


def test_a_softmax_that_feeds_no_product_is_of_logits():
    def loss(head, x, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(x @ head), labels, axis=1).sum()

    found, _ = explain(jax.grad(loss), shaped(16, 5000), shaped(512, 16), shaped(512, 1, dtype=jnp.int32))
    assert shares(found)[causes.LOGITS] > 0.9


def test_square_activations_between_products_are_not_scores():
    found, _ = explain(
        jax.grad(lambda w, x: (jax.nn.silu(x @ w) @ w).sum()), shaped(64, 64), shaped(8, 64, 64)
    )
    assert not {causes.ATTENTION_SCORES, causes.LOGITS} & set(shares(found))


def test_an_axis_is_mapped_only_outside_the_gradient():
    weights, x = [shaped(64, 64)] * 6, shaped(16, 1024, 64)
    outside, _ = explain(jax.vmap(jax.grad(deep), (None, 0)), weights, x)
    inside, _ = explain(jax.grad(lambda w, x: jax.vmap(deep, (None, 0))(w, x).sum()), weights, x)
    assert (outside[0].cause, inside[0].cause) == (causes.MAPPED_AXIS, causes.SAVED_FOR_GRADIENT)


def test_gradients_that_a_loop_accumulates():
    def step(weights, batches):
        def add(sums, x):
            return jax.tree.map(jnp.add, sums, jax.grad(deep)(weights, x)), None

        sums, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)
        return sum(jnp.abs(leaf).max() for leaf in sums)

    found, _ = explain(step, [shaped(512, 512)] * 4, shaped(3, 8, 512))
    assert found[0].cause == causes.GRADIENTS
    assert found[0].nbytes == 4 * 512 * 512 * 4


def test_repeated_layers_are_named_by_one_pattern():
    model = nn.Sequential([nn.Sequential([nn.Dense(64), nn.tanh]) for _ in range(8)])
    x = shaped(4096, 64)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    found, _ = explain(jax.grad(lambda params, x: model.apply(params, x).sum()), params, x)
    assert found[0].name == "Sequential/layers_*"


def test_a_loop_keeps_its_state_in_one_buffer_and_an_elementwise_kernel_overwrites(module):
    program = buffers.lifetimes(
        module("""
        %body (s: (f32[100], f32[7])) -> (f32[100], f32[7]) {
          %s = (f32[100]{0}, f32[7]{0}) parameter(0)
          %u = f32[100]{0} get-tuple-element(%s), index=0
          %small = f32[7]{0} get-tuple-element(%s), index=1
          %wide = f32[3,100]{1,0} broadcast(%u), dimensions={1}
          %negated = f32[3,100]{1,0} negate(%wide)
          %sum = f32[100]{0} reduce(%negated), dimensions={0}
          ROOT %t = (f32[100]{0}, f32[7]{0}) tuple(%sum, %small)
        }

        ENTRY %main (x: f32[7]) -> f32[] {
          %x = f32[7]{0} parameter(0)
          %start = f32[100]{0} iota(), iota_dimension=0
          %state = (f32[100]{0}, f32[7]{0}) tuple(%start, %x)
          %loop = (f32[100]{0}, f32[7]{0}) while(%state), condition=%unused, body=%body
          %end = f32[100]{0} get-tuple-element(%loop), index=0
          ROOT %total = f32[] reduce(%end), dimensions={0}
        }
        """)
    )
    assert [str(buffer.array) for buffer in program.at_peak()] == ["f32[100]", "f32[3,100]"]


@pytest.mark.parametrize(
    ("operation", "layer"),
    [
        ("jit(step)/transpose(jvp(Model))/Block_0/Dense_1/dot_general", "Model/Block_0/Dense_1"),
        ("jit(step)/jvp(vmap())/while/body/jit(_roll_static)/slice", ""),
        (
            "jit(f)/transpose(jvp(M))/jvp(M)/checkpoint/rematted_computation/mlp/bt,td->bd/dot_general",
            "M/mlp",
        ),
    ],
)
def test_the_layer_in_a_name_stack(operation, layer):
    assert name_stacks.layer(operation) == layer


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("state.params['w']", causes.PARAMETERS),
        ("state.opt_state[0].mu['kernel']", causes.OPTIMISER_STATE),
        ("model.layers[0].cached_key", causes.CACHE),
        ("params['kv']", causes.PARAMETERS),
        ("batch['tokens']", causes.BATCH),
        ("speed", causes.KEPT_ARRAYS),
    ],
)
def test_the_cause_that_a_path_names(path, cause):
    assert causes.of_path(path) == cause


def test_leaves_are_merged_under_their_common_path():
    leaves = [Cause(causes.PARAMETERS, UNKNOWN, 8, f"state.params['{name}']") for name in ("up", "upper")]
    assert grouping.by_variable(leaves) == [Cause(causes.PARAMETERS, UNKNOWN, 16, "state.params", arrays=2)]
