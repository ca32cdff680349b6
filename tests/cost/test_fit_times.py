"""Times and costs, as `jaxplace fit` gives them."""

import json
import re

import pytest

from support import command, fit

SERVING = """
import sys, threading
import jax, jax.numpy as jnp, numpy as np
weights = jnp.ones((4, 8192, 8192), "bfloat16")

def forward(weights, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

prefill = jax.jit(lambda weights, prompt: forward(weights, prompt)[:, -1])
decode = jax.jit(lambda weights, x: forward(weights, x))
x = prefill(weights, jnp.ones((4, 1024, 8192), "bfloat16"))
for _ in range(int(sys.argv[1])):
    threading.Event().wait(float(sys.argv[2]))
    x = decode(weights, x)
"""

STALLED = """
import jax, jax.numpy as jnp
step = jax.jit(lambda x: jnp.tanh(x @ x), donate_argnums=0)
x = jnp.ones((8192, 8192), "bfloat16")
for _ in range(300):
    x = step(x)
    x.block_until_ready()
"""

BUSY = """
import sys, time
import jax, jax.numpy as jnp
step = jax.jit(lambda x: x @ x)
x = jnp.ones((2048, 2048), "bfloat16")
begun = time.time()
for _ in range(20):
    sum(range(10**6))
    x = step(x)
x.block_until_ready()
print(f"CLOCK {time.time() - begun:.1f}", file=sys.stderr)
"""

CHAIN = """
import jax, jax.numpy as jnp

def move(x, key):
    proposal, accept = jax.random.split(key)
    y = x + 0.1 * jax.random.normal(proposal, x.shape)
    return jnp.where(jnp.log(jax.random.uniform(accept)) < x @ x - y @ y, y, x), None

chain = jax.jit(lambda x, keys: jax.lax.scan(move, x, keys)[0])
x, keys = jnp.ones(10), jax.random.split(jax.random.key(0), 1000)
for _ in range(3):
    x = chain(x, keys)
"""

NARROW = """
import jax, jax.numpy as jnp
product = jax.jit(lambda a, b: jnp.matmul(a, b.T, preferred_element_type="bfloat16"))
a, b = jnp.ones((6400, 10240), "float8_e4m3fn"), jnp.ones((1536, 10240), "float8_e4m3fn")
for _ in range(5):
    product(a, b)
"""

SHARDED = """
import jax, jax.numpy as jnp
mesh = jax.sharding.Mesh(jax.devices(), "x")
rows, layers = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P(None, "x"))

def loss(weights, x):
    layer = lambda x, w: (jax.lax.with_sharding_constraint(jnp.tanh(x @ w), rows), None)
    return jax.lax.scan(layer, x, weights)[0].sum()

step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x), donate_argnums=0, out_shardings=layers)
weights = jnp.ones((8, 4096, 4096), "bfloat16", device=layers)
x = jnp.ones((24576, 4096), "bfloat16", device=rows)
for _ in range(1000):
    weights = step(weights, x)
"""


def test_prefill_and_decoding_get_their_own_times_and_the_run_its_cost(script):
    _, result = fit(script(SERVING), 5000, 0, flags=["--price", "h100=3.60"])
    calls = sorted(result["calls"], key=lambda call: call["line"])
    assert [call["count"] for call in calls] == [1, 5000]
    assert calls[0]["seconds"] > 4 * 2 * 4096 * 8192**2 / 989e12
    assert result["step_flops"] == pytest.approx(4 * 2 * 4 * 8192**2)
    assert result["step_seconds"] > 4 * 2 * 8192**2 / 3352e9
    assert sum(part["seconds"] for part in result["time"]) == pytest.approx(result["step_seconds"])
    assert result["run_seconds"] == pytest.approx(5000 * result["step_seconds"], rel=0.02)
    assert result["run_cost"] == pytest.approx(result["run_seconds"] / 1000)


@pytest.mark.integration
def test_a_slow_input_pipeline_is_noticed(script):
    answer = " ".join(command("fit", "--as", "h100", script(SERVING), 12, 0.1).stdout.split())
    assert "The input pipeline could not keep up" in answer
    assert "indicative" in answer


@pytest.mark.integration
def test_the_python_between_calls_is_in_a_step_but_not_in_the_programs_clock(script):
    process, result = fit(script(BUSY))
    assert "CLOCK 0.0" in process.stderr
    assert result["python_seconds"] > 0.9 * result["step_seconds"]


@pytest.mark.compilers
def test_a_small_program_with_a_long_loop_is_timed_from_the_gpus_kernels(script):
    _, result = fit(script(CHAIN), hardware="h200")
    # A trip of a small scan took 7 to 14 µs on an H200. The CPU's kernels would make it hundreds.
    assert 4e-6 < result["step_seconds"] / 1000 < 20e-6


@pytest.mark.compilers
def test_an_fp8_product_stays_in_8_bits(script):
    _, result = fit(script(NARROW), hardware="h200")
    assert result["step_seconds"] == pytest.approx(138e-6, rel=0.15)  # As measured on an H200.


@pytest.mark.integration
def test_a_stall_says_what_it_costs(script):
    _, result = fit(script(STALLED))
    (finding,) = result["findings"]
    assert finding["rule"] == "sync-in-loop"
    assert re.search(r"costs up to [\d.]+ (us|ms) a step, or \d+% of it", finding["message"])


@pytest.mark.compilers
def test_a_fully_sharded_step_waits_on_pcie_and_not_on_nvlink(script):
    process, _ = fit(script(SHARDED), hardware="rtx4090x4,h100x4")
    pcie, nvlink = (
        sum(part["seconds"] for part in result["time"] if part["link"] == link) / result["step_seconds"]
        for result, link in zip(json.loads(process.stdout)["results"], ("PCIe", "NVLink"), strict=True)
    )
    assert pcie > 0.35
    assert nvlink < pcie / 2.5


@pytest.mark.integration
def test_cheapest_goes_by_the_prices_given(script):
    flags = ["--cheapest", "--price", "h100=1000", "--price", "a100-80=1"]
    process, first = fit(script(SHARDED), flags=flags, hardware="h100,a100-80")
    results = json.loads(process.stdout)["results"]
    assert (process.returncode, first["hardware"], first["fits"]) == (0, "a100-80x1", True)
    assert [result["run_cost"] for result in results] == sorted(result["run_cost"] for result in results)
    assert min(results, key=lambda result: result["run_seconds"])["hardware"].startswith("h100")
