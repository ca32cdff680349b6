import jax
import pytest

import jaxplace


def test_estimate_gives_the_seconds_of_a_call():
    square = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    fast, slow = (
        jaxplace.estimate(lambda x: x @ x, square, hardware=name).seconds for name in ("h100", "l4")
    )
    assert 1 < fast / (2 * 8192**3 / 989e12) < 3
    assert slow > 5 * fast
    assert jaxplace.estimate(lambda x: x @ x, square).seconds is None, "the stand-in is no known hardware"

    def until_large(x):
        return jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x)

    assert jaxplace.estimate(until_large, square, hardware="h100").seconds is None


@pytest.mark.compilers
def test_a_fully_sharded_step_is_slower_over_pcie_than_its_arithmetic_explains():
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((4,), ("x",)), jax.P("x"))
    weights, batch = (jax.ShapeDtypeStruct((n, 8192), "bfloat16", sharding=rows) for n in (8192, 16384))
    product = jax.jit(lambda w, x: x @ w, out_shardings=rows)
    arithmetic = 2 * 4096 * 8192**2
    assert (
        jaxplace.estimate(product, weights, batch, hardware="rtx4090x4").seconds > 2.5 * arithmetic / 165e12
    )
    assert jaxplace.estimate(product, weights, batch, hardware="h100x4").seconds < 2.5 * arithmetic / 989e12
