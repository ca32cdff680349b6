"""Real `jax.distributed` jobs on loopback."""

import json
import re
import signal
import socket
import sys

import numpy as np
import pytest

from support import ROOT, blamed_lines, command, marked_lines, python, run_and_report, start_python

TRAIN = """
import jax, numpy as np, jaxplace, digits
mesh = jax.sharding.Mesh(jax.devices(), "data")
rows, copies = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
rng = np.random.default_rng(0)
batches = [{"image": rng.random((16, 8, 8)), "label": rng.integers(10, size=16)} for _ in range(5)]
share = lambda leaf: np.split(leaf, jax.process_count())[jax.process_index()]
state, step, losses = jaxplace.create(digits.initial_state, to=copies), jax.jit(digits.update), []
for batch in jaxplace.pipeline([jax.tree.map(share, batch) for batch in batches], to=rows):
    assert batch["image"].shape == (16, 8, 8)
    *state, loss = step(*state, batch)
    losses.append(loss)
local = all(jaxplace.device(p).process_index == jax.process_index() for p in ("cpu", "gpu", "accelerator"))
print([jax.device_count(), local, *map(float, jaxplace.get(losses))])
"""


@pytest.mark.integration
def test_two_processes_with_two_devices_each_match_one_process(script):
    program, env = script(TRAIN), {"PYTHONPATH": str(ROOT / "examples")}
    alone, _ = run_and_report(program, "--simulate", env=env)
    together, report = run_and_report(program, "--processes", "2", "--devices", "2", env=env)
    expected = eval(alone.stdout)
    results = re.findall(r"^\[\d\] \[\d.*", together.stdout, re.MULTILINE)  # Gloo's threads print too.
    for number, line in enumerate(sorted(results)):
        assert line.startswith(f"[{number}] [4, True, ")
        np.testing.assert_allclose(eval(line[4:])[2:], expected[2:], rtol=1e-4)
    assert [process["name"] for process in report["processes"]] == ["process 0", "process 1"]
    assert (number, report["findings"], report["complete"]) == (1, [], True)


@pytest.mark.integration
def test_processes_that_disagree_get_an_error_and_not_a_hang(script):
    program = script("""
        import jax, numpy as np, jaxplace
        rows, me = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")), jax.process_index()
        def failing():
            yield np.ones(2)
            yield np.ones(2) if me else 1 / 0
        for source in ([np.ones(2)] * (2 + me), [np.ones(2), np.ones(2 + me)], failing()):
            try:
                list(jaxplace.pipeline(source, to=rows))
            except Exception as error:
                print(error)
        for to, source, leaver in [
            (rows.update(spec=jax.P()), [np.full(2, me)], None),
            (rows, [np.float32(1)], None),
            (rows, [np.ones(2)] * 9, 0),
            (rows, [np.ones(2)] * 9, 1),
        ]:
            try:
                for batch in jaxplace.pipeline(source, to=to):
                    if me == leaver:
                        print("left")
                        break
            except jaxplace.PlaceError as error:
                print(error)
        try:
            jaxplace.device(jax.devices()[1 - me])
        except jaxplace.PlaceError as error:
            print(error)
    """)
    lines = run_and_report(program, "--processes", "2", env={"JAX_PLATFORMS": "cpu"})[0].stdout.splitlines()
    first, second = ([line[4:] for line in lines if line.startswith(f"[{n}]")] for n in (0, 1))
    assert first[:2] == second[:2]
    assert "at batch 2 of this pass: process 0 has the end of its data; process 1 has batch" in first[0]
    assert "process 0 has batch float64[2]; process 1 has batch float64[3]" in first[1]
    assert (first[2], "process 0 has an error" in second[2]) == ("division by zero", True)
    assert ("replicated, with checksum" in first[3], "has fewer axes" in first[4]) == (True, True)
    assert ("process 0 has left the loop" in second[5], "process 1 has left the loop" in first[6]) == (
        True,
        True,
    )
    assert "cpu:0 of process 0 belongs to another process" in second[7]


def test_a_remote_device_is_blamed_and_the_others_are_ended(script):
    program = script("""
        import time, jax
        jax.distributed.initialize()
        with jax.default_device(jax.devices("cpu")[0]):  # finding: remote-device
            schedule = jax.numpy.linspace(0, 1, 4)
        jax.device_put(1.0, jax.devices()[0])  # finding: remote-device
        schedule.tolist()
        time.sleep(200)
    """)
    result, report = run_and_report(program, "--simulate", "--processes", "2", check=False)
    assert result.returncode == 1
    assert re.search(
        "process 1 exited with status 1, so process 0 had to be ended.*non-addressable", result.stderr
    )
    assert blamed_lines(report) == marked_lines(program)


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("sys.exit(5)", 5, "exited with status 5"),
        pytest.param("os.abort()", 134, "SIGABRT", marks=pytest.mark.integration),
        pytest.param(
            "os.kill(os.getpid(), 40)",
            168,
            "killed by signal 40",
            marks=[
                pytest.mark.integration,
                pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals"),
            ],
        ),
    ],
)
@pytest.mark.integration
def test_a_process_that_dies_ends_one_that_waits_in_a_collective(script, ending, status, says):
    program = script(f"""
        import os, sys, jax
        from jax.experimental import multihost_utils
        if jax.process_index() == 0:
            {ending}
        multihost_utils.sync_global_devices("never")
    """)
    result, _ = run_and_report(program, "--simulate", "--processes", "2", check=False)
    assert result.returncode == status
    assert re.search(f"jaxplace: process 0 .*{says}", result.stderr)


@pytest.mark.integration
def test_under_a_launcher_the_processes_share_one_folder(script, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = script(f"""
        import sys, jax
        from jax._src import distributed, xla_bridge
        from jax._src.lib import _jax
        jax.distributed.initialize(
            "{address}", 2, int(sys.argv[1]), cluster_detection_method="deactivate",
            coordinator_bind_address="{address}",
        )
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
        xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo))
        print(jax.device_count(), float(jax.numpy.ones(())))
    """)
    python("-m", "jaxplace", "run", "--output", tmp_path / "shared", script("", "earlier.py"))
    arguments = ("-m", "jaxplace", "run", "--simulate", "--output", tmp_path / "shared", program)
    processes = [start_python(*arguments, rank) for rank in (0, 1)]
    assert [process.communicate()[0] for process in processes] == ["2 1.0\n"] * 2
    report = json.loads(command("report", tmp_path / "shared", "--format", "json").stdout)
    assert [process["name"] for process in report["processes"]] == ["process 0", "process 1"]
    assert report["totals"]["syncs"] == 2


def test_a_fatal_read_of_other_hosts_data_is_explained_and_the_remedy_works(script):
    source = """
        import jax, jaxplace
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        tokens = jax.jit(lambda: jax.numpy.arange(4), out_shardings=split)()
        print(jaxplace.get(tokens), flush=True)
        print(jax.device_get(tokens))  # finding: remote-device
    """
    result, report = run_and_report(program := script(source), "--simulate", "--processes", 2, check=False)
    assert blamed_lines(report) == marked_lines(program)
    assert ("jaxplace.get" in report["findings"][0]["remedy"], "[0 1 2 3]" in result.stdout) == (True, True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("notice", "status"), [("False", -signal.SIGTERM), ("reached_preemption_sync_point(step)", 0)]
)
def test_sigterm_ends_a_job_unless_it_asks_for_notices(script, tmp_path, notice, status):
    program = script(f"""
        import itertools, time, jax
        from jax.experimental.multihost_utils import reached_preemption_sync_point
        jax.numpy.ones(2)
        for step in itertools.count():
            if {notice}:
                break
            step or print("ready")
            time.sleep(0.02)
    """)
    with start_python("-m", "jaxplace", "run", "--simulate", "--processes", 2, program, cwd=tmp_path) as job:
        try:
            assert all("ready" in job.stdout.readline() for _ in range(2))
            job.terminate()
            assert ("Totals" in job.communicate(timeout=30)[1], job.returncode) == (True, status)
        finally:
            job.kill()
