"""`jaxplace fit` with XLA's own GPU and TPU compilers."""

import importlib.metadata
import json

import jax
import jaxlib
import pytest

import jaxplace
from jaxplace._hardware.chips import PRESETS
from jaxplace._runtime import plugins

from support import ROOT, command, fit, python

needs_libtpu = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="libtpu")),
    reason="libtpu is not installed, so the TPU compiler is NOT tested",
)
MIB, GIB = 2**20, 2**30
OFFLOADING = ROOT / "tests/hardware/programs/offloading.py"
PUBLISHED = {
    "scanned nothing": 37.5 * MIB,  # Of these three, the guide gives only the arguments and temporaries.
    "scanned activations": 26.75 * MIB,
    "scanned parameters": 5 * MIB,
    "adam nothing": 4.59 * GIB,
}
SQUARE = """
import sys, jax, jax.numpy as jnp
assert not sys.modules.get("libtpu")
step = jax.jit(lambda x: jax.lax.optimization_barrier(x @ x.T) @ x)
x = jnp.ones((int(sys.argv[1]), 128))
for _ in range(3):
    x = step(x)
"""


@pytest.mark.compilers
def test_the_readme_opens_with_the_answer():
    arguments = "fit --as h100x8 examples/decoder.py --size 8b --batch 64"
    readme, answer = (ROOT / "README.md").read_text(), command(*arguments.split(), cwd=ROOT).stdout
    assert f"$ jaxplace {arguments}\n" in readme
    assert "XLA's GPU compiler" in answer
    shown, given = (float(text.split("fits h100x8: ")[1].split()[0]) for text in (readme, answer))
    assert given == pytest.approx(shown, rel=0.1)  # Each release of XLA plans a little differently.


@pytest.mark.compilers
@pytest.mark.parametrize("platform", ["gpu", pytest.param("tpu", marks=needs_libtpu)])
def test_each_architecture_is_sized_by_its_own_compiler(script, platform):
    kinds = {chip.capability or chip.family: chip for chip in PRESETS.values() if chip.platform == platform}
    chips = list(kinds.values())
    process, _ = fit(script(SQUARE), 2**15, hardware=",".join(chip.name for chip in chips))
    for chip, result in zip(chips, json.loads(process.stdout)["results"], strict=True):
        assert (result["compiler"], result["fits"]) == ({"gpu": "cuda", "tpu": "tpu"}[chip.platform], True)
        assert 2 * GIB <= result["peak_bytes"] < 9 * GIB, "the square is 4 GiB, or half in bfloat16"
        messages = " ".join(remark["message"] for remark in result["assumptions"])
        assert ("rough" in messages, "compiled as for" in messages) == (False, bool(chip.compiled_as)), (
            messages
        )


@pytest.mark.compilers
@needs_libtpu
def test_a_program_that_the_tpu_compiler_refuses_is_sized_by_the_refusal(script):
    _, result = fit(script(SQUARE), 2**18, hardware="v5e-4")
    assert (result["fits"], result["peak_bytes"] // GIB) == (False, 128)


@pytest.mark.compilers
def test_the_stand_in_does_not_start_an_installed_plugin():
    result = python("-c", "import jaxplace; jaxplace.simulate(); import jax; jax.numpy.ones(3)")
    assert result.stderr == ""


def sized_as_in_the_guide(case):
    """Return the bytes of the step's arguments, and the total that JAX's guide gives for such a case."""
    program = max(fit(OFFLOADING, *case.split())[1]["programs"], key=lambda found: found["temporary_bytes"])
    total = program["argument_bytes"] + program["temporary_bytes"]
    if "adam" in case:
        total += program["output_bytes"] - program["aliased_bytes"]
    return program["argument_bytes"], total


@pytest.mark.compilers
@pytest.mark.parametrize("case", PUBLISHED)
def test_against_the_figures_that_jax_publishes(case):
    _, total = sized_as_in_the_guide(case)
    assert total == pytest.approx(PUBLISHED[case], rel=0.15, abs=2 * MIB)


@pytest.mark.compilers
def test_offloaded_moments_are_a_known_miss_on_the_safe_side():
    """JAX's guide measured 15 matrices, and this XLA plans 21. If that changes, so must the manual."""
    matrix = 7168 * 7168 * 4
    arguments, total = sized_as_in_the_guide("adam moments")
    assert arguments // matrix == 4 + 1, "the weights and the batch; the eight moments are the host's"
    assert total > 2.87 * GIB, "less than was measured could be a wrong 'fits'"
    assert total == pytest.approx(21 * matrix, abs=MIB)


@pytest.mark.parametrize(("version", "says"), [(jaxlib.__version__, ""), ("0.9.2", "is for jaxlib 0.9.2")])
def test_a_cuda_plugin_in_its_own_folder_counts_if_it_matches(version, says, script, tmp_path, monkeypatch):
    for name in ("jax_cuda13_pjrt", "jax_cuda13_plugin", "nvidia_cuda_nvcc"):
        script(f"Name: {name}\nVersion: {version}\n", f"{name}-{version}.dist-info/METADATA")
    monkeypatch.setenv("JAXPLACE_CUDA_DIR", str(tmp_path))
    reason = plugins.why_not.__wrapped__("gpu")
    assert (says in reason, f"--target {tmp_path}" in reason) == (True, bool(says))


@pytest.mark.compilers
def test_estimate_sizes_a_call_with_host_callbacks():
    def step(x):
        jax.debug.print("{}", x[0, 0])
        return jax.pure_callback(abs, jax.typeof(x), x) + 1

    sizes = jaxplace.estimate(step, jax.ShapeDtypeStruct((1024, 1024), "float32"), hardware="h100")
    assert (sizes.compiler, sizes.output_bytes // MIB) == ("cuda", 4)


@pytest.mark.compilers
def test_a_thread_that_outlives_the_main_one_is_sized(script):
    source = """
        import threading, jax.numpy as jnp
        def work():
            threading.main_thread().join()
            print("shape", jnp.ones((4096, 4096)).shape)
        jnp.ones((1024, 1024))
        threading.Thread(target=work).start()
    """
    assert "shape (4096, 4096)" in fit(script(source))[0].stderr
