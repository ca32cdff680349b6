import pytest

import jaxplace

from support import blamed_lines, marked_lines, python, run_and_report

DESCRIBE = """
import multiprocessing, subprocess, sys, jax, jaxplace

def describe():
    host, default = jax.devices("cpu")[0], jax.numpy.ones(1).device
    print(jax.devices(sys.argv[1]) == jax.devices(), len(jax.devices()), default.client is not host.client)

if __name__ == "__main__":
    if len(sys.argv) == 2:
        jaxplace.simulate(3, platform=sys.argv[1])
        child = multiprocessing.get_context("spawn").Process(target=describe)
        child.start(), child.join()
        subprocess.run([sys.executable, *sys.argv, "child"], check=True)
    describe()
"""


@pytest.mark.parametrize(("platform", "ambient"), [("gpu", "cpu"), ("tpu", "cuda")])
def test_the_stand_in_is_the_default_in_children_too_whatever_the_environment_says(script, platform, ambient):
    result = python(script(DESCRIBE), platform, env={"JAX_PLATFORMS": ambient})
    assert result.stdout == "True 3 True\n" * 3


def test_a_real_gpu_is_never_opened():
    program = """
import jax, jax.extend.backend, jaxplace
def gpu(): raise SystemExit("opened the gpu")
for name in ("cuda", "rocm", "tpu"):
    jax.extend.backend.register_backend_factory(name, gpu, priority=900)
{}
print(len(jax.devices()))
"""
    assert "opened the gpu" in python("-c", program.format(""), check=False).stderr
    asks_for_it = "jaxplace.simulate(2); jax.config.update('jax_platforms', 'tpu,cuda,cpu')"
    assert python("-c", program.format(asks_for_it)).stdout == "2\n"


def test_the_count_follows_the_cpus_and_the_command_line_wins(script):
    program = script("""
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        import jax, jaxplace
        jaxplace.simulate()
        print(jax.device_count(), flush=True)
        jax.numpy.ones(2**20)
    """)
    assert python(program).stdout == "3\n"
    result, report = run_and_report(program, "--devices", "2", "--memory", "1MiB", check=False)
    assert (result.stdout, report["findings"][0]["rule"]) == ("2\n", "out-of-memory")


def test_too_late_and_bad_arguments(accelerator):
    with pytest.raises(jaxplace.PlaceError, match=r"test_simulate.py:\d+ is too late"):
        jaxplace.simulate(7)
    with pytest.raises(ValueError, match="1 or more"):
        jaxplace.simulate(0)
    with pytest.raises(ValueError, match="not a size"):
        jaxplace.simulate(memory="plenty")
    with pytest.raises(jaxplace.PlaceError, match="'gpu' or 'tpu'"):
        jaxplace.simulate(platform="npu")


def test_the_stand_in_fails_where_a_gpu_of_its_size_would():
    program = """
import jax, jax.numpy as jnp, numpy as np, jaxplace
jaxplace.simulate(2, memory="10MiB")
mib = lambda n: n * 2**18
def attempt(name, action):
    try: action()
    except jax.errors.JaxRuntimeError as error: print(name, str(error).split(":")[0])
    else: print(name, "fits")
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
attempt("put", lambda: jax.device_put(np.broadcast_to(np.float32(0), mib(2**20))))
attempt("split", lambda: jax.device_put(np.zeros(mib(16), np.float32), rows))
attempt("host", lambda: jaxplace.numpy.zeros(mib(64), device="cpu"))
attempt("argument", lambda: jax.jit(jnp.sum)(np.zeros(mib(11), np.float32)))
x = jnp.ones(mib(6))
attempt("copy", lambda: x + 1)
x = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
x.delete()
kept, make = [], jax.jit(lambda: jnp.ones(mib(3)))
attempt("warm", lambda: [kept.append(make()) for _ in range(4)])
print(len(kept))
kept.clear()
attempt("freed", make)
"""
    assert python("-c", program).stdout.replace("RESOURCE_EXHAUSTED", "full").splitlines() == [
        *("put full", "split fits", "host fits", "argument full", "copy full", "warm full", "3", "freed fits")
    ]


def test_a_huge_host_array_fails_at_once_and_the_report_lists_the_holders(script):
    program = script("""
        import atexit, resource, jax, jax.numpy as jnp
        atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        small = jnp.ones(2**18)
        large = jnp.ones(2**22)
        jnp.full(40 * 2**30, 1, jnp.uint8, device=jax.devices("cpu")[0])  # finding: out-of-memory
    """)
    result, report = run_and_report(program, "--memory", "16 GiB", check=False)
    assert result.returncode == 1
    assert "JaxRuntimeError: RESOURCE_EXHAUSTED" in result.stderr
    assert int(result.stdout) < 4 * 2**20, "KiB; the array was never allocated"
    assert blamed_lines(report) == marked_lines(program)
    (finding,) = report["findings"]
    assert "of 16.0 GiB, had no room for 40.0 GiB" in finding["message"]
    assert [(held["note"], held["line"]) for held in finding["related"][:2]] == [
        ("16.0 MiB held by", 4),
        ("1.0 MiB held by", 3),
    ]


def test_a_failure_of_the_real_allocator_is_a_finding_too(script):
    program = script("""
        import jax.numpy as jnp
        kept = jnp.ones(2**20)
        jnp.ones((2**25, 2**25), jnp.uint8).block_until_ready()  # finding: out-of-memory
    """)
    _, report = run_and_report(program, "--simulate", check=False)
    assert blamed_lines(report) == marked_lines(program)
    assert "RESOURCE_EXHAUSTED" in report["findings"][0]["message"]


def test_a_donated_replica_needs_no_room_and_frees_the_other_devices(script):
    source = """
        import jax, numpy as np, jaxplace
        jaxplace.simulate(devices=2, memory="12MiB")
        everywhere = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P())
        for here, there in (jax.devices(), jax.devices()[::-1]):
            x = jax.jit(lambda: jax.numpy.ones(2**21), out_shardings=everywhere)()
            y = jaxplace.put(x, here, donate=True)
            z = jax.device_put(np.ones(2**21, "f"), there)
            print(y[0], x.is_deleted())
            del x, y, z
    """
    assert python(script(source)).stdout == "1.0 True\n" * 2


NEVER_WAITS = """
    import os, jax, numpy as np
    if hasattr(os, "sched_setaffinity"):  # XLA has a thread for each core, so many cores hide the fault.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    rows = np.ones((jax.local_device_count(), 200), np.float32)
    batch = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("x")), rows)
    total = jax.device_put(np.float32(0), jax.NamedSharding(mesh, jax.P()))
    step = jax.jit(lambda total, batch: total + batch.sum())
    for _ in range(500):
        total = step(total, batch)
    print("total", total, os.environ.get("PJRT_NPROC"))
"""


@pytest.mark.parametrize("flags", [("--devices", 8), ("--processes", 2, "--devices", 4)], ids=["one", "two"])
def test_a_loop_of_collectives_that_never_waits_ends_on_few_cores(script, flags):
    result, _ = run_and_report(script(NEVER_WAITS), *flags, timeout=100)
    assert "total 800000.0 None" in result.stdout
