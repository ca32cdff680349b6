import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace import asserts
from jaxplace._checks.comparison import compare

X = np.array([1.0, 2.0, 3.0, np.nan], np.float32)
CASES = {
    "equal": ((2,), "expected 1.0 == 2", 0, 3),
    "not_equal": ((2,), "expected 2.0 != 2", 1, 1),
    "less": ((2,), "expected 2.0 < 2", 1, 3),
    "less_equal": ((2,), "expected 3.0 <= 2", 2, 2),
    "greater": ((2,), "expected 1.0 > 2", 0, 3),
    "greater_equal": ((2,), "expected 1.0 >= 2", 0, 2),
    "close": ((1.000001,), "expected 2.0 to be close to 1.000001 (rtol=1e-05, atol=1e-08)", 1, 3),
    "in_range": ((1, 2), "expected 1 <= 3.0 <= 2", 2, 2),
    "finite": ((), "expected a finite value, got nan", 3, 1),
}
RUNNERS = {"numpy": lambda f: f(X), "eager": lambda f: f(jnp.asarray(X)), "jit": lambda f: jaxplace.jit(f)(X)}


def test_every_assertion_has_a_case():
    assert sorted(CASES) == asserts.__all__


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", CASES)
def test_a_failure_gives_the_leaf_index_values_and_count(name, runner, failure):
    others, message, index, count = CASES[name]
    text = failure(RUNNERS[runner], lambda x: getattr(asserts, name)({"{a}": [x]}, *others))
    assert text.startswith(f"{__file__}:")
    assert f"check failed: leaf ['{{a}}'][0]: {message}\n" in text
    assert text.endswith(f"first at index [{index}]; {count} of 4 elements failed")


def test_what_holds_passes(failure):
    def run(x):
        asserts.equal(x, x), asserts.not_equal(x, 0), asserts.less(0, x), asserts.less_equal(x, x)
        asserts.greater(x, 0), asserts.greater_equal(x, x), asserts.in_range(x, 1, 3), asserts.finite(x)
        asserts.close(x, {"a": x["a"] + 0.01, "b": 3}, atol=0.02)

    assert failure(jaxplace.jit(run), {"a": X[:3], "b": (3, 3.0)}) is None


def test_leaves_are_paired_and_broadcast(failure):
    x, limits = {"a": jnp.zeros(2), "b": jnp.arange(6).reshape(2, 3)}, {"a": 1, "b": jnp.array([9, 4, 9])}
    assert "leaf ['b']: expected 4 < 4\n  first at index [1, 1]; 1 of 6" in failure(asserts.less, x, limits)


def test_a_bound_beyond_a_narrow_dtype_does_not_wrap(failure):
    pixels = jnp.array([0, 255], jnp.uint8)
    assert not (pixels < 256).any()
    assert failure(asserts.less, pixels, 256) is None
    assert "expected 255 == -1" in failure(asserts.equal, pixels[1], -1)


def test_finite_takes_a_whole_training_state(failure):
    state = {"key": jax.random.key(0), "name": "mlp", "step": 3, "w": jnp.ones(2, jnp.bfloat16)}
    assert failure(asserts.finite, state) is None
    assert "leaf ['w']" in failure(asserts.finite, state | {"w": state["w"] / 0})


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: asserts.finite(None), ValueError, "nothing to check"),
        (lambda: asserts.finite(object()), ValueError, "nothing to check"),
        (lambda: asserts.equal({"a": X}, None), ValueError, "nothing to check"),
        (lambda: asserts.equal({"a": X}, {"b": X}), ValueError, "same structure"),
        (lambda: asserts.equal(X, [1, 2, 3, 4]), ValueError, "make a list of numbers into an array"),
        (lambda: asserts.equal(X, "x"), TypeError, "y holds a str"),
        (lambda: asserts.equal(X, X[:3]), ValueError, "broadcast"),
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


INTEGERS = [
    -(2**40),
    -(2**31),
    -129,
    -1,
    0,
    1,
    255,
    256,
    2**24 + 1,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63,
    10**30,
]
FLOATS = [-math.inf, -1.5, 0.5, 255.5, 2.0**24, 2.0**31, 2.0**32, 2.0**200, math.inf, math.nan]
DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "float16", "float32"]


def held_by(dtype):
    """Return the values that `dtype` holds exactly, repeated to one length so that less is compiled."""
    with np.errstate(all="ignore"):
        cast = {
            v: np.array(v, float if abs(v) >= 2**64 else None).astype(dtype).item() for v in INTEGERS + FLOATS
        }
    exact = np.array([held for v, held in cast.items() if held == v or held != held], dtype)
    return np.resize(exact, len(cast))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_mix_of_types_compares_as_python_compares_the_values(dtype):
    values = held_by(dtype)[:, None]
    scalars = INTEGERS + FLOATS
    arrays = [held_by(other) for other in [*DTYPES, "int64", "uint64", *["float64"] * ("float" not in dtype)]]
    operators = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]

    def everything(operators, x, on_device):
        others = [*scalars, *arrays, *on_device]
        return [(compare(op, x, y), compare(op, y, x)) for y in others for op in operators]

    def in_python(operators):
        x = values.astype(object)
        others = [np.array(y, object) for y in [*scalars, *arrays, *arrays[: len(DTYPES)]]]
        with np.errstate(invalid="ignore"):
            return [(op(x, y), op(y, x)) for y in others for op in operators]

    np.testing.assert_equal(everything(operators, values, arrays[: len(DTYPES)]), in_python(operators))
    # Each comparison under `jit` is compiled. In both orders, `<=` tells less, equal and greater apart.
    jitted = jax.jit(everything, static_argnums=0)((operator.le,), values, arrays[: len(DTYPES)])
    np.testing.assert_equal(jax.device_get(jitted), in_python([operator.le]))


def test_asserts_compare_by_value_and_a_decimal_means_what_it_does_in_an_array(failure):
    unsigned = jnp.ones(2, jnp.uint32)
    assert "expected 1 < -1" in failure(jaxplace.asserts.less, unsigned, -1)
    assert failure(jaxplace.asserts.close, unsigned - 2, -1)
    assert failure(jaxplace.asserts.in_range, unsigned, -1, 2**40) is None
    assert failure(jaxplace.asserts.equal, jnp.float32(0.1), 0.1) is None
    assert failure(jaxplace.asserts.equal, jnp.float32(0.1), np.float64(0.1)) is None
    assert failure(jaxplace.asserts.greater, jnp.float16(0), -1e-30) is None
