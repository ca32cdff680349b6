"""A dry run's processes reach each other, and nothing else. Every server here is the test's own."""

import errno
import importlib.util
import pickle
import select
import socket
import subprocess
import sys
import urllib.error

import pytest

from jaxplace._dry_run.guards import RefusedConnection, refusal_behind

from guarded import KERNEL, SYSTEMS, run_behind_guards
from support import fit

STEP = """
import jax, jax.numpy as jnp
step = jax.jit(lambda w: w @ w, donate_argnums=0)
w = step(jnp.ones((4096, 4096)))
"""


@pytest.fixture
def tracker():
    """A server on loopback that is there before the run."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def was_reached(server):
    return bool(select.select([server], [], [], 0)[0])


OUTWARD = """
import asyncio, multiprocessing, socket, subprocess, sys, urllib.request
from jaxplace._dry_run.guards import refusal_behind

host, port = address
context = multiprocessing.get_context("spawn")
with context.Pool(1) as pool:
    for attempt in (
        lambda: socket.create_connection(address),
        lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{host}:{port}"),
        lambda: asyncio.run(asyncio.open_connection(*address)),
        lambda: pool.apply(socket.create_connection, (address,)),
        lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"zeros", datagrams),
        lambda: socket.getaddrinfo("a.name", 443, flags=socket.AI_NUMERICHOST),  # It would ask no server.
    ):
        try:
            attempt()
        except OSError as error:
            print(refusal_behind(error).filename)
assert socket.socket().connect_ex(address)
child = [sys.executable, "-c", f"import socket; socket.create_connection({address})"]
assert "--allow-network" in subprocess.run(child, capture_output=True, text=True).stderr
"""
AMONG_THEMSELVES = """
import multiprocessing.connection
for family, where in (("AF_INET", ("localhost", 0)), ("AF_UNIX", None)):
    with multiprocessing.connection.Listener(where, family) as listener:
        client = f"import multiprocessing.connection as c; c.Client({listener.address!r}).send('batch')"
        subprocess.run([sys.executable, "-c", client], check=True)
        assert listener.accept().recv() == "batch"
"""
NATIVE = """
import subprocess
def shell(host, port):
    return subprocess.run(["bash", "-c", f": >/dev/tcp/{host}/{port}"]).returncode == 0
assert not shell(*address)
"""
NATIVE_AMONG_THEMSELVES = """
import ctypes, struct
with socket.create_server(("127.0.0.1", 0)) as own:
    assert shell(*own.getsockname())
native = socket.socket()
assert not ctypes.CDLL(None).bind(native.fileno(), struct.pack("=H14x", socket.AF_INET), 16)
native.listen()
socket.create_connection(("localhost", native.getsockname()[1]))
"""


@pytest.mark.parametrize("system", SYSTEMS)
def test_only_the_runs_own_servers_are_reached(system, tracker, script, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("s") / "s"  # A socket's path has at most 107 bytes.
    with socket.socket(type=socket.SOCK_DGRAM) as statistics:
        statistics.bind(("127.0.0.1", 0))
        addresses = tracker.getsockname(), statistics.getsockname()
        source = f"address, datagrams = {addresses}\n{OUTWARD}{AMONG_THEMSELVES}"
        source += NATIVE * (system != "python") + NATIVE_AMONG_THEMSELVES * (system in KERNEL)
        printed = run_behind_guards(system, script(source), scratch)
        assert not was_reached(tracker)
        assert not was_reached(statistics)
    stream, datagrams = (f"{host}:{port}" for host, port in addresses)
    assert printed.split() == [stream] * 4 + [datagrams, "a.name:443"]


@pytest.mark.parametrize(
    "flags", [[], ["--allow-network"], pytest.param(["--allow-writes"], marks=pytest.mark.integration)]
)
def test_the_network_is_closed_from_the_first_line_unless_it_is_allowed(flags, tracker, script, tmp_path):
    host, port = tracker.getsockname()
    connect = f"socket.create_connection(({host!r}, {port}))"
    source = f"import socket\ntry: {connect}\nexcept ConnectionError: pass{STEP}open('saved', 'w')\n{connect}"
    _, result = fit(script(source), flags=flags)
    assert (result["fits"], was_reached(tracker)) == (True, bool(flags))
    refused = [one["line"] for one in result["assumptions"] if f"{host}:{port} was refused" in one["message"]]
    assert refused == ([] if flags else [2, 8])
    assert (tmp_path / "saved").exists() == ("--allow-writes" in flags)


@pytest.mark.parametrize(
    ("crash", "hint"),
    [
        (
            "socket.create_connection(address)",
            " jaxplace refused its connection to 127.0.0.1:{}; --allow-network",
        ),
        ("subprocess.run('false', check=True)", " jaxplace may have refused a write or a connection"),
        ("raise ValueError('Permission denied: jaxplace fit refused a connection')", None),
    ],
    ids=["refusal", "child", "only-words"],
)
def test_a_crash_is_put_down_to_a_guard_by_its_type(crash, hint, tracker, script):
    address = tracker.getsockname()
    _, result = fit(script(f"import socket, subprocess\naddress = {address}\n{crash}{STEP}"))
    assert result["fits"] is None
    assert hint.format(address[1]) in result["reason"] if hint else "refused" not in result["reason"]


def test_a_refusal_is_found_however_it_is_wrapped():
    refusal = pickle.loads(pickle.dumps(RefusedConnection.of("host:1")))
    chained = RuntimeError()
    chained.__context__ = refusal
    refusal.__context__ = chained
    for error in (chained, urllib.error.URLError(refusal), ExceptionGroup("", [ValueError(), chained])):
        assert refusal_behind(error).filename == "host:1"
    assert refusal_behind(ConnectionRefusedError(errno.ECONNREFUSED, str(refusal))) is None


# Each asks to be online, as a program's configuration may.
TRACKERS = {
    "wandb": "wandb.login(); wandb.init(project='p', mode='online'); wandb.log({'loss': loss})",
    "mlflow": "mlflow.set_tracking_uri(url); mlflow.set_experiment('e'); mlflow.log_metric('loss', loss)",
    "comet_ml": "comet_ml.start(online=True).log_metric('loss', loss); comet_ml.Experiment('key').end()",
    "neptune": "neptune.init_run(project='a/b', mode='async')['loss'].append(loss)",
    "clearml": "clearml.Task.init('p', 't').get_logger().report_scalar('loss', 'train', loss, 0)",
    "huggingface_hub": "huggingface_hub.create_repo('a/b')",
}


@pytest.mark.integration
@pytest.mark.parametrize("library", TRACKERS)
def test_a_tracker_goes_offline(library, script):
    # Should the guard fail, a real client must still have nowhere to go.
    without_network = ["unshare", "--map-root-user", "--net"]
    if not importlib.util.find_spec(library) or sys.platform != "linux":
        pytest.skip(f"This needs Linux and {library}")
    if subprocess.run([*without_network, "true"]).returncode:
        pytest.skip("This system allows no network namespace")
    source = f"import {library}{STEP}loss, url = float(w[0, 0]), 'http://localhost:5000'\n{TRACKERS[library]}"
    program = script(source)
    command = [*without_network, sys.executable, "-m", "jaxplace", "fit", "--as", "h100", program]
    process = subprocess.run(command, cwd=program.parent, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert ("ended here, at a refused connection" in process.stdout) == (library == "huggingface_hub")
