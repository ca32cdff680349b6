"""When a failure is raised, where, and what is kept until then."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace import CheckError, check
from jaxplace._checks import flush_all_threads
from jaxplace._checks import inbox as delivery
from jaxplace._checks.record import Record

from support import python


@pytest.fixture
def unbatched(monkeypatch):
    """Each record is read as it lies, even on a real accelerator. So `Words` can stand for one."""
    monkeypatch.setattr(delivery, "_has_own_memory", lambda: False)


def decrement(x):
    check(x > 0, "{x} is not positive", x=x)
    return x - 1


def in_thread(function):
    thread = threading.Thread(target=function, name="worker")
    thread.start()
    thread.join()


def test_a_later_call_raises_the_first_failure_and_the_next_one_works(unbatched):
    step, x = jaxplace.jit(decrement), jnp.int32(3)
    for _ in range(4):
        x = step(x).block_until_ready()
    with pytest.raises(AssertionError, match="0 is not positive\n  in call 4 of") as raised:
        step(x)
    assert isinstance(raised.value, CheckError)
    assert step(jnp.int32(5)) == 4
    jaxplace.flush()


@pytest.mark.parametrize("compiler", [lambda f: f, jaxplace.jit, jax.jit], ids=["eager", "ours", "jax"])
def test_a_thousand_steps_wait_for_nothing(compiler):
    step, x = compiler(decrement), jnp.int32(2000)
    with jaxplace.watch() as trace:
        for _ in range(1000):
            x = step(x)
    assert trace.totals["syncs"] == 0
    with jaxplace.watch() as control:
        assert x > 0
    assert control.totals["syncs"] == 1


class Words:
    """A result whose arrival the test decides."""

    def __init__(self, ready):
        self.ready, self.waited_for = ready, False

    def is_ready(self):
        return self.ready

    def __array__(self, dtype=None, copy=None):
        self.waited_for = not self.ready
        return np.zeros(2, np.uint32)


def alive(kind):
    gc.collect()
    return sum(type(x) is kind for x in gc.get_objects())


def test_records_behind_a_slow_one_are_dropped_without_waiting_for_it(unbatched):
    slow, step = Words(ready=False), jaxplace.jit(decrement)
    delivery.inbox().receive(Record(slow, ()))
    for _ in range(4000):
        step(1).block_until_ready()
    assert alive(Record) < 1100
    assert not slow.waited_for
    step(0), step(-1)
    with pytest.raises(CheckError, match=": 0 is not positive"):
        jaxplace.flush()
    jaxplace.flush()


def test_records_that_never_arrive_are_bounded_too(unbatched):
    for _ in range(4000):
        delivery.inbox().before_call(())
        delivery.inbox().receive(Record(Words(ready=False), ()))
    assert alive(Record) < 1100


class Broken(Words):
    def __init__(self, error):
        super().__init__(ready=False)
        self.errors = [error]

    def __array__(self, dtype=None, copy=None):
        if self.errors:
            raise self.errors.pop()
        return super().__array__()


def test_an_interrupted_flush_loses_nothing(unbatched):
    delivery.inbox().receive(Record(Broken(KeyboardInterrupt()), ()))
    decrement(-1)
    with pytest.raises(KeyboardInterrupt):
        jaxplace.flush()
    with pytest.raises(CheckError, match="-1 is not positive"):
        jaxplace.flush()


def test_a_check_whose_computation_failed_does_not_count_as_passed(unbatched):
    delivery.inbox().receive(Record(Broken(jax.errors.JaxRuntimeError("out of memory")), ()))
    with pytest.raises(CheckError, match=r"could not be checked.*out of memory"):
        jaxplace.flush()


def test_a_transfer_guard_does_not_forbid_reading_a_record(failure):
    x = jnp.int32(-1)
    with jax.transfer_guard_device_to_host("disallow"):  # Only a real accelerator enforces it.
        assert "-1 is not positive" in failure(jaxplace.jit(decrement), x)


def test_threads_that_have_ended_are_forgotten():
    for i in range(200):
        in_thread(lambda i=i: check(i < 100, "thread {i}", i=i))
    assert alive(delivery.Inbox) < 30
    with pytest.raises(CheckError, match="thread 100\n  in thread worker"):
        flush_all_threads()
    flush_all_threads()


@pytest.mark.parametrize("compiler", [jaxplace.jit, jax.jit])
def test_a_failure_goes_to_the_thread_that_made_the_check(compiler):
    step = compiler(decrement)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step, -1).result().block_until_ready()
        step(1)
        jaxplace.flush()
        with pytest.raises(CheckError, match="-1 is not positive"):
            pool.submit(jaxplace.flush).result()


def test_checks_of_host_arrays_stay_on_the_host(host, monkeypatch):
    records = []
    monkeypatch.setattr(delivery.Inbox, "receive", lambda self, record, *call: records.append(record.words))
    with jax.default_device(host):
        uncommitted = jnp.ones(3)
        ok = uncommitted > 0
        jaxplace.jit(decrement)(uncommitted)
    committed = jax.device_put(uncommitted, host)
    check(ok, "{x}", x=uncommitted)
    jaxplace.asserts.less(uncommitted, np.full((2, 3), 2.0))
    jaxplace.jit(decrement)(committed)
    jaxplace.asserts.finite(np.ones(3))
    assert [words.devices() for words in records] == [{host}] * 4


def test_a_value_may_live_apart_from_its_predicate(host, accelerator, failure):
    ok, value = jax.device_put(False, accelerator), jax.device_put(7, host)
    assert "got 7" in failure(check, ok, "got {value}", value=value)


def test_an_uncollected_failure_fails_the_process_after_every_other_handler(script, tmp_path):
    program = script("""
        import atexit, sys, threading
        atexit.register(print, "registered first")
        import jax, jaxplace
        step = jaxplace.jit(lambda x: jaxplace.check(x > 0, "got {x}", x=x))
        step(-1)
        threading.Thread(target=step, args=(-2,), name="loader").start()
        atexit.register(print, "registered last")
        log = open(sys.argv[1], "w")
        log.write("never closed")
    """)
    result = python(program, tmp_path / "log", check=False)
    assert result.returncode == 1
    assert result.stdout == "registered last\nregistered first\n"
    assert result.stderr.count("got -1") == result.stderr.count("got -2") == 1
    assert "in thread loader" in result.stderr
    assert (tmp_path / "log").read_text() == "never closed"


def test_a_check_in_the_last_exit_handler_is_reported(script):
    program = script("""
        import atexit
        atexit.register(lambda: check(False, "late"))
        from jaxplace import check
        check(True, "early")
    """)
    result = python(program, check=False)
    assert (result.returncode, result.stderr.count("check failed: late")) == (1, 1)


def test_a_forked_child_reports_its_own_failures(script):
    program = script("""
        import multiprocessing
        from jaxplace import CheckError, check, flush

        def work(ok):
            check(ok, "in the child")

        if __name__ == "__main__":
            check(False, "in the parent")
            for ok in True, False:
                child = multiprocessing.get_context("fork").Process(target=work, args=(ok,))
                child.start()
                child.join()
                print(child.exitcode)
            try:
                flush()
            except CheckError:
                pass
    """)
    result = python(program)
    assert result.stdout.split() == ["0", "1"]
    assert (result.stderr.count("in the child"), result.stderr.count("in the parent")) == (1, 0)
