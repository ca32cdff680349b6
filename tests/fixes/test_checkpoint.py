"""Each spelling of a repeated block gets an edit that keeps less for the gradient, and changes no result."""

import textwrap

import jax
import pytest
from fixes.cases import assert_same, case_of, edited, proposals, run, write

from jaxplace._model.causes import SAVED_FOR_GRADIENT

from support import flax_nnx

PLAIN = "params = [jnp.eye(8) * (1 + i / 9) for i in range(3)]\nx = jnp.linspace(0, 1, 512).reshape(64, 8)\n"
GRADIENT = "result = jax.jit(jax.value_and_grad(loss))(params)  #1\n"

PROGRAMS = {
    "a function in a loop": """
        def block(w, x):
            return jnp.sin(jnp.tanh(x @ w) ** 2)  #3
        def loss(params, x=x):
            for w in params:
                x = block(w, x)  #2
            return x.sum()
    """,
    "a function with settings": """
        def block(w, x, heads, train):
            '''A docstring stays first.'''
            x = x.reshape(heads, -1, 8) @ w
            if train:
                x = jnp.sin(jnp.tanh(x) ** 2)  #3
            return x.reshape(-1, 8)
        def loss(params, x=x):
            for w in params:
                x = block(w, x, 2, train=True)  #2
            return x.sum()
    """,
    "a loop's own body": """
        def loss(params, x=x):
            total = 0.0
            for index, w in enumerate(params):
                # Mix, then squash.
                h = x @ params[index]

                x = x + jnp.sin(jnp.tanh(h @ w) ** 2)  #2
                total += sum(row.mean() for row in h[:2])
                last = h.mean()
            return x.sum() + total + last
    """,
    "a scan": """
        def loss(params):
            def tick(u, t):
                u = jnp.sin(jnp.tanh(u @ params[1]) ** 2 + t / 100)  #3
                return u, {"row": u[0]}
            u, ys = jax.lax.scan(tick, x, jnp.arange(131))  #2
            return u.sum() + (ys["row"] * jnp.arange(131)[:, None]).mean()
    """,
    "a scan in reverse": """
        def loss(params):
            tick = lambda u, t: (jnp.sin(jnp.tanh(u @ params[1]) ** 2 + t / 9), u[0, 0] * t)
            u, ys = jax.lax.scan(tick, x, jnp.arange(11), reverse=True)  #2
            return u.sum() + ys @ jnp.arange(11.0)
    """,
    "a scan by length": """
        from jax import lax
        def loss(params):
            tick = lambda u, _: (jnp.sin(jnp.tanh(u @ params[1]) ** 2), None)
            return lax.scan(f=tick, init=x, xs=None, length=16, unroll=2)[0].sum()  #2
    """,
    "a fori_loop": """
        def loss(params):
            tick = lambda i, u: jnp.sin(jnp.tanh(u @ params[1]) ** 2 + i / 9)
            return jax.lax.fori_loop(3, 40, tick, x).sum()  #2
    """,
    "a lenient policy": """
        import functools
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.everything_saveable)
        def block(w, x):
            return jnp.sin(jnp.tanh(x @ w) ** 2)  #3
        def loss(params, x=x):
            for w in params:
                x = block(w, x)  #2
            return x.sum()
    """,
    "Linen in Sequential": """
        import flax.linen as nn
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x):
                return x + nn.Dropout(0.5, deterministic=False)(nn.gelu(nn.Dense(8)(x)))  #3
        model = nn.Sequential([Block() for _ in range(2)])
        params = model.init(jax.random.key(0), x)
        def loss(params):
            return model.apply(params, x, rngs={"dropout": jax.random.key(1)}).sum()  #2
    """,
    "Linen with a flag": """
        from flax import linen
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x, train: bool):
                x = x + linen.gelu(linen.Dense(8)(x))  #4
                return linen.Dropout(0.5)(x, deterministic=not train)
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                for _ in range(2):
                    x = Block()(x, train=True)  #3
                return linen.Dense(1)(x)
        params = Model().init(jax.random.key(0), x)
        def loss(params):
            return Model().apply(params, x, rngs={"dropout": jax.random.key(1)}).sum()  #2
    """,
    "Linen's layers in a loop": """
        import flax.linen as nn
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                for _ in range(2):
                    h = nn.gelu(nn.Dense(16)(x))  #3
                    x = x + nn.Dense(8)(h)
                return nn.Dense(1)(x)
        params = Model().init(jax.random.key(0), x)
        def loss(params):
            return Model().apply(params, x).sum()  #2
    """,
    "NNX with dropout": """
        from flax import nnx
        class Block(nnx.Module):
            def __init__(self, rngs):
                self.linear = nnx.Linear(8, 8, rngs=rngs)
                self.dropout = nnx.Dropout(0.5, rngs=rngs)
            def __call__(self, x):
                return x + self.dropout(nnx.gelu(self.linear(x)))  #4
        class Model(nnx.Module):
            def __init__(self, rngs):
                self.blocks = nnx.List([Block(rngs) for _ in range(2)])
            def __call__(self, x):
                for block in self.blocks:
                    x = block(x)  #3
                return x
        graph, params, rest = nnx.split(Model(nnx.Rngs(0)), nnx.Param, ...)
        def loss(params):
            model = nnx.merge(graph, params, rest, copy=True)
            return model(model(x)).sum()  #2
    """,
    "Equinox": """
        import equinox as eqx
        class Block(eqx.Module):
            weight: jax.Array
            def __call__(self, x, activation):
                return x + activation(jnp.tanh(x @ self.weight))  #3
        params = [Block(w) for w in params]
        def loss(params, x=x):
            for block in params:
                x = block(x, jax.nn.gelu)  #2
            return x.sum()
    """,
}


def saved_elements(names):
    residuals = jax.eval_shape(lambda params: jax.vjp(names["loss"], params)[1], names["params"])
    return sum(leaf.size for leaf in jax.tree.leaves(residuals))


def program(folder, name):
    source = textwrap.dedent(PROGRAMS[name]).lstrip("\n")
    imports = [line for line in source.splitlines(True) if line.startswith(("import", "from"))]
    return write(folder, "".join(imports) + PLAIN + source.replace("".join(imports), "", 1) + GRADIENT)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_offered_edit_saves_memory_and_changes_no_result(name, tmp_path):
    if name.startswith("NNX"):
        flax_nnx()
    path = program(tmp_path, name)
    case = case_of(path, SAVED_FOR_GRADIENT)
    original = run(path.read_bytes())
    offered = [proposal for proposal in proposals(case, "checkpoint") if proposal.is_edit]
    assert offered
    assert not offered[0].fallback
    for proposal in offered:
        assert proposal.safe
        for variant in proposal.variants if proposal is offered[0] else proposal.variants[-1:]:
            fixed = run(edited(case, variant))
            assert_same(jax.tree.leaves(fixed["result"]), jax.tree.leaves(original["result"]))
            assert jax.tree_util.keystr(
                jax.tree.leaves_with_path(fixed["params"])[-1][0]
            ) == jax.tree_util.keystr(jax.tree.leaves_with_path(original["params"])[-1][0])
            assert saved_elements(fixed) < saved_elements(original), variant.message


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a function in a loop", "x = jax.checkpoint(lambda: block(w, x))()"),
        ("Linen in Sequential", "        @nn.remat\n        def rematerialised(self):\n"),
        ("Linen with a flag", "linen.remat(lambda self: Block()(x, train=True))(self)"),
        ("NNX with dropout", "x = nnx.remat(lambda block: block(x))(block)"),
        ("Equinox", "x = eqx.filter_checkpoint(lambda: block(x, jax.nn.gelu))()"),
        ("a scan", "= checkpointed_scan(tick, x,"),
    ],
)
def test_the_first_edit_is_the_plainest_in_the_librarys_own_spelling(name, line, tmp_path):
    path = program(tmp_path, name)
    case = case_of(path, SAVED_FOR_GRADIENT)
    first = proposals(case, "checkpoint")[0]
    fixed = edited(case, first.variants[first.first])
    assert line in fixed.decode()
    path.write_bytes(fixed)
    assert not [each for each in proposals(case_of(path, SAVED_FOR_GRADIENT), "checkpoint") if each.is_edit]


@pytest.mark.parametrize("effect", ["outputs.append(x)", "table[0] = x", "break", 'text = """\n"""'])
def test_a_loop_that_a_function_would_change_is_left_to_the_user(effect, tmp_path):
    source = (
        f"def loss(params, x):\n    for w in params:\n        x = x @ w  #2\n        {effect}\n    return x\n"
    )
    (proposal,) = proposals(case_of(write(tmp_path, source + GRADIENT), SAVED_FOR_GRADIENT), "checkpoint")
    assert not proposal.is_edit


def test_the_training_loop_is_no_repeated_block(tmp_path):
    source = """
        def loss(w):
            return jnp.sin(w).sum()  #3
        def step(w):
            for _ in range(2):
                w = w - jax.grad(loss)(w)  #2
            return w
        def main(w):
            for _ in range(9):
                w = step(w)  #1
    """
    assert not any(
        p.is_edit for p in proposals(case_of(write(tmp_path, source), SAVED_FOR_GRADIENT), "checkpoint")
    )
