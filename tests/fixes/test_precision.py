"""`precision` narrows products in each library's spelling, and results agree to that type's rounding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixes.cases import edited, proposals, run, slow_case, write

X = "x = jnp.cos(jnp.arange(96.0)).reshape(6, 16)\n"
W = "params = jnp.sin(jnp.arange(256.0) ** 2).reshape(16, 16) / 4\n"
PROGRAMS = {
    "operators": W
    + """
def apply(w, x):
    return (
        jnp.tanh((x + 1) @ w)  # An @ in a comment. #product
        @ w @ (w.T / 2)  #product
    )
""",
    "functions": W
    + """
def apply(w, x):
    x = jnp.einsum("bi,ij->bj", x, w) + jnp.dot(x, w)  #product
    return jax.lax.conv_general_dilated(x[:, :, None], w[:, :, None], (1,), "SAME")  #product
""",
    "flax.linen": """
import flax.linen as nn
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.GRUCell(16))(nn.gelu(nn.Dense(16)(x))[None])  #product
        x = nn.MultiHeadDotProductAttention(2)(x)  #product
        return nn.Dense(4, dtype=jnp.float32)(x)  #product
params, apply = Model().init(jax.random.key(0), x), Model().apply
""",
    "flax.nnx": """
from flax import nnx
class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)
    def __call__(self, x):
        logits = self.last(nnx.gelu(self.first(x)))  #product
        return nnx.log_softmax(logits)
graph, params = nnx.split(Model(nnx.Rngs(0)))
apply = lambda params, x: nnx.merge(graph, params)(x)
""",
    "equinox": """
import equinox as eqx
class Model(eqx.Module):
    layers: list
    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = jnp.tanh(jax.vmap(layer)(x))  #product
        hidden, _ = self.layers[-1](x[0], (x[1], x[2]))  #product
        return hidden
params = Model([layer(16, 16, key=jax.random.key(0)) for layer in (eqx.nn.Linear, eqx.nn.LSTMCell)])
apply = lambda model, x: model(x)
""",
}


def results(source):
    """Return a model's outputs and gradients, and the types of the operands of its products."""
    names = run(source)
    apply, arguments = names["apply"], (names["params"], names["x"])
    both = jax.jit(lambda *given: (apply(*given), jax.grad(lambda *a: jnp.sum(apply(*a) ** 2))(*given)))
    products = re.findall(
        r"stablehlo\.(?:dot_general|convolution).*: \((.*)\)", both.lower(*arguments).as_text()
    )
    return both(*arguments), set(re.findall(r"x(b?f\d+)>", " ".join(products)))


def assert_rounded(ours, theirs, dtype):
    """Assert that results have the types that they had, and differ by a few roundings to `dtype`."""
    for part, expected in zip(ours, theirs, strict=True):
        pairs = list(zip(jax.tree.leaves(part), jax.tree.leaves(expected), strict=True))
        scale = max(float(jnp.abs(second).max()) for _, second in pairs)
        for first, second in pairs:
            assert first.dtype == second.dtype
            np.testing.assert_allclose(
                np.float32(first), np.float32(second), atol=4 * float(jnp.finfo(dtype).eps) * scale
            )


@pytest.mark.parametrize(
    ("name", "hardware", "quick"),
    [*((name, "h100", "bfloat16") for name in PROGRAMS), ("operators", "t4", "float16")],
)
def test_narrow_products_agree_to_their_rounding(name, hardware, quick, tmp_path):
    if name not in ("operators", "functions"):
        pytest.importorskip(name, exc_type=ImportError)
    path = write(tmp_path, X + PROGRAMS[name])
    case = slow_case(path, hardware)
    (proposal,) = proposals(case, "precision")
    assert not proposal.safe
    ours, types = results(edited(case, proposal.variants[0]))
    assert types == {quick.replace("loat", "")}
    assert_rounded(ours, results(path.read_bytes())[0], quick)


@pytest.mark.parametrize(
    ("hardware", "dtype", "is_offered"),
    [
        ("t4", "bfloat16", True),
        ("h100", "bfloat16", False),
        ("h100", "float32", False),
        ("h100", "float64", False),
    ],
)
def test_products_that_are_quick_or_asked_for_their_digits_are_left(hardware, dtype, is_offered, tmp_path):
    case = slow_case(write(tmp_path, X + PROGRAMS["operators"]), hardware, dtype)
    assert bool(proposals(case, "precision")) == is_offered


@pytest.mark.parametrize("scatter", ["jax.ops.segment_sum(rows, ids, 2)", "table.at[ids].add(rows)"])
def test_a_16_bit_scatter_is_added_in_float32(scatter, tmp_path):
    source = "rows, ids = jnp.ones((600, 2), 'bfloat16'), jnp.zeros(600, int)\ntable = 0 * rows[:2]\n"
    case = slow_case(write(tmp_path, f"{source}result = {scatter}  #scatter"))
    (proposal,) = proposals(case, "precision")
    result = run(edited(case, proposal.variants[0]))["result"]
    assert (result.dtype, result[0, 0]) == (jnp.bfloat16, 600)  # In bfloat16, a count stops at 256.


def test_precision_and_fused_attention_combine(tmp_path):
    source = """
def apply(w, x):
    q = (x @ w).reshape(1, 6, 2, 8)  #product
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, q) / 8**0.5  #scores
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), q).reshape(6, 16) @ w  #scores #product
"""
    path = write(tmp_path, X + W + source)
    case = slow_case(path)
    fused, narrow = proposals(case, "fused-attention")[0], proposals(case, "precision")[0]
    assert fused.seconds == pytest.approx(1e-3 + 2e-3 * 0.4, rel=0.4)  # Not the layers' own products.
    fixed = edited(case, fused.variants[0], narrow.variants[0])
    assert (fixed.count(b"dot_product_attention("), fixed.count(b"jnp.matmul")) == (1, 2)
    assert_rounded(results(fixed)[0], results(path.read_bytes())[0], "bfloat16")
