import asyncio
import contextlib
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace
from jaxplace import BudgetError, budget

from support import DISGUISES, this_line


@pytest.mark.parametrize("read", [float, np.asarray, lambda x: x.item(), jax.block_until_ready])
def test_it_raises_at_the_line_that_goes_over(read):
    done = []

    def work():
        for _ in range(5):
            done.append(read(jnp.ones(())))

    line = this_line() - 2
    with pytest.raises(BudgetError, match="syncs is 3, and the limit is 2") as caught, budget(syncs=2):
        work()
    assert len(done) == 2
    assert line in [frame.lineno for frame in traceback.extract_tb(caught.tb) if frame.name == "work"]
    assert "         3  " + __file__ in str(caught.value)
    assert float(jnp.ones(())) == 1


def test_bytes_in_each_direction_and_small_transfers():
    kib = np.ones(256, np.float32)
    with budget(to_device="2KiB", to_host=0):
        jnp.sin(kib), jnp.sin(kib)
    with pytest.raises(BudgetError, match=r"to_device is 3.0 KiB, and the limit is 2.0 KiB"):
        budget(to_device="2KiB")(lambda: [jnp.sin(kib) for _ in range(3)])()
    with budget(to_host=0, to_device=0, ignore_below="1KiB"):
        float(jnp.ones(()) + 1)
    with pytest.raises(BudgetError, match="to_host"), budget(to_host=0, ignore_below="1KiB"):
        np.asarray(jnp.ones(256))


def test_memory_is_the_rise_from_the_start():
    earlier = jnp.ones(2**21)
    with budget(memory="5MiB"):
        for _ in range(3):
            jnp.ones(2**20)
    with pytest.raises(BudgetError, match=r"(?s)memory is 8.0 MiB.*earlier \+ 1"), budget(memory="5MiB"):
        earlier + 1


def test_the_cpus_own_traffic_is_free():
    with budget(syncs=0, to_host=0, to_device=0, memory=0), jaxplace.on("cpu"):
        assert float(jnp.sum(np.ones(2**20, np.float32))) == 2**20


def test_it_covers_threads_started_inside_and_no_others():
    go = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        outsider = pool.submit(lambda: go.wait() and float(jnp.ones(())))
        with budget(syncs=0):
            go.set()
            assert outsider.result() == 1
        with pytest.raises(BudgetError), budget(syncs=0):
            pool.submit(lambda: float(jnp.ones(()))).exception()  # Nobody looks at the error.
        assert pool.submit(lambda: float(jnp.ones(()))).result() == 1


def test_a_swallowed_error_is_raised_again_and_budgets_nest():
    with budget(syncs=1), pytest.raises(BudgetError), budget(syncs=0), contextlib.suppress(Exception):
        float(jnp.ones(()))


def test_each_call_of_a_decorated_function_gets_the_whole_budget():
    @budget(syncs=1)
    async def read(times):
        await asyncio.sleep(0)
        return [float(jnp.ones(())) for _ in range(times)]

    assert asyncio.run(read(1)) == asyncio.run(read(1)) == [1]
    with pytest.raises(BudgetError):
        asyncio.run(read(2))


@pytest.mark.parametrize(
    ("limits", "says"),
    [({}, "checks nothing"), ({"syncs": -1}, "0 or more"), ({"to_host": "x"}, "not a size")],
)
def test_bad_limits(limits, says):
    with pytest.raises(ValueError, match=says):
        budget(**limits)


def test_overlapping_tasks_can_share_one_budget():
    shared = budget(syncs=1)

    async def read(times, pause):
        with shared:
            await asyncio.sleep(pause)
            return [float(jnp.ones(())) for _ in range(times)]

    async def main():
        return await asyncio.gather(read(1, 0), read(2, 0.01), read(1, 0.02), return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [list, BudgetError, list]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_decorator_goes_by_what_the_call_returns(disguise):
    def generate():
        for _ in range(2):
            yield float(jnp.ones(()))

    async def wait():
        await asyncio.sleep(0)
        return float(jnp.ones(()))

    generator = budget(syncs=1)(disguise(generate))()
    assert (next(generator), float(jnp.ones(()))) == (1, 1), "the consumer is not covered"
    with pytest.raises(BudgetError):
        next(generator)
    with pytest.raises(BudgetError):
        asyncio.run(budget(syncs=0)(disguise(wait))())


def test_closing_a_generator_ends_its_own_budget_and_no_other():
    def holder():
        with budget(syncs=5):
            yield

    generator = holder()
    next(generator)

    def close_and_read():
        generator.close()
        float(jnp.ones(()))

    with pytest.raises(BudgetError):
        budget(syncs=0)(close_and_read)()
