"""Each spelling of attention becomes cuDNN's on a GPU, and computes the same without one."""

import jax
import pytest
from fixes.cases import assert_same, case_of, edited, proposals, run, write

from jaxplace._model.causes import ATTENTION_SCORES

from support import flax_nnx

DATA = "\nq, k, v = jax.random.normal(jax.random.key(0), (3, 2, 6, 6, 8))\n"
PROGRAMS = {
    "JAX's": """
        from jax.nn import dot_product_attention as attend
        def main():
            return attend(
                q, k, v, is_causal=True,
                implementation="xla",
            )  #1
    """,
    "Linen's layer": """
        import flax.linen as nn
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.SelfAttention(2)(x, nn.make_causal_mask(x[..., 0]))  #1
        main = lambda: Block().init_with_output(jax.random.key(0), q[0])[0]
    """,
    "NNX's layer": """
        from flax import nnx
        class Block(nnx.Module):
            def __init__(self):
                self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
            def __call__(self, x):
                return self.attention(x)  #1
        main = lambda: Block()(q[0])
    """,
    "einsum, causal": """
        def main():
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1])  #1
            causal = jnp.tril(jnp.ones((6, 6), bool))
            scores = jnp.where(causal, scores.astype(jnp.float32), -jnp.inf)  # No peeking.
            weights = jax.nn.softmax(scores, axis=-1).astype(v.dtype)
            return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, 6, -1)
    """,
    "einsum, heads first": """
        def main():
            weights = jax.nn.softmax(0.3 * jnp.einsum("bhsd,bhtd->bhts", k, q))  #1
            return jnp.einsum("bhts,bhsd->bthd", weights, v)
    """,
    "matmul, with a mask": """
        def main(size=8):
            mask = jnp.triu(jnp.ones((6, 6)), 2)
            scores = (q @ k.transpose(0, 1, 3, 2)) * size**-0.5  #1
            scores = jnp.where(mask == 1, -1e9, scores)
            return jax.nn.softmax(scores) @ v
    """,
    "NNX's layer, causal": """
        from flax import nnx
        attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        main = lambda: attention(q[0], is_causal=True)  #1
    """,
    "a mask that is added": """
        def main():
            bias = jnp.triu(jnp.full((6, 6), -1e9), 1)
            scores = q @ k.mT * (1.0 / jnp.sqrt(8)) + bias  #1
            return jax.nn.softmax(scores) @ v
    """,
    "scores that are changed in place": """
        def main():
            logits = jnp.einsum("bqhd,bkhd->bhqk", q, k)  #1
            logits /= 3
            logits += jnp.eye(6)
            return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), v)
    """,
    "a padding mask": """
        def main():
            is_token = (jnp.arange(6) < 4)[None, None, None]
            return jax.nn.dot_product_attention(q, k, v, mask=is_token)  #1
    """,
    "one head": """
        def attention(q, k, v):
            return jax.nn.softmax(q @ k.T / 8**0.5) @ v  #1
        main = lambda: attention(q[0, 0], k[0, 0], v[0, 0])
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_attention_is_fused_on_a_gpu_and_the_same_elsewhere(name, tmp_path, monkeypatch):
    if name.startswith("NNX"):
        flax_nnx()
    path = write(tmp_path, PROGRAMS[name])
    case = case_of(path, ATTENTION_SCORES)
    proposal, in_bfloat16 = proposals(case, "fused-attention")
    assert not proposal.safe
    assert not in_bfloat16.safe
    fixed = edited(case, *proposal.variants).decode()
    assert ("# No peeking." in fixed) == ("# No peeking." in PROGRAMS[name])
    asked = []
    dtypes = []
    attend = jax.nn.dot_product_attention

    def record(*args, implementation=None, **options):
        asked.append(implementation)
        dtypes.append(args[0].dtype)
        return attend(*args, **options)

    expected = jax.jit(run(path.read_text() + DATA)["main"])()
    monkeypatch.setattr(jax.nn, "dot_product_attention", record)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_same(jax.jit(run(fixed + DATA)["main"])(), expected)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jax.eval_shape(run(fixed + DATA)["main"])
    assert asked == ["cudnn", None]

    narrowed = edited(case, *in_bfloat16.variants).decode()
    assert_same(jax.jit(run(narrowed + DATA)["main"])(), expected)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jax.eval_shape(run(narrowed + DATA)["main"]).dtype == expected.dtype
    assert (asked[-1], dtypes[-1]) == ("cudnn", "bfloat16")


@pytest.mark.parametrize(
    "body",
    [
        "w = jax.nn.softmax(q @ k.mT)  #1\n    return w @ v, w",
        "w = jax.nn.softmax(q @ k.mT, axis=-2)  #1\n    return w @ v",
        "w = jax.nn.softmax(jnp.tanh(q @ k.mT))  #1\n    return w @ v",
        "w = jax.nn.softmax((q @ k.mT + bias) / 8)  #1\n    return w @ v",
        "w = jax.nn.softmax(jnp.where(mask, q @ k.mT, 0.0))  #1\n    return w @ v",
        "w = dropout(jax.nn.softmax(q @ k.mT))  #1\n    return w @ v",
        "w = jax.nn.softmax(q @ k.mT)  #1\n    k = 2 * k\n    return w @ v",
        "import flax.linen as nn\n    return nn.SelfAttention(2, dropout_rate=0.1)(q)  #1",
    ],
)
def test_attention_that_does_more_gets_advice_and_no_edit(body, tmp_path):
    path = write(tmp_path, f"def main(q, k, v):\n    {body}\n")
    (proposal,) = proposals(case_of(path, ATTENTION_SCORES), "fused-attention")
    assert not proposal.is_edit
    assert "jax.nn.dot_product_attention(" in proposal.code


@pytest.mark.parametrize("hardware", ["t4", "v5e-4"])
def test_it_is_not_offered_where_cudnn_has_no_such_kernel(hardware, tmp_path):
    path = write(tmp_path, PROGRAMS["JAX's"])
    assert not proposals(case_of(path, ATTENTION_SCORES, hardware=hardware), "fused-attention")
