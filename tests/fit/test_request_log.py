"""The log of requests for memory: its order, its bound, and that it agrees with the ledger."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxplace._ledger import bookkeeper, footprint, request_log
from jaxplace._ledger.request_log import RequestLog
from jaxplace._model.memory import Tuning
from jaxplace._model.sites import UNKNOWN
from jaxplace._trace import folder

from support import fit

MIB = 2**20
advance = jax.jit(lambda x: x + 1, donate_argnums=0)
double = jax.jit(lambda x: 2 * x)


@pytest.fixture
def books():
    with bookkeeper.shared.used() as books:
        books.log = books.ledger.log = RequestLog(books.ledger)
        try:
            yield books
        finally:
            books.log = books.ledger.log = None


def live_blocks(requests):
    """Return the sizes of the blocks that are in use on the first device after the last request."""
    numbers, live = itertools.count(), {}
    for request in requests:
        for number in request.freed:
            del live[number]
        on_first = "0" in request.memory.partition(":")[2].split(",")
        live |= {next(numbers): nbytes * on_first for nbytes in request.arrays}
    return list(live.values())


def agrees(books, novelty=itertools.count(1)):  # noqa: B008
    last = jax.device_put(np.zeros(next(novelty), np.int8))  # A new shape, so the log catches up.
    return sum(live_blocks(books.log.requests)) == books.ledger.level["gpu:0"] >= last.nbytes


def test_a_donated_array_keeps_its_block_and_any_other_result_gets_a_new_one(books):
    x = jnp.zeros(MIB // 4)
    x = advance(x)
    x = double(x)
    double(np.zeros(MIB // 2, np.float32))
    *_, donating, copying, uploading = books.log.requests
    assert (donating.arrays, copying.arrays, copying.freed) == ((), (MIB,), ())
    assert (uploading.arrays, uploading.copied, len(uploading.freed)) == ((2 * MIB,), 2 * MIB, 1)


def test_a_long_loop_adds_nothing_after_its_first_calls(books):
    def loop(steps):
        x, kept = jnp.zeros(16), []
        for _ in range(steps):
            x = double(x)
            kept.append(double(x))
        return kept

    loop(20)
    before = len(books.log.requests)
    kept = loop(2000)
    assert agrees(books)
    assert len(books.log.requests) - before < 10 < len(kept)


def test_a_full_log_still_has_the_autotuners_copies_beside_the_live_arrays(books, monkeypatch):
    monkeypatch.setattr(request_log, "_MOST_REQUESTS", 0)
    x = jnp.zeros(MIB)
    tuning = Tuning(UNKNOWN, "dot_general", "", (MIB,) * 3, is_certain=True)
    books.log.tuning(tuning, UNKNOWN, footprint.of_array(x).location)
    assert books.log.requests[-1].tuning == tuning
    assert x.nbytes in live_blocks(books.log.requests)


def test_it_catches_up_with_calls_that_it_never_heard_of(books):
    weights = [jnp.zeros(MIB // 4) for _ in range(4)]
    log, books.log, books.ledger.log = books.log, None, None
    for index in range(4):
        weights[index] = weights[index].astype(jnp.bfloat16)
    books.ledger.sweep()
    books.ledger.replayed += 4
    books.log = books.ledger.log = log
    before = len(log.requests)
    assert agrees(books)
    # Each new weight is made while the old one is alive, which is what leaves holes.
    assert [(len(r.freed), r.arrays) for r in log.requests[before:-1]] == [
        (0, (MIB // 2,)),
        *[(1, (MIB // 2,))] * 3,
    ]


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_the_ledger_after_random_operations(books, seed):
    draw, arrays = random.Random(seed), []
    for _ in range(400):
        choice = draw.randrange(6) if arrays else 0
        index = draw.randrange(len(arrays)) if arrays else 0
        if choice == 0:
            arrays.append(jax.device_put(np.zeros(draw.choice([4, 100, MIB // 4]), np.float32)))
        elif choice == 1:
            arrays.append(double(arrays[index]))
        elif choice == 2:
            arrays[index] = advance(double(arrays[index]))
        elif choice == 3:
            arrays.append(arrays[index].addressable_shards[0].data)
        else:
            del arrays[index]
        assert draw.random() > 0.1 or agrees(books)


def test_a_dry_runs_trace_has_the_compilation_before_the_call(script, tmp_path):
    program = script("""
        import jax, jax.numpy as jnp
        x = jnp.ones((2**14, 2**14))
        y = jax.jit(jnp.dot)(x, x)
    """)
    fit(program, flags=["--output", tmp_path / "trace"])
    (process,) = folder.load(tmp_path / "trace").processes
    compiled, called = (request for request in process.requests if request.site.line == 3)
    assert (compiled.tuning.sizes, called.tuning, called.arrays) == ((2**30,) * 3, None, (2**30,))
    assert process.programs[called.program].function == "dot"
