"""`donate` and `shard` edit each spelling of a training loop, and JAX confirms what the edited one holds."""

import runpy
import textwrap

import jax
import pytest
from fixes.cases import assert_same, edited, proposals, write

import jaxplace
from jaxplace._fixes.case import Case
from jaxplace._hardware.chips import parse
from jaxplace._model.verdict import Verdict
from jaxplace._source.project import Project
from jaxplace._trace import folder

STEP = """
import functools
import equinox as eqx
def new():
    return {"w": jnp.arange(3 * 2.0**20).reshape(3072, 1024)}
def update(state, x):
    return {"w": state["w"] * 0.5 + x.sum()}
"""


def watched(path):
    """Run a program for real, and return its variables and a case that has what it called."""
    with jaxplace.watch(output=path.parent / "trace"):
        names = runpy.run_path(str(path))
    (process,) = folder.load(path.parent / "trace").processes
    programs = list(process.programs.values())
    verdict = Verdict(parse("h100x4"), "cuda", False, "", 2**25, 2**25, programs=programs, process=process)
    return names, Case(verdict, Project(str(path)), ["python", str(path)], {})


@pytest.mark.parametrize(
    ("step", "call"),
    [
        ("step = jax.jit(update)", "step(state, x)"),
        ("step = jax.jit(update,\n    static_argnums=(),  # None.\n)", "step(x=x, state=state)"),
        ("@jax.jit\ndef step(x, state):\n    return update(state, x)", "step(x, state)"),
        (
            "@functools.partial(jax.jit, inline=True)\ndef step(s, x):\n    return update(s, x)",
            "step(state, x)",
        ),
        ("step = eqx.filter_jit(lambda x, state: update(state, x))", "step(x, state)"),
    ],
)
def test_donation_is_written_at_the_jit(step, call, tmp_path):
    loop = f"\nx = jnp.ones(3)\nstate = new()\nfor _ in range(5):\n    state = {call}\n"
    path = write(tmp_path, STEP + step + loop)
    original, case = watched(path)
    (proposal,) = proposals(case, "donate")
    path.write_bytes(edited(case, *proposal.variants))
    fixed = runpy.run_path(str(path))
    assert_same(fixed["state"], original["state"])
    for names, is_donated in ((original, False), (fixed, True)):
        eval(call, names)
        assert (names["state"]["w"].is_deleted(), names["x"].is_deleted()) == (is_donated, False)


def test_state_whose_old_value_is_kept_is_not_donated(tmp_path):
    loop = """
        step = jax.jit(update)
        state = new()
        for index in range(30):
            state = step(state, jnp.ones(3))
            if index % 25 == 0:
                best = state
        print(best["w"].sum())
    """
    assert not proposals(watched(write(tmp_path, STEP + textwrap.dedent(loop)))[1], "donate")


def test_only_what_the_source_shows_to_be_free_is_donated_without_a_review(tmp_path):
    loop = """
        import queue
        step = jax.jit(lambda state, other: (update(state, jnp.ones(3)), update(other, jnp.ones(3))))
        state, other, pending = new(), new(), queue.Queue()
        for index in range(5):
            state, other = step(state, other)
            if index == 1000:
                pending.put_nowait(other)
    """
    _, case = watched(write(tmp_path, STEP + textwrap.dedent(loop)))
    both, one = proposals(case, "donate")
    assert (both.safe, one.safe) == (False, True)
    assert "the old `other` may still be needed by way of program.py:16" in both.variants[0].message
    assert b"donate_argnums=0)" in edited(case, *one.variants)


MESH = """
mesh = jax.sharding.Mesh(jax.devices()[:4], "data")
whole = jax.NamedSharding(mesh, jax.P())
x = jax.device_put(jnp.ones(8), jax.NamedSharding(mesh, jax.P("data")))
"""


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    "setup",
    [
        "state = jax.device_put(new(), whole)\nstep = jax.jit(update)",
        "state = new()\nstate = jax.device_put(state, device=whole)\nstep = jax.jit(update)",
        "state = jax.tree.map(lambda w: jax.device_put(w, whole), new())\nstep = jax.jit(update)",
        "state = jax.jit(new, out_shardings=whole)()\nstep = jax.jit(update, out_shardings=whole)",
        "state = eqx.filter_shard(new(), whole)\nstep = jax.jit(update, in_shardings=(whole, None))",
    ],
)
def test_replicated_state_ends_up_a_quarter_on_each_device(setup, tmp_path):
    path = write(tmp_path, STEP + MESH + setup + "\nfor _ in range(2):\n    state = step(state, x)\n")
    original, case = watched(path)
    assert original["state"]["w"].addressable_shards[0].data.shape == (3072, 1024)
    variants = [variant for proposal in proposals(case, "shard") for variant in proposal.variants]
    assert variants
    for content in dict.fromkeys(edited(case, variant) for variant in variants):
        path.write_bytes(content)
        fixed = runpy.run_path(str(path))
        assert fixed["state"]["w"].addressable_shards[0].data.shape == (768, 1024)
        assert_same(fixed["state"], original["state"])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("extra", "safe"),
    [
        ("", {"under jit", "afterwards"}),
        ("def new(new=new):\n    print('made')\n    return new()", {"afterwards"}),
        ("score = jax.jit(lambda state: state['w'].sum(), in_shardings=whole)", set()),
    ],
    ids=["plain", "an initialiser that prints", "a function that needs it whole"],
)
def test_sharding_is_safe_only_if_code_that_did_not_run_can_bear_it(extra, safe, tmp_path):
    loop = "state = jax.device_put(new(), whole)\nfor _ in range(2):\n    state = jax.jit(update)(state, x)"
    _, case = watched(write(tmp_path, f"{STEP}{MESH}{extra}\n{loop}"))
    offered = proposals(case, "shard")
    assert offered
    contents = [
        edited(case, variant) for proposal in offered if proposal.safe for variant in proposal.variants
    ]
    assert {"under jit" if b"jit(lambda: " in each else "afterwards" for each in contents} == safe
