"""Scopes within one process. test_executors.py follows them into pools and children."""

import asyncio
import functools
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace

import probes
from support import DISGUISES, python, side


def here():
    return side(jnp.ones(2))


def test_scopes_nest_and_end_on_errors():
    cpu = jaxplace.on("cpu")
    with cpu:
        with jaxplace.on("accelerator"):
            assert here() == "accelerator"
            with cpu:
                assert here() == "host"
            assert here() == "accelerator"
        assert here() == "host"
    with pytest.raises(KeyError), cpu:
        raise KeyError
    assert here() == "accelerator"


def test_one_object_serves_threads_that_overlap():
    cpu, inside = jaxplace.on("cpu"), threading.Barrier(4)

    def work(_):
        with cpu:
            inside.wait()
            seen = here()
        return seen, here()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {("host", "accelerator")}


def test_a_sharding_computes_on_its_mesh_and_a_device_overrides_a_mesh(four_devices, host):
    mesh = Mesh(four_devices, "x")
    with jaxplace.on(NamedSharding(mesh, PartitionSpec())), ThreadPoolExecutor(1) as pool:
        assert pool.submit(jnp.ones, 4).result().devices() == set(four_devices)
    with jax.set_mesh(mesh):
        with jax.default_device(host):
            assert jnp.ones(4).devices() == set(four_devices)
        with jaxplace.on(host):
            assert jnp.ones(4).devices() == {host}
        assert jnp.ones(4).devices() == set(four_devices)


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_shared_pool_is_never_contaminated(kind):
    with jaxplace.on("cpu"):
        pool = kind(1)
        assert list(pool.map(lambda _: here(), [0])) == ["host"]
    with pool:
        assert list(pool.map(lambda _: here(), [0])) == ["accelerator"]


def test_settings_that_change_results_travel_only_with_a_scope():
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), ThreadPoolExecutor(1) as pool:
        with jaxplace.on("cpu"):
            assert pool.submit(probes.settings).result() == ("float64", "highest")
        assert pool.submit(probes.settings).result() == ("float32", None)


@pytest.mark.parametrize(("scope", "leaks"), [(jax.default_device, True), (jaxplace.on, False)])
def test_a_scope_held_across_an_await_stays_in_its_task(scope, leaks):
    async def holder(entered, release):
        with scope("cpu"):
            entered.set()
            await release.wait()
            return here()

    async def main():
        entered, release = asyncio.Event(), asyncio.Event()
        task = asyncio.create_task(holder(entered, release))
        await entered.wait()
        bystander = here()
        release.set()
        return bystander, await task, here()

    assert asyncio.run(main()) == ("host" if leaks else "accelerator", "host", "accelerator")


def test_settings_stay_with_the_task_or_generator_that_holds_the_scope():
    async def dtype():
        await asyncio.sleep(0)
        return probes.settings()[0]

    async def holder():
        with jaxplace.on("cpu"), jax.enable_x64(True):
            child, own = asyncio.create_task(dtype()), await dtype()
        return own, await child, await dtype()

    async def main():
        return await asyncio.gather(holder(), dtype())

    @jaxplace.on("cpu")
    def generate():
        with jax.enable_x64(True):
            yield from (probes.settings()[0] for _ in range(2))

    assert asyncio.run(main()) == [("float64", "float64", "float32"), "float32"]
    assert [(inside, probes.settings()[0]) for inside in generate()] == [("float64", "float32")] * 2
    assert probes.settings()[0] == "float32"


def test_the_very_first_scope_does_not_leak_from_its_task_either():
    program = """
import asyncio, jax, jaxplace
async def holder():
    with jaxplace.on("cpu"):
        await asyncio.sleep(0)
        print(jax.config.jax_default_device)
async def bystander():
    print(jax.config.jax_default_device)
async def main():
    await asyncio.gather(holder(), bystander())
asyncio.run(main())
print(jax.config.jax_default_device)
"""
    assert python("-c", program).stdout.split() == ["None", "cpu", "None"]


def test_a_cancelled_task_cleans_up_in_its_scope():
    seen = []

    @jaxplace.on("cpu")
    async def sleeper():
        try:
            await asyncio.sleep(60)
        finally:
            seen.append(here())

    async def main():
        task = asyncio.create_task(sleeper())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        seen.append(here())

    assert inspect.iscoroutinefunction(sleeper)
    asyncio.run(main())
    assert seen == ["host", "accelerator"]


def test_a_decorated_generator_is_placed_only_while_it_runs():
    seen = []

    @jaxplace.on("cpu")
    def generate():
        try:
            seen.append((yield here()))
            with jaxplace.on("accelerator"):
                yield here()
                yield here()
            try:
                yield here()
            except KeyError:
                yield f"caught on the {here()}"
        finally:
            seen.append(here())

    generator = generate()
    assert (next(generator), here()) == ("host", "accelerator")
    with jaxplace.on("cpu"):
        assert (generator.send("sent"), here(), next(generator)) == ("accelerator", "host", "accelerator")
    assert (next(generator), generator.throw(KeyError())) == ("host", "caught on the host")
    generator.close()
    assert (seen, here()) == (["sent", "host"], "accelerator")


def test_a_decorated_async_generator():
    @jaxplace.on("cpu")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield here()

    async def main():
        return [(inside, here()) async for inside in stream()]

    assert asyncio.run(main()) == [("host", "accelerator")] * 2


def test_methods_of_every_kind():
    class Model:
        plain = jaxplace.on("cpu")(lambda self: (self, here()))
        of_class = jaxplace.on("cpu")(classmethod(lambda cls: (cls, here())))
        static = jaxplace.on("cpu")(staticmethod(here))
        borrowed = jaxplace.on("cpu")(probes.probe)

    model = Model()
    assert (model.plain(), model.of_class(), model.static()) == ((model, "host"), (Model, "host"), "host")
    assert model.borrowed()[0] == "host"


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_decorated_function_pickles_with_its_place(pickler, host):
    functions = [
        probes.placed_probe,
        jaxplace.on("cpu")(probes.probe),
        jaxplace.on(host)(functools.partial(probes.probe, 1)),
    ]
    if pickler is cloudpickle:
        functions.append(jaxplace.on("cpu")(lambda: probes.probe()))
    assert [pickle.loads(pickler.dumps(function))()[0] for function in functions] == ["host"] * len(functions)


def test_bad_places_fail_where_they_are_written():
    with pytest.raises(jaxplace.PlaceError, match="Did you mean 'cpu'"):
        jaxplace.on("cpus")
    with pytest.raises(jaxplace.PlaceError, match="is not a place"):
        jaxplace.on(here)
    with pytest.raises(jaxplace.PlaceError, match="no cpu:11"), jaxplace.on("cpu:11"):
        pass
    with pytest.raises(TypeError, match="Use a `with` block"):
        jaxplace.on("cpu")(dict)
    assert here() == "accelerator"


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_decorator_goes_by_what_the_call_returns(disguise):
    def generate():
        yield here()

    async def wait():
        await asyncio.sleep(0)
        return here()

    async def stream():
        yield here()

    async def consume(items):
        return [(item, here()) async for item in items]

    generate, wait, stream = (jaxplace.on("cpu")(disguise(function)) for function in (generate, wait, stream))
    assert (
        [(item, here()) for item in generate()] == asyncio.run(consume(stream())) == [("host", "accelerator")]
    )
    assert asyncio.run(wait()) == "host"


@pytest.mark.parametrize("end", [lambda generator: generator.close(), list])
@pytest.mark.parametrize("theirs", [jaxplace.on, jax.default_device])
def test_ending_a_suspended_generator_leaves_the_scope_around_it_alone(end, theirs, host):
    def holder():
        with theirs(host):
            yield

    def run():
        generator = holder()
        next(generator)
        with jaxplace.on("cpu:1"), jaxplace.on("cpu:2"):
            end(generator)
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(jnp.ones, 1).result().device == jaxplace.device("cpu:2")
            if theirs is jaxplace.on:  # JAX's own block resets its thread, whatever else is open.
                assert jnp.ones(1).device == jaxplace.device("cpu:2")
        return here()

    with jaxplace.repair(), ThreadPoolExecutor(1) as fresh:
        afterwards = fresh.submit(run).result()
    assert afterwards == "accelerator"


def test_an_async_generator_cleans_up_and_handles_errors_inside_its_scope():
    seen = []

    @jaxplace.on("cpu")
    async def stream():
        try:
            yield
        except KeyError:
            yield side(jnp.ones(1))
        finally:
            seen.append(side(jnp.ones(1)))

    async def main():
        items = stream()
        await anext(items)
        seen.extend([await items.athrow(KeyError()), side(jnp.ones(1))])
        await items.aclose()

    asyncio.run(main())
    assert seen == ["host", "accelerator", "host"]
