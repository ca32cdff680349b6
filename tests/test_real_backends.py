"""Where a real GPU, a launcher or a newer Python behaves otherwise than the plain stand-in once did."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace._jax import backends
from jaxplace._simulate import job
from jaxplace._trace import folder

from support import blamed_lines, marked_lines, python, run_and_report

# Registered as a plugin registers its backend. It opens nothing until JAX starts.
A_GPU = """
import jax, jax.extend.backend, jaxplace
from jax._src import hardware_utils, xla_bridge
hardware_utils.has_visible_nvidia_gpu = lambda: True
jax.extend.backend.register_backend_factory("cuda", xla_bridge.make_cpu_client, priority=400)
"""


def test_a_late_out_of_memory_error_is_blamed_on_the_allocation(script):
    program = script("""
        import jax, jax.numpy as jnp, jaxplace
        held = jnp.ones((1000, 1000))
        spread = jax.jit(lambda x: x + jnp.arange(2**42, dtype="float32"))
        first = spread(jax.jit(lambda x: (x @ x).sum())(held))  # finding: out-of-memory
        first = jax.jit(lambda x: x[0])(first)
        with jaxplace.watch():  # It asks every array for its pointer.
            pass
        print(first)
    """)
    result, report = run_and_report(program, "--simulate", check=False)
    assert (result.returncode, blamed_lines(report)) == (1, marked_lines(program))
    related = [(other["note"], other["line"]) for other in report["findings"][0]["related"]]
    assert related[:2] == [("the error came only at", 8), ("3.8 MiB held by", 2)]


def test_a_kernels_shared_memory_is_not_the_devices(accelerator):
    def rules(message):
        with pytest.raises(jax.errors.JaxRuntimeError), jaxplace.watch() as trace:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {message}")
        return [finding.rule for finding in trace.findings]

    assert rules("Shared memory size limit exceeded: requested 110592, available: 101376") == []
    assert rules("Out of memory while trying to allocate 4.00GiB.") == ["out-of-memory"]


FORKSERVER = """
    import multiprocessing, sys, jax, jax.extend.backend, jax.numpy as jnp, jaxplace
    if __name__ == "__main__":
        jaxplace.simulate()
    TABLE = jnp.arange(3)

    def work(size):
        return int(jnp.ones(size).sum()), list(jax.extend.backend.backends())

    if __name__ == "__main__":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(sys.argv[1:])
        with jaxplace.on("cpu"), context.Pool(1) as pool:
            print(pool.apply_async(work, (7,)).get(60))
"""


def test_a_fork_server_does_not_start_jax_for_its_workers(script):
    assert python(script(FORKSERVER), "__main__").stdout == "(7, ['cpu'])\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which threads a process has")
def test_a_fork_server_that_has_started_jax_is_named_and_nothing_hangs(script):
    module = script("import jax; jax.numpy.ones(2)", "early.py")
    program = script(FORKSERVER.replace("    TABLE = jnp.arange(3)\n", ""))
    result = python(program, "early", cwd=module.parent, check=False)
    assert "PlaceError: The fork server that made this process had started JAX" in result.stderr


def test_a_worker_has_no_accelerator_even_if_its_parent_has_yet_to_open_one(script):
    program = script(
        A_GPU
        + """
import multiprocessing
if __name__ == "__main__":
    with jaxplace.on("cpu"), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert not xla_bridge._backends
        pool.apply(eval, ("str(__import__('jaxplace').device('accelerator'))",))
"""
    )
    assert "There is no accelerator in this process" in python(program, check=False).stderr


def test_a_platform_name_in_the_environment_does_not_break_the_cpu():
    program = """
import subprocess, sys, jax, jaxplace
jaxplace.cpu_only()
print(jax.numpy.ones(1).device.platform, flush=True)
with jaxplace.on("cpu"):
    subprocess.run([sys.executable, "-c", "import jax; print(jax.numpy.ones(1).device.platform)"], check=True)
"""
    assert python("-c", program, env={"JAX_PLATFORM_NAME": "gpu"}).stdout == "cpu\ncpu\n"


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "AN_UNKNOWN_LAUNCHERS_RANK"])
def test_no_process_removes_a_trace_of_its_own_job(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_PROCID", "0")
    for rank in "012":
        monkeypatch.setenv(variable, rank)
        with jaxplace.watch(output=tmp_path):
            pass
    assert len(list(tmp_path.iterdir())) == 3
    ranks = [process.rank for process in folder.load(tmp_path).processes]
    assert ranks == ([0] if "UNKNOWN" in variable else [0, 1, 2])


@pytest.mark.parametrize(
    ("platforms", "says"), [("proxy", "Pathways"), ("tpu,cpu", "a TPU"), ("cuda", "JAX finds 1")]
)
def test_processes_says_what_cannot_work(monkeypatch, platforms, says):
    monkeypatch.setattr(backends, "chosen_platforms", lambda: platforms.split(","))
    monkeypatch.setattr(job, "_COUNT_GPUS", "print(1)")
    job.require_possible(2, simulated=True)
    with pytest.raises(jaxplace.PlaceError, match=f"{says}.*--simulate"):
        job.require_possible(2, simulated=False)


def test_each_process_gets_a_gpu_of_its_own_whatever_the_vendor(script):
    program = script(
        "import jax; print(*(jax.config.read(f'jax_{n}_visible_devices') for n in ('cuda', 'rocm')))"
    )
    result, _ = run_and_report(program, "--simulate", "--processes", "2")
    assert sorted(result.stdout.splitlines()) == ["[0] 0 0", "[1] 1 1"]


def test_an_array_keeps_the_value_that_it_has_sent(host):
    data = np.ones(1024, np.float32)
    for first, second in [(jax.device_put, lambda x, _: np.asarray(x)), (jax.device_put, jax.device_put)]:
        array = jnp.asarray(data) + 1
        with jaxplace.watch() as trace:
            first(array, host), second(array, host)
        assert (trace.totals.syncs, trace.totals.to_host_bytes) == (1, data.nbytes)


def test_explicit_calls_pass_the_transfer_guard_in_every_thread():
    program = """
import jax, jax.numpy as jnp, numpy as np, jaxplace
jaxplace.simulate(2)
jax.config.update("jax_transfer_guard", "disallow")
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
step = jaxplace.jit(lambda x: jaxplace.asserts.less(x.astype(int), 3))
for to in ("accelerator", "cpu", rows, None):
    batches = (jaxplace.put(np.ones(4, dtype), "cpu") for dtype in (jnp.int4, np.float32))
    for batch in jaxplace.pipeline(batches, to=to):
        assert jaxplace.get(batch).tolist() == [1] * 4
        step(jaxplace.put(batch, rows))
step(jaxplace.numpy.arange(4, device=rows))
jaxplace.flush()
"""
    assert "CheckError" in python("-c", program, check=False).stderr.rpartition("Traceback")[2]
