"""The trips of compiled loops, against what the same loops really do."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxplace._compile import hlo
from jaxplace._cost import ranges, schedule, timing
from jaxplace._cost.trips import GivenTrips
from jaxplace._hardware.chips import parse

from support import command, fit

X = jnp.ones((8, 8))
H100 = parse("h100")


def counted(keep_going, advance, start):
    """Return a function with a loop over a scalar and an array, which returns the trips that it made."""

    def function(x):
        def body(state):
            return advance(state[0]), jnp.tanh(state[1] @ x), state[2] + 1

        return lax.while_loop(lambda state: keep_going(*state[:2]), body, (start, x, 0))[1:]

    return function


def loops_of(function, *given, x=X):
    found = schedule.of(hlo.read(jax.jit(function).lower(x).compile().as_text()), given=given)
    entries = [entry for block in found.blocks for entry in block if entry.trips != 1]
    return found, [(entry.trips, entry.may_stop_early) for entry in entries]


@pytest.mark.parametrize(
    "function",
    [
        counted(lambda t, _: t < 1, lambda t: jnp.minimum(t + 0.003, 1), 0.0),
        counted(lambda scale, _: scale > 1e-3, lambda scale: 0.9 * scale, 5.0),
        counted(lambda n, _: n != 1, lambda n: jnp.where(n % 2 == 0, n // 2, 3 * n + 1), 27),
    ],
    ids=["a fixed step", "a schedule", "integers"],
)
def test_a_loop_that_only_its_scalars_decide_has_its_real_trips(function):
    assert loops_of(function)[1] == [(int(function(X)[1]), False)]


@pytest.mark.parametrize("bound", [100, 10**8])
def test_a_loop_that_may_converge_is_timed_at_its_bound_with_a_range_down_to_one_trip(bound):
    found, loops = loops_of(counted(lambda i, x: (x.max() > 0.5) & (i < bound), lambda i: i + 1, 0))
    assert loops == [(bound, True)]
    predicted = timing.predict(found, H100)
    assert not predicted.is_floor
    assert ranges.of(predicted.parts, H100.chip, False)[0] < 2 / bound


def test_a_value_that_changes_only_later_is_no_constant():
    def growing(x):
        def body(i, state):
            return (i + 1) // 10, lax.fori_loop(0, state[0], lambda _, y: jnp.tanh(y @ x), state[1])

        return lax.fori_loop(0, 100, body, (0, x))

    assert (None, False) in loops_of(growing)[1]


def test_the_range_allows_for_a_slow_branch_that_is_seldom_taken():
    def evaluating(x):
        def body(i, y):
            return lax.cond(i % 1000 == 0, lambda y: y @ y, lambda y: y, y)

        return lax.fori_loop(0, 1000, body, x)

    predicted = timing.predict(loops_of(evaluating, x=jax.ShapeDtypeStruct((8192, 8192), "float32"))[0], H100)
    assert ranges.of(predicted.parts, H100.chip, False)[0] < 0.2


def test_the_bound_of_jaxs_own_solver_is_found_also_under_vmap():
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda v: X @ v + v, b, maxiter=70)[0]

    assert loops_of(solve, x=X[0])[1] == loops_of(jax.vmap(solve))[1] == [(70, True)]


def test_given_trips_are_for_loops_that_are_not_known():
    endless = counted(lambda _, x: x.max() > 0.5, lambda i: i + 1, 0)
    bounded = counted(lambda i, x: (x.max() > 0.5) & (i < 30), lambda i: i + 1, 0)
    known = counted(lambda scale, _: scale > 1, lambda scale: scale / 2, 8.0)
    assert loops_of(endless)[1] == [(None, False)]
    assert [loops_of(each, GivenTrips(50))[1] for each in (endless, bounded, known)] == [
        [(trips, False)] for trips in (50, 30, 3)
    ]
    assert loops_of(endless, GivenTrips(50, "other.py", 1))[1] == [(None, False)]


def test_the_cpus_loop_for_random_bits_is_one_kernel():
    assert loops_of(lambda x: x + jax.random.normal(jax.random.key(0), x.shape))[1] == []
    assert loops_of(lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ x), x))[1] == [(5, False)]


POWER_METHOD = """
import jax, jax.numpy as jnp
@jax.jit
def largest(x):
    return jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x)
x = jnp.ones((4096, 4096))
for _ in range(5):
    x = largest(x)
"""


@pytest.mark.integration
def test_fit_takes_the_trips_of_a_line(script):
    program = script(POWER_METHOD.lstrip())
    _, result = fit(program, flags=["--trips", "7", "--trips", f"{program.name}:4=40"])
    assert result["calls"][0]["loops"][0]["trips"] == 40
    assert result["step_flops"] == 40 * 2 * 4096**3
    assert "such as 40" in command("fit", "--as", "h100", "--trips", "many", program, check=False).stderr
