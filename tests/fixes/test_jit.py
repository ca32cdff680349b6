"""`jit` compiles an eager loop's step, which then gives the same results from a single trace."""

import pytest
from fixes.cases import assert_same, edited, proposals, run, slow_case, write

DATA = """
import numpy as np
x = jnp.cos(jnp.arange(24.0)).reshape(6, 4)
def loss_of(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)  #eager
w = jnp.ones(4)
"""
# Each program, whether its edit is safe, and a part of the edit.
PROGRAMS = {
    "statements with a comment, and a print between": (
        """
for i in range(3):
    # Descend.
    slope = jax.grad(loss_of)(w, x)  #eager
    w -= 0.1 * slope  #eager
    print(i)
    w = w / jnp.linalg.norm(w)  #eager
result = w
""",
        True,
        "def compiled_step(w, x):\n    # Descend.\n",
    ),
    "optax, in nested loops in a function": (
        """
import optax
def main():
    optimiser = optax.adam(0.1)
    params = jnp.ones(4)
    state = optimiser.init(params)
    for epoch in range(2):
        for i in range(2):
            updates, state = optimiser.update(jax.grad(loss_of)(params, x), state)  #eager
            params = optax.apply_updates(params, updates)  #eager
    return params
result = main()
""",
        True,
        "            state, params = compiled_step(params, x, state)",
    ),
    "a function defined in the loop, and the counter": (
        """
for i in range(3):
    noise = jax.random.normal(jax.random.key(i), (4,))  #eager
    def noisy(w):
        return loss_of(w + noise, x)
    w = w - 0.1 * jax.grad(noisy)(w)  #eager
result = w
""",
        False,
        "w = compiled_step(i, x, w)",
    ),
    "batches drawn and sliced on the host": (
        """
rng = np.random.default_rng(0)
def update(w, batch):
    return w - 0.1 * jax.grad(loss_of)(w, batch)  #eager
for i in range(3):
    w = update(w, np.asarray(x)[i : i + 2] + rng.random())
result = w
""",
        False,
        "compiled_update = jax.jit(update)",
    ),
    "an epoch's function, which must not compile at each call": (
        """
slope_of = jax.grad(loss_of)
def epoch(w):
    print("epoch")
    for i in range(2):
        w = w - 0.1 * slope_of(w, x)  #eager
    return w
for _ in range(2):
    w = epoch(w)
result = w
""",
        False,
        "compiled_slope_of = jax.jit(slope_of)",
    ),
    "nnx": (
        """
import optax
from flax import nnx
model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
for i in range(3):
    slopes = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)  #eager
    optimiser.update(model, slopes)  #eager
result = model.kernel[...]
""",
        False,
        "nnx.jit\n",
    ),
    "equinox": (
        """
import equinox as eqx
model = eqx.nn.MLP(4, 1, 4, 1, key=jax.random.key(0))
for i in range(3):
    slopes = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x + i) ** 2))(model)  #eager
    model = eqx.apply_updates(model, jax.tree.map(lambda slope: -0.1 * slope, slopes))  #eager
result = model.layers[0].weight
""",
        False,
        "compiled_step(x, jnp.asarray(i), model)",
    ),
    "equinox with a rate that changes": (
        """
import equinox as eqx
model = eqx.nn.Linear(4, 1, key=jax.random.key(0))
for i in range(3):
    rate = min(0.1, 1 / (1 + i))
    print(rate)
    slopes = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)  #eager
    model = eqx.apply_updates(model, jax.tree.map(lambda slope: -rate * slope, slopes))  #eager
result = model.weight
""",
        False,
        "jnp.asarray(rate)",
    ),
}
# One trace would keep the first number, rate or line of output for good.
UNTRACEABLE = {
    "a number drawn on the host": ("return loss_of(w, x) * np.random.random()", "pass"),
    "a global that the loop changes": ("return loss_of(w, x) * rate", "rate /= 2"),
    "a file that is read": ("return loss_of(w + jnp.load('shift.npy'), x)", "pass"),
    "a print": ("print(w); return loss_of(w, x)", "pass"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_step_gives_the_same_results(name, tmp_path):
    source, is_safe, part = PROGRAMS[name]
    if name in ("nnx", "equinox"):
        pytest.importorskip({"nnx": "flax.nnx"}.get(name, name), exc_type=ImportError)
    path = write(tmp_path, DATA + source)
    case = slow_case(path)
    proposal = proposals(case, "jit")[0]
    fixed = edited(case, proposal.variants[0])
    assert (proposal.safe, part in fixed.decode()) == (is_safe, True), (
        proposal.variants[0].message,
        fixed.decode(),
    )
    assert_same(run(fixed)["result"], run(path.read_bytes())["result"])


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_one_trace_would_freeze_gets_only_advice(name, tmp_path):
    body, change = UNTRACEABLE[name]
    source = f"rate = 1.0\ndef step(w):\n    {body}\nfor i in range(3):\n    loss = step(w)\n    {change}\n"
    (proposal,) = proposals(slow_case(write(tmp_path, DATA + source)), "jit")
    assert not proposal.is_edit


@pytest.mark.parametrize(
    "caller",
    [
        "for task in range(3):\n    target = jnp.full(4, task)\n    train()",
        "def solve(task):\n    global target\n    target = jnp.full(4, task)\n    train()\nsolve(1)",
        "import __main__\ntarget = jnp.ones(4)\ntrain()\n__main__.target = jnp.zeros(4)\ntrain()",
    ],
    ids=["in a loop", "in a function", "through its module"],
)
def test_a_variable_with_one_assignment_may_still_change(caller, tmp_path):
    source = "def step(w):\n    return w - 0.1 * (w - target)  #eager\n"
    source += f"def train():\n    w = jnp.zeros(4)\n    for i in range(3):\n        w = step(w)\n{caller}\n"
    found = proposals(slow_case(write(tmp_path, source)), "jit")
    assert found
    assert not any(proposal.safe for proposal in found)


def test_a_step_that_is_jitted_already_is_left_alone(tmp_path):
    source = "step = jax.jit(lambda x: x + 1)\nfor i in range(3):\n    print(step(jnp.float32(i)))  #eager\n"
    assert not any(each.is_edit for each in proposals(slow_case(write(tmp_path, source)), "jit"))
