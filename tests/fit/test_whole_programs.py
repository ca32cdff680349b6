"""A verdict is about the whole program: what follows its loops, its threads, and how a run is stopped."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import fit, start_python

GIB = 2**30
START = """import jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda w: w @ w, donate_argnums=0)
large = jax.jit(lambda w: jnp.tile(w, (1024, 1)))
w = jnp.ones((4096, 4096))
"""


def said(result, key):
    return " ".join(remark["message"] for remark in result[key])


@pytest.mark.integration
def test_every_stage_of_a_long_run_is_sized(tmp_path):
    process, result = fit(Path(__file__).parent / "programs/whole_run.py", cwd=tmp_path)
    assert (result["fits"], result["peak_bytes"] // GIB, result["unsized"]) == (True, 9, []), process.stderr
    assert [loop["length"] for loop in result["loops"]] == [1000, 500]
    assert 3 * GIB in [program["output_bytes"] for program in result["programs"]], "the evaluation"
    assert "the counter is real" in process.stderr
    assert "repeated-upload" not in [finding["rule"] for finding in result["findings"]]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("source", "gibibytes"),
    [
        ("kept = []\nfor i in range(100_000):\n  w = step(w)\n  if i % 20 == 0: kept.append(w + 1)", 312),
        (
            "kept = w\nfor i in range(10**6):\n  w = step(w)\n"
            "  if i % 1000 == 0: kept = jnp.concatenate([kept, w])",
            62,
        ),
        (
            "import tqdm\nfor epoch in tqdm.trange(300):\n  for _ in tqdm.tqdm(range(5000)): w = step(w)\n"
            "  if epoch == 200: large(w)",
            64,
        ),
        (
            "n, count = jnp.int32(0), jax.jit(lambda n, w: (n + 1, w @ w))\nwhile int(n) < 10**5:\n"
            "  n, w = count(n, w)\n  if n % 5000 == 0: large(w)",
            64,
        ),
        (
            "rows, embed = [], jax.jit(lambda w: w[:512, :8])\n"
            "for _ in range(256): rows.append(np.asarray(embed(w)))\n"
            "jax.jit(lambda x: x @ x.T)(np.concatenate(rows))",
            64,
        ),
        ("def main():\n  while True: step(w + 1)\nmain()\nlarge(w)", 64),
    ],
    ids=["snapshots", "growing cache", "tqdm", "counter on the device", "rows on the host", "endless"],
)
def test_what_comes_late_is_seen(script, source, gibibytes):
    process, result = fit(script(START + source), hardware="l4")
    assert result["fits"] is False, process.stderr
    assert result["peak_bytes"] / GIB == pytest.approx(gibibytes, abs=2)


@pytest.mark.integration
def test_memory_that_skipped_iterations_kept_is_freed_with_their_list(script):
    source = "kept = []\nfor i in range(10**5):\n  w = step(w)\n  kept.append(w[:10])\ndel kept\nlarge(w)"
    _, result = fit(script(START + source), hardware="h200")
    assert (result["loops"][0]["growth_bytes"] // GIB, result["peak_bytes"] // GIB) == (15, 64)


@pytest.mark.integration
def test_a_librarys_own_loop_is_shortened(script, tmp_path):
    script(
        "def drive(f, x, n):\n    for k in range(n):\n        x = f(x)\n    return x", "site-packages/lib.py"
    )
    program = script(START + "import lib\nlarge(lib.drive(step, w, 10**8))")
    _, result = fit(program, hardware="l4", env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert (result["fits"], result["loops"][0]["length"]) == (False, 10**8)


@pytest.mark.integration
def test_a_loaders_thread_does_not_outlive_a_shortened_loop(script):
    source = """import queue, threading
batches = queue.Queue(2)
loader = threading.Thread(target=lambda: [batches.put(1) for _ in range(10**6)])
loader.start()
for _ in range(10**6):
    batches.get()
    w = step(w)
loader.join()
"""
    assert fit(script(START + source))[1]["fits"] is True


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import threading\nthreading.Thread(target=np.load, args=['train.npy']).start()", "train.npy"),
        *(
            pytest.param(*case, marks=pytest.mark.integration)
            for case in [
                ("x = jnp.ones((2**15, 2**15))\nx[(x @ x)[0] > 0.7].sum()", "A shape here was decided"),
                ("x = jnp.ones((2**15, 2**15))\nif (x @ x).mean() < 0.1:\n    large(w)", "did not run"),
                (
                    "import socket, threading\n"
                    "threading.Thread(target=lambda: socket.create_connection(('127.0.0.1', port))).start()",
                    "RefusedConnection",
                ),
                ("import subprocess, sys\nsubprocess.run([sys.executable, '-c', '1 / 0'])", "status 1"),
                ("import os, sys\nos.system(sys.executable + ' -c 1/0')", "status 1"),
                (
                    "from concurrent.futures import ThreadPoolExecutor\n"
                    "with ThreadPoolExecutor() as pool:\n    pool.submit(lambda: large(w[0][0][0]))",
                    "IndexError",
                ),
            ]
        ),
    ],
    ids=["thread", "mask", "branch", "download", "child", "shell", "task"],
)
def test_what_was_not_sized_rules_out_fits(script, source, says):
    with socket.create_server(("127.0.0.1", 0)) as server:
        process, result = fit(script(f"{START}w, port = step(w), {server.getsockname()[1]}\n{source}"))
    assert (process.returncode, result["fits"]) == (2, None)
    assert says in result["reason"]
    assert says in result["unsized"][0]["message"]


@pytest.mark.integration
def test_set_up_is_no_loop_and_functions_jitted_on_import_are_one_line(script):
    script("import jax\n" + "".join(f"f{i} = jax.jit(lambda x: x + {i})\n" for i in range(30)), "kernels.py")
    source = """
        import jax, jax.numpy as jnp, numpy as np, optax, kernels
        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        make = jax.jit(lambda key: jax.random.normal(key, (2048, 2048)), out_shardings=whole)
        params = [make(jax.random.key(i)) for i in range(60)]
        state = optax.adam(1e-3).init(params)
        step = jax.jit(lambda params: params, donate_argnums=0)
        for _ in range(3):
            params = step(params)
    """
    _, result = fit(script(source), hardware="h100x8")
    assert not {"growing-memory", "reshard-in-loop"} & {finding["rule"] for finding in result["findings"]}
    assert [remark["message"][:12] for remark in result["unsized"]] == ["30 functions"]


def test_fit_is_a_dry_run_also_when_a_program_that_simulates_starts_it(script):
    program = script("import jax\nprint(jax.devices()[0].device_kind)")
    arguments = [sys.executable, "-m", "jaxplace", "fit", "--as", "l4", program]
    assert "NVIDIA L4" in subprocess.run(arguments, capture_output=True, text=True).stderr


STUBBORN = """import multiprocessing, os, signal, subprocess, sys, threading, time
w = step(w)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
worker = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,))
del sys.modules["__main__"].__file__  # So that the worker does not run this program again.
worker.start()
threading.Event().wait(1)
print("waiting", os.getpid(), child.pid, worker.pid, flush=True)
threading.Event().wait(600)
"""


@pytest.mark.parametrize("how", ["SIGTERM", pytest.param("SIGINT", marks=pytest.mark.integration)])
def test_a_signal_gives_what_is_known_and_leaves_no_process(script, how):
    arguments = ["fit", "--as", "h100", "--format", "json", script(START + STUBBORN)]
    # A shell's background job ignores SIGINT, and its children would too.
    command = "import runpy, signal\nsignal.signal(signal.SIGINT, signal.SIG_DFL)\n"
    command += "runpy.run_module('jaxplace', run_name='__main__')"
    with start_python("-c", command, *arguments) as process:
        pids = next(line for line in process.stderr if line.startswith("waiting")).split()[1:]
        process.send_signal(signal.Signals[how])
        (result,) = json.loads(process.communicate()[0])["results"]
    assert (process.returncode, result["fits"], how in result["reason"]) == (2, None, True)
    assert result["peak_bytes"] >= 64 * 2**20
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_running_out_of_time_is_could_not_tell_for_all_the_hardware(script):
    process, _ = fit(script("import time\ntime.sleep(600)"), hardware="h100,l4", flags=["--timeout", "0.5"])
    reasons = [result["reason"] for result in json.loads(process.stdout)["results"]]
    assert (process.returncode, ["--timeout" in reason for reason in reasons]) == (2, [True, True])


@pytest.mark.integration
def test_a_terminal_shows_progress(script):
    program = script(
        START + "import threading\nw = step(w)\nthreading.Event().wait(2)\nprint('its own line')"
    )
    ours, theirs = pty.openpty()
    arguments = ["-m", "jaxplace", "fit", "--as", "h100", program]
    with start_python(*arguments, stderr=theirs) as process:
        shown = b""
        os.set_blocking(ours, False)
        while process.poll() is None:
            time.sleep(0.05)
            with open(ours, "rb", buffering=0, closefd=False) as terminal:
                shown += terminal.read() or b""
    os.close(ours)
    os.close(theirs)
    assert b"MiB: running program.py:6" in shown
    assert b"\x1b[Kits own line" in shown


@pytest.mark.integration
def test_a_function_that_only_the_workers_leave_uncalled_was_sized(script):
    source = START + "import multiprocessing\nif __name__ == '__main__':\n    w = step(w)\n"
    source += "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n        pool.apply(abs, [1])\n"
    source += "        pool.close()\n        pool.join()"
    _, result = fit(script(source.replace("large = jax.jit", "large = ")))
    assert result["unsized"] == []
