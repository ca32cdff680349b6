"""Each spelling of `vmap` becomes a map in batches with the same results."""

import jax
import pytest
from fixes.cases import assert_same, case_of, edited, proposals, run, write

from jaxplace._model.causes import MAPPED_AXIS, SAVED_FOR_GRADIENT

DATA = "xs = jnp.linspace(0, 1, 37 * 5).reshape(37, 5)\nw = jnp.arange(5.0)\n"
PROGRAMS = {
    "called at once": """
        def one(x):
            return jnp.outer(x, x).sum()  #2
        main = lambda: jax.vmap(one)(xs)  #1
    """,
    "with axes": """
        from jax import vmap
        def main():
            return vmap(lambda w, x: {"y": jnp.outer(w, x)}, (None, 1), out_axes=2)(w, xs.T)  #1
    """,
    "stored and jitted": """
        def one(x, scale):
            return jnp.outer(x, x).sum() * scale  #2
        batched = jax.jit(jax.vmap(
            one,  # Row by row.
        ))
        main = lambda: batched(xs, scale=xs[:, 0])  #1
    """,
    "a decorator": """
        @jax.vmap
        def one(x):
            return jnp.outer(x, x).sum()  #2
        main = lambda: one(xs)  #1
    """,
    "one argument, mapped before it is called": """
        def one(x):
            return jnp.outer(x, x).sum()  #2
        every = jax.vmap(one)
        main = lambda: every(xs)  #1
    """,
    "pytrees of axes": """
        def one(w, batch, scale):
            return jnp.outer(w, batch["x"] + batch["y"]) * scale, batch["x"], w.sum()  #2
        mapped = jax.vmap(one, in_axes=(None, {"x": 0, "y": 1}), out_axes=(2, 0, None))
        main = lambda: mapped(w, {"x": xs, "y": 2 * xs.T}, scale=xs[:, 0])  #1
    """,
    "a partial decorator": """
        from functools import partial
        @partial(jax.vmap, in_axes=(None, 0))
        def one(w, x):
            return jnp.outer(w, x).sum()  #2
        main = lambda: one(w, xs)  #1
    """,
    "gradients for each example": """
        def one(w, x):
            return jnp.sin(w @ x)  #2
        main = lambda: jax.vmap(jax.grad(one), in_axes=[None, 0])(w, xs)  #1
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_vmap_is_taken_in_batches(name, tmp_path):
    path = write(tmp_path, PROGRAMS[name])
    case = case_of(path, MAPPED_AXIS, shape="f32[37,5,5]", operation="vmap()/mul")
    (proposal,) = proposals(case, "chunk")
    original = run(path.read_text() + DATA)["main"]
    fixed = run(edited(case, proposal.variants[proposal.first]).decode() + DATA)["main"]
    assert_same(fixed(), original())
    assert "scan[" in str(jax.make_jaxpr(fixed)())
    assert "scan[" not in str(jax.make_jaxpr(original)())


def test_under_a_gradient_each_batch_is_checkpointed(tmp_path):
    source = """
        def loss(w):
            return jax.vmap(lambda x: jnp.sin(jnp.outer(w, x)).sum())(xs).sum()  #2
        main = lambda: jax.grad(loss)(w)  #1
    """
    path = write(tmp_path, source)
    case = case_of(path, SAVED_FOR_GRADIENT, shape="f32[37,5,5]", operation="jvp(vmap())/sin")
    (proposal,) = proposals(case, "chunk")
    programs = [run(text + DATA) for text in (path.read_text(), edited(case, proposal.variants[-1]).decode())]
    assert_same(*(names["main"]() for names in programs))
    before, after = (sum(x.size for x in jax.tree.leaves(jax.vjp(n["loss"], n["w"])[1])) for n in programs)
    assert after < 37 * 5 * 5 <= before


def test_items_that_see_each_other_are_not_split(tmp_path):
    path = write(tmp_path, "y = jax.vmap(lambda x: x - jax.lax.pmean(x, 'i'), axis_name='i')(xs)  #1")
    (proposal,) = proposals(case_of(path, MAPPED_AXIS), "chunk")
    assert not proposal.is_edit
