"""Once a loop is shortened, a dry run makes no new connections. Every listener here is the test's own."""

import platform
import sys

from jaxplace._dry_run.guards import network

from support import python

PROGRAM = """
import asyncio, concurrent.futures, ctypes, multiprocessing.connection, socket, subprocess, sys
import urllib.request
from jaxplace._dry_run.guards import network

server = socket.create_server(("127.0.0.1", 0))
address = host, port = server.getsockname()
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", 0))
existing, unconnected = socket.create_connection(address), socket.socket()
accepted, _ = server.accept()
pool = concurrent.futures.ThreadPoolExecutor(1)
native = lambda: pool.submit(ctypes.CDLL(None).socket, socket.AF_INET, socket.SOCK_STREAM, 0).result() >= 0
shell = lambda: subprocess.run(["bash", "-c", f": >/dev/tcp/{host}/{port}"]).returncode == 0
assert native() and shell()
server.accept()

reported = []
network.refuse_new_connections(reported.append)
for attempt in (
    lambda: socket.create_connection(address),
    lambda: unconnected.connect_ex(address),
    lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{host}:{port}"),
    lambda: asyncio.run(asyncio.open_connection(*address)),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"zeros", datagrams.getsockname()),
    lambda: socket.getaddrinfo("a.name", 443, flags=socket.AI_NUMERICHOST),  # It would ask no server.
):
    try:
        attempt()
    except OSError as error:
        assert "jaxplace" in str(error) and "--allow-writes" in str(error), error
assert reported == [f"{host}:{port}"] * 4 + ["%s:%d" % datagrams.getsockname(), "a.name:443"], reported
child = [sys.executable, "-c", f"import socket; socket.create_connection({address})"]
assert "--allow-writes" in subprocess.run(child, capture_output=True, text=True).stderr

existing.sendall(b"still")
assert accepted.recv(5) == b"still"
socket.create_server(("127.0.0.1", 0)).close()
with multiprocessing.connection.Listener(family="AF_UNIX") as listener:
    multiprocessing.connection.Client(listener.address).send("unix")
    assert listener.accept().recv() == "unix"
for listener, take in ((server, server.accept), (datagrams, lambda: datagrams.recv(5))):
    listener.setblocking(False)
    try:
        sys.exit(f"{take()} arrived")
    except BlockingIOError:
        pass
print(native(), shell())
"""


def test_new_connections_are_refused_and_the_rest_keep_working():
    printed = python("-c", PROGRAM).stdout
    if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64"):
        assert printed == "False False\n"


def test_only_errors_of_the_network_are_put_down_to_the_refusal():
    assert "--allow-writes" in network.hint("RuntimeError: failed to connect to all addresses")
    assert network.hint("ZeroDivisionError: division by zero") == ""
