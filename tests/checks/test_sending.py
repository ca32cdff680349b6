"""How records leave a real accelerator: seldom, and together. The stand-in is taken for one here."""

import math
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace
from jaxplace import CheckError, check
from jaxplace._checks import inbox, sending
from jaxplace._jax import backends


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The outbox's clock, which moves only when a test sets `now`."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sending, "time", clock)
    monkeypatch.setattr(inbox, "_has_own_memory", lambda: True)
    monkeypatch.setattr(inbox.inbox(), "_outbox", sending.Outbox())
    return clock


@pytest.fixture
def copies(monkeypatch):
    """The arrays whose copies to the host have been started."""
    started = []
    monkeypatch.setattr(backends.ArrayImpl, "copy_to_host_async", lambda array: started.append(array))
    return started


def decrement(x):
    check(x > 0, "{x} is not positive", x=x)
    return x - 1


@pytest.mark.parametrize(("seconds", "expected"), [(0, 11), (sending.INTERVAL * 1.01, 321)])
def test_quick_steps_share_a_copy_and_slow_ones_have_their_own(seconds, expected, clock, copies):
    step, x = jaxplace.jit(decrement), jnp.int32(1000)
    for _ in range(321):
        clock.now += seconds
        x = step(x)
    assert len(copies) == expected


def test_a_budget_sees_nothing_of_it():
    sending._summariser.cache_clear()
    step = jaxplace.jit(decrement)
    x = step(jnp.int32(1000))
    with jaxplace.budget(syncs=0, compiles=0), jaxplace.watch() as trace:
        for _ in range(200):
            x = step(x)
    assert not trace.findings
    assert trace.totals["steps"] == 200


@pytest.mark.parametrize("start", [0, 1, 5, 32, 33])
def test_the_first_failure_is_raised_within_a_batch_of_it(start, copies):
    step, x = jaxplace.jit(decrement), jnp.int32(start)
    calls = 0
    with pytest.raises(CheckError, match=f": 0 is not positive\n  in call {start + 1} of"):  # noqa: PT012
        for calls in range(100):  # noqa: B007
            x = step(x)
            jax.block_until_ready(copies)
    assert calls == 1 + sending.MOST_UNSENT * math.ceil(start / sending.MOST_UNSENT)
    assert step(jnp.int32(5)) == 4


def test_records_of_several_kinds_keep_their_order(host, four_devices, copies):
    mesh = Mesh(np.array(four_devices), ("x",))
    split = NamedSharding(mesh, PartitionSpec("x"))
    step = jaxplace.jit(decrement)
    with pytest.raises(CheckError, match=": -2 is not positive"):  # noqa: PT012
        for round in range(30):
            step(jax.device_put(np.int32(1 if round < 5 else -1), host))
            with jax.set_mesh(mesh):
                step(jax.device_put(np.full(4, 1 if round < 4 else -2), split))
            step(np.full((2, 2), 1 if round < 4 else -3))
            jax.block_until_ready(copies)
    assert len(copies) == 1 + 3


def test_flush_finds_a_failure_that_was_never_sent(copies):
    step = jaxplace.jit(decrement)
    step(1), step(0)
    assert len(copies) == 1
    with pytest.raises(CheckError, match="0 is not positive"):
        jaxplace.flush()


def test_threads_that_end_with_records_unsent_are_forgotten(copies):
    step = jaxplace.jit(decrement)
    before = len(inbox._inboxes)
    for _ in range(20):
        thread = threading.Thread(target=lambda: [step(1) for _ in range(3)])
        thread.start()
        thread.join()
        jax.block_until_ready(copies)
    assert len(inbox._inboxes) <= before + 2
