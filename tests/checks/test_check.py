"""What `check` accepts, and what its error says."""

import inspect
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jaxplace
from jaxplace import check


def positive(x):
    check(x > 0, "{x} is not positive", x=x)
    return x


LINE = f"{__file__}:{inspect.getsourcelines(positive)[1] + 1}"
RUNNERS = {"eager": lambda f: f, "jaxplace.jit": jaxplace.jit}


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_the_error_gives_the_line_call_iteration_lane_and_index(compiler, failure):
    @compiler
    def step(xs):
        return lax.scan(lambda _, x: (None, jax.vmap(positive)(x)), None, xs)[1]

    good = np.ones((5, 4, 3), np.float32)
    bad = good.copy()
    bad[3, 2, 1], bad[3, 3, 0], bad[4, 0, 0] = -0.1, -2, -3
    step(good), step(good)
    assert failure(step, bad) == (
        f"{LINE}: check failed: -0.1 is not positive\n"
        "  in call 3 of step(), scan iteration 3, vmap lane 2\n"
        "  first at index [1]; 2 of 12 elements failed"
    )


def test_positions_in_nested_loops_and_lanes(failure):
    def count_down(x):
        return lax.while_loop(lambda x: x > -3, lambda x: positive(x) - 1, x)

    def backwards(xs):
        return lax.scan(lambda _, x: (None, count_down(x)), None, xs, reverse=True, unroll=2)[1]

    assert "in scan iteration 1, while_loop iteration 2" in failure(backwards, jnp.array([1, 2, -5]))
    grid = jnp.ones((2, 3)).at[1, 2].set(0)
    assert "in vmap lane (2, 1)\n  1 of 6 lanes failed" in failure(jax.vmap(jax.vmap(positive), 1), grid)


def test_the_first_of_many_leaves_is_the_one_reported(failure):
    leaves = [np.ones(3) * (np.nan if i in (17, 30) else 1) for i in range(40)]
    assert "leaf [17]" in failure(jaxplace.jit(jaxplace.asserts.finite), leaves)


def test_the_first_failure_of_a_program_is_the_one_reported(failure):
    @jaxplace.jit
    def three(x):
        check(x > 0, "first")
        check(x > 1, "second {x}", x=x)
        check(x > 2, "third")

    assert "second 1" in failure(three, 1)


@pytest.mark.parametrize("runner", RUNNERS)
def test_values_keep_their_dtypes(runner, failure):
    with jax.enable_x64():
        values = {
            "16777217": jnp.int32(2**24 + 1),
            "4294967295": jnp.uint32(2**32 - 1),
            "-1099511627777": jnp.int64(-(2**40) - 1),
            "-7": jnp.int8(-7),
            "-3": jnp.array(-3, jnp.int4),
            "0.1": jnp.float32(0.1),
            "0.30000000000000004": jnp.float64(0.1 + 0.2),
            "1.5": jnp.bfloat16(1.5),
            "-inf": jnp.float16(-np.inf),
            "(1+2j)": jnp.complex64(1 + 2j),
            "(3-0.1j)": jnp.complex128(3 - 0.1j),
            "True": jnp.bool_(True),
            "[[1 2]\n [3 4]]": jnp.array([[1, 2], [3, 4]]),
            "[]": jnp.zeros(0),
            "float32[10, 100]": jnp.zeros((10, 100), jnp.float32),
            "[0 7]": jax.random.key(7),
        }
        named = {f"v{i}": value for i, value in enumerate(values.values())}
        message = "; ".join(f"{{{name}}}" for name in named)
        text = failure(RUNNERS[runner](lambda named: check(False, message, **named)), named)
    assert f"check failed: {'; '.join(values)}" in text


@pytest.mark.parametrize("runner", RUNNERS)
def test_formats_host_values_and_unmentioned_values(runner, failure):
    history = [1]

    def run(x):
        ids = np.array([2**40, 2**41])
        message = "{{{x:.{digits}f}}} of {id} {name!r} {history} {pair[1]} {pair:.1f}"
        values = {
            "id": ids,
            "name": "{w}",
            "history": history,
            "pair": jnp.array([0.25, 0.5, 1]),
            "digits": 2,
        }
        check(x > 0, message, x=x, total=x.sum(), **values)
        history.append(2)

    text = failure(RUNNERS[runner](run), jnp.array([1.0, -3.0]))
    assert "{-3.00} of 2199023255552 '{w}' [1] 0.5 [0.2 0.5 1.0] [total=-2.0]" in text


def test_a_whole_value_is_that_of_the_failing_lane(failure):
    def sums_to_one(row):
        check(row.sum() == 1, "{row} from {n}", row=row, n=jnp.int32(7))

    assert "[1 2] from 7" in failure(jax.vmap(sums_to_one), jnp.array([[1, 0], [1, 2], [5, 5]]))


@pytest.mark.parametrize("shape", [(7, 5), (3, 40, 50)])
def test_the_first_bad_index_is_numpys(shape, failure):
    step, generator = jaxplace.jit(positive), np.random.default_rng(0)
    for _ in range(10):
        x = generator.integers(-1, 8, shape) * 2 + 1
        x.flat[-1] = -5
        bad = np.argwhere(x < 0)
        text = failure(step, x)
        assert f": {x[tuple(bad[0])]} is not" in text
        assert f"index {bad[0].tolist()}; {len(bad):,} of {x.size:,} elements" in text
    assert failure(step, np.ones(shape, int)) is None


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_empty_predicate_holds(runner, failure):
    assert failure(RUNNERS[runner](positive), jnp.zeros((0, 3))) is None


def test_a_python_false_fails_only_where_it_is_reached(failure):
    step = jaxplace.jit(lambda x: lax.cond(x > 0, lambda: check(False, "unreachable"), lambda: None))
    assert failure(step, 0) is None
    assert "unreachable" in failure(step, 1)
    assert "index [1]; 1 of 2" in failure(check, np.array([True, False]), "on the host")


def test_a_check_in_a_backward_rule(failure):
    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, cotangent: (positive(cotangent),))
    gradient = jaxplace.jit(
        jax.grad(lambda xs: lax.scan(lambda c, x: (c + watched(x) * x, None), 0.0, xs)[0])
    )
    assert failure(gradient, jnp.array([1.0, 2.0])) is None
    assert "-2.0 is not positive" in failure(gradient, jnp.array([1.0, -2.0]))


def test_a_backward_rule_is_masked_with_its_function(failure):
    watched = jax.custom_vjp(lambda x, n: (positive(x), n))
    watched.defvjp(lambda x, n: ((x, n), x), lambda x, cotangents: (positive(x) * cotangents[0], None))
    lanes = jax.vmap(lambda x: lax.cond(x > -5, lambda x: watched(x, 3)[0], lambda x: x, x))
    gradient = jaxplace.jit(jax.grad(lambda xs: lanes(xs).sum()))
    assert gradient(jnp.array([2.0, -9.0])).tolist() == [2.0, 1.0]
    assert "-1.0 is not positive" in failure(gradient, jnp.array([2.0, -1.0]))


def test_other_primitives_that_call_a_function(failure):
    solve = jaxplace.jit(lambda b: lax.custom_linear_solve(lambda x: x, b, lambda _, b: positive(b)))
    one_by_one = jaxplace.jit(jax.custom_batching.sequential_vmap(positive))
    for function in solve, one_by_one:
        assert failure(function, 1.0) is None
        assert "-1.0 is not positive" in failure(function, -1.0)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: check(x, "m"), TypeError, "boolean predicate, not an array of float32"),
        (lambda x: check(1, "m"), TypeError, "boolean predicate, not int"),
        (lambda x: check([x > 0], "m"), TypeError, "boolean predicate, not list"),
        (lambda x: check(x > 0, x), TypeError, "takes a message"),
        (lambda x: check(x > 0, "{x} {n}", x=x), ValueError, "has no value for {n}"),
        (lambda x: check(True, "{}"), ValueError, "has no value for {}"),
        (lambda x: check(x > 0, "a { b"), ValueError, "Write a literal brace twice"),
        (lambda x: check(x > 0, "{x:d}", x=x), ValueError, "cannot format {x}"),
        (lambda x: check(x > 0, "{x}", x={"a": x}), TypeError, "a dict of arrays"),
    ],
)
def test_bad_input_is_an_error_even_when_the_check_holds(runner, call, kind, words):
    with pytest.raises(kind, match=re.escape(words)):
        RUNNERS[runner](call)(jnp.float32(1))


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_a_transform_that_cannot_carry_a_check_says_so(compiler):
    def kernel(x, out):
        out[...] = positive(x[...])

    x = jnp.ones(8)
    with pytest.raises(NotImplementedError, match=f"{re.escape(LINE)} cannot be carried through"):
        compiler(pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True))(x)
    with pytest.raises(NotImplementedError, match=r"jax\.export.*enable_checks"):
        jax.export.export(compiler(positive))(x)


def test_a_check_of_a_tangent_is_refused_in_reverse_mode(failure):
    watched = jax.custom_jvp(lambda x: x)
    watched.defjvp(lambda primals, tangents: (primals[0], positive(tangents[0])))
    assert "-1.0 is not positive" in failure(jax.jvp, watched, (1.0,), (jnp.float32(-1),))
    with pytest.raises(NotImplementedError, match="reads a tangent"):
        jax.grad(watched)(1.0)


def test_a_librarys_check_is_reported_at_the_librarys_line(script, failure):
    library = script("import jaxplace\njaxplace.check(False, message='no')", "site-packages/library.py")
    assert failure(runpy.run_path, str(library)) == f"{library}:2: check failed: no"
