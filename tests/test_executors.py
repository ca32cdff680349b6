"""Every executor and loader, with plain JAX and with jaxplace."""

import asyncio
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import grain
import jax
import joblib
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from joblib.externals import loky

import jaxplace

import probes
from support import ROOT, python, side

SPAWN, FORKSERVER = multiprocessing.get_context("spawn"), multiprocessing.get_context("forkserver")


def in_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(probes.probe()))
    thread.start()
    thread.join()
    return seen


def in_process(context, target=probes.send_probe):
    queue = context.SimpleQueue()
    process = context.Process(target=target, args=(queue,))
    process.start()
    process.join()
    assert process.exitcode == 0
    return [queue.get()]


def in_pool(pool):
    with pool:
        return list(pool.map(probes.probe, range(3)))


def in_joblib(backend):
    # Far more tasks than joblib dispatches at first: it submits the rest from its own threads.
    return joblib.Parallel(2, backend=backend, batch_size=1)(
        joblib.delayed(probes.probe)() for _ in range(20)
    )


def in_subprocess():
    code = "import json, probes; print(json.dumps(probes.probe()))"
    return [tuple(json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tests")))]


def in_shell():
    code = "import json, probes; print(json.dumps(probes.probe()))"
    with tempfile.NamedTemporaryFile() as output:
        command = shlex.join([sys.executable, "-c", code])
        assert os.system(f"cd {shlex.quote(str(ROOT / 'tests'))} && {command} > {output.name}") == 0
        return [tuple(json.load(output))]


async def in_task():
    async def task():
        await asyncio.sleep(0)
        return await asyncio.to_thread(probes.probe)

    return [await asyncio.create_task(task())]


def grain_probes():
    return grain.MapDataset.range(4).map(probes.probe_as_numbers)


def grain_loader():
    sampler = grain.samplers.SequentialSampler(4)
    return grain.DataLoader(data_source=probes.Probes(), sampler=sampler, worker_count=1)


def torch_loader(**options):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(
        probes.Probes(), batch_size=None, num_workers=1, multiprocessing_context="spawn", **options
    )


def hugging_face():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset()
    return rows.map(lambda _: {"x": probes.probe_as_numbers()})


THREADS = {
    "threading.Thread": in_thread,
    "ThreadPoolExecutor": lambda: in_pool(ThreadPoolExecutor(2)),
    "multiprocessing.pool.ThreadPool": lambda: in_pool(ThreadPool(2)),
    "joblib, threads": lambda: in_joblib("threading"),
    "asyncio tasks and to_thread": lambda: asyncio.run(in_task()),
}
PROCESSES = {
    "multiprocessing.Process, spawn": lambda: in_process(SPAWN),
    "multiprocessing.Process, forkserver": lambda: in_process(FORKSERVER),
    "multiprocessing.Pool, spawn": lambda: in_pool(SPAWN.Pool(1)),
    "multiprocessing.Pool, forkserver": lambda: in_pool(FORKSERVER.Pool(1)),
    "ProcessPoolExecutor": lambda: in_pool(ProcessPoolExecutor(1, SPAWN)),
    "loky": lambda: in_pool(loky.ProcessPoolExecutor(1)),
    "subprocess": in_subprocess,
    "os.system": in_shell,
}
LOADERS = {
    "Grain MapDataset": (grain_probes, False),
    "Grain mix": (lambda: grain.IterDataset.mix([grain_probes().to_iter_dataset()] * 2), False),
    "Grain thread prefetch": (
        lambda: grain.experimental.ThreadPrefetchIterDataset(
            grain.MapDataset.range(4).to_iter_dataset().map(probes.probe_as_numbers), prefetch_buffer_size=2
        ),
        False,
    ),
    "Grain mp_prefetch": (
        lambda: grain_probes().to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(1)),
        True,
    ),
    "Grain DataLoader": (grain_loader, True),
    "PyTorch DataLoader": (torch_loader, True),
    "PyTorch DataLoader, persistent workers": (lambda: torch_loader(persistent_workers=True), True),
    "Hugging Face IterableDataset": (hugging_face, False),
}


def side_by_side(plain, placed):
    """Start both at the same moment. The plain one is also the bystander that must be unaffected."""
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        return [set(seen) for seen in pool.map(lambda run: (together.wait(), run())[1], [plain, placed])]


@pytest.mark.parametrize("name", THREADS | PROCESSES)
def test_executors(name):
    run, environment = (THREADS | PROCESSES)[name], dict(os.environ)
    plain, placed = side_by_side(jax.default_device("cpu")(run), jaxplace.on("cpu")(run))
    assert plain == {("accelerator", True)}
    assert placed == {("host", name in THREADS)}
    assert os.environ == environment


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(name):
    make, has_workers = LOADERS[name]
    bare, wrapped = make(), make()

    def read(batches):
        return [tuple((batch["x"] if isinstance(batch, dict) else batch).tolist()) for batch in batches]

    # A Hugging Face dataset has no threads to lose a scope in; there, a scope covers the loop's body too.
    scope = jax.default_device(None if name.startswith("Hugging") else "cpu")
    with jaxplace.pipeline(wrapped) as batches:
        plain, placed = side_by_side(scope(lambda: read(bare)), lambda: read(batches))
    assert plain == {(1, 1)}
    assert placed == {(0, 0 if has_workers else 1)}


def test_joblib_processes_and_their_reuse():
    try:
        assert set(in_joblib("loky")) == {("accelerator", True)}
        with jaxplace.on("cpu"):
            assert set(in_joblib("loky")) == {("host", True)}, "the same workers, placed task by task"
            loky.get_reusable_executor(reuse=True).shutdown()
            assert set(in_joblib("loky")) == {("host", False)}
    finally:
        loky.get_reusable_executor(reuse=True).shutdown()


def test_a_worker_keeps_what_it_was_born_with(accelerator):
    with jaxplace.on("cpu"), jax.enable_x64(True):
        pool = ProcessPoolExecutor(1, SPAWN)
    with pool:  # Its worker starts only now, outside the block.
        assert pool.submit(probes.probe).result() == ("host", False)
        assert pool.submit(probes.settings).result()[0] == "float64"
        assert 'started inside on("cpu")' in pool.submit(probes.ask_for, "accelerator").result()
        with jaxplace.on("accelerator"), pytest.raises(jaxplace.PlaceError, match="started with"):
            pool.submit(probes.probe).result()


def test_a_shared_pool_whose_workers_began_in_a_scope_says_so():
    with ProcessPoolExecutor(1, SPAWN) as pool:
        with jaxplace.on("cpu"):
            assert pool.submit(probes.probe).result() == ("host", False)
        with pytest.warns(RuntimeWarning, match="one pool for each place"):
            pool.submit(int).result()


def test_an_existing_pool_is_placed_task_by_task_and_results_stay_off_the_accelerator():
    with SPAWN.Pool(1) as pool:
        assert side(pool.apply(probes.make_array)) == "accelerator"
        assert pool.apply(probes.placed_probe)[0] == "host"
        with jaxplace.on("cpu"):
            pending = pool.apply_async(probes.make_array)
        assert side(pending.get()) == "host"
        assert pool.apply(probes.probe)[0] == "accelerator"


def test_an_array_from_a_queue_stays_off_the_accelerator():
    queue = SPAWN.SimpleQueue()
    with jaxplace.on("cpu"):
        SPAWN.Process(target=probes.send_array, args=(queue,)).start()
    array = queue.get()
    assert (side(array), array.tolist()) == ("host", [0, 1, 2])


def test_a_place_that_a_child_cannot_have_is_an_error_in_the_parent(four_devices):
    sharding = NamedSharding(jax.sharding.Mesh(four_devices, "x"), PartitionSpec())
    for place, says in [(sharding, "cannot be sent"), ("cpu:3", "will not have cpu:3")]:
        with jaxplace.on(place):
            with pytest.raises(jaxplace.PlaceError, match=says):
                SPAWN.Process(target=print).start()
            with pytest.raises(jaxplace.PlaceError, match=says):
                subprocess.run([sys.executable, "-c", ""])
            subprocess.run(["true"], check=True)


def test_a_main_module_that_makes_arrays_and_sets_platforms_at_import(script):
    program = script("""
        import multiprocessing, os
        if __name__ == "__mp_main__":
            os.environ["JAX_PLATFORMS"] = "cuda,cpu"
        import jax, jax.extend.backend, jaxplace
        if __name__ == "__main__":
            jaxplace.simulate()
        TABLE = jax.numpy.ones(3)

        def count():
            print(len(jax.extend.backend.backends()))

        if __name__ == "__main__":
            for scope in (jax.default_device, jaxplace.on):
                with scope("cpu"):
                    child = multiprocessing.get_context("spawn").Process(target=count)
                    child.start(), child.join()
    """)
    assert python(program).stdout.split() == ["2", "1"]


def test_forking_works_before_jax_starts_and_is_refused_after(script):
    program = script("""
        import multiprocessing, jax, jax.extend.backend, jaxplace
        jaxplace.simulate()

        def work(size):
            return float((jax.numpy.ones(size) + 1).sum()), len(jax.extend.backend.backends())

        def attempt(function, argument):
            with jaxplace.on("cpu"), multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    print(pool.apply_async(function, (argument,)).get(60))
                except jaxplace.PlaceError as error:
                    print(error)

        attempt(work, 2)
        with jaxplace.on("cpu"):
            work(2), work(2)
        attempt(work, 2), attempt(work, 3), attempt(abs, -1)
    """)
    before, compiled, new, no_jax = python(program).stdout.splitlines()
    assert (before, no_jax) == ("(4.0, 1)", "1")
    assert compiled == new
    assert "forked after JAX had started" in new
    assert "'spawn'" in new


def test_a_pool_that_was_forked_before_any_scope(script):
    program = script("""
        import multiprocessing, jax, jaxplace

        def work(size):
            return float((jax.numpy.ones(size) + 1).sum())

        early = multiprocessing.get_context("fork").Pool(1)
        early.apply(work, (2,)), work(2)
        for pool in (early, multiprocessing.get_context("fork").Pool(1)):
            try:
                print(pool.apply_async(jaxplace.on("cpu")(work), (3,)).get(60))
            except jaxplace.PlaceError as error:
                print(error)
    """)
    started_its_own, forked_too_late = python(program).stdout.splitlines()
    assert started_its_own == "6.0"
    assert "forked after JAX had started" in forked_too_late


def test_a_child_sees_no_trace_of_how_it_was_reached(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    code = "import os, sys; print(os.environ['PYTHONPATH'], 'jax' in sys.modules, 'boot' in str(sys.path))"
    with jaxplace.on("cpu"):
        output = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": str(tmp_path)})
    assert output.decode().split() == ["theirs", str(tmp_path), "False", "False"]
