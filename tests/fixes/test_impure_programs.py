"""Where a transform would silently change what Python code does, no safe fix is offered that does so."""

import pytest
from fixes.cases import assert_same, case_of, edited, proposals, run, write

from jaxplace import _fixes
from jaxplace._model.causes import MAPPED_AXIS, SAVED_FOR_GRADIENT
from jaxplace._source.project import Project
from jaxplace._source.source import SourceError

PROGRAMS = {
    "a global flag": """
        TRAINING = True
        def block(x):
            return x * (0.5 if TRAINING else 1.0)  #3
        def loss(x):
            for _ in range(2):
                x = block(x)  #2
            return x
        result = [jax.grad(loss)(1.0)]  #1
        TRAINING = False
        result.append(jax.grad(loss)(1.0))
    """,
    "a setting that is changed": """
        import types
        config = types.SimpleNamespace(rate=0.5)
        def block(x):
            return x * config.rate  #3
        def loss(x):
            for _ in range(2):
                x = block(x)  #2
            return x
        result = [jax.grad(loss)(1.0)]  #1
        config.rate = 3.0
        result.append(jax.grad(loss)(1.0))
    """,
    "a helper that deals keys": """
        keys = iter([jax.random.key(i) for i in range(9)])
        def next_key():
            return next(keys)
        def block(x):
            return x * jax.random.uniform(next_key())  #3
        def loss(x):
            for _ in range(2):
                x = block(x)  #2
            return x
        result = jax.grad(loss)(jnp.float32(1))  #1
    """,
    "a dict that is filled": """
        def block(x, extra):
            extra.update(balance=x * x)
            return 2 * x  #3
        def loss(x):
            extra = {}
            for _ in range(2):
                x = block(x, extra)  #2
            return x + sum(extra.values())
        result = jax.grad(loss)(1.0)  #1
    """,
    "the order of a dict": """
        def block(parts):
            return jnp.stack(list(parts.values())) @ jnp.array([1.0, 10.0])  #3
        def loss(x):
            for _ in range(2):
                x = block({"skip": x, "main": 2 * x})  #2
            return x
        result = jax.grad(loss)(1.0)  #1
    """,
    "a sum that goes on after the loop": """
        def loss(x):
            penalty = 0.0
            for w in (2.0, 3.0):
                x = x * w  #2
                penalty = x * x
            penalty += x
            return penalty
        result = jax.grad(loss)(1.0)  #1
    """,
    "an integer beyond int32": """
        def loss(x):
            fan = 1
            for width in (4096, 4096, 4096):
                fan = fan * width
                x = x * 2  #2
            return x * (1.0 * fan)
        result = jax.grad(loss)(1.0)  #1
    """,
    "a scan's hidden option": """
        options = dict(reverse=True)
        def loss(x):
            return jax.lax.scan(lambda c, t: (2 * c + t * x, None), x, jnp.arange(5.0), **options)[0]  #2
        result = jax.grad(loss)(1.0)  #1
    """,
    "a weakly typed index": """
        def loss(x):
            return jax.lax.fori_loop(0, 9, lambda i, c: c + x * (jnp.uint8(250) + i), x)  #2
        result = jax.grad(loss)(1.0)  #1
    """,
    "the function's own policy": """
        def rollout(x, policy=None):
            return x if policy is None else x * policy
        def loss(x):
            return jax.checkpoint(rollout)(x, policy=3.0)  #2
        result = jax.grad(loss)(1.0)  #1
    """,
    "a callback in a scan": """
        logged = []
        def tick(u, _):
            jax.debug.callback(logged.append, u)
            return jnp.sin(u), None  #3
        def loss(x):
            return jax.lax.scan(tick, x, None, 4)[0]  #2
        jax.block_until_ready(jax.grad(loss)(1.0))  #1
        jax.effects_barrier()
        result = len(logged)
    """,
    "a list that a helper's helper fills": """
        seen = []
        def note(x):
            if COLLECT:
                seen.append(x)
        def block(x):
            note(x)
            return jnp.sin(x)  #3
        def loss(x):
            for _ in range(2):
                x = block(2 * x)  #2
            return x
        COLLECT = False
        jax.grad(loss)(1.0)  #1
        COLLECT = True
        result = loss(1.0) + sum(seen)
    """,
    "a check that only runs outside jit": """
        def block(x, debug):
            h = jnp.sin(x)  #3
            return 0 * h if debug and h > 0 else h
        def loss(x, debug=False):
            for _ in range(2):
                x = block(x, debug)  #2
            return x
        result = jax.grad(loss)(1.0), loss(1.0, debug=True)  #1
    """,
    "a layer that is passed in": """
        class Counted:
            calls = 0
            def __call__(self, x):
                self.calls += 1
                return x * self.calls
        def apply(layer, xs):
            return jax.vmap(layer)(xs)  #1
        result = apply(Counted(), jnp.ones(5))
    """,
    "a generator that is passed in": """
        import numpy as np
        def noisy(xs, source):
            return jax.vmap(lambda x: x + source.normal())(xs)  #1
        result = noisy(jnp.zeros(5), np.random.default_rng(0))
    """,
    "a dict that comes out": """
        def block(x):
            return {"skip": x, "main": jnp.sin(x)}  #3
        def loss(x):
            parts = {"main": x}
            for _ in range(2):
                parts = block(parts["main"])  #2
            return next(iter(parts.values()))
        result = jax.grad(loss)(1.0)  #1
    """,
    "a count that comes out": """
        def block(x, count):
            return jnp.sin(x), count * 2**20  #3
        def loss(x):
            count = 1
            for _ in range(2):
                x, count = block(x, count)  #2
            return x * (1.0 * count)
        result = jax.grad(loss)(1.0)  #1
    """,
    "a variable that some iterations assign": """
        def loss(x, first=0):
            tap = x
            for i in range(3):
                x = jnp.sin(x)  #2
                if i >= first:
                    tap = jnp.cos(x)
            return x + tap
        result = jax.grad(loss)(1.0), jax.grad(loss)(1.0, 2)  #1
    """,
    "NumPy's random numbers": """
        import numpy as np
        generator = np.random.default_rng(0)
        result = jax.vmap(lambda x: x + generator.normal())(jnp.zeros(5))  #1
    """,
    "rbg keys": """
        result = jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0, impl="rbg"), 4))  #1
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_safe_fix_gives_the_same_result(name, tmp_path):
    path = write(tmp_path, PROGRAMS[name])
    case = case_of(path, MAPPED_AXIS if "vmap" in PROGRAMS[name] else SAVED_FOR_GRADIENT, "f32[5]")
    expected = run(path.read_text())["result"]
    for proposal in (each for each in _fixes.propose(case) if each.safe):
        assert_same(
            run(edited(case, proposal.variants[0 if proposal.fix == "chunk" else -1]))["result"], expected
        )


def test_a_doubt_names_its_line_in_another_file(tmp_path):
    (tmp_path / "layers.py").write_text("def block(x):\n    print(x)\n    return x\n")
    source = """
        import layers
        def loss(x):
            for _ in range(2):
                x = layers.block(x) ** 2  #2
            return x
        jax.grad(loss)(1.0)  #1
    """
    (proposal,) = proposals(case_of(write(tmp_path, source), SAVED_FOR_GRADIENT), "checkpoint")
    assert not proposal.safe
    assert "Review it: layers.py:2 calls `print`" in proposal.variants[0].message


@pytest.mark.parametrize(
    ("statement", "is_editable"), [("import jax", True), ("from jax import vmap", False)]
)
def test_jax_is_not_imported_above_the_settings_that_it_reads(statement, is_editable, script):
    vmap = "jax.vmap" if is_editable else "vmap"
    path = script(f"""
        import os
        def main(xs):
            os.environ["JAX_ENABLE_X64"] = "1"
            {statement}
            return {vmap}(abs)(xs)  #1
    """)
    case = case_of(path, MAPPED_AXIS)
    variant = proposals(case, "chunk")[0].variants[0]
    if is_editable:
        assert edited(case, variant).count(b"import") == 2
    else:
        with pytest.raises(SourceError, match="before the program's settings"):
            edited(case, variant)


def test_another_projects_checkout_is_not_edited(script):
    ours = script("pass", "ours/train.py")
    project = Project(str(ours))
    assert project.module(str(script("pass", "ours/models/llama.py")))
    assert project.module(str(script("pass", "flax/linear.py"))) is None
