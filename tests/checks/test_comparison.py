"""Holds the table in docs/checks.md true, for jaxplace and for the other ways to assert."""

import contextlib
import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify

import jaxplace

from support import ROOT


def with_jaxplace(compiler):
    def positive(x):
        jaxplace.check(x > 0, "not positive")
        return x

    return positive, lambda f, x: (compiler(f)(x), jaxplace.flush())


def with_assert():
    def positive(x):
        assert x > 0, "not positive"
        return x

    return positive, lambda f, x: jax.jit(f)(x)


def with_checkify():
    def positive(x):
        checkify.check(x > 0, "not positive")
        return x

    return positive, lambda f, x: jax.jit(checkify.checkify(f))(x)[0].throw()


def with_chexify():
    def positive(x):
        chex.assert_trees_all_equal(x > 0, jnp.bool_(True), custom_message="not positive")
        return x

    return positive, lambda f, x: chex.chexify(jax.jit(f), async_check=False)(x)


def with_error_if():
    def run(f, x):
        try:
            jax.block_until_ready(eqx.filter_jit(f)(x))
        finally:
            with contextlib.suppress(Exception):
                jax.effects_barrier()

    return lambda x: eqx.error_if(x, x <= 0, "not positive"), run


TOOLS = {
    "`check`": with_jaxplace(jaxplace.jit),
    "`check`, `jax.jit`": with_jaxplace(jax.jit),
    "`assert`": with_assert(),
    "`checkify`": with_checkify(),
    "`chexify`": with_chexify(),
    "`error_if`": with_error_if(),
}


def scanned(positive, xs):
    return lax.scan(lambda total, x: (total + jnp.sin(positive(x)), None), 0.0, xs)[0]


def branch(positive, x):
    return lax.cond(x > -5, positive, lambda x: x, x)


def loop(positive, x):
    return lax.while_loop(lambda x: x > -5, lambda x: positive(x) - 100, x)


def with_custom_vjp(positive, x):
    custom = jax.custom_vjp(positive)
    custom.defvjp(lambda x: (positive(x), None), lambda _, cotangent: (cotangent,))
    return custom(x) ** 2


# Each takes two numbers. It must fail for (-1, 1). It must pass for (2, 1), and under vmap also for (2, -9),
# whose second lane does not reach the check.
CASES = {
    "`jit`": lambda positive, xs: positive(xs[0]),
    "result unused": lambda positive, xs: (positive(xs[0]), xs)[1],
    "`vmap`": lambda positive, xs: jax.vmap(positive)(xs),
    "`scan`": scanned,
    "`while_loop`": lambda positive, xs: loop(positive, xs[0]),
    "`cond`": lambda positive, xs: branch(positive, xs[0]),
    "`grad`": lambda positive, xs: jax.grad(lambda x: jnp.sin(positive(x)))(xs[0]),
    "`grad(remat)`": lambda positive, xs: jax.grad(jax.checkpoint(lambda x: jnp.sin(positive(x))))(xs[0]),
    "`grad(custom_vjp)`": lambda positive, xs: jax.grad(lambda x: with_custom_vjp(positive, x))(xs[0]),
    "`grad(scan)`": lambda positive, xs: jax.grad(lambda xs: scanned(positive, xs))(xs),
    "`vmap(cond)`": lambda positive, xs: jax.vmap(lambda x: branch(positive, x))(xs),
    "`vmap(while_loop)`": lambda positive, xs: jax.vmap(lambda x: loop(positive, x))(xs),
}


def verdict(tool, case):
    positive, run = TOOLS[tool]

    def function(xs):
        return CASES[case](positive, xs)

    def fires(*xs):
        try:
            run(function, jnp.array(xs))
        except Exception as error:
            if "not positive" in str(error) and not isinstance(error, jax.errors.JAXTypeError):
                return True
            raise
        return False

    try:
        if fires(2.0, -9.0 if case.startswith("`vmap(") else 1.0):
            return "false alarm"
        return "yes" if fires(-1.0, 1.0) else "missed"
    except (ValueError, TypeError, NotImplementedError):
        return "error"


def for_this_jax(cell):
    result, _, fixed_in = cell.partition(" before JAX ")
    return "yes" if fixed_in and jax.__version_info__ >= tuple(map(int, fixed_in.split("."))) else result


def documented():
    text = (ROOT / "docs" / "checks.md").read_text()
    table = re.search(r"^\| Under \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    (_, *tools), _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().split("\n")
    )
    return {tool: {row[0]: for_this_jax(row[column]) for row in rows} for column, tool in enumerate(tools, 1)}


@pytest.mark.parametrize("tool", TOOLS)
def test_the_table_of_what_works_is_true(tool, host, monkeypatch):
    # Chex warns at exit for as long as this list has anything in it.
    monkeypatch.setattr("chex._src.asserts_internal.CHEXIFY_STORAGE.wait_fns", [])
    with jax.default_device(host):  # A callback that raises can leave a real accelerator unusable.
        assert {case: verdict(tool, case) for case in CASES} == documented()[tool]
