"""`jaxplace fit`, with whichever compiler is installed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import command, fit, flax_nnx, has_cuda_compiler, marked_lines, python

GIB = 2**30
LOOP = """
import sys, jax, jax.numpy as jnp
step = jax.jit(lambda state: ({"params": state["params"] * 0.9}, jnp.ones(())), donate_argnums=0)
evaluate = jax.jit(lambda state: state["params"].max())
state = {"params": jnp.ones((int(sys.argv[1]), 2**14, 2**14))}
while True:
    state, loss = step(state)
"""


def messages(result):
    return " ".join(remark["message"] for remark in result["assumptions"])


@pytest.mark.integration
def test_an_endless_program_ends_and_gets_a_verdict_for_each_hardware(script):
    process, result = fit(script(LOOP), "40", hardware="h100, T4")
    small = json.loads(process.stdout)["results"][1]
    assert (process.returncode, result["fits"], small["fits"], small["hardware"]) == (1, True, False, "t4x1")
    assert result["peak_bytes"] // GIB == small["peak_bytes"] // GIB == 40
    assert (result["holders"][0]["name"], result["holders"][0]["bytes"]) == ("state['params']", 40 * GIB)
    assert (small["line"], result["programs"][0]["argument_bytes"]) == (4, 40 * GIB)
    assert [(loop["line"], loop["length"]) for loop in result["loops"]] == [(5, None)]
    assert [r["line"] for r in result["unsized"] if "never called" in r["message"]] == [3]
    assert any("x1 allows" in advice for advice in small["advice"])
    assert ("CPU compiler's, and rough" in messages(result)) == (not has_cuda_compiler())
    assert result["compiler"] == ("cuda" if has_cuda_compiler() else "cpu")


ONE_DEVICE = """
import sys, jax, jax.numpy as jnp
step = jax.jit(lambda x: x @ x, donate_argnums=0)
x = jnp.ones((2**15, 2**15), "bfloat16")
for number in range(10_000):
    x = step(x)
    assert number < int(sys.argv[1]) - 1
"""


def test_idle_devices_come_under_the_headline_with_the_cost_without_them(script):
    finding = command("fit", "--as", "h100x8", script(ONE_DEVICE), 10**6).stdout.split("\n\n")[1]
    assert finding.splitlines()[0].endswith("program.py:5  idle-devices")
    costs = re.search(r"costs \$([\d.]+) on h100x1, in place of \$([\d.]+)\.", " ".join(finding.split()))
    assert float(costs[2]) / float(costs[1]) == pytest.approx(8, rel=0.02)


@pytest.mark.integration
def test_an_unfinished_run_keeps_its_times_unless_it_had_hardly_begun(script):
    _, late = fit(script(ONE_DEVICE), 1000, flags=["--total-steps", 10**6])
    assert (late["fits"], late["run_seconds"]) == (None, None)
    assert late["seconds_so_far"] == pytest.approx(1000 * late["step_seconds"], rel=0.01)
    assert late["cost_so_far"] == pytest.approx(1000 * late["step_cost"], rel=0.01)
    text = command("fit", "--as", "h100", script(ONE_DEVICE), 1000, check=False).stdout
    assert all(words in text for words in ("A step takes", "The part that ran takes", "At the peak"))
    early = script("import jax\nx = jax.numpy.ones(3)\nraise KeyError")
    text = command("fit", "--as", "h100x8", early, check=False).stdout
    assert "raised KeyError" in text
    assert not any(words in text for words in ("peak", "takes", "idle"))


REPLICATED = """
import jax, jax.numpy as jnp
mesh = jax.sharding.Mesh(jax.devices(), "x")
rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
params = jax.jit(lambda: jnp.ones((2**16, 2**15)), out_shardings=rows)()
opt_state = jax.jit(lambda: [jnp.ones((2**16, 2**15))] * 2, out_shardings=whole)()
step = jax.jit(lambda params, opt_state: (params + 1, [m + 1 for m in opt_state]))
while True:
    params, opt_state = step(params, opt_state)
"""


@pytest.mark.integration
def test_an_array_is_listed_once_and_a_saving_is_advised_once(script):
    text = command("fit", "--as", "t4x4", script(REPLICATED), check=False).stdout
    peak, advice = text.split("\n\n")[1:3]
    assert [row.split()[:2] for row in peak.splitlines() if "optimiser state" in row] == [["16.0", "GiB"]]
    assert advice.count("Shard `opt_state`") == 1


@pytest.mark.integration
def test_largest_and_the_text_report(script):
    arguments = ["--as", "h100,h200", "--largest", "1..200", "--steps", "2", script(LOOP), "{}"]
    result = command("fit", *arguments, env={"XLA_CLIENT_MEM_FRACTION": "0.75"})
    assert [row.split()[1] for row in result.stdout.splitlines()[:3]] == ["largest", "59", "104"]
    assert "The largest that fits is 59" in result.stdout
    assert "1.0 GiB more each time the number goes up" in " ".join(result.stdout.split())
    assert "for its first 2 steps" in result.stdout
    assert "top of the range" not in result.stdout
    assert result.stderr.count("trying") <= 10


@pytest.mark.integration
def test_a_search_says_when_its_range_was_too_short_or_it_could_not_tell(script):
    def search(source):
        result = command(
            "fit", "--as", "h100", "--largest", "1..2", "--steps", "2", script(source), "{}", check=False
        )
        return result.returncode, " ".join(result.stdout.split())

    status, shown = search(LOOP)
    assert (status, "2. That is the top of the range" in shown) == (0, True)
    status, shown = search("raise KeyError")
    assert (status, "could not tell" in shown, "KeyError" in shown) == (2, True, True)


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (
            "import jax\nstep = jax.jit(lambda x: x)\njax.numpy.ones(2**20)\nraise SystemExit(0)",
            "never called",
        ),
        ("import jax\njax.numpy.ones(2**20)\n1 / 0", "raised ZeroDivisionError at program.py:3"),
        ("print('usage')", "never used the accelerator"),
        (
            "import jax\nloss = float(jax.numpy.ones(2**32).sum())\nif loss < 0.1: jax.numpy.ones(2**33)",
            "value made up",
        ),
    ],
)
def test_without_real_work_it_cannot_tell(script, source, says):
    process, result = fit(script(source))
    assert (process.returncode, result["fits"]) == (2, None)
    assert says in result["reason"]


@pytest.mark.parametrize(
    ("setting", "weights", "fits"),
    [
        ("", "1.0", True),
        pytest.param("", "jax.numpy.ones(1024)", None, marks=pytest.mark.integration),
        pytest.param(
            "jax.config.update('jax_platform_name', 'cpu')", "1.0", None, marks=pytest.mark.integration
        ),
    ],
)
def test_work_on_the_cpu_fits_if_the_program_committed_all_of_it_there(script, setting, weights, fits):
    source = f"""
        import jax, numpy as np
        {setting}
        orbit = jax.jit(lambda x, w: jax.lax.scan(lambda x, _: (x * w, x), x, length=9)[1])
        for _ in range(3):
            orbit(jax.device_put(np.ones(1024, "f4"), jax.devices("cpu")[0]), {weights})
    """
    _, result = fit(script(source))
    assert (result["fits"], result["run_seconds"]) == (fits, None)
    assert any("runs on the CPU, where `x`" in gap["message"] for gap in result["unsized"]) == bool(fits)


@pytest.mark.integration
def test_a_leak_is_not_said_to_fit_and_a_loop_over_layers_is_no_step(script):
    _, result = fit(
        script(LOOP.replace("2**14", "2**10") + "    sys.path.append(jnp.ones(2**20) * loss)"), "1"
    )
    assert (result["fits"], result["findings"][0]["rule"]) == (None, "growing-memory")
    layers = """
        import jax, jax.numpy as jnp
        layer, x = jax.jit(lambda w, x: x @ w), jnp.ones(1024)
        for weights in [jnp.ones((1024, 1024)) for _ in range(40)]:
            x = layer(weights, x)
        jnp.ones((128, 2**14, 2**14))
    """
    assert fit(script(layers))[1]["fits"] is False


def test_a_dry_run_covers_what_jax_can_do():
    program = Path(__file__).parent / "programs/features.py"
    process, result = fit(program, hardware="h100x4")
    assert (process.returncode, result["fits"]) == (0, True), process.stderr
    made_up = {r["line"] for r in result["assumptions"] if "never computed" in r["message"]}
    assert made_up == {line for _, line, _ in marked_lines(program)}
    assert int(process.stderr.split("host KiB")[1].split()[0]) < 2**20
    (attention,) = [program for program in result["programs"] if program["name"] == "attention_loss"]
    assert attention["temporary_bytes"] < GIB, "the scores alone would be 128 GiB"
    assert all(words in messages(result) for words in ("Pallas", "distributed.initialize", "fused kernel"))
    assert "rough, because it" not in messages(result)


def test_a_donation_that_cannot_be_used_is_held_and_then_deleted_as_plain_jax_does(script):
    source = """
        import jax, jax.numpy as jnp
        weights = jnp.ones((2048, 2048))
        half = jax.jit(lambda x: x.astype(jnp.bfloat16), donate_argnums=0)(weights)
        print("deleted:", weights.is_deleted())
    """
    plain = python(script(source), env={"JAX_PLATFORMS": "cpu"})
    dry, result = fit(script(source))
    assert re.findall(r"deleted: \w+", dry.stderr) == plain.stdout.splitlines() != []
    assert result["peak_bytes"] >> 20 == 16 + 8


def peaks(output):
    return [int(nbytes) for nbytes in re.findall(r"^peak (\d+)", output, re.MULTILINE)]


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param((0, 1), id="few"),
        pytest.param(range(2, 12), id="many", marks=pytest.mark.integration),
        pytest.param(range(12, 18), id="for a GPU", marks=pytest.mark.compilers),
    ],
)
def test_a_dry_run_has_the_peak_of_the_buffers_that_plain_jax_holds(seeds, tmp_path):
    program = shutil.copy(Path(__file__).parent / "programs/random_operations.py", tmp_path)
    plain = python(program, "buffers", *seeds, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    real = command("run", "--as", "h100x2", program, "watch", *seeds, cwd=tmp_path)
    dry, result = fit(program, "watch", *seeds, hardware="h100x2")
    held = peaks(plain.stdout)
    sized = peaks(dry.stderr)
    assert len(held) == len(seeds)
    assert sized[::2] == held[::2]
    # Odd seeds also need temporaries, which plain JAX does not show. A run that computes must agree on them.
    assert all(peak >= least for peak, least in zip(sized[1::2], held[1::2], strict=True))
    assert sized == peaks(real.stdout)
    assert result["peak_bytes"] == max(sized)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["nnx_orbax", "linen_grain", "equinox_mlp", "keras_fit"])
def test_a_librarys_program_gets_a_verdict_at_a_size_that_could_not_be_allocated(name, tmp_path):
    if "nnx" in name:
        flax_nnx()
    process, result = fit(Path(__file__).parent / f"programs/{name}.py", hardware="h100x8", cwd=tmp_path)
    assert result["fits"] is not None, process.stderr
    assert result["peak_bytes"] * (8 if name in ("nnx_orbax", "keras_fit") else 1) > 40 * GIB
    assert any(holder["group"] == "parameters" for holder in result["holders"])
    assert not any(tmp_path.iterdir())
